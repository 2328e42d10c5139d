//! What a case needs of the machine, found out by trying it.

#![expect(unsafe_code, reason = "aya cannot load a program without an object file")]

use std::path::Path;

use anyhow::{Context, Result, bail};
use aya::programs::{SchedClassifier, TcAttachType};
use nix::errno::Errno;

use crate::{node::STOCK_PLUGINS, ns::Ns, process::which};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Fq,
    Netem,
    Cake,
    Tcx,
    Bonding,
    /// The 802.1Q driver.
    Vlan,
    /// Tracing programs.
    Fentry,
    /// A program on `PATH`.
    Tool(&'static str),
    /// One of the reference CNI plugins.
    Plugin(&'static str),
}

impl Need {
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
            Self::Vlan => {
                link("802.1Q", "link add v0 type veth\nlink add v1 link v0 type vlan id 2")
            }
            Self::Tcx => (SchedClassifier::query_tcx("lo", TcAttachType::Ingress).map(drop))
                .context("the kernel has no tcx"),
            Self::Fentry => load_fentry().context("the kernel refuses tracing programs"),
            Self::Tool(name) if which(name).is_some() => Ok(()),
            Self::Plugin(name) if Path::new(STOCK_PLUGINS).join(name).exists() => Ok(()),
            Self::Tool(name) | Self::Plugin(name) => bail!("{name} is not installed"),
        }
    }
}

/// Loads, and does not attach, an empty program for `netif_carrier_off`.
fn load_fentry() -> Result<()> {
    const BPF_PROG_LOAD: libc::c_int = 5;
    const BPF_PROG_TYPE_TRACING: u64 = 26;
    const BPF_TRACE_FENTRY: u64 = 24;

    let btf = aya_obj::btf::Btf::from_sys_fs()?;
    let function = btf.id_by_type_name_kind("netif_carrier_off", aya_obj::btf::BtfKind::Func)?;
    // r0 = 0; exit
    let program = [0xb7u64, 0x95];
    // `union bpf_attr`, with each pair of 32-bit fields as one little-endian word.
    let mut attr = [0u64; 14];
    attr[0] = BPF_PROG_TYPE_TRACING | (program.len() as u64) << 32;
    attr[1] = program.as_ptr() as u64;
    attr[2] = c"Dual MIT/GPL".as_ptr() as u64;
    attr[8] = BPF_TRACE_FENTRY << 32;
    attr[13] = u64::from(function) << 32;
    // SAFETY: the kernel only reads `attr` and what it points to, which outlive
    // the call.
    let fd = Errno::result(unsafe {
        libc::syscall(libc::SYS_bpf, BPF_PROG_LOAD, attr.as_ptr(), size_of_val(&attr))
    })?;
    Ok(nix::unistd::close(fd as libc::c_int)?)
}
