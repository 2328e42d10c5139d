//! A real podman inside the sandbox, with its CNI backend.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use weir_net::netns::Netns;

use crate::{
    cgroup::Cgroup,
    conflist::Conflist,
    node::{Node, STOCK_PLUGINS},
    ns::Ns,
    process::{CommandExt, search_path, which},
    sandbox::{mount_new, scratch},
    unpacked,
};

/// Use it from the thread that made it: only that has its cgroup namespace.
#[derive(Debug)]
pub struct Podman {
    /// Ends the containers that a failed case leaves.
    _cgroup: Cgroup,
}

impl Podman {
    /// Its only network is `list`. A static `busybox` must be on `PATH`.
    pub fn new(node: &Node, list: &Conflist) -> Result<Self> {
        let podman = Self { _cgroup: Cgroup::enter()? };
        install()?;

        let (networks, bin) = (scratch("podman/net.d"), scratch("podman/rootfs/bin"));
        fs::create_dir_all(&networks)?;
        fs::create_dir_all(&bin)?;
        fs::write(networks.join("test.conflist"), list.to_json().to_string())?;
        fs::copy(which("busybox").context("busybox is not installed")?, bin.join("busybox"))?;
        let config = format!(
            "[containers]
             cgroups = 'disabled'
             keyring = false
             apparmor_profile = 'unconfined'
             default_ulimits = ['nofile=1024:1024', 'nproc=1024:1024']
             [engine]
             runtime = 'crun'
             cgroup_manager = 'cgroupfs'
             events_logger = 'none'
             [network]
             network_backend = 'cni'
             network_config_dir = '{}'
             cni_plugin_dirs = ['{}', '{STOCK_PLUGINS}']",
            networks.display(),
            node.plugin_dir().display(),
        );
        fs::write(scratch("podman/containers.conf"), config)?;
        let storage = "[storage]
                       driver = 'vfs'
                       runroot = '/run/containers/storage'
                       graphroot = '/var/lib/containers/storage'";
        fs::write(scratch("podman/storage.conf"), storage)?;
        Ok(podman)
    }

    /// Runs `podman` with `args`, split at spaces.
    pub fn run(&self, args: &str) -> Result<String> {
        let mut podman = Command::new("/usr/bin/podman");
        podman.env_clear().env("PATH", search_path());
        podman.envs(["HOME", "TMPDIR"].map(|key| (key, scratch("podman"))));
        podman.env("CONTAINERS_CONF", scratch("podman/containers.conf"));
        podman.env("CONTAINERS_STORAGE_CONF", scratch("podman/storage.conf"));
        podman.args(args.split_whitespace()).text()
    }

    /// Starts a container that has `/bin/busybox`, and sleeps.
    pub fn start(&self, name: &str, network: &str) -> Result<()> {
        self.run(&format!(
            "run --detach --name {name} --network {network} --cap-add NET_RAW
             --rootfs {} /bin/busybox sleep 600",
            scratch("podman/rootfs").display()
        ))
        .map(drop)
    }

    /// The container's namespace, with its present address. It lives until [`Ns::remove`].
    pub fn ns(&self, name: &str) -> Result<Ns> {
        let format = "{{.NetworkSettings.SandboxKey}},\
                      {{range.NetworkSettings.Networks}}{{.IPAddress}}{{end}}";
        let found = self.run(&format!("inspect --format {format} {name}"))?;
        let (path, address) = found.trim().split_once(',').context(found.clone())?;
        let mut ns = Netns::open(Path::new(path))?.run(|| Ns::current("container"))??;
        ns.addresses = vec![address.parse()?];
        Ok(ns)
    }
}

/// Podman 5 is built without the CNI backend, unless its packager asks for it.
pub fn probe() -> Result<()> {
    install()?;
    let version = Command::new("/usr/bin/podman").arg("--version").text()?;
    ensure!(version.starts_with("podman version 4."), "{} may lack CNI", version.trim());
    Ok(())
}

fn install() -> Result<()> {
    unpacked::install("podman")?;
    // Every podman on a machine keeps its locks in one file there.
    mount_new("tmpfs", "/dev/shm")
}
