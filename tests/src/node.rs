//! The sandbox as a Kubernetes node: its plugins, its agent and its neighbours.

use std::{
    fs::{self, Permissions},
    ops::Deref,
    os::unix::fs::{PermissionsExt, symlink},
    path::PathBuf,
    process::Command,
    sync::{
        Mutex,
        atomic::{AtomicU8, Ordering},
    },
};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use weir_api::{
    paths::{BpfDir, DEFAULT_BPF_DIR, DEFAULT_RUN_DIR, RunDir},
    protocol::Request,
    status::{AttachmentStatus, Listing, NodeStatus},
};

use crate::{
    ns::Ns,
    pod::Pod,
    process::{CommandExt, Daemon, binary},
    release::Release,
    sandbox,
    wait::PATIENCE,
};

/// Where Debian and Ubuntu put the reference plugins.
pub const STOCK_PLUGINS: &str = "/usr/lib/cni";

/// Dereferences to the sandbox's own network namespace. Weir's folders and
/// port are the default ones, which the sandbox makes private.
#[derive(Debug)]
pub struct Node {
    ns: Ns,
    peers: AtomicU8,
    pub(crate) agent: Mutex<Option<Daemon>>,
}

impl Node {
    /// A node that forwards packets, with no agent yet.
    pub fn new() -> Result<Self> {
        let node = Self { ns: Ns::current("node")?, peers: 0.into(), agent: None.into() };
        node.sysctl("ipv4/ip_forward", "1")?;
        node.sysctl("ipv6/conf/all/forwarding", "1")?;
        skip_duplicate_address_detection(&node)?;
        fs::create_dir(node.plugin_dir()).context("a sandbox holds one node")?;
        node.install_weir_as("weir")?;
        Ok(node)
    }

    /// A node whose agent is ready.
    pub fn start() -> Result<Self> {
        let node = Self::new()?;
        node.start_agent()?;
        Ok(node)
    }

    pub fn run_dir(&self) -> RunDir {
        RunDir(DEFAULT_RUN_DIR.into())
    }

    pub fn bpf_dir(&self) -> BpfDir {
        BpfDir(DEFAULT_BPF_DIR.into())
    }

    /// Searched for plugins before [`STOCK_PLUGINS`].
    pub fn plugin_dir(&self) -> PathBuf {
        sandbox::scratch("plugins")
    }

    pub fn cni_path(&self) -> String {
        format!("{}:{STOCK_PLUGINS}", self.plugin_dir().display())
    }

    pub fn install_weir_as(&self, name: &str) -> Result<()> {
        Ok(symlink(binary("weir"), self.plugin_dir().join(name))?)
    }

    /// Puts that release's plugin in the place of `weir`.
    pub fn install_plugin(&self, release: Release) -> Result<()> {
        let path = self.plugin_dir().join("weir");
        fs::remove_file(&path)?;
        Ok(symlink(release.binary("weir")?, path)?)
    }

    /// Installs a shell script as a plugin.
    pub fn install_script(&self, name: &str, script: &str) -> Result<()> {
        let path = self.plugin_dir().join(name);
        fs::write(&path, format!("#!/bin/sh\n{script}\n"))?;
        Ok(fs::set_permissions(path, Permissions::from_mode(0o755))?)
    }

    /// Another machine, routed through the node. The Nth has 198.19.N.2 and
    /// fd00:19:N::2 on its `eth0`, and the node has .1 and ::1 on `peerN`.
    pub fn peer(&self) -> Result<Ns> {
        let n = self.peers.fetch_add(1, Ordering::Relaxed);
        let (v4, v6) = (format!("198.19.{n}."), format!("fd00:19:{n}::"));
        let mut peer = Ns::new("peer")?;
        skip_duplicate_address_detection(&peer)?;
        self.ip_batch(&format!(
            "link add peer{n} up type veth peer name eth0 netns {}
             address add {v4}1/24 dev peer{n}
             address add {v6}1/64 dev peer{n} nodad",
            peer.name()
        ))?;
        peer.ip_batch(&format!(
            "link set eth0 up
             address add {v4}2/24 dev eth0
             address add {v6}2/64 dev eth0 nodad
             route add default via {v4}1
             route add default via {v6}1"
        ))?;
        peer.addresses = vec![format!("{v4}2").parse()?, format!("{v6}2").parse()?];
        Ok(peer)
    }

    /// Runs `weirctl` with `args`, split at spaces.
    pub fn weirctl(&self, args: &str) -> Result<String> {
        Command::new(binary("weirctl")).args(args.split_whitespace()).text()
    }

    pub fn weirctl_json(&self, args: &str) -> Result<serde_json::Value> {
        Ok(serde_json::from_str(&self.weirctl(&format!("{args} -o json"))?)?)
    }

    /// Asks the agent over its socket.
    pub fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        Ok(weir_api::client::call(&self.run_dir(), request, PATIENCE)?)
    }

    pub fn status(&self) -> Result<NodeStatus> {
        self.ask(Request::Status)
    }

    /// What the agent knows of the pod's interface.
    pub fn attachment(&self, pod: &Pod) -> Result<AttachmentStatus> {
        (self.ask::<Listing>(Request::List)?.attachments.into_iter())
            .find(|found| {
                found.container_id.as_str() == pod.container_id
                    && found.interface.as_str() == pod.interface
            })
            .with_context(|| format!("the agent does not list {}", pod.full_name()))
    }
}

impl Deref for Node {
    type Target = Ns;

    fn deref(&self) -> &Ns {
        &self.ns
    }
}

/// It would keep each new link silent for a second or two.
fn skip_duplicate_address_detection(ns: &Ns) -> Result<()> {
    ns.sysctl("ipv6/conf/default/accept_dad", "0")
}
