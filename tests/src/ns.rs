//! Network namespaces: the node's, pods' and peers'.

use std::{
    fs::{self, File},
    net::IpAddr,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
    thread,
};

use anyhow::{Context, Result, anyhow};
use nix::{
    mount::{MntFlags, umount2},
    sched::{CloneFlags, unshare},
};
use serde_json::Value;
use weir_net::netns::Netns;

use crate::{process::CommandExt, sandbox, traffic::Route};

/// A named network namespace. Only its mount keeps it alive, until
/// [`Ns::remove`] or the sandbox's end.
#[derive(Debug, Clone)]
pub struct Ns {
    name: String,
    /// Where traffic to this namespace is sent.
    pub addresses: Vec<IpAddr>,
    path: PathBuf,
}

impl Ns {
    /// An empty namespace with `lo` up. Its name is `label` and a number.
    pub fn new(label: &str) -> Result<Self> {
        let ns = Self::named(label)?;
        let create = || {
            unshare(CloneFlags::CLONE_NEWNET)?;
            ns.mount_current()
        };
        thread::scope(|scope| scope.spawn(create).join())
            .map_err(|_| anyhow!("creating a namespace panicked"))??;
        ns.ip("link set lo up")?;
        Ok(ns)
    }

    /// The calling thread's namespace.
    pub fn current(label: &str) -> Result<Self> {
        let ns = Self::named(label)?;
        ns.mount_current()?;
        Ok(ns)
    }

    fn named(label: &str) -> Result<Self> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        sandbox::require()?;
        let name = format!("{label}{}", NEXT.fetch_add(1, Ordering::Relaxed));
        Ok(Self { path: Path::new("/run/netns").join(&name), name, addresses: Vec::new() })
    }

    fn mount_current(&self) -> Result<()> {
        File::create(self.path())?;
        sandbox::bind("/proc/thread-self/ns/net", self.path())
    }

    /// As `ip link set … netns NAME` takes it.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn path(&self) -> PathBuf {
        self.path.clone()
    }

    /// Moves its mount to where the agent does not look, since a real guest has none.
    pub fn hide(&mut self) -> Result<()> {
        let hidden = sandbox::scratch(&self.name);
        File::create(&hidden)?;
        sandbox::bind(&self.path, &hidden)?;
        self.remove()?;
        self.path = hidden;
        Ok(())
    }

    pub fn open(&self) -> Result<Netns> {
        Ok(Netns::open(&self.path())?)
    }

    /// Unmounts the namespace, as a runtime does when a pod ends.
    pub fn remove(&self) -> Result<()> {
        umount2(&self.path(), MntFlags::MNT_DETACH)?;
        Ok(fs::remove_file(self.path())?)
    }

    /// Runs `work` on this thread inside the namespace. Sockets, threads and
    /// processes that it makes stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.open()?.run(work)?
    }

    /// Runs a program with `args`, split at spaces, and returns what it printed.
    pub fn run(&self, program: &str, args: &str) -> Result<String> {
        self.enter(|| Command::new(program).args(args.split_whitespace()).text())
    }

    pub fn sh(&self, script: &str) -> Result<String> {
        self.enter(|| Command::new("sh").args(["-ec", script]).text())
    }

    pub fn ip(&self, args: &str) -> Result<String> {
        self.run("ip", args)
    }

    /// Runs one `ip` command a line, in one process.
    pub fn ip_batch(&self, lines: &str) -> Result<()> {
        self.batch("ip", lines)
    }

    pub fn tc_batch(&self, lines: &str) -> Result<()> {
        self.batch("tc", lines)
    }

    fn batch(&self, program: &str, lines: &str) -> Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, format!("{lines}\n"))?;
        self.run(program, &format!("-batch {}", file.path().display()))
            .context(lines.to_owned())?;
        Ok(())
    }

    pub fn ip_json(&self, args: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.ip(&format!("-json -details {args}"))?)?)
    }

    pub fn tc(&self, args: &str) -> Result<String> {
        self.run("tc", args)
    }

    /// Whether `link`, or else any link here, has a qdisc with Weir's handle.
    pub fn has_pacer(&self, link: Option<&str>) -> Result<bool> {
        let only = link.map(|link| format!("dev {link}")).unwrap_or_default();
        Ok(self.tc(&format!("qdisc show {only}"))?.contains("5745:"))
    }

    pub fn nft(&self, rules: &str) -> Result<String> {
        self.enter(|| Command::new("nft").arg(rules).text())
    }

    /// Sets a key under `net.`, such as `ipv4/tcp_ecn`.
    pub fn sysctl(&self, key: &str, value: &str) -> Result<()> {
        let path = Path::new("/proc/sys/net").join(key);
        self.enter(|| fs::write(&path, value).with_context(|| format!("set {key} to {value}")))
    }

    /// Turns ECN on or off, and keeps a connection from starting with what an
    /// earlier one learnt of the path.
    pub fn prepare_tcp(&self, ecn: bool) -> Result<()> {
        self.sysctl("ipv4/tcp_ecn", if ecn { "1" } else { "0" })?;
        self.sysctl("ipv4/tcp_no_metrics_save", "1")
    }

    pub fn link_names(&self) -> Result<Vec<String>> {
        let links = self.ip_json("link")?;
        let names = links.as_array().into_iter().flatten().map(|link| link["ifname"].as_str());
        Ok(names.flatten().map(str::to_owned).collect())
    }

    /// # Panics
    /// If the namespace has no IPv4 address.
    pub fn v4(&self) -> IpAddr {
        *self.addresses.iter().find(|address| address.is_ipv4()).expect("an IPv4 address")
    }

    /// # Panics
    /// If the namespace has no IPv6 address.
    pub fn v6(&self) -> IpAddr {
        *self.addresses.iter().find(|address| address.is_ipv6()).expect("an IPv6 address")
    }

    /// The way from here to `other`, over IPv4.
    pub fn to<'a>(&'a self, other: &'a Ns) -> Route<'a> {
        self.to_address(other, other.v4())
    }

    pub fn to_v6<'a>(&'a self, other: &'a Ns) -> Route<'a> {
        self.to_address(other, other.v6())
    }

    pub fn to_address<'a>(&'a self, other: &'a Ns, address: IpAddr) -> Route<'a> {
        Route { from: self, to: other, address }
    }
}
