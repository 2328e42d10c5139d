//! What the cluster stage needs: Kubernetes, and Weir as users get it.

use std::{env, fs, path::PathBuf, process::Command};

use anyhow::Result;

use crate::{
    package,
    rig::Profile,
    setup::{self, apt, cache, conda},
    shell::{Run, cargo, root, step, target_dir},
};

const KUBERNETES: [&str; 5] = [
    "kubernetes-server=1.34.3",
    "kubernetes-node=1.34.3",
    "kubernetes-client=1.34.3",
    "kubernetes-helm=4.2",
    "etcd",
];

/// The folder of Kubernetes' programs, etcd and Helm.
pub fn kubernetes() -> Result<PathBuf> {
    Ok(conda::environment("kubernetes", &KUBERNETES)?.join("bin"))
}

/// Gets the cluster's programs, and returns a `PATH` that has them first.
/// Without a client for conda-forge it lacks those of [`kubernetes`].
pub fn tools() -> Result<String> {
    apt::install(&["curl", "iperf3", "libseccomp2", "openssl"])?;
    let mut dirs = Vec::from_iter(conda::optional(kubernetes())?);
    // Unpacked and not installed: containerd would start a service, and may
    // conflict with Docker's.
    let runtime = cache::entry("containerd", "1", |dir| {
        step("Fetching containerd");
        apt::update();
        (["containerd", "runc", "busybox-static"].into_iter())
            .try_for_each(|package| apt::unpack(package, &[], dir))
    })?;
    dirs.extend(["usr/bin", "usr/sbin", "bin"].map(|dir| runtime.join(dir)));
    dirs.extend(env::split_paths(&setup::clients()?));
    Ok(env::join_paths(dirs)?.to_string_lossy().into_owned())
}

/// Builds what the listed `cases` run.
pub fn build_products(profile: Profile, cases: &str) -> Result<()> {
    package::run(&package::Args::local(profile))?;
    if cases.contains("cargo_install") {
        cargo_install()?;
        // It has moved the dev build's programs away.
        if profile == Profile::Dev {
            profile.cargo().run()?;
        }
    }
    Ok(())
}

/// Leaves the programs in `target/cargo-install/bin`.
fn cargo_install() -> Result<()> {
    step("Installing from a Git URL");
    let url = format!("file://{}", snapshot()?.display().to_string().replace(' ', "%20"));
    // What is tested is that the repository is complete, so the quickest build will do.
    cargo("install --quiet --debug --locked --force weir weir-agent --git")
        .arg(url)
        .arg("--root")
        .arg(target_dir().join("cargo-install"))
        .arg("--target-dir")
        .arg(target_dir())
        .run()
}

/// A repository of what `git add --all` would commit in the checkout.
fn snapshot() -> Result<PathBuf> {
    let repository = target_dir().join("cargo-install/weir.git");
    if repository.exists() {
        fs::remove_dir_all(&repository)?;
    }
    Command::new("git").args(["init", "--quiet", "--bare"]).arg(&repository).text()?;
    for args in ["add --all", "commit --quiet --no-gpg-sign --no-verify --message snapshot"] {
        Command::new("git")
            .args(["-c", "user.name=test", "-c", "user.email=test@localhost"])
            .args(args.split(' '))
            .current_dir(root())
            .env("GIT_DIR", &repository)
            .env("GIT_WORK_TREE", root())
            .env_remove("GIT_INDEX_FILE")
            // The same files give the same commit, which Cargo need not build again.
            .envs(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"].map(|key| (key, "@0 +0000")))
            .text()?;
    }
    Ok(repository)
}
