//! The controller's [`Backend`] on a real node.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use tracing::{debug, warn};
use weir_api::{
    bond::BondRecord,
    bond_status::BondStatus,
    condition::{Condition, Reason},
    names::{AttachmentId, UplinkName},
    paths::RunDir,
    peer_groups::PeerGroups,
    protocol::Refusal,
    rate::Direction,
    record::{Kind, NetnsCookie, Record},
    status::Pacer,
};
use weir_bpf::{CounterMaps, Datapath, METERS_KEY, PeerGroupMaps, pins::BypassSwitch};
use weir_dataplane::{
    bond::{BondId, MemberIndex},
    maps::{Flags, Hook, Owner, Slot},
    sharing::PoolKind,
};
use weir_net::{
    link::{self, IfIndex},
    netns::Netns,
    nsid::NetnsId,
    peer::HostEnd,
};
use weir_policy::{sharing::SharedLinks, uplinks::UplinkSpecs};
use weir_wiring::{
    endpoint::{Endpoint, Host},
    link_record::{LinkRecord, LinkRecords},
    presence::{self, Presence},
    teardown,
};

use super::backend::{Backend, Job};
use crate::{
    attachment::{
        apply::{Applied, Applier, Stage},
        drift::Drift,
        escapes::{Escapes, Subject},
        search::{Candidate, Search},
        siblings,
        takeover::Takeover,
    },
    bond::{
        self,
        manager::{BondManager, DrainChange, PortJob},
    },
    dirs::Dirs,
    sharing::{
        LinkSpecs, UplinkLinks,
        htb_rates::{HtbRates, Target},
        pools::{Joined, LinkSync, Member, Pools},
    },
    status::{
        counters::RepairKind,
        link_counters::{LinkCounters, PodLinks},
        store::StatusStore,
    },
};

/// The hooks that DEL need not wait for. Those of a bond's members are not among
/// them, since the members go on to other uses.
const RETIRED_HOOKS: [Hook; 6] =
    [Hook::PodOut, Hook::HostIn, Hook::HostOut, Hook::PodIn, Hook::PodQueue, Hook::PortOut];

pub struct Node {
    datapath: Datapath,
    bypass: BypassSwitch,
    host: Arc<Host>,
    bonds: BondManager,
    pools: Pools,
    htb_rates: HtbRates,
    peer_group_maps: PeerGroupMaps,
    /// What those hold, once this agent has written them.
    peer_groups: Option<PeerGroups>,
    takeover: Takeover,
    run_dir: RunDir,
    netns_dirs: Vec<PathBuf>,
    link_records: LinkRecords,
    counters: CounterMaps,
    link_counters: Arc<LinkCounters>,
    escapes: BTreeMap<AttachmentId, Escapes>,
    /// Each attachment's namespace and host ends, as netlink's events name them.
    places: BTreeMap<AttachmentId, (NetnsId, Vec<IfIndex>)>,
}

impl Node {
    pub fn new(
        datapath: Datapath,
        bonds: BondManager,
        htb_rates: HtbRates,
        status: &Arc<StatusStore>,
        dirs: &Dirs,
    ) -> Result<Self> {
        Ok(Self {
            bypass: BypassSwitch::open(&dirs.bpf())?,
            host: Arc::new(Host::open()?),
            peer_group_maps: PeerGroupMaps::open(&dirs.bpf())?,
            peer_groups: None,
            takeover: Takeover::load(&dirs.run()),
            link_records: LinkRecords::of(&dirs.run()),
            run_dir: dirs.run(),
            netns_dirs: dirs.netns_dirs.clone(),
            counters: CounterMaps::open(&dirs.bpf())?,
            link_counters: status.link_counters.clone(),
            pools: Pools::open(&dirs.bpf(), &datapath, status.clone())?,
            htb_rates,
            escapes: BTreeMap::new(),
            places: BTreeMap::new(),
            datapath,
            bonds,
        })
    }

    /// The slot's owner, if the slot has been given to this very record.
    fn owner(&self, record: &Record) -> Option<Owner> {
        let owner = self.datapath.maps.owner(self.datapath.maps.slot(record.id())?)?;
        (owner.created_micros == record.created_micros).then_some(owner)
    }

    /// The index of the pod's interface, where it is known.
    fn index(&self, record: &Record) -> Option<IfIndex> {
        match self.owner(record) {
            Some(owner) => Some(IfIndex(owner.ifindex)),
            None => self.link_records.load_for(record)?.interface,
        }
    }

    /// The link record, which is made here for a pod that release 0.1.0 added.
    fn link_record(&self, record: &Record, endpoint: &Endpoint<'_>) -> Result<LinkRecord> {
        if let Some(links) = self.link_records.load_for(record) {
            return Ok(links);
        }
        let mut links = LinkRecord::new(record, &endpoint.netns)?;
        links.interface = Some(endpoint.link.index);
        links.members = self.link_records.claims_for(record);
        if !links.members.is_empty() {
            let (in_pod, slot) = (link::list(&endpoint.netlink)?, self.slot(record.id()));
            let bond = slot.map(|slot| self.datapath.bonds.arrays.bond(BondId::own(slot)));
            for (index, claim) in MemberIndex::all().zip(&mut links.members) {
                let known = bond.map_or(0, |bond| bond.member(index).ifindex.get());
                claim.resolve(record.id(), &in_pod, IfIndex(known as u32));
            }
        }
        // A full run dir must not keep the agent from the pods that it has.
        self.link_records.save(record.id(), &links).unwrap_or_else(|error| debug!("{error}"));
        Ok(links)
    }

    /// A pod can move its interface away, and give the index to a link of its own.
    fn check_identity(&self, record: &Record, endpoint: &Endpoint<'_>) -> Result<()> {
        let Some(slot) = self.owner(record).and(self.slot(record.id())) else { return Ok(()) };
        let flags = self.datapath.maps.attachment(slot)?.flags;
        ensure!(
            endpoint.peer.is_some() || !flags.intersects(Flags::HOST_IN | Flags::HOST_OUT),
            "{} is no longer the link that leads to the host",
            record.interface
        );
        Ok(())
    }

    fn open_siblings(
        &self,
        job: &Job<'_>,
        endpoint: &mut Endpoint<'_>,
        links: &mut LinkRecord,
    ) -> Result<()> {
        let is_primary_cnis =
            job.record.is_primary() && matches!(job.record.kind, Kind::Chained | Kind::Adopted);
        if is_primary_cnis && job.stage != Stage::Resync && siblings::find(endpoint, links)? {
            self.link_records
                .save(job.record.id(), links)
                .unwrap_or_else(|error| debug!("{error}"));
        }
        Ok(endpoint.open_siblings(links)?)
    }

    fn has_unseen_ingress(&self, id: AttachmentId) -> bool {
        self.escapes.get(&id).is_some_and(Escapes::has_unseen_ingress)
    }

    /// Has the links count what no hook does, and adds what gets round the limits.
    fn account(
        &mut self,
        id: AttachmentId,
        subject: Subject<'_>,
        links: &LinkRecord,
        applied: &mut Applied,
    ) -> Result<()> {
        let indexes = subject.endpoint.pod_ends().iter().map(|(_, end)| end.link.index).collect();
        let pod_links = PodLinks { nsid: links.nsid, indexes };
        let tallies =
            self.link_counters.set(id, pod_links, applied.counted_by_link, links.tallies)?;
        if tallies.is_some()
            && let Some(links) = self.link_records.load(id)
            && let Err(error) = self.link_records.save(id, &LinkRecord { tallies, ..links })
        {
            debug!("{error}");
        }
        let escapes = self.escapes.entry(id).or_default();
        let entry = self.datapath.maps.attachment(subject.slot)?;
        escapes.sample(subject, &entry, &self.counters, !applied.created.is_empty())?;
        applied.conditions.extend(escapes.conditions(
            subject,
            &self.datapath,
            applied.has_host_out,
        )?);
        Ok(())
    }

    fn note_htb_pacers(&self, member: &Member<'_>, applied: &Applied) {
        let (pooling, namespace) = (&applied.pooling, member.record.pod_name().namespace);
        for direction in Direction::BOTH {
            let pools = PoolKind::BOTH.map(|kind| {
                let name = pooling.name(kind, &namespace).filter(|_| pooling.has(direction, kind));
                name.map(|name| name.id(direction))
            });
            let target = (pools != [None; 2]).then(|| Target {
                netns: member.record.netns.clone(),
                pacers: applied.pacers[direction].clone(),
                has_exempt_subnets: !member.plan.unshaped.is_empty(),
                pools,
            });
            self.htb_rates.set(member.slot, direction, target);
        }
    }

    /// Takes off the links what is not pinned.
    fn clear_links(&mut self, record: &Record) -> Result<()> {
        let Some(netns) = Netns::find(&record.netns)? else { return Ok(()) };
        let Some(mut endpoint) = open(&self.host, netns, record, self.index(record))? else {
            return Ok(());
        };
        if let Some(links) = self.link_records.load_for(record) {
            endpoint.open_siblings(&links)?;
        }
        Applier::new(&mut self.datapath, &endpoint, &self.link_records, record.id(), Stage::Full)?
            .remove_all()
    }
}

/// Only a bond has its other end in the pod. Any other veth that does is the pod's own.
fn open<'a>(
    host: &'a Host,
    netns: Netns,
    record: &Record,
    index: Option<IfIndex>,
) -> Result<Option<Endpoint<'a>>> {
    let mut endpoint = Endpoint::open(host, netns, &record.interface, index)?;
    if let Some(endpoint) = &mut endpoint
        && matches!(endpoint.peer, Some(HostEnd::InPod(_)))
        && !matches!(bond::wiring(record), Some(BondRecord::Links { .. }))
    {
        endpoint.peer = None;
    }
    Ok(endpoint)
}

impl Backend for Node {
    fn locate(&mut self, record: &Record) -> Result<Presence> {
        if let Some(netns) = Netns::find(&record.netns)? {
            return Ok(Presence::Here(netns));
        }
        let presence =
            presence::locate(&record.netns, self.link_records.load_for(record).as_ref())?;
        if matches!(presence, Presence::Unreachable) {
            self.bonds.release(record.id())?;
        }
        Ok(presence)
    }

    fn apply(&mut self, job: &Job<'_>, netns: Netns) -> Result<Applied> {
        let Job { record, plan, .. } = *job;
        let (id, is_new) = (record.id(), self.owner(record).is_none());
        let host = Arc::clone(&self.host);
        let mut endpoint = open(&host, netns, record, self.index(record))?
            .with_context(|| format!("the pod has no interface {}", record.interface))?;
        self.check_identity(record, &endpoint)?;
        let mut links = self.link_record(record, &endpoint)?;
        self.open_siblings(job, &mut endpoint, &mut links)?;
        let host_ends = endpoint.host_ends().into_iter().filter(|(_, end)| end.is_on_host);
        self.places.insert(id, (links.nsid, host_ends.map(|(_, end)| end.link.index).collect()));
        if is_new {
            self.takeover.survey(record, &endpoint);
            self.link_counters.remove(id);
            self.escapes.remove(&id);
        }
        let may_defer = is_new && bond::wiring(record).is_none() && !self.takeover.is_pending(id);
        let stage =
            if job.stage == Stage::Essential && !may_defer { Stage::Full } else { job.stage };

        let (created_micros, ifindex) = (record.created_micros, endpoint.link.index.0);
        let slot = self.datapath.claim(Owner {
            attachment: id.0,
            created_micros,
            ifindex,
            reserved: 0,
        })?;
        let has_unseen_ingress = self.has_unseen_ingress(id);
        let takeover_plan = job.may_take_over.then_some(plan);
        let member = Member { record, plan, endpoint: &endpoint, slot };
        let Joined { pooling, has_changed } = self.pools.join(&member)?;
        // A bridge can gain or lose its way to the node's link with no event.
        let stage = if stage == Stage::Resync && has_changed { Stage::Full } else { stage };
        let is_resync = stage == Stage::Resync;
        let located = if is_resync { Ok(()) } else { self.pools.note_locals(&member, &pooling) };
        let applied = self.takeover.around(record, &endpoint, takeover_plan, stage, |stage| {
            Applier::new(&mut self.datapath, &endpoint, &self.link_records, id, stage)?.apply(
                plan,
                &pooling,
                has_unseen_ingress,
            )
        });

        // Neither a bond nor its limits depend on the other being in order.
        let port = PortJob { record, endpoint: &endpoint, claims: &links.members, slot };
        let bonded = self.bonds.apply(&mut self.datapath, port);
        let mut applied = applied?;
        if self.datapath.features.pacer == Pacer::Htb && (!is_resync || !applied.created.is_empty())
        {
            self.note_htb_pacers(&member, &applied);
        }
        let subject = Subject { endpoint: &endpoint, nsid: links.nsid, slot };
        // The limits are in force, and the next pass reads the counters again.
        if let Err(error) = self.account(id, subject, &links, &mut applied) {
            warn!(pod = %record.pod_name(), "{error:#}");
        }
        // With no hook in the pod, only the audit finds ingress that misses the host end.
        // The next pass gives it a queue.
        applied.should_retry |= !has_unseen_ingress && self.has_unseen_ingress(id);
        // A pod can make this fail by changing its addresses all the time, so no limit waits for it.
        if let Err(error) = located {
            let message = format!("cannot tell which traffic stays on the node: {error:#}");
            let condition = Condition::new(Reason::SharingFailed, message);
            applied.conditions.push(condition.about(Direction::Egress));
            applied.should_retry = true;
        }
        match bonded {
            Ok(created) => applied.created.extend(created),
            Err(error) => {
                applied.conditions.push(Condition::new(Reason::BondFailed, format!("{error:#}")));
                applied.should_retry = true;
            }
        }
        Ok(applied)
    }

    /// It carries on past errors, and returns the first.
    fn release(&mut self, id: AttachmentId, record: Option<&Record>) -> Result<()> {
        self.places.remove(&id);
        self.escapes.remove(&id);
        self.link_counters.remove(id);
        self.bonds.forget_drains(id);
        let unbonded = self.bonds.release(id).and(self.takeover.release(id, &self.host.netlink));
        let mut cleared = self.datapath.retire(id, &RETIRED_HOOKS);
        if let Some(record) = record
            && self.slot(id).is_some()
        {
            // The runtime may be deleting the link at this moment. A second look then
            // finds nothing to clear.
            cleared = cleared.and(self.clear_links(record).or_else(|_| self.clear_links(record)));
        }
        if let Some(slot) = self.slot(id) {
            for direction in Direction::BOTH {
                self.htb_rates.set(slot, direction, None);
            }
            cleared = cleared.and(self.host.remove_ifb(id).map_err(Into::into));
            cleared = cleared.and(self.pools.leave(slot));
        }
        unbonded.and(cleared).and(self.datapath.free(id))
    }

    fn detach_retired(&mut self) -> bool {
        self.datapath.detach_retired()
    }

    fn unwire(&mut self, record: &Record) {
        for error in teardown::unwire(&self.run_dir, record) {
            warn!(pod = %record.pod_name(), "cannot clean up: {error}");
        }
    }

    fn slot(&self, id: AttachmentId) -> Option<Slot> {
        self.datapath.maps.slot(id)
    }

    fn attachments(&self) -> Result<BTreeSet<AttachmentId>> {
        self.datapath.attachments()
    }

    fn has_had_del(&self, id: AttachmentId) -> bool {
        !self.datapath.has_pin_dir(id)
    }

    fn affected_by(&mut self, drift: &Drift) -> Vec<AttachmentId> {
        let Drift { changes, hooks } = drift;
        self.bonds.uplinks.note_drift(changes, hooks);
        self.pools.note_drift(&changes.host_links, hooks.contains(&METERS_KEY));
        let mut ids = Vec::new();
        for (id, (netns, host_ends)) in &self.places {
            if changes.has_overflowed
                || hooks.contains(id)
                || changes.namespaces.contains(netns)
                || host_ends.iter().any(|link| changes.host_links.contains(link))
            {
                ids.push(*id);
            }
        }
        ids
    }

    fn find_interfaces(
        &self,
        addresses: &[IpAddr],
        mut claimed: Vec<NetnsCookie>,
    ) -> Vec<Result<Candidate, String>> {
        let host = &self.host.netlink;
        claimed.extend(self.host.netns.cookie());
        Search::run(host, &self.netns_dirs, claimed).find_all(host, addresses)
    }

    fn note_interface(&self, record: &Record, index: IfIndex) -> Result<()> {
        let netns = Netns::find(&record.netns)?.context("its namespace has just ended")?;
        let links = LinkRecord { interface: Some(index), ..LinkRecord::new(record, &netns)? };
        Ok(self.link_records.save(record.id(), &links)?)
    }

    fn sync_uplinks(&mut self, desired: UplinkSpecs) -> Result<Vec<RepairKind>> {
        self.bonds.sync_uplinks(&mut self.datapath, &self.host, desired)
    }

    fn sync_pools(&mut self, shared: SharedLinks) -> LinkSync {
        let uplinks = self
            .bonds
            .uplinks
            .links()
            .map(|(name, all, speed)| (name.clone(), UplinkLinks { all, speed }));
        let specs = LinkSpecs { shared, uplinks: uplinks.collect() };
        self.pools.sync_links(&self.datapath.hooks, &self.host, specs)
    }

    fn set_peer_groups(&mut self, groups: &PeerGroups) -> Result<()> {
        if self.peer_groups.as_ref() != Some(groups) {
            self.peer_group_maps.set(groups)?;
            self.peer_groups = Some(groups.clone());
        }
        Ok(())
    }

    fn uplink_mtu(&self, name: &UplinkName) -> Result<u32> {
        self.bonds.uplinks.mtu(name, &self.host.netlink)
    }

    fn fail_over_uplink(&self, name: &UplinkName, to: Option<&str>) -> Result<BondStatus, Refusal> {
        self.bonds.switch_uplink(name, to)
    }

    fn fail_over(&self, record: &Record, to: Option<&str>) -> Result<BondStatus, Refusal> {
        if !matches!(bond::wiring(record), Some(BondRecord::Kernel { .. })) {
            return self.bonds.switch_own(record, &self.host, to);
        }
        let find = || {
            let netns = Netns::find(&record.netns)?.context("the bond is gone")?;
            open(&self.host, netns, record, self.index(record))?.context("the bond is gone")
        };
        self.bonds.switch_kernel_bond(record, &find().map_err(Refusal::failed)?, to)
    }

    fn drain_uplink(
        &mut self,
        name: &UplinkName,
        link: &str,
        change: DrainChange,
    ) -> Result<BondStatus, Refusal> {
        self.bonds.drain_uplink(name, link, change)
    }

    fn drain(
        &mut self,
        record: &Record,
        link: &str,
        change: DrainChange,
    ) -> Result<BondStatus, Refusal> {
        self.bonds.drain_own(record, &self.host, link, change)
    }

    fn sync_drains(&mut self, selectors: &[String]) -> Result<()> {
        self.bonds.sync_drains(&self.host, selectors)
    }

    fn set_bypass(&mut self, on: bool) -> Result<()> {
        self.bypass.set(on)
    }
}
