//! Everything that an attachment could leave behind, for comparing before and
//! after.

#![expect(unsafe_code, reason = "aya lists only maps whose key and value types are known")]

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::fd::{AsFd, AsRawFd},
    path::Path,
};

use anyhow::{Result, ensure};
use aya::maps::{MapData, MapType};
use rtnetlink::packet_route::RouteNetlinkMessage;
use weir_api::paths::DEFAULT_STATE_DIR;
use weir_net::netlink::{self, Body};
use weir_wiring::link_record::LinkRecords;

use crate::{conflist::LEASES, node::Node, ns::Ns};

/// Netlink attributes, and what to call them.
type Attributes = &'static [(u16, &'static str)];

const LINK: Attributes = &[
    (libc::IFLA_ADDRESS, "mac"),
    (libc::IFLA_MTU, "mtu"),
    (libc::IFLA_IFALIAS, "alias"),
    (libc::IFLA_MASTER, "master"),
    (libc::IFLA_PROMISCUITY, "promiscuity"),
    (libc::IFLA_GSO_MAX_SEGS, "gso_max_segs"),
    (libc::IFLA_XDP, "xdp"),
];
const ROUTE: Attributes = &[
    (libc::RTA_DST, "to"),
    (libc::RTA_GATEWAY, "via"),
    (libc::RTA_OIF, "link"),
    (libc::RTA_TABLE, "table"),
];
const RULE: Attributes = &[(2, "from"), (6, "priority"), (15, "table")];

/// One line for each link, address, route, rule, qdisc, lease, record, pin and
/// map entry.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Inventory(BTreeSet<String>);

impl Inventory {
    pub fn take(node: &Node, pods: &[&Ns]) -> Result<Self> {
        let mut inventory = Self::default();
        for ns in [&**node].iter().chain(pods) {
            inventory.add_network(ns)?;
        }
        let state_leases = Path::new(DEFAULT_STATE_DIR).join("leases");
        for dir in [
            node.run_dir().records(),
            LinkRecords::of(&node.run_dir()).0,
            node.bpf_dir().all_links(),
            state_leases,
        ] {
            inventory.add_files(&dir, &|_| true)?;
        }
        let is_lease = |name: &str| name.parse::<std::net::IpAddr>().is_ok();
        inventory.add_files(Path::new(LEASES), &is_lease)?;
        inventory.add_map_entries(&node.bpf_dir().maps())?;
        Ok(inventory)
    }

    /// Map entries are the agent's alone, and outlast a DEL while it is away.
    pub fn without_maps(&self) -> Self {
        self.with_maps(&[])
    }

    /// Without the entries of any other map.
    pub fn with_maps(&self, names: &[String]) -> Self {
        let is_named =
            |line: &str| names.iter().any(|name| line.starts_with(&format!("map {name:?}:")));
        Self(
            self.0
                .iter()
                .filter(|line| !line.starts_with("map ") || is_named(line))
                .cloned()
                .collect(),
        )
    }

    /// Without the files in `dir`.
    pub fn without(&self, dir: &Path) -> Self {
        Self(self.0.iter().filter(|line| !Path::new(line).starts_with(dir)).cloned().collect())
    }

    /// Fails with the differences, if there are any.
    pub fn same_as(&self, before: &Self) -> Result<()> {
        let lost = before.0.difference(&self.0).map(|line| format!("\n- {line}"));
        let left = self.0.difference(&before.0).map(|line| format!("\n+ {line}"));
        let changes: String = lost.chain(left).collect();
        ensure!(changes.is_empty(), "the node is not as it was:{changes}");
        Ok(())
    }

    /// By netlink, since starting `ip` takes a virtual machine most of a second.
    fn add_network(&mut self, ns: &Ns) -> Result<()> {
        let netlink = ns.open()?.netlink()?;
        let names: BTreeMap<_, _> =
            weir_net::link::list(&netlink)?.into_iter().map(|it| (it.index.0, it.name)).collect();
        let name = |index| names.get(&index).map_or("", String::as_str);
        let dump = |message| netlink.dump("take an inventory", message);
        let mut lines = Vec::new();

        for link in dump(RouteNetlinkMessage::GetLink(Default::default()))? {
            let flags = libc::IFF_UP | libc::IFF_NOARP | libc::IFF_ALLMULTI;
            let (name, flags) = (name(link.field(4)), link.field(8) & flags as u32);
            lines.push(format!("link {name} flags={flags:#x}{}", pick(&link, 16, LINK)));
        }
        for address in
            weir_net::address::list(&netlink)?.iter().filter(|address| address.configured)
        {
            lines.push(format!("address {} on {}", address.net, name(address.link.0)));
        }
        for route in dump(RouteNetlinkMessage::GetRoute(Default::default()))? {
            // The kernel's own routes come and go with carriers, some time later.
            if route.bytes()[5] != libc::RTPROT_KERNEL {
                lines.push(format!("route /{}{}", route.bytes()[1], pick(&route, 12, ROUTE)));
            }
        }
        for rule in dump(RouteNetlinkMessage::GetRule(Default::default()))? {
            lines.push(format!("rule family={}{}", rule.bytes()[0], pick(&rule, 12, RULE)));
        }
        for qdisc in dump(RouteNetlinkMessage::GetQueueDiscipline(Default::default()))? {
            // Those without a handle are the kernel's defaults.
            if qdisc.field(8) != 0 {
                let kind = qdisc.attributes(20).find(|(kind, _)| *kind == libc::TCA_KIND);
                let kind = kind.map(|(_, value)| netlink::text(value));
                lines.push(format!("qdisc {kind:?} on {}", name(qdisc.field(4))));
            }
        }
        self.0.extend(lines.iter().map(|line| format!("{}: {line}", ns.name())));
        Ok(())
    }

    /// Arrays always have all their entries, and caches may keep old ones.
    fn add_map_entries(&mut self, dir: &Path) -> Result<()> {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            let Ok(map) = MapData::from_pin(entry.path()) else { continue };
            let info = map.info()?;
            if matches!(info.map_type()?, MapType::Hash | MapType::PerCpuHash | MapType::LpmTrie) {
                let keys = keys(&map, info.key_size() as usize);
                self.0.extend(keys.map(|key| format!("map {:?}: {key:02x?}", entry.file_name())));
            }
        }
        Ok(())
    }

    fn add_files(&mut self, dir: &Path, wanted: &dyn Fn(&str) -> bool) -> Result<()> {
        for entry in fs::read_dir(dir).into_iter().flatten() {
            let entry = entry?;
            if wanted(&entry.file_name().to_string_lossy()) {
                self.0.insert(entry.path().display().to_string());
            }
            self.add_files(&entry.path(), wanted)?;
        }
        Ok(())
    }
}

fn keys(map: &MapData, key_size: usize) -> impl Iterator<Item = Vec<u8>> {
    const BPF_MAP_GET_NEXT_KEY: libc::c_int = 4;
    let fd = map.fd().as_fd().as_raw_fd() as u64;
    let after = move |key: Option<&Vec<u8>>| {
        let mut next = vec![0u8; key_size];
        let attr = [fd, key.map_or(0, |key| key.as_ptr() as u64), next.as_mut_ptr() as u64];
        // SAFETY: both buffers have the map's key size, and outlive the call.
        let status = unsafe {
            libc::syscall(libc::SYS_bpf, BPF_MAP_GET_NEXT_KEY, attr.as_ptr(), size_of_val(&attr))
        };
        (status == 0).then_some(next)
    };
    std::iter::successors(after(None), move |key| after(Some(key)))
}

fn pick(body: &Body, header_len: usize, wanted: Attributes) -> String {
    let describe = |(kind, value): (u16, &[u8])| {
        let (_, name) = wanted.iter().find(|(wanted, _)| *wanted == kind)?;
        Some(format!(" {name}={value:02x?}"))
    };
    body.attributes(header_len).filter_map(describe).collect()
}
