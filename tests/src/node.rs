//! The sandbox as a Kubernetes node: its plugins, its agent and its neighbours.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    fs::{self, Permissions},
    ops::Deref,
    os::unix::fs::{PermissionsExt, symlink},
    path::PathBuf,
    process::{Command, ExitStatus},
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    sys::stat::Mode,
    unistd::{Pid, mkfifo},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use weir_api::{
    bond_status::{BondListing, BondStatus, Detection, LinkState},
    condition::Reason,
    paths::{BpfDir, DEFAULT_BPF_DIR, DEFAULT_RUN_DIR, RunDir},
    protocol::Request,
    status::{AttachmentStatus, Listing, NodeStatus},
};

use crate::{
    agent::{ADDRESS, Agent, START_TIMEOUT, config_path},
    cni::{CniError, PluginCall, network_config, plugin_config},
    conflist::Conflist,
    http,
    lan::Cable,
    metrics::Metrics,
    ns::Ns,
    peer::{Path, Peer},
    pod::Pod,
    process::{CommandExt, Daemon, binary},
    release::Release,
    sandbox,
    wait::{PATIENCE, eventually, eventually_within},
};

/// Where Debian and Ubuntu put the reference plugins.
pub const STOCK_PLUGINS: &str = "/usr/lib/cni";

/// Dereferences to the sandbox's own network namespace. Weir's folders and
/// port are the default ones, which the sandbox makes private.
#[derive(Debug)]
pub struct Node {
    ns: Ns,
    /// The numbers that no peer has.
    free_peers: Mutex<BTreeSet<u8>>,
    agent: Mutex<Option<Daemon>>,
}

impl Node {
    /// A node that forwards packets, with no agent yet.
    pub fn new() -> Result<Self> {
        let free_peers = Mutex::new((0..=u8::MAX).collect());
        let node = Self { ns: Ns::current("node")?, free_peers, agent: None.into() };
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
        Ok(self.distant_peer(Path::default())?.ns)
    }

    /// The same at the end of `path`: by netem, or else by a delay line in this process.
    pub fn distant_peer(&self, path: Path) -> Result<Peer> {
        self.seeded_peer(path, 0)
    }

    /// The same, with other jitter for each `seed`.
    pub fn seeded_peer(&self, path: Path, seed: u64) -> Result<Peer> {
        let number = self.free_peers().pop_first().context("a node has at most 256 peers")?;
        Peer::new(self, number, path, seed)
    }

    /// A later peer gets its number.
    pub fn remove_peer(&self, peer: Peer) -> Result<()> {
        self.ip(&format!("link delete peer{}", peer.number))?;
        self.free_peers().insert(peer.number);
        peer.remove()
    }

    fn free_peers(&self) -> MutexGuard<'_, BTreeSet<u8>> {
        self.free_peers.lock().unwrap_or_else(PoisonError::into_inner)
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

    /// Waits until the status has a condition with this reason, and `text` in its message.
    pub fn wait_for_condition(&self, reason: Reason, text: &str) -> Result<()> {
        eventually(&format!("{reason:?} says {text:?}"), || {
            let conditions = self.status()?.conditions;
            let is_there =
                conditions.iter().any(|it| it.reason == reason && it.message.contains(text));
            ensure!(is_there, "{conditions:?}");
            Ok(())
        })
    }

    /// Replaces the node config in one step. An agent reads it only if it
    /// started after the first call.
    pub fn write_config(&self, yaml: &str) -> Result<()> {
        let draft = sandbox::scratch("config.draft");
        fs::write(&draft, yaml)?;
        Ok(fs::rename(draft, config_path())?)
    }

    /// Starts the agent and waits until it is ready.
    pub fn start_agent(&self) -> Result<()> {
        self.start_agent_with(Agent::default())
    }

    pub fn start_agent_with(&self, agent: Agent) -> Result<()> {
        self.spawn_agent(agent)?;
        self.wait_until_ready()
    }

    /// Starts the agent and returns at once.
    pub fn spawn_agent(&self, mut agent: Agent) -> Result<()> {
        let mut slot = self.agent();
        ensure!(slot.is_none(), "the agent is already running");
        *slot = Some(Daemon::spawn("agent", &mut agent.0)?);
        Ok(())
    }

    /// The same, but `prepare` gets the process before the agent's first instruction.
    pub fn spawn_agent_paused<T>(
        &self,
        Agent(agent): Agent,
        prepare: impl FnOnce(Pid) -> Result<T>,
    ) -> Result<T> {
        let fifo = sandbox::scratch("agent-may-start");
        mkfifo(&fifo, Mode::S_IRWXU)?;
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"read -r _ <"$0" && exec "$@""#]).arg(&fifo);
        shell.arg(agent.get_program()).args(agent.get_args()).env_clear();
        shell.envs(agent.get_envs().filter_map(|(key, value)| Some((key, value?))));
        self.spawn_agent(Agent(shell))?;
        let prepared = prepare(self.agent_pid()?)?;
        fs::write(&fifo, "\n")?;
        fs::remove_file(fifo)?;
        Ok(prepared)
    }

    pub fn wait_until_ready(&self) -> Result<()> {
        let exited = eventually_within(START_TIMEOUT, "the agent is ready", || {
            match self.agent().as_mut().context("no agent was started")?.exited()? {
                None => http::get(ADDRESS, "/readyz")?.success().map(|_| None),
                exited => Ok(exited),
            }
        })?;
        if let Some(status) = exited {
            self.kill_agent();
            bail!("the agent ended before it was ready: {status}");
        }
        Ok(())
    }

    /// Sends SIGTERM and waits.
    pub fn stop_agent(&self) -> Result<ExitStatus> {
        self.agent().take().context("the agent is not running")?.stop()
    }

    /// Stops the agent, and removes what it has put in the kernel.
    pub fn uninstall(&self) -> Result<()> {
        self.uninstall_with("")
    }

    pub fn uninstall_with(&self, flags: &str) -> Result<()> {
        self.stop_agent()?;
        let folder = crate::sandbox::scratch("net.d");
        fs::create_dir(&folder)?;
        let args =
            format!("uninstall {flags} --cni-conf-dir {0} --cni-bin-dir {0}", folder.display());
        self.run(&binary("weir-agent").to_string_lossy(), &args).map(drop)
    }

    /// Sends SIGKILL and waits.
    pub fn kill_agent(&self) {
        self.agent().take();
    }

    pub fn agent_pid(&self) -> Result<Pid> {
        Ok(self.agent().as_ref().context("the agent is not running")?.pid())
    }

    /// All that this node's agents have printed.
    pub fn agent_log(&self) -> String {
        fs::read_to_string(Daemon::log_path("agent")).unwrap_or_default()
    }

    pub fn metrics(&self) -> Result<Metrics> {
        Metrics::parse(http::get(ADDRESS, "/metrics")?.success()?)
    }

    fn agent(&self) -> MutexGuard<'_, Option<Daemon>> {
        self.agent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A call of the plugin that `config` names, with `config` as it is on
    /// standard input, for the verbs that concern no pod.
    pub fn network_call(&self, verb: &str, config: &Value) -> PluginCall {
        let (kind, path) = (config["type"].as_str().unwrap_or("weir"), self.cni_path());
        let program = env::split_paths(&path).map(|dir| dir.join(kind)).find(|file| file.exists());
        PluginCall {
            program: program.unwrap_or_else(|| self.plugin_dir().join(kind)),
            env: BTreeMap::new(),
            stdin: config.to_string().into_bytes(),
        }
        .env("CNI_COMMAND", verb)
        .env("CNI_PATH", &path)
    }

    /// As [`Node::network_call`], with the pod in the environment.
    pub fn call(&self, verb: &str, config: &Value, pod: &Pod) -> PluginCall {
        let netns = if pod.path().exists() { pod.path() } else { PathBuf::new() };
        self.network_call(verb, config)
            .env("CNI_CONTAINERID", &pod.container_id)
            .env("CNI_NETNS", &netns.to_string_lossy())
            .env("CNI_IFNAME", &pod.interface)
            .env("CNI_ARGS", &pod.cni_args())
    }

    /// Runs ADD down the list, and notes the result and addresses in `pod`.
    pub fn add(&self, list: &Conflist, pod: &mut Pod) -> Result<Value, CniError> {
        let mut result = None;
        for plugin in &list.plugins {
            let config = plugin_config(list, plugin, pod, result.as_ref());
            result = Some(self.call("ADD", &config, pod).run()?);
        }
        pod.result.clone_from(&result);
        let result = result.unwrap_or_default();
        let ips = result["ips"].as_array().into_iter().flatten().map(|ip| &ip["address"]);
        pod.ns.addresses = (ips.chain([&result["ip4"]["ip"], &result["ip6"]["ip"]]))
            .filter_map(|cidr| cidr.as_str()?.split('/').next()?.parse().ok())
            .collect();
        Ok(result)
    }

    /// Returns once the hooks that may follow an ADD are there too. A container takes longer
    /// than that to start, but a test could open a connection that steering misses.
    pub fn add_and_check(&self, list: &Conflist, pod: &mut Pod) -> Result<(), CniError> {
        self.add(list, pod)?;
        self.check(list, pod)
    }

    pub fn check(&self, list: &Conflist, pod: &Pod) -> Result<(), CniError> {
        list.plugins.iter().try_for_each(|plugin| {
            let config = plugin_config(list, plugin, pod, pod.result.as_ref());
            self.call("CHECK", &config, pod).run().map(drop)
        })
    }

    /// Runs DEL up the list. Like a runtime's, a repeated DEL has no
    /// `prevResult`, and one after [`crate::ns::Ns::remove`] has no namespace.
    pub fn del(&self, list: &Conflist, pod: &mut Pod) -> Result<(), CniError> {
        for plugin in list.plugins.iter().rev() {
            let config = plugin_config(list, plugin, pod, pod.result.as_ref());
            self.call("DEL", &config, pod).run()?;
        }
        pod.result = None;
        Ok(())
    }

    /// Tells every plugin that only the `valid` attachments are left.
    pub fn gc(&self, list: &Conflist, valid: &[&Pod]) -> Result<(), CniError> {
        let valid: Vec<_> = (valid.iter())
            .map(|pod| json!({"containerID": pod.container_id, "ifname": pod.interface}))
            .collect();
        list.plugins.iter().try_for_each(|plugin| {
            let mut config = network_config(list, plugin);
            config["cni.dev/valid-attachments"] = json!(valid);
            self.network_call("GC", &config).run().map(drop)
        })
    }

    /// The bond or uplink that the pod's interface is on.
    pub fn bond(&self, pod: &Pod) -> Result<BondStatus> {
        let has_pod = |bond: &BondStatus| {
            (bond.attachments.iter())
                .any(|user| user.pod == pod.name && user.interface.as_str() == pod.interface)
        };
        (self.ask::<BondListing>(Request::Bonds)?.bonds.into_iter().find(has_pod))
            .with_context(|| format!("{} has no bond", pod.full_name()))
    }

    pub fn wait_until_active(&self, pod: &Pod, cable: &Cable) -> Result<BondStatus> {
        eventually(&format!("{} is active", cable.name), || {
            let bond = self.bond(pod)?;
            ensure!(bond.active.as_ref() == Some(&cable.name), "{bond:?}");
            Ok(bond)
        })
    }

    /// Returns once the pod's bond can fail over, and announce that, without the agent.
    pub fn wait_for_tracing(&self, pod: &Pod) -> Result<BondStatus> {
        let bond = eventually("the tracing programs run", || {
            let bond = self.bond(pod)?;
            ensure!(bond.detection.contains(&Detection::Tracing), "{}", self.agent_log());
            Ok(bond)
        })?;
        self.ask::<AttachmentStatus>(Request::Apply { id: self.attachment(pod)?.id })?;
        Ok(bond)
    }

    pub fn wait_for_link(&self, pod: &Pod, cable: &Cable, state: LinkState) -> Result<BondStatus> {
        eventually(&format!("{} is {state}", cable.name), || {
            let bond = self.bond(pod)?;
            ensure!(
                bond.links.iter().any(|it| it.name == cable.name && it.state == state),
                "{bond:?}"
            );
            Ok(bond)
        })
    }
}

impl Deref for Node {
    type Target = Ns;

    fn deref(&self) -> &Ns {
        &self.ns
    }
}

/// It would keep each new link silent for a second or two.
pub(crate) fn skip_duplicate_address_detection(ns: &Ns) -> Result<()> {
    ns.sysctl("ipv6/conf/default/accept_dad", "0")
}
