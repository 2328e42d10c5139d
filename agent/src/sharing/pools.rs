//! Keeping the links' pools, and putting each attachment in those that it belongs to.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use weir_api::{
    condition::{Condition, Reason},
    paths::BpfDir,
    rate::{Direction, PerDirection, Rate},
    record::Record,
};
use weir_bpf::{Datapath, Hooks, METERS_KEY, PoolMaps};
use weir_dataplane::{
    maps::{Flags, Slot},
    sharing::{Claim, Membership, PoolConfig, PoolKind, ShareId},
};
use weir_net::link::{self, IfIndex};
use weir_policy::{
    limits::Plan,
    sharing::{PoolName, Pooling},
};
use weir_wiring::endpoint::{Endpoint, Host};

use super::{
    bridges::Bridges,
    links::{LinkSpecs, SharedLink},
    locals::{self, Locals},
    memberships::Memberships,
    meters::{self, Metering, Meters},
};
use crate::{
    bond,
    status::{counters::RepairKind, pools::LinkSnapshot, store::StatusStore},
};

/// How often the links' speeds and hooks are checked when nothing is known to have changed.
const RESYNC_INTERVAL: Duration = Duration::from_secs(2);

/// What came of looking at the links.
#[derive(Debug, Default)]
pub struct LinkSync {
    /// Whether attachments may belong in other pools now, or need another shaper.
    pub has_changed: bool,
    pub repairs: Vec<RepairKind>,
}

/// One pass over one attachment.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub record: &'a Record,
    pub plan: &'a Plan,
    pub endpoint: &'a Endpoint<'a>,
    pub slot: Slot,
}

pub struct Joined {
    pub pooling: Pooling,
    /// Whether it has entered or left a pool, or its claim is another.
    pub has_changed: bool,
}

pub struct Pools {
    maps: PoolMaps,
    memberships: Memberships,
    locals: Locals,
    bridges: Bridges,
    status: Arc<StatusStore>,
    links: BTreeMap<PoolName, SharedLink>,
    /// What the last look at the links aimed for, and when the next is due.
    last: Option<(LinkSpecs, Instant)>,
}

impl Pools {
    pub fn open(dir: &BpfDir, datapath: &Datapath, status: Arc<StatusStore>) -> Result<Self> {
        let maps = PoolMaps::open(dir)?;
        let mut pools = Self {
            memberships: Memberships::load(&maps)?,
            locals: Locals::load(&maps)?,
            bridges: Bridges::default(),
            links: BTreeMap::new(),
            last: None,
            maps,
            status,
        };
        pools.memberships.mend(&mut pools.maps)?;
        // Release 0.1.0 knows nothing of these maps, so what they hold after it is out of date.
        let mut slots: BTreeSet<_> = pools.memberships.shares().map(ShareId::slot).collect();
        slots.extend(pools.locals.slots().chain(pools.maps.slots_with_local_flows()?));
        for slot in slots {
            let pooled = Flags::pools(Direction::Ingress) | Flags::pools(Direction::Egress);
            if !datapath.maps.attachment(slot)?.flags.intersects(pooled) {
                pools.leave(slot)?;
            }
        }
        Ok(pools)
    }

    /// Brings the next look at the links forward if something has touched them or their hooks.
    pub fn note_drift(&mut self, host_links: &BTreeSet<IfIndex>, has_lost_hook: bool) {
        let mut metered = self.links.values().flat_map(|link| &link.metered);
        if (has_lost_hook || metered.any(|link| host_links.contains(link)))
            && let Some((_, due)) = &mut self.last
        {
            *due = Instant::now();
        }
    }

    /// Makes the links' pools match `specs`, if anything may have changed.
    pub fn sync_links(&mut self, hooks: &Hooks, host: &Host, specs: LinkSpecs) -> LinkSync {
        let due = self.last.as_ref().filter(|(last, _)| *last == specs).map(|(_, due)| *due);
        if due.is_some_and(|due| Instant::now() < due) {
            return LinkSync::default();
        }
        let mut problems = Vec::new();
        let links = self.find_links(host, &specs, &mut problems);
        let old = mem::replace(&mut self.links, links);
        let has_changed = self.last.is_some() && old != self.links;
        let meters = self.wanted_meters(&specs);
        self.last = Some((specs, Instant::now() + RESYNC_INTERVAL));

        let mut repairs = Vec::new();
        let working = self.sync_meters(hooks, host, &meters, &mut repairs, &mut problems);
        let written = working.and_then(|working| self.write_pools(&working));
        problems.extend(written.err().map(|error| format!("{error:#}")));
        self.publish(problems);
        // What a change calls for is no repair.
        repairs.retain(|_| due.is_some() && !has_changed);
        LinkSync { has_changed, repairs }
    }

    /// A link that cannot be found stays as it was: a mistake never loosens.
    fn find_links(
        &mut self,
        host: &Host,
        specs: &LinkSpecs,
        problems: &mut Vec<String>,
    ) -> BTreeMap<PoolName, SharedLink> {
        let mut links = BTreeMap::new();
        if let Some(spec) = &specs.shared.node {
            let last = self.in_kernel(host, &PoolName::Node);
            match SharedLink::of_node(host, spec, &mut self.bridges) {
                Ok(mut link) => {
                    link.set_capacities("link", spec.capacities, last.capacities, problems);
                    links.insert(PoolName::Node, link);
                }
                Err(error) => {
                    problems.push(format!("{error:#}"));
                    let last = self.links.get(&PoolName::Node).cloned().unwrap_or(last);
                    links.insert(PoolName::Node, last);
                }
            }
        }
        for (name, wanted) in &specs.shared.uplinks {
            let pool = PoolName::Uplink(name.clone());
            let last = self.in_kernel(host, &pool);
            let found = specs.uplinks.get(name).cloned().unwrap_or_default();
            let (metered, speed) = (found.all, found.speed);
            let mut link =
                SharedLink { name: name.to_string(), metered, speed, ..Default::default() };
            link.set_capacities(&format!("uplinks.{name}"), *wanted, last.capacities, problems);
            links.insert(pool, link);
        }
        links.retain(|_, link| link.capacities != PerDirection::default());
        links
    }

    /// What the maps say of a link, which may be the last agent's work.
    fn in_kernel(&self, host: &Host, name: &PoolName) -> SharedLink {
        let mut link = SharedLink::default();
        for direction in Direction::BOTH {
            let Some(config) = self.memberships.pool(name.id(direction)) else { continue };
            link.capacities[direction] = Rate::new(config.bits_per_second);
            link.metered = config.metered().map(IfIndex).collect();
        }
        let first = link.metered.first().and_then(|it| link::by_index(&host.netlink, *it).ok()?);
        SharedLink { name: first.map(|link| link.name).unwrap_or_default(), ..link }
    }

    fn wanted_meters(&self, specs: &LinkSpecs) -> Meters {
        let mut meters = Meters::new();
        for link in self.links.values() {
            for index in &link.metered {
                let is_uplinks = specs.uplinks.values().any(|it| it.all.contains(index));
                let meter = meters.entry(*index).or_default();
                if link.capacities.egress.is_some() {
                    meter.egress = Metering::First;
                }
                if link.capacities.ingress.is_some() {
                    meter.ingress =
                        if is_uplinks { Metering::BehindUplink } else { Metering::First };
                }
            }
        }
        meters
    }

    /// Returns those of the `wanted` meters that work.
    fn sync_meters(
        &mut self,
        hooks: &Hooks,
        host: &Host,
        wanted: &Meters,
        repairs: &mut Vec<RepairKind>,
        problems: &mut Vec<String>,
    ) -> Result<Meters> {
        for index in self.maps.metered_links()? {
            if !wanted.contains_key(&index) {
                meters::remove(hooks, &mut self.maps, host, index)?;
            }
        }
        let mut working = Meters::new();
        for (index, meter) in wanted {
            let Some(link) = link::by_index(&host.netlink, *index)? else { continue };
            self.maps.add_meter(*index)?;
            for direction in Direction::BOTH {
                match meters::set(hooks, host, &link, direction, meter[direction]) {
                    Ok(is_new) => {
                        working.entry(*index).or_default()[direction] = meter[direction];
                        repairs.extend(is_new.then_some(RepairKind::Hook));
                    }
                    Err(error) => problems.push(format!(
                        "the host's own {direction} on {} is not measured: {error:#}",
                        link.name
                    )),
                }
            }
        }
        if wanted.is_empty() {
            hooks.remove_folder(METERS_KEY);
        }
        Ok(working)
    }

    fn write_pools(&mut self, working: &Meters) -> Result<()> {
        let mut wanted = BTreeSet::new();
        for (name, link) in &self.links {
            for direction in Direction::BOTH {
                let Some(capacity) = link.capacities[direction] else { continue };
                let mut config = PoolConfig {
                    bits_per_second: capacity.bits_per_second(),
                    cpus: self.maps.cpus,
                    meters_miss_members: (*name != PoolName::Node
                        && direction == Direction::Ingress)
                        .into(),
                    ..PoolConfig::default()
                };
                // With a link left out, its traffic would seem to have stayed on the node.
                let is_measured =
                    |index| working.get(index).is_some_and(|it| it[direction] != Metering::Off);
                if link.metered.iter().all(is_measured) {
                    config.set_metered(link.metered.iter().map(|index| index.0));
                }
                self.memberships.set_pool(&mut self.maps, name.id(direction), config)?;
                wanted.insert(name.id(direction));
            }
        }
        self.memberships.retain_pools(&mut self.maps, |id| wanted.contains(&id))
    }

    fn publish(&self, problems: Vec<String>) {
        let snapshot = |(pool, link): (&PoolName, &SharedLink)| LinkSnapshot {
            pool: pool.clone(),
            name: link.name.clone(),
            speed: link.speed,
            capacities: link.capacities,
        };
        let conditions = problems.into_iter().map(|it| Condition::new(Reason::SharingFailed, it));
        self.status.set_links(self.links.iter().map(snapshot).collect(), conditions.collect());
    }

    /// The link whose pool the attachment belongs in, if that is shared.
    fn link_of(&mut self, member: &Member<'_>) -> Result<Option<PoolName>> {
        if let Some(uplink) = bond::uplink_of(member.record) {
            return Ok(
                Some(PoolName::Uplink(uplink.clone())).filter(|it| self.links.contains_key(it))
            );
        }
        let Some(node) = self.links.get(&PoolName::Node) else { return Ok(None) };
        let leads_there =
            node.carries(&mut self.bridges, member.endpoint, member.record.is_primary())?;
        Ok(leads_there.then_some(PoolName::Node))
    }

    /// Puts the attachment in its pools, and takes it out of any other. The programs go by that
    /// once its entry has the flags of what is returned.
    pub fn join(&mut self, member: &Member<'_>) -> Result<Joined> {
        let Member { record, plan, slot, .. } = *member;
        let mut pooling = Pooling { link: self.link_of(member)?, ..Pooling::default() };
        let (namespace, mut has_changed) = (record.pod_name().namespace, false);
        for id in ShareId::all(slot) {
            let (direction, pool) = (id.direction(), pooling.name(id.kind(), &namespace));
            let capacity = match id.kind() {
                PoolKind::Link => pool.as_ref().and_then(|it| self.links[it].capacities[direction]),
                PoolKind::Budget => plan.terms.budgets[direction],
            };
            let (Some(pool), Some(capacity)) = (pool, capacity) else {
                has_changed |= self.memberships.set(&mut self.maps, id, None)?;
                continue;
            };
            let pool = pool.id(direction);
            if id.kind() == PoolKind::Budget {
                let bits_per_second = capacity.bits_per_second();
                let config = PoolConfig { bits_per_second, ..PoolConfig::default() };
                self.memberships.set_pool(&mut self.maps, pool, config)?;
            }
            let claim =
                Claim { guarantee: plan.guarantee(direction), weight: plan.terms.class.weight() };
            has_changed |=
                self.memberships.set(&mut self.maps, id, Some(Membership { pool, claim }))?;
            pooling.capacities[direction][id.kind() as usize] = Some(capacity);
        }
        Ok(Joined { pooling, has_changed })
    }

    /// Tells the programs which of the attachment's traffic stays on the node.
    pub fn note_locals(&mut self, member: &Member<'_>, pooling: &Pooling) -> Result<()> {
        let Member { endpoint, slot, plan, .. } = *member;
        let is_on_node_link = pooling.link == Some(PoolName::Node);
        let Some(node) = self.links.get(&PoolName::Node).filter(|_| is_on_node_link) else {
            return self.forget_locals(slot);
        };
        let mut bridge = endpoint.host_end().and_then(|end| end.link.controller);
        if let Some(index) = bridge
            && !node.is_apart_from(&mut self.bridges, endpoint.host, index)?
        {
            bridge = None;
        }
        self.maps.add_local_flows(slot, fastrand::u64(..))?;
        self.locals.set(
            &mut self.maps,
            slot,
            locals::find(endpoint, bridge, &plan.terms.addresses)?,
        )
    }

    fn forget_locals(&mut self, slot: Slot) -> Result<()> {
        self.locals.set(&mut self.maps, slot, BTreeSet::new())?;
        self.maps.remove_local_flows(slot)
    }

    pub fn leave(&mut self, slot: Slot) -> Result<()> {
        for id in ShareId::all(slot) {
            self.memberships.set(&mut self.maps, id, None)?;
        }
        self.forget_locals(slot)
    }
}
