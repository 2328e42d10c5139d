//! What a case needs of the machine, found out by trying it.

use std::{net::Ipv4Addr, path::Path};

use anyhow::{Context, Result, bail};
use aya::programs::{SchedClassifier, TcAttachType};
use socket2::Domain;

use crate::{
    bpf::load_fentry, lan::hub, node::STOCK_PLUGINS, ns::Ns, process::which, release::Release,
    traffic::Dialect,
};

const KUBERNETES: [&str; 8] = [
    "etcd",
    "helm",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-proxy",
    "kube-scheduler",
    "kubectl",
    "kubelet",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Fq,
    Netem,
    Cake,
    Tcx,
    Bonding,
    /// The 802.1Q driver.
    Vlan,
    Ipvlan,
    Netkit,
    WireGuard,
    Tcp(Dialect),
    /// Tracing programs.
    Fentry,
    /// The virtio-net NICs of [`crate::lan::Lan::hub_cables`].
    Hubs,
    /// The programs of [`Release::Previous`].
    PreviousRelease,
    /// A program on `PATH`.
    Tool(&'static str),
    /// One of the reference CNI plugins.
    Plugin(&'static str),
    Podman,
    Systemd,
    /// The programs of a [`crate::cluster::Cluster`], and Helm.
    Kubernetes,
}

impl Need {
    /// What to install, unless it is the kernel or the checkout that must meet the need.
    pub fn tool(self) -> Option<&'static str> {
        match self {
            Self::Tool(name) | Self::Plugin(name) => Some(name),
            Self::Podman => Some("podman"),
            Self::Systemd => Some("systemd"),
            Self::Kubernetes => Some("Kubernetes"),
            _ => None,
        }
    }

    /// The error says what is missing. It must run in a sandbox.
    pub fn probe(self) -> Result<()> {
        let qdisc = |kind| {
            let added = Ns::new("probe")?.tc(&format!("qdisc add dev lo root {kind}"));
            added.map(drop).with_context(|| format!("the kernel has no {kind} qdisc"))
        };
        let link = |driver, commands| {
            (Ns::new("probe")?.ip_batch(commands))
                .with_context(|| format!("the kernel has no {driver} driver"))
        };
        match self {
            Self::Fq => qdisc("fq"),
            Self::Netem => qdisc("netem"),
            Self::Cake => qdisc("cake"),
            Self::Bonding => link("bonding", "link add b0 type bond"),
            Self::Ipvlan => {
                link("ipvlan", "link add v0 type veth\nlink add v1 link v0 type ipvlan")
            }
            Self::Netkit => link("netkit", "link add n0 type netkit"),
            Self::WireGuard => link("WireGuard", "link add w0 type wireguard"),
            Self::Tcp(dialect) => (dialect.socket(Domain::IPV4, Ipv4Addr::LOCALHOST).map(drop))
                .with_context(|| format!("the kernel has no {dialect:?} TCP")),
            Self::Vlan => {
                link("802.1Q", "link add v0 type veth\nlink add v1 link v0 type vlan id 2")
            }
            Self::Tcx => (SchedClassifier::query_tcx("lo", TcAttachType::Ingress).map(drop))
                .context("the kernel has no tcx"),
            Self::Fentry => load_fentry().context("the kernel refuses tracing programs"),
            Self::PreviousRelease => Release::Previous.binary("weir").map(drop),
            Self::Hubs => hub::probe(),
            Self::Podman => crate::podman::probe(),
            Self::Systemd => crate::unpacked::dir("systemd").map(drop),
            Self::Kubernetes => KUBERNETES.into_iter().try_for_each(|it| Self::Tool(it).probe()),
            Self::Tool(name) if which(name).is_some() => Ok(()),
            Self::Plugin(name) if Path::new(STOCK_PLUGINS).join(name).exists() => Ok(()),
            Self::Tool(name) | Self::Plugin(name) => bail!("{name} is not installed"),
        }
    }
}
