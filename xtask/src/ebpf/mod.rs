//! `cargo xtask ebpf`: builds the kernel programs, to the same bytes anywhere.

mod digest;
mod toolchain;

use std::{env, fs, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
pub use toolchain::Toolchain;

use crate::shell::{Run, root, step, target_dir};

const OBJECT: &str = "dataplane-ebpf/weir.bpf.o";
const TARGET: &str = "bpfel-unknown-none";

// Cargo hashes the absolute paths of packages outside a workspace into symbol
// names. Through inherited descriptors, those paths are the same everywhere.
const LIBRARY: &str = "/proc/self/fd/8";
const CHECKOUT: &str = "/proc/self/fd/9";

#[derive(clap::Args)]
pub struct Args {
    /// Change nothing, and fail unless the committed object is what the sources give
    #[arg(long)]
    pub check: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let toolchain = Toolchain::find()?;
    let mut build = cargo(&toolchain, "build")?;
    step("Building the kernel programs");
    build.args(args.check.then_some("--locked")).run()?;

    let (linked, stripped) =
        (out_dir().join(TARGET).join("release/weir-ebpf"), out_dir().join("o"));
    // BTF is not among what this strips.
    toolchain.objcopy().arg("--strip-debug").arg(linked).arg(&stripped).run()?;
    let object = fs::read(stripped)?;
    let unchanged = fs::read(root().join(OBJECT)).is_ok_and(|committed| committed == object);
    let current = digest::is_current(&root()).unwrap_or(false);
    if args.check {
        ensure!(unchanged && current, "{OBJECT} is not what its sources give: `cargo xtask ebpf`");
    } else if !(unchanged && current) {
        fs::write(root().join(OBJECT), &object)?;
        fs::write(root().join(digest::FILE), digest::compute(&root())?)?;
    }
    eprintln!("{OBJECT} is up to date: {} bytes", object.len());
    Ok(())
}

pub fn clippy() -> Result<()> {
    cargo(&Toolchain::find()?, "clippy")?.args(["--", "-D", "warnings"]).run()
}

pub fn set_up() -> Result<()> {
    cargo(&Toolchain::find()?, "build").map(drop)
}

fn out_dir() -> PathBuf {
    target_dir().join("ebpf")
}

/// A Cargo command for the kernel programs' workspace and target.
fn cargo(toolchain: &Toolchain, verb: &str) -> Result<Command> {
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home = cargo_home.or_else(|| Some(env::home_dir()?.join(".cargo")));
    let registries = cargo_home.context("neither CARGO_HOME nor HOME is set")?.join("registry/src");
    let mut flags = vec![
        // The programs read no registers, so one object serves every little-endian machine.
        r#"--cfg=bpf_target_arch="x86_64""#.to_owned(),
        "-Ctarget-cpu=v3".to_owned(),
        // BTF is made from the debug information.
        "-Cdebuginfo=2".to_owned(),
        "-Clink-arg=--btf".to_owned(),
        format!("--remap-path-prefix={LIBRARY}=rust"),
        format!("--remap-path-prefix={CHECKOUT}=."),
        format!("--remap-path-prefix={}=.", root().canonicalize()?.display()),
    ];
    for registry in fs::read_dir(registries).into_iter().flatten() {
        flags.push(format!("--remap-path-prefix={}=crates", registry?.path().display()));
    }
    let mut command = Command::new("sh");
    (toolchain.select(&mut command).current_dir(root()))
        .args(["-c", r#"exec cargo "$@" 8<"$0" 9<."#])
        .arg(toolchain.library()?)
        .args([verb, "--release", "--target", TARGET, "-Zbuild-std=core", "--manifest-path"])
        .arg(format!("{CHECKOUT}/dataplane-ebpf/Cargo.toml"))
        .env("CARGO_TARGET_DIR", out_dir())
        .env("CARGO_TARGET_BPFEL_UNKNOWN_NONE_LINKER", toolchain.linker()?)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", LIBRARY);
    Ok(command)
}
