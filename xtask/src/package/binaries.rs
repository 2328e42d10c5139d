//! Static builds of the three programs.
//!
//! The plugin runs on hosts with any libc or none, and the image holds nothing
//! but these files.

use std::{
    env, fmt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, bail, ensure};

use super::tree::Tree;
use crate::{
    ebpf::Toolchain,
    rig::{KUBECTL_PLUGIN, PROGRAMS, Profile},
    setup::apt,
    shell::{Run, root, step, target_dir},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Arch {
    #[value(alias = "x86_64", alias = "x86-64")]
    Amd64,
    #[value(alias = "aarch64")]
    Arm64,
}

impl Arch {
    pub fn host() -> Result<Self> {
        match env::consts::ARCH {
            "x86_64" => Ok(Self::Amd64),
            "aarch64" => Ok(Self::Arm64),
            other => bail!("Weir is packaged for amd64 and arm64, and this machine is {other}"),
        }
    }

    const fn cpu(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }
}

/// As Debian and OCI both spell it.
impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        })
    }
}

pub fn link_statically(build: &mut Command) {
    build.env("RUSTC_WORKSPACE_WRAPPER", root().join("xtask/rustc-static"));
}

pub struct Binaries {
    pub arch: Arch,
    /// The level of compression: a development build is packed quickly.
    pub gzip: u8,
    dir: PathBuf,
}

impl Binaries {
    pub fn build(arch: Arch, profile: Profile) -> Result<Self> {
        let mut build = profile.cargo();
        link_statically(build.arg("--locked"));
        let mut dir = target_dir();
        if arch != Arch::host()? {
            dir.push(cross(arch, &mut build)?);
        }
        dir.push(profile.dir());
        step(format_args!("Building static binaries for {arch}"));
        build.run()?;
        for program in PROGRAMS {
            let mut readelf = Command::new("readelf");
            let headers = readelf.arg("--program-headers").arg(dir.join(program)).text()?;
            ensure!(!headers.contains("INTERP"), "{program} is linked dynamically");
        }
        Ok(Self { arch, gzip: if profile == Profile::Dev { 1 } else { 6 }, dir })
    }

    pub fn copy_kubectl_plugin_into(&self, tree: &Tree, dir: &str) -> Result<()> {
        tree.copy(&self.dir.join(KUBECTL_PLUGIN), &format!("{dir}/{KUBECTL_PLUGIN}"))
    }

    pub fn copy_into(&self, tree: &Tree, dir: &str) -> Result<()> {
        (PROGRAMS.into_iter())
            .try_for_each(|program| tree.copy(&self.dir.join(program), &format!("{dir}/{program}")))
    }
}

/// Points `build` at another architecture, and returns Rust's name for it.
fn cross(arch: Arch, build: &mut Command) -> Result<String> {
    let (target, gnu) =
        (format!("{}-unknown-linux-gnu", arch.cpu()), format!("{}-linux-gnu", arch.cpu()));
    apt::install(&[&format!("gcc-{}", gnu.replace('_', "-")), &format!("libc6-dev-{arch}-cross")])?;
    let key = target.to_uppercase().replace('-', "_");
    build
        .args(["--target", &target])
        .env(format!("CARGO_TARGET_{key}_LINKER"), format!("{gnu}-gcc"));

    let std =
        Command::new("rustc").args(["--print", "target-libdir", "--target", &target]).text()?;
    let add_target = || Command::new("rustup").args(["target", "add", &target]).text();
    if !Path::new(&std).exists() && add_target().is_err() {
        step(format_args!("rustup has no standard library for {target}; building it from source"));
        let toolchain = Toolchain::find()?;
        (toolchain.select(build).arg("-Zbuild-std=std").env("RUSTC_BOOTSTRAP", "1"))
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", toolchain.library()?);
    }
    Ok(target)
}
