//! Makes the sandbox a machine that kubelet can own without changing the real one.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    unistd::sethostname,
};

use super::{API_ADDRESS, BIN_DIR, NODE, NODE_ADDRESS, file};
use crate::{
    node::STOCK_PLUGINS,
    process::CommandExt,
    sandbox::{self, bind, mount_new},
};

/// kubelet writes these machine-wide sysctls unless they hold its values.
const KUBELET_SYSCTLS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

pub fn prepare() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC)?;
    sethostname(NODE)?;
    for (key, value) in KUBELET_SYSCTLS {
        let decoy = file(&key.replace('/', "."));
        fs::write(&decoy, format!("{value}\n"))?;
        bind(decoy, Path::new("/proc/sys").join(key))?;
    }
    private_folders()?;
    // The sandbox cut every tie to the machine's mounts, so this reaches only pods.
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_SHARED | MsFlags::MS_REC, None::<&str>)?;
    for address in [NODE_ADDRESS, API_ADDRESS] {
        Command::new("ip").args(["address", "add", address, "dev", "lo"]).text()?;
    }
    Ok(())
}

fn private_folders() -> Result<()> {
    overlay("/etc")?;
    overlay("/opt")?;
    for dir in ["/var/log", "/etc/cni", "/opt/cni"] {
        fs::create_dir_all(dir)?;
        mount_new("tmpfs", dir)?;
    }
    for (path, text) in [
        ("/etc/resolv.conf", "nameserver 127.0.0.1\n".to_owned()),
        ("/etc/hosts", format!("127.0.0.1 localhost\n{NODE_ADDRESS} {NODE}\n")),
    ] {
        // It may be a link to a file outside the overlay.
        fs::remove_file(path).ok();
        fs::File::create_new(path).and_then(|_| fs::write(path, text))?;
    }
    fs::create_dir("/etc/cni/net.d")?;
    fs::create_dir(BIN_DIR)?;
    for plugin in ["loopback", "ptp", "host-local", "bandwidth"] {
        fs::copy(Path::new(STOCK_PLUGINS).join(plugin), Path::new(BIN_DIR).join(plugin))
            .with_context(|| format!("copy the plugin {plugin}"))?;
    }
    Ok(())
}

/// From now on, what is written under `dir` stays in the sandbox. A second call does nothing.
pub fn overlay(dir: &str) -> Result<()> {
    sandbox::require()?;
    let layers = sandbox::scratch("overlays").join(dir.trim_start_matches('/'));
    if layers.exists() {
        return Ok(());
    }
    let (upper, work) = (layers.join("upper"), layers.join("work"));
    fs::create_dir_all(&upper)?;
    fs::create_dir_all(&work)?;
    let options = format!("lowerdir={dir},upperdir={},workdir={}", upper.display(), work.display());
    mount(Some("overlay"), dir, Some("overlay"), MsFlags::empty(), Some(options.as_str()))
        .with_context(|| format!("mount an overlay on {dir}"))
}
