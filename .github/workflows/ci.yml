# Runs everything that must pass before a change is merged.
name: ci

on:
  pull_request:
  # The release workflow runs it first.
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade tests build the previous release from the history.
          fetch-depth: 0
          persist-credentials: false

      - name: Choose the tools
        run: |
          toolchain="$(sed -n 's/^rust-version = "\(.*\)"/\1.0/p' Cargo.toml)"
          rustup toolchain install "$toolchain" --profile minimal --component clippy,rustfmt
          rustup default "$toolchain"
          echo "$CONDA/condabin" >> "$GITHUB_PATH"

      - run: .ci/run
