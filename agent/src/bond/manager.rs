//! The node's bonded attachments: making each forward, `weirctl failover`, and drains.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use weir_api::{
    annotations::DRAINED_LINKS,
    bond::{BondRecord, MacPolicy},
    bond_status::{BondStatus, LinkState, LinkStatus},
    names::{AttachmentId, UplinkName},
    protocol::{Refusal, RefusalKind},
    record::Record,
    text::{Printable, Quoted},
};
use weir_bpf::{Datapath, HookPoint, Position};
use weir_dataplane::{
    bond::{BondId, FdbKey, MacAddr, MemberIndex},
    maps::{Hook, Slot},
};
use weir_net::{
    link::{self, LinkHandle},
    packet_socket::PacketSocket,
    tc::filter::TcAttachType,
};
use weir_policy::uplinks::{MAX_DRAINED_LINKS, UplinkSpecs};
use weir_wiring::{
    claim::Claim,
    endpoint::{Endpoint, Host},
    veth,
};

use super::{
    drains::{self, BondName, Drains},
    failover::{Failover, commands::MonitorCommand},
    kernel_bond,
    members::{self, MemberAttacher},
    port::{BondPort, PortOutputs},
    spec::{BondSpec, MemberName},
    uplink::Uplinks,
    wiring, worker,
};
use crate::status::counters::RepairKind;

/// How often the links that the Node's annotation drains are looked up again.
const DRAIN_LOOKUP_INTERVAL: Duration = Duration::from_secs(2);

/// One pass over one attachment.
#[derive(Clone, Copy)]
pub struct PortJob<'a> {
    pub record: &'a Record,
    pub endpoint: &'a Endpoint<'a>,
    /// A bond's own members, in order.
    pub claims: &'a [Claim],
    pub slot: Slot,
}

impl PortJob<'_> {
    fn port(&self) -> Result<LinkHandle<'_>> {
        self.endpoint.host_end().context("the bond's port is gone")
    }

    /// Returns the hook, if it was not there.
    fn attach(
        &self,
        datapath: &Datapath,
        hook: Hook,
        link: LinkHandle<'_>,
    ) -> Result<Option<RepairKind>> {
        let (attachment, slot) = (self.record.id(), self.slot);
        let (side, position) = match hook {
            // It takes no frame that another program could want.
            Hook::PortOut => (TcAttachType::Egress, Position::Anywhere),
            _ => (TcAttachType::Ingress, Position::Last),
        };
        let point = HookPoint { attachment, slot, hook, instance: 0, link, side, position };
        Ok(members::attach(datapath, point)?.then_some(RepairKind::Hook))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DrainChange {
    Drain,
    Undrain,
}

/// One bonded attachment.
struct Bonded {
    slot: Slot,
    /// Which of the attachment's records.
    created_micros: u64,
    port: Option<Arc<BondPort>>,
    /// For a bond in eBPF over the pod's own links.
    spec: Option<BondSpec>,
}

pub struct BondManager {
    pub uplinks: Uplinks,
    outputs: PortOutputs,
    failover: Failover,
    drains: Drains,
    next_drain_lookup: Instant,
    attachments: BTreeMap<AttachmentId, Bonded>,
}

impl BondManager {
    pub fn new(outputs: PortOutputs, failover: Failover, drains: Drains) -> Self {
        Self {
            uplinks: Uplinks::new(outputs.arrays, outputs.status.clone()),
            attachments: BTreeMap::new(),
            next_drain_lookup: Instant::now(),
            outputs,
            failover,
            drains,
        }
    }

    pub fn sync_uplinks(
        &mut self,
        datapath: &mut Datapath,
        host: &Host,
        desired: UplinkSpecs,
    ) -> Result<Vec<RepairKind>> {
        self.drains
            .retain(|bond| !matches!(bond, BondName::Uplink(name) if !desired.contains_key(name)));
        // No event tells of a group that a pod has joined or left, but its report does.
        for port in self.attachments.values().filter_map(|bonded| bonded.port.as_ref()) {
            if port.bond.is_uplink() && self.outputs.arrays.listener(port.slot).has_reported() {
                self.failover.worker.sync_links(port);
            }
        }
        self.uplinks.sync(datapath, &mut self.failover, host, desired, &self.drains)
    }

    /// Makes a bonded attachment forward, and returns what was not there. Any other
    /// attachment is left alone.
    pub fn apply(&mut self, datapath: &mut Datapath, job: PortJob<'_>) -> Result<Vec<RepairKind>> {
        let PortJob { record, slot, .. } = job;
        let (id, created_micros) = (record.id(), record.created_micros);
        if self.attachments.get(&id).is_some_and(|it| it.created_micros != created_micros) {
            self.release(id)?;
        }
        let Some(wiring) = wiring(record) else { return Ok(Vec::new()) };
        datapath.bonds.renew(slot, created_micros)?;
        self.attachments.entry(id).or_insert(Bonded {
            slot,
            created_micros,
            port: None,
            spec: None,
        });
        let mut created = Vec::new();
        let port = match wiring {
            BondRecord::Kernel { members } => {
                self.outputs.status.add_attachment(slot, BondId::own(slot), record);
                self.outputs.status.set_facts(slot, kernel_bond::facts(job.endpoint)?);
                let snapshot =
                    kernel_bond::snapshot(record.id(), job.endpoint, members, &self.drains)?;
                self.outputs.status.publish(BondId::own(slot), snapshot);
                return Ok(created);
            }
            BondRecord::Links { mac_policy, all_members_active, options, .. } => {
                let last = self.attachments.get(&id).and_then(|bonded| bonded.spec.as_ref());
                let mut spec =
                    BondSpec::new(BondId::own(slot), options.clone(), own_socket(job, last)?);
                spec.policy = Some(*mac_policy);
                spec.all_active = *all_members_active;
                datapath.bonds.connect_own(slot, job.port()?.link.index);
                created = add_own_members(datapath, job, &mut spec, last)?;
                spec.drained = self.drains.mask(BondName::Attachment(id), &spec);
                if *mac_policy == MacPolicy::Active {
                    created.extend(job.attach(datapath, Hook::BondIn, job.endpoint.pod_end())?);
                }
                self.run_own_bond(datapath, job, spec)?
            }
            BondRecord::Uplink { uplink, vlan, mac, .. } => {
                let BondSpec { id: bond, max_mtu, .. } = *self.uplinks.spec(uplink)?;
                let key = FdbKey::new(
                    bond.segment(vlan.map_or(0, |vlan| vlan.get())),
                    MacAddr::new(mac.0),
                );
                datapath.bonds.connect_to_uplink(slot, job.port()?.link.index, key)?;
                let port = self.add_port(job, bond)?;
                port.max_mtu.store(max_mtu.unwrap_or(u32::MAX), SeqCst);
                port
            }
        };
        created.extend(job.attach(datapath, Hook::PortIn, job.port()?)?);
        // Without the tracing programs, no switch happens that the agent does not announce.
        if self.outputs.status.is_traced() {
            let attached = job.attach(datapath, Hook::PortOut, job.port()?)?;
            if port.has_timer_hook.swap(true, SeqCst) {
                created.extend(attached);
            }
        }
        worker::sync_links(&port, job.endpoint.host, &self.failover.monitor)?;
        Ok(created)
    }

    fn run_own_bond(
        &mut self,
        datapath: &mut Datapath,
        job: PortJob<'_>,
        spec: BondSpec,
    ) -> Result<Arc<BondPort>> {
        self.outputs.status.add_attachment(job.slot, spec.id, job.record);
        self.outputs.status.publish(spec.id, spec.snapshot());
        let added = self.failover.run_bond(datapath, &spec, job.record.netns.cookie)?;
        let port = self.add_port(job, spec.id)?;
        members::catch_up(&port.watcher, &spec, &added, port.watcher.take_overflow())?;
        self.attachments.entry(job.record.id()).and_modify(|bonded| bonded.spec = Some(spec));
        Ok(port)
    }

    /// The attachment's port, which the monitor then knows.
    fn add_port(&mut self, job: PortJob<'_>, bond: BondId) -> Result<Arc<BondPort>> {
        let PortJob { record, endpoint, slot, .. } = job;
        let bonded = self.attachments.get_mut(&record.id()).context("the attachment has ended")?;
        if let Some(port) = &bonded.port {
            return Ok(port.clone());
        }
        let links = (endpoint.link.index, job.port()?.link.index);
        let port =
            BondPort::new(record, (slot, bond), &endpoint.netns, links, self.outputs.clone())?;
        let port = Arc::new(port);
        self.outputs.status.add_attachment(slot, bond, record);
        self.failover.monitor.call(|reply| MonitorCommand::AddPort(port.clone(), reply))??;
        Ok(bonded.port.insert(port).clone())
    }

    /// Once this returns, the agent holds nothing in the attachment's namespace
    /// and leaves its links alone. Its pins and map entries are the datapath's to free.
    pub fn release(&mut self, id: AttachmentId) -> Result<()> {
        let Some(Bonded { slot, port, .. }) = self.attachments.remove(&id) else { return Ok(()) };
        self.outputs.status.remove_attachment(slot);
        self.outputs.status.withdraw(BondId::own(slot));
        if let Some(port) = port {
            port.release();
            self.failover.monitor.send(MonitorCommand::RemovePort(port));
        }
        self.failover.monitor.call(|reply| MonitorCommand::Remove(BondId::own(slot), reply))
    }

    fn uplink(&self, name: &UplinkName) -> Result<&BondSpec, Refusal> {
        self.uplinks.spec(name).map_err(|error| RefusalKind::Unknown.because(error.to_string()))
    }

    fn own(&self, record: &Record) -> Result<(&Arc<BondPort>, &BondSpec), Refusal> {
        match self.attachments.get(&record.id()) {
            Some(Bonded { port: Some(port), spec: Some(spec), .. }) => Ok((port, spec)),
            _ => Err(not_running()),
        }
    }

    pub fn switch_uplink(
        &self,
        name: &UplinkName,
        to: Option<&str>,
    ) -> Result<BondStatus, Refusal> {
        let spec = self.uplink(name)?;
        self.switch(spec, to)?;
        self.show(spec.id)
    }

    /// For a bond in eBPF over the pod's own links.
    pub fn switch_own(
        &self,
        record: &Record,
        host: &Host,
        to: Option<&str>,
    ) -> Result<BondStatus, Refusal> {
        let (port, spec) = self.own(record)?;
        self.switch(spec, to)?;
        // So that the old link can be unplugged as soon as the command returns.
        worker::sync_links(port, host, &self.failover.monitor).map_err(Refusal::failed)?;
        self.show(spec.id)
    }

    pub fn switch_kernel_bond(
        &self,
        record: &Record,
        endpoint: &Endpoint<'_>,
        to: Option<&str>,
    ) -> Result<BondStatus, Refusal> {
        let id = BondId::own(self.attachments.get(&record.id()).ok_or_else(not_running)?.slot);
        let members = wiring(record).map_or(&[][..], BondRecord::members);
        let snapshot = || {
            kernel_bond::snapshot(record.id(), endpoint, members, &self.drains)
                .map_err(Refusal::failed)
        };
        let status = snapshot()?.status;
        let link = match to {
            Some(name) => Some(
                status
                    .links
                    .iter()
                    .find(|it| it.name == name)
                    .ok_or_else(|| no_such_link(&status, name))?,
            ),
            None => status.links.iter().find(|link| !link.active && link.state == LinkState::Up),
        };
        let link =
            link.filter(|link| link.state == LinkState::Up).ok_or_else(|| unfit(&status, to))?;
        kernel_bond::switch(endpoint, &link.name).map_err(Refusal::failed)?;
        self.outputs.status.publish(id, snapshot()?);
        self.show(id)
    }

    fn switch(&self, spec: &BondSpec, to: Option<&str>) -> Result<(), Refusal> {
        if spec.is_balanced() {
            let advice = "balance-xor uses all its links; take one out with `weirctl drain`";
            return Err(RefusalKind::Invalid.because(advice));
        }
        let index =
            spec.names.iter().find(|member| Some(member.name.as_str()) == to).map(|it| it.index);
        if let (Some(name), None) = (to, index) {
            return Err(no_such_link(&self.show(spec.id)?, name));
        }
        let switched =
            self.failover.monitor.call(|reply| MonitorCommand::Switch(spec.id, index, reply));
        if switched.map_err(Refusal::failed)? {
            Ok(())
        } else {
            Err(unfit(&self.show(spec.id)?, to))
        }
    }

    pub fn drain_uplink(
        &mut self,
        name: &UplinkName,
        link: &str,
        change: DrainChange,
    ) -> Result<BondStatus, Refusal> {
        let spec = self.uplink(name)?.clone();
        self.drain(BondName::Uplink(name), &spec, link, change)?;
        self.show(spec.id)
    }

    pub fn drain_own(
        &mut self,
        record: &Record,
        host: &Host,
        link: &str,
        change: DrainChange,
    ) -> Result<BondStatus, Refusal> {
        if matches!(wiring(record), Some(BondRecord::Kernel { .. })) {
            let advice =
                format!("{}; use `weirctl failover`, or datapath ebpf", kernel_bond::NO_DRAIN);
            return Err(RefusalKind::Invalid.because(advice));
        }
        let (port, spec) = self.own(record)?;
        let (port, spec) = (port.clone(), spec.clone());
        self.drain(BondName::Attachment(record.id()), &spec, link, change)?;
        // So that the drained link can be unplugged as soon as the command returns.
        worker::sync_links(&port, host, &self.failover.monitor).map_err(Refusal::failed)?;
        self.show(spec.id)
    }

    fn drain(
        &mut self,
        bond: BondName<'_>,
        spec: &BondSpec,
        selector: &str,
        change: DrainChange,
    ) -> Result<(), Refusal> {
        let names = |selector: &str, member: &MemberName| {
            drains::names(selector, member, spec.link(member.index))
        };
        let member = spec.names.iter().find(|member| names(selector, member));
        let name = match member {
            Some(member) => &member.name,
            // It has left the bond since it was drained.
            None if self.drains.stored(bond).any(|it| it == selector) => selector,
            None => return Err(no_such_link(&self.show(spec.id)?, selector)),
        };
        let saved = self.drains.change(bond, |links| {
            links.retain(|it| it != name && !member.is_some_and(|member| names(it, member)));
            links.extend((change == DrainChange::Drain).then(|| name.to_owned()));
        });
        saved.map_err(Refusal::failed)?;
        self.apply_drains().map_err(Refusal::failed)?;
        if change == DrainChange::Undrain
            && member.is_some_and(|it| self.drains.is_annotated(bond, it, spec.link(it.index)))
        {
            let problem = format!(
                "{} stays drained by the Node's annotation {DRAINED_LINKS}",
                Printable(name)
            );
            return Err(RefusalKind::Invalid.because(problem));
        }
        Ok(())
    }

    /// Every bond in eBPF.
    fn specs(&self) -> impl Iterator<Item = (BondName<'_>, &BondSpec)> {
        let own = self.attachments.iter();
        let own = own.filter_map(|(id, it)| Some((BondName::Attachment(*id), it.spec.as_ref()?)));
        self.uplinks.specs().map(|(name, spec)| (BondName::Uplink(name), spec)).chain(own)
    }

    fn apply_drains(&self) -> Result<()> {
        for (name, spec) in self.specs() {
            let drained = self.drains.mask(name, spec);
            if drained != self.outputs.arrays.bond(spec.id).drained() {
                self.failover
                    .monitor
                    .call(|reply| MonitorCommand::Drain(spec.id, drained, reply))?;
            }
        }
        Ok(())
    }

    /// Follows the Node's annotation. It costs nothing while that names no link.
    pub fn sync_drains(&mut self, host: &Host, selectors: &[String]) -> Result<()> {
        let (most, now) = (&selectors[..selectors.len().min(MAX_DRAINED_LINKS)], Instant::now());
        if most == self.drains.annotated() && (most.is_empty() || now < self.next_drain_lookup) {
            return Ok(());
        }
        self.next_drain_lookup = now + DRAIN_LOOKUP_INTERVAL;
        let mut unknown = self.drains.set_annotated(most, &link::list(&host.netlink)?);
        for (_, spec) in self.specs() {
            for member in &spec.names {
                unknown.retain(|it| !drains::names(it, member, spec.link(member.index)));
            }
        }
        let problem = |it| {
            format!(
                "the Node's {DRAINED_LINKS} names {}, which is no link that Weir knows",
                Quoted(it)
            )
        };
        let mut problems: Vec<_> = unknown.into_iter().map(problem).collect();
        if selectors.len() > MAX_DRAINED_LINKS {
            problems.push(format!(
                "only the first {MAX_DRAINED_LINKS} links of the Node's {DRAINED_LINKS} are drained"
            ));
        }
        self.outputs.status.set_drain_problems(problems);
        self.apply_drains()
    }

    /// For an attachment that has ended.
    pub fn forget_drains(&mut self, id: AttachmentId) {
        self.drains.retain(|bond| !matches!(bond, BondName::Attachment(other) if other == id));
    }

    fn show(&self, id: BondId) -> Result<BondStatus, Refusal> {
        self.outputs.status.status(id).ok_or_else(not_running)
    }
}

fn own_socket(job: PortJob<'_>, last: Option<&BondSpec>) -> Result<Arc<PacketSocket>> {
    Ok(match last {
        Some(last) => last.socket.clone(),
        None => Arc::new(PacketSocket::open(&job.endpoint.netns)?),
    })
}

/// Fills in the members of a bond over a pod's own links, and returns what was not there.
fn add_own_members(
    datapath: &Datapath,
    job: PortJob<'_>,
    spec: &mut BondSpec,
    last: Option<&BondSpec>,
) -> Result<Vec<RepairKind>> {
    let (key, Endpoint { netns, netlink, .. }) = (job.record.id(), job.endpoint);
    let mut attacher = MemberAttacher::new(datapath, spec, key, netns, netlink);
    let links = link::list(netlink)?;
    let is_new = attacher.bond().state().switches() == 0 && last.is_none();
    for (index, claim) in MemberIndex::all().zip(job.claims) {
        let name = claim.former.name.to_string();
        if spec.options.primary.as_ref() == Some(&name) {
            spec.primary = Some(index);
        }
        let added = claim
            .find_in_pod(key, &links)
            .map(|link| attacher.add_member(index, link, last.and_then(|it| it.member(index))));
        match added {
            Some(Ok(mut member)) => {
                // From the bond's address, a standby's probe would draw the pod's traffic.
                member.probe_mac = (spec.policy == Some(MacPolicy::None))
                    .then(|| veth::member_mac(key, index.get()));
                spec.members[index.get()] = Some(member);
            }
            // One member's trouble must not stop a running bond from failing over.
            Some(Err(error)) if is_new => return Err(error),
            Some(Err(error)) => attacher.problems.push(format!("{error:#}")),
            None => attacher.problems.push(format!("the member {name} is gone")),
        }
        spec.names.push(MemberName { index, name, permanent_mac: claim.former.mac });
    }
    spec.problems = attacher.problems;
    Ok(attacher.created)
}

fn describe(links: &[LinkStatus]) -> String {
    let one = |link: &LinkStatus| {
        let state = match (link.active, link.drained) {
            (true, _) => "active".to_owned(),
            (false, true) => "drained".to_owned(),
            (false, false) => link.state.to_string(),
        };
        format!("{} ({state})", Printable(&link.name))
    };
    links.iter().map(one).collect::<Vec<_>>().join(", ")
}

fn no_such_link(status: &BondStatus, name: &str) -> Refusal {
    let links = describe(&status.links);
    RefusalKind::Unknown.because(format!("there is no link {}; there are {links}", Quoted(name)))
}

fn unfit(status: &BondStatus, to: Option<&str>) -> Refusal {
    let which = to.map_or("no standby can".to_owned(), |to| format!("{} cannot", Quoted(to)));
    RefusalKind::Invalid.because(format!("{which} take over: {}", describe(&status.links)))
}

fn not_running() -> Refusal {
    RefusalKind::Failed.because("the bond is not running")
}
