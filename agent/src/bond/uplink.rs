//! The node's shared uplinks: taking their links, following them as they come
//! and go, and giving them back.

mod membership;
pub mod resolve;
pub mod restore;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use weir_api::{
    names::{AttachmentId, UplinkName},
    rate::Rate,
    record::NetnsCookie,
};
use weir_bpf::{Datapath, MmapArrays};
use weir_dataplane::bond::{MAX_UPLINKS, MemberIndex};
use weir_net::{
    changes::Changes,
    link::{self, IfIndex, Link},
    netlink::Netlink,
    packet_socket::PacketSocket,
    watch::LinkWatcher,
};
use weir_policy::uplinks::{UplinkSpec, UplinkSpecs};
use weir_wiring::endpoint::Host;

use self::restore::restore_links;
use super::{
    drains::{BondName, Drains},
    failover::{
        Failover,
        commands::{MonitorCommand, MonitorHandle},
    },
    frames::vlan_tag,
    members::{self, MemberAttacher, member_links},
    spec::BondSpec,
};
use crate::status::{bonds::BondStatusStore, counters::RepairKind};

/// How often the links' hooks are checked when nothing is known to have changed.
const RESYNC_INTERVAL: Duration = Duration::from_secs(2);

/// The host's sockets, which are open only while there are uplinks.
struct Sockets {
    watcher: Arc<LinkWatcher>,
    packets: Arc<PacketSocket>,
    cookie: NetnsCookie,
}

pub struct Uplinks {
    arrays: MmapArrays,
    status: Arc<BondStatusStore>,
    sockets: Option<Sockets>,
    /// The host's links as of the last event.
    links: Vec<Link>,
    running: BTreeMap<UplinkName, BondSpec>,
    failures: BTreeMap<UplinkName, String>,
    /// What the last pass aimed for, and when the next is due.
    last: Option<(UplinkSpecs, Instant)>,
}

fn key_of(name: &UplinkName) -> Result<AttachmentId> {
    Ok(AttachmentId::new(&name.as_str().parse()?, &"<uplink>".parse()?))
}

impl Uplinks {
    pub fn new(arrays: MmapArrays, status: Arc<BondStatusStore>) -> Self {
        let (running, failures) = Default::default();
        Self { arrays, status, sockets: None, links: Vec::new(), running, failures, last: None }
    }

    pub fn spec(&self, name: &UplinkName) -> Result<&BondSpec> {
        self.running.get(name).ok_or_else(|| match self.failures.get(name) {
            Some(failure) => anyhow!("{failure}"),
            None => anyhow!("the node config has no uplink \"{name}\""),
        })
    }

    pub fn specs(&self) -> impl Iterator<Item = (&UplinkName, &BondSpec)> {
        self.running.iter()
    }

    /// Each running uplink's links, and the speed of those in use together.
    pub fn links(&self) -> impl Iterator<Item = (&UplinkName, Vec<IfIndex>, Option<Rate>)> {
        self.running.iter().map(|(name, spec)| {
            let bond = self.arrays.bond(spec.id);
            // With every link down there is no speed to follow.
            let counted =
                bond.in_use().or(spec.present().take(1).map(|(index, _)| index).collect());
            let members = spec.present().filter(|(index, _)| counted.has(*index));
            let speeds = members.map(|(_, member)| Some(member.speed?.rate()?.bits_per_second()));
            let speed = speeds.sum::<Option<u64>>().and_then(Rate::new);
            (name, member_links(bond).into_iter().flatten().collect(), speed)
        })
    }

    /// The largest MTU that all the uplink's links carry. It is an error if
    /// none of them is on this node.
    pub fn mtu(&self, name: &UplinkName, host: &Netlink) -> Result<u32> {
        let (spec, mut mtus) = (self.spec(name)?, Vec::new());
        for index in member_links(self.arrays.bond(spec.id)).into_iter().flatten() {
            mtus.extend(link::by_index(host, index)?.map(|link| link.mtu));
        }
        mtus.into_iter().min().with_context(|| {
            format!("the uplink \"{name}\" has no link on this node: {}", spec.problems.join("; "))
        })
    }

    /// Brings the next pass forward if something has touched an uplink's links or `hooks`.
    pub fn note_drift(&mut self, changes: &Changes, hooks: &BTreeSet<AttachmentId>) {
        let is_affected = self.arrays.uplinks().any(|(id, key)| {
            let mut links = member_links(self.arrays.bond(id)).into_iter().flatten();
            hooks.contains(&key) || links.any(|link| changes.host_links.contains(&link))
        });
        if is_affected && let Some((_, due)) = &mut self.last {
            *due = Instant::now();
        }
    }

    /// Makes the kernel match `desired`, if anything may have changed, and
    /// returns what it had to repair.
    pub fn sync(
        &mut self,
        datapath: &mut Datapath,
        failover: &mut Failover,
        host: &Host,
        desired: UplinkSpecs,
        drains: &Drains,
    ) -> Result<Vec<RepairKind>> {
        let is_stale = failover.monitor.host_changed.load(SeqCst) && !desired.is_empty();
        let due = self.last.as_ref().filter(|(last, _)| *last == desired).map(|(_, due)| *due);
        if due.is_some_and(|due| Instant::now() < due) && !is_stale {
            return Ok(Vec::new());
        }
        self.remove_unwanted(datapath, &failover.monitor, host, &desired)?;
        self.watch_host(&failover.monitor, host, !desired.is_empty())?;
        let has_overflowed = self.sockets.as_ref().is_some_and(|it| it.watcher.take_overflow());
        let mut created = Vec::new();
        self.failures.clear();
        for (name, uplink) in &desired {
            match self.apply(datapath, failover, host, (name, uplink), drains, has_overflowed) {
                Ok(more) => created.extend(more),
                Err(error) => {
                    drop(self.failures.insert(name.clone(), format!("uplink {name}: {error:#}")))
                }
            }
        }
        self.status.set_problems(self.failures.values().cloned().collect());
        self.last = Some((desired, Instant::now() + RESYNC_INTERVAL));
        // What a change of the config calls for is no repair.
        Ok(if due.is_some() { created } else { Vec::new() })
    }

    /// Opens or closes the host's sockets, and lists its links if they have changed.
    fn watch_host(&mut self, monitor: &MonitorHandle, host: &Host, is_needed: bool) -> Result<()> {
        let is_opening = is_needed && self.sockets.is_none();
        if is_opening {
            let watcher = Arc::new(LinkWatcher::of_links(&host.netns)?);
            let (packets, cookie) =
                (Arc::new(PacketSocket::open(&host.netns)?), host.netns.cookie()?);
            monitor.call(|reply| MonitorCommand::WatchHost(Some(watcher.clone()), reply))??;
            self.sockets = Some(Sockets { watcher, packets, cookie });
        } else if !is_needed && self.sockets.take().is_some() {
            monitor.call(|reply| MonitorCommand::WatchHost(None, reply))??;
        }
        if is_needed && (monitor.host_changed.swap(false, SeqCst) || is_opening) {
            self.links = link::list(&host.netlink)
                .inspect_err(|_| monitor.host_changed.store(true, SeqCst))?;
        }
        Ok(())
    }

    fn remove_unwanted(
        &mut self,
        datapath: &mut Datapath,
        monitor: &MonitorHandle,
        host: &Host,
        desired: &UplinkSpecs,
    ) -> Result<()> {
        let wanted = desired.keys().map(key_of).collect::<Result<BTreeSet<_>>>()?;
        for (id, key) in self.arrays.uplinks() {
            // A pod whose record is damaged still needs its uplink.
            if wanted.contains(&key) || datapath.bonds.has_ports(id) {
                continue;
            }
            monitor.call(|reply| MonitorCommand::Remove(id, reply))?;
            self.status.withdraw(id);
            self.running.retain(|_, spec| spec.id != id);
            restore_links(&host.netlink, self.arrays.bond(id))?;
            datapath.free(key)?;
            datapath.bonds.free_bond(id)?;
        }
        Ok(())
    }

    fn apply(
        &mut self,
        datapath: &mut Datapath,
        failover: &mut Failover,
        host: &Host,
        (name, desired): (&UplinkName, &UplinkSpec),
        drains: &Drains,
        has_overflowed: bool,
    ) -> Result<Vec<RepairKind>> {
        let key = key_of(name)?;
        let id = (self.arrays.claim_uplink(key))
            .with_context(|| format!("a node holds at most {MAX_UPLINKS} uplinks"))?;
        let sockets = self.sockets.as_ref().context("the host is not watched")?;
        let last = self.running.get(name);
        let options = desired.options.as_ref().or(last.map(|last| &last.options));
        let mut spec =
            BondSpec::new(id, options.cloned().unwrap_or_default(), sockets.packets.clone());
        spec.probe_tag = vlan_tag(desired.probe_vlan);
        // The monitor empties the member whose link leaves, but its pins stay.
        let mut before = member_links(self.arrays.bond(id));
        for (index, member) in last.into_iter().flat_map(BondSpec::present) {
            before[index.get()].get_or_insert(member.link.index);
        }
        let mut attacher = MemberAttacher::new(datapath, &spec, key, &host.netns, &host.netlink);
        membership::add_members(&mut attacher, &self.links, &mut spec, desired, last);
        let MemberAttacher { created, problems, .. } = attacher;
        spec.problems = problems;
        spec.drained = drains.mask(BondName::Uplink(name), &spec);
        spec.max_mtu =
            if desired.options.is_some() { desired.mtu } else { last.and_then(|it| it.max_mtu) };
        let mut snapshot = spec.snapshot();
        snapshot.status.uplink = Some(name.clone());
        self.status.publish(id, snapshot);

        let added = failover.run_bond(datapath, &spec, sockets.cookie)?;
        self.running.insert(name.clone(), spec.clone());
        members::catch_up(&sockets.watcher, &spec, &added, has_overflowed)?;
        for index in MemberIndex::all() {
            if let (Some(link), None) = (before[index.get()], spec.member(index)) {
                membership::remove_member(
                    &MemberAttacher::new(datapath, &spec, key, &host.netns, &host.netlink),
                    index,
                    link,
                );
            }
        }
        Ok(created)
    }
}
