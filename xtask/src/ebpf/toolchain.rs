//! What stable Rust lacks for the BPF target: `core`'s source and a linker.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    setup::{cache, conda},
    shell::{Run, cargo, root, step},
};

const LINKER_VERSION: &str = "0.13.0";
const LIBRARY: &str = "lib/rustlib/src/rust/library";

/// The compiler that builds the committed object. Another one would give other
/// bytes, and may bring an LLVM that the linker does not know.
const RUST_VERSION: &str = env!("CARGO_PKG_RUST_VERSION");

pub struct Toolchain {
    /// Such as `1.95.0`.
    release: String,
    host: String,
    llvm_major: String,
    sysroot: PathBuf,
}

impl Toolchain {
    /// The default toolchain if it is the right version, or else that version
    /// through rustup.
    pub fn find() -> Result<Self> {
        let default = Self::describe(|| Command::new("rustc"))?;
        let wanted = format!("{RUST_VERSION}.0");
        if default.release == wanted {
            return Ok(default);
        }
        let rustup = || Command::new("rustup");
        let pinned = || {
            let mut rustc = rustup();
            rustc.args(["run", &wanted, "rustc"]);
            rustc
        };
        Self::describe(pinned).or_else(|_| {
            step(format_args!("Installing Rust {wanted}, for the kernel programs"));
            (rustup().args(["toolchain", "install", &wanted, "--no-self-update"]))
                .args(["--profile", "minimal", "--component", "clippy,rust-src"])
                .run()
                .with_context(|| format!("the kernel programs are built with Rust {wanted}"))?;
            Self::describe(pinned)
        })
    }

    fn describe(rustc: impl Fn() -> Command) -> Result<Self> {
        let about = rustc().current_dir(root()).arg("-vV").text()?;
        let field = |name| {
            let value = about.lines().find_map(|line| line.strip_prefix(name));
            value.map(str::to_owned).with_context(|| format!("rustc does not tell its {name}"))
        };
        Ok(Self {
            release: field("release: ")?,
            host: field("host: ")?,
            llvm_major: field("LLVM version: ")?.split('.').take(1).collect(),
            sysroot: rustc().current_dir(root()).args(["--print", "sysroot"]).text()?.into(),
        })
    }

    /// Makes `command` find this toolchain's `cargo` and `rustc` first.
    pub fn select<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let path = format!("{}/bin:{}", self.sysroot.display(), crate::shell::search_path());
        command.env("PATH", path).env("RUSTUP_TOOLCHAIN", &self.sysroot)
    }

    /// The source of the standard library.
    pub fn library(&self) -> Result<PathBuf> {
        let (own, name) = (self.sysroot.join(LIBRARY), format!("rust-src-{}", self.release));
        let add_component =
            || Command::new("rustup").args(["component", "add", "rust-src"]).text().is_ok();
        let from_conda = cache::dir()?.join("conda").join(&name).exists();
        if own.exists() || (!from_conda && add_component() && own.exists()) {
            return Ok(own);
        }
        let package = format!("rust-src={}", self.release);
        Ok(conda::environment(&name, &["--no-deps", &package])?.join(LIBRARY))
    }

    /// `bpf-linker`, built against the compiler's own LLVM.
    pub fn linker(&self) -> Result<PathBuf> {
        let name = format!("bpf-linker-{LINKER_VERSION}-rust-{}", self.release);
        let dir = cache::entry(&name, LINKER_VERSION, |dir| self.install_linker(dir))?;
        Ok(dir.join("bin/bpf-linker"))
    }

    fn install_linker(&self, dir: &Path) -> Result<()> {
        step("Building bpf-linker, once");
        let lib = self.sysroot.join("lib");
        let llvm = (fs::read_dir(&lib)?.flatten())
            .filter_map(|entry| entry.file_name().into_string().ok())
            .find_map(|name| Some(name.strip_prefix("libLLVM")?.strip_suffix(".so")?.to_owned()))
            .with_context(|| format!("no LLVM in {}: install Rust with rustup", lib.display()))?;
        let lib = lib.display();
        let flags = format!("-L{lib}\x1f-ldylib=LLVM{llvm}\x1f-Clink-arg=-Wl,-rpath,{lib}");
        // The work is done in LLVM, so optimising the linker would gain nothing.
        (self.select(&mut cargo("install bpf-linker --quiet --debug --no-default-features")))
            .args(["--version", LINKER_VERSION, "--locked", "--features"])
            .arg(format!("llvm-{},no-llvm-linking", self.llvm_major))
            .arg("--root")
            .arg(dir)
            .env("CARGO_PROFILE_DEV_DEBUG", "false")
            .env("CARGO_ENCODED_RUSTFLAGS", flags)
            .run()
    }

    /// The `llvm-objcopy` that comes with the compiler.
    pub fn objcopy(&self) -> Command {
        let bin = self.sysroot.join("lib/rustlib").join(&self.host).join("bin");
        let mut command = Command::new(bin.join("rust-objcopy"));
        command.env("LD_LIBRARY_PATH", self.sysroot.join("lib"));
        command
    }
}
