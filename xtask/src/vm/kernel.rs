//! Debian's kernels, fetched on any Debian or Ubuntu release through an apt
//! state of our own, and made ready to boot.

use std::{
    env,
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use super::Kernel;
use crate::{
    setup::{apt, cache},
    shell::{Run, search_path, step},
};

/// The release that has both kernels.
const SUITE: &str = "bookworm";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const MIRROR: &str = "WEIR_DEBIAN_MIRROR";
const INIT: &str = include_str!("init.sh");

/// A folder with `vmlinuz`, `initrd` and `lib/modules`.
pub fn fetch(kernel: Kernel) -> Result<PathBuf> {
    cache::entry(&format!("linux-{kernel}"), INIT, |dir| {
        step(format_args!("Fetching Debian's Linux {kernel}, once"));
        apt::install(&["busybox-static", "cpio", "debian-archive-keyring", "kmod", "xz-utils"])?;
        let state = tempfile::tempdir()?;
        let options = private_apt(state.path())?;
        let meta = match kernel {
            Kernel::V6_12 => "linux-image-6.12-amd64",
            Kernel::V6_1 => "linux-image-amd64",
        };
        let depends = (Command::new("apt-cache").args(&options).args(["depends", meta]))
            .env("LC_ALL", "C")
            .text()?;
        let release = (depends.lines())
            .find_map(|line| line.trim().strip_prefix("Depends: linux-image-"))
            .with_context(|| format!("{meta} names no kernel"))?;
        apt::unpack(&format!("linux-image-{release}"), &options, dir)?;
        fs::rename(dir.join(format!("boot/vmlinuz-{release}")), dir.join("vmlinuz"))?;
        tool("depmod").arg("-b").arg(dir).arg(release).text()?;
        write_initrd(dir, release)
    })
}

fn tool(name: &str) -> Command {
    let mut command = Command::new(name);
    command.env("PATH", search_path());
    command
}

/// Options that make apt see only [`SUITE`], with its lists fetched into `dir`.
fn private_apt(dir: &Path) -> Result<Vec<String>> {
    let sources = mirrors()?.into_iter().map(|(uri, suite)| {
        format!("deb [arch=amd64 target=Packages signed-by={KEYRING}] {uri} {suite} main\n")
    });
    fs::write(dir.join("sources.list"), sources.collect::<String>())?;
    fs::write(dir.join("status"), "")?;
    for folder in ["empty", "lists/partial", "cache/archives/partial"] {
        fs::create_dir_all(dir.join(folder))?;
    }
    let paths = [
        ("Etc::SourceList", "sources.list"),
        ("Etc::SourceParts", "empty"),
        ("Etc::PreferencesParts", "empty"),
        ("State::Lists", "lists"),
        ("State::Status", "status"),
        ("Cache", "cache"),
    ];
    let options = paths.map(|(key, name)| format!("-oDir::{key}={}", dir.join(name).display()));
    Command::new("apt-get").args(&options).arg("update").text()?;
    Ok(options.into())
}

/// The user's choice, or else the Debian mirror that the machine uses, or else
/// the one that `debootstrap` would use. Only the security archive has 6.12.
fn mirrors() -> Result<[(String, String); 2]> {
    let targets = ["indextargets", "--format", "$(LABEL) $(REPO_URI)"];
    let targets = Command::new("apt-get").args(targets).text()?;
    let own = |label| targets.lines().find_map(|line| line.strip_prefix(label)).map(str::to_owned);
    let (main, security) = match env::var(MIRROR) {
        Ok(uri) => (uri, None),
        Err(_) => (own("Debian ").map_or_else(default_mirror, Ok)?, own("Debian-Security ")),
    };
    let security = security.unwrap_or_else(|| format!("{}-security", main.trim_end_matches('/')));
    Ok([(main, SUITE.to_owned()), (security, format!("{SUITE}-security"))])
}

fn default_mirror() -> Result<String> {
    let dir = tempfile::tempdir()?;
    apt::update();
    apt::unpack("debootstrap", &[], dir.path())?;
    let script = fs::read_to_string(dir.path().join("usr/sbin/debootstrap"))?;
    let uri = script.lines().find_map(|line| line.strip_prefix("DEF_MIRROR="));
    uri.map(|uri| uri.trim_matches('"').to_owned())
        .with_context(|| format!("found no Debian mirror: name one in {MIRROR}"))
}

/// An initrd that holds just enough to mount the host's files.
fn write_initrd(dir: &Path, release: &str) -> Result<()> {
    let tree = tempfile::tempdir()?;
    let tree = tree.path();
    fs::copy("/bin/busybox", tree.join("busybox"))?;
    fs::write(tree.join("init"), INIT)?;
    fs::set_permissions(tree.join("init"), Permissions::from_mode(0o755))?;
    let plan = (tool("modprobe").arg("-d").arg(dir).args(["-S", release]))
        .args(["--all", "--show-depends", "virtio_pci", "9pnet_virtio", "9p"])
        .text()?;
    let mut seen = Vec::new();
    for module in plan.lines().filter_map(|line| line.trim().strip_prefix("insmod ")) {
        if !seen.contains(&module) {
            seen.push(module);
            // With --force, a module that is not compressed is copied as it is.
            let copy = File::create(tree.join(format!("{:02}.ko", seen.len())))?;
            tool("xz").args(["-dc", "--force", module]).stdout(copy).run()?;
        }
    }
    (tool("sh").args(["-c", "ls | cpio --quiet -o -H newc"]).current_dir(tree))
        .stdout(File::create(dir.join("initrd"))?)
        .run()
}
