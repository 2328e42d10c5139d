# Publishes a tag vX.Y.Z: the image and the chart to GitHub's container registry, whose
# host name is in the repository variable REGISTRY, and every package to the repository's releases.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write
  packages: write

jobs:
  test:
    uses: ./.github/workflows/ci.yml
    permissions:
      contents: read

  release:
    needs: test
    runs-on: ubuntu-24.04
    env:
      GH_TOKEN: ${{ github.token }}
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - name: Check the settings
        run: |
          if [ -z "$REGISTRY" ]; then
            echo "::error::Set the repository variable REGISTRY to the host name of GitHub's container registry; see docs/development.md"
            exit 1
          fi

      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Package
        run: |
          image="$REGISTRY/${GITHUB_REPOSITORY,,}"
          version="${GITHUB_REF_NAME#v}"
          printf 'IMAGE=%s\nVERSION=%s\n' "$image" "$version" >> "$GITHUB_ENV"
          rustup default "$(sed -n 's/^rust-version = "\(.*\)"/\1.0/p' Cargo.toml)"
          cargo xtask package --profile lto --arch amd64,arm64 --image "$image" \
            --maintainer "$GITHUB_REPOSITORY_OWNER <$GITHUB_REPOSITORY_OWNER@users.noreply.github.com>"
          test -e "target/dist/weir-$version.tgz" || { echo "the tag is not Cargo.toml's version"; exit 1; }

      - name: Run both plugins
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends qemu-user-static skopeo
          for pair in amd64:x86_64 arm64:aarch64; do
            name="weir-$VERSION-linux-${pair%:*}"
            tar -xzf "target/dist/$name.tar.gz" -C "$RUNNER_TEMP"
            CNI_COMMAND=VERSION "qemu-${pair#*:}-static" "$RUNNER_TEMP/$name/weir" < /dev/null
          done

      - name: Publish the image and the chart
        run: |
          docker login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          helm registry login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          for arch in amd64 arm64; do
            skopeo copy "oci-archive:target/dist/weir-$VERSION-image-$arch.tar" "docker://$IMAGE:$VERSION-$arch"
          done
          docker buildx imagetools create --tag "$IMAGE:$VERSION" "$IMAGE:$VERSION-amd64" "$IMAGE:$VERSION-arm64"
          helm push "target/dist/weir-$VERSION.tgz" "oci://$IMAGE/charts"

      - name: Publish the release
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes target/dist/*
