//! Everything that an attachment could leave behind, for comparing before and
//! after.

#![expect(unsafe_code, reason = "aya lists only maps whose key and value types are known")]

use std::{
    collections::BTreeSet,
    fs,
    os::fd::{AsFd, AsRawFd},
    path::Path,
    process::Command,
};

use anyhow::{Result, ensure};
use aya::maps::{MapData, MapType};
use serde_json::Value;
use weir_api::paths::DEFAULT_STATE_DIR;

use crate::{conflist::LEASES, node::Node, ns::Ns, process::CommandExt};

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
        for dir in [node.run_dir().records(), node.bpf_dir().all_links(), state_leases] {
            inventory.add_files(&dir, &|_| true)?;
        }
        let is_lease = |name: &str| name.parse::<std::net::IpAddr>().is_ok();
        inventory.add_files(Path::new(LEASES), &is_lease)?;
        inventory.add_map_entries(&node.bpf_dir().maps())?;
        Ok(inventory)
    }

    /// Map entries are the agent's alone, and outlast a DEL while it is away.
    pub fn without_maps(&self) -> Self {
        Self(self.0.iter().filter(|line| !line.starts_with("map ")).cloned().collect())
    }

    /// Fails with the differences, if there are any.
    pub fn same_as(&self, before: &Self) -> Result<()> {
        let lost = before.0.difference(&self.0).map(|line| format!("\n- {line}"));
        let left = self.0.difference(&before.0).map(|line| format!("\n+ {line}"));
        let changes: String = lost.chain(left).collect();
        ensure!(changes.is_empty(), "the node is not as it was:{changes}");
        Ok(())
    }

    fn add_network(&mut self, ns: &Ns) -> Result<()> {
        let queries = b"address show\nroute show table all\nrule show\n";
        let output = ns.enter(|| {
            Command::new("ip").args(["-json", "-details", "-batch", "-"]).feed(queries)
        })?;
        let tables = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Vec<Value>>();
        let tables = tables.collect::<Result<Vec<_>, _>>()?;
        ensure!(tables.len() == 3, "ip: {}", String::from_utf8_lossy(&output.stderr));

        let mut lines: Vec<_> = tables[0].iter().flat_map(describe_link).collect();
        // The kernel's own routes come and go with carriers, some time later.
        let routes = tables[1].iter().filter(|route| route["protocol"] != "kernel");
        lines.extend(routes.map(|it| pick("route", it, &["dst", "gateway", "dev", "table"])));
        lines.extend(tables[2].iter().map(|rule| format!("rule {rule}")));
        let qdiscs: Vec<Value> = serde_json::from_str(&ns.tc("-json qdisc show")?)?;
        let qdiscs = qdiscs.iter().filter(|qdisc| qdisc["handle"] != "0:");
        lines.extend(qdiscs.map(|qdisc| pick("qdisc", qdisc, &["kind", "dev"])));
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

fn pick(what: &str, object: &Value, keys: &[&str]) -> String {
    let known = keys.iter().filter_map(|key| Some(format!(" {key}={}", object.get(key)?)));
    known.fold(what.to_owned(), |line, pair| line + &pair)
}

fn describe_link(link: &Value) -> Vec<String> {
    let keys =
        ["ifname", "address", "mtu", "ifalias", "master", "promiscuity", "gso_max_segs", "xdp"];
    let flags = link["flags"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let flags: Vec<_> = flags.filter(|flag| ["UP", "NOARP", "ALLMULTI"].contains(flag)).collect();
    let addresses = link["addr_info"].as_array().into_iter().flatten();
    let addresses = addresses.filter(|address| address["scope"] == "global");
    let on_link = format!("address on {}", link["ifname"]);
    (addresses.map(|address| pick(&on_link, address, &["local", "prefixlen"])))
        .chain([format!("{} {flags:?}", pick("link", link, &keys))])
        .collect()
}
