//! One visit to one bonded attachment.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use weir_api::{
    bond::{BondOptions, BondRecord, MacPolicy, Member},
    names::Mac,
    record::Record,
};
use weir_dataplane::{
    bond::{Address, BondId, Seat, Station},
    maps::{Hook, Slot},
};
use weir_net::{claim::OwnerAlias, link::IfIndex, veth};

use super::{
    Bonds, Served, chores, driver,
    facts::Facts,
    members::{self, Crew},
    sockets::Wire,
    spec::Spec,
    tenant::Tenant,
    wiring,
};
use crate::{
    kernel::Kernel,
    site::{End, Site},
    telemetry::Part,
};

/// What a visit is about.
#[derive(Clone, Copy)]
pub struct Visit<'a> {
    pub record: &'a Record,
    pub site: &'a Site<'a>,
    pub slot: Slot,
    /// Whether nothing is known to have changed since the last one.
    pub is_audit: bool,
}

/// The keys of a bond over a pod's own links.
struct Own<'a> {
    members: &'a [Member],
    policy: MacPolicy,
    all_active: bool,
    options: &'a BondOptions,
}

impl Visit<'_> {
    fn port(&self) -> Result<End<'_>> {
        self.site.host_end().context("the bond's port is gone")
    }

    fn crew<'a>(&self, kernel: &'a Kernel, id: BondId, end: End<'a>) -> Crew<'a> {
        Crew {
            kernel,
            id,
            key: self.record.id(),
            netns: end.netns,
            netlink: end.netlink,
            xdp: weir_api::bond::XdpMode::Off,
            made: Vec::new(),
            problems: Vec::new(),
        }
    }

    /// Says whether it had to be attached.
    fn attach(&self, kernel: &Kernel, hook: Hook, end: End<'_>) -> Result<bool> {
        let crew = self.crew(kernel, BondId::own(self.slot), end);
        crew.attach(crew.point(hook, self.slot.0, end.link.index))
    }
}

impl Bonds {
    /// Makes a bonded attachment forward, and returns each part that was not
    /// there. Any other attachment is left alone.
    pub fn serve(&mut self, kernel: &mut Kernel, visit: Visit<'_>) -> Result<Vec<Part>> {
        let Visit { record, slot, .. } = visit;
        if self.served.get(&record.id()).is_some_and(|it| it.created != record.created_micros) {
            self.release(record.id())?;
        }
        let Some(wiring) = wiring(record) else { return Ok(Vec::new()) };
        kernel.bonds.renew(slot, record.created_micros)?;
        let served = Served { slot, created: record.created_micros, tenant: None, spec: None };
        self.served.entry(record.id()).or_insert(served);
        let mut made = match wiring {
            BondRecord::Kernel { members } => {
                self.board.add_user(slot, BondId::own(slot), record);
                self.board.publish(BondId::own(slot), driver::card(visit.site, members)?);
                return Ok(Vec::new());
            }
            BondRecord::Links { members, mac_policy, all_members_active, options, .. } => {
                let (policy, all_active) = (*mac_policy, *all_members_active);
                self.serve_own(kernel, visit, &Own { members, policy, all_active, options })?
            }
            BondRecord::Uplink { uplink, vlan, mac, .. } => {
                let id = self.uplinks.id(uplink)?;
                let segment = id.segment(vlan.map_or(0, |vlan| vlan.get()));
                let station = Station::new(segment, Address::new(mac.0));
                kernel.bonds.connect_station(slot, visit.port()?.link.index, station)?;
                self.admit(visit, id)?;
                Vec::new()
            }
        };
        let port = visit.port()?;
        made.extend(visit.attach(kernel, Hook::PortIn, port)?.then_some(Part::Hook));
        let tenant = self.admit(visit, kernel.bonds.tables.port(slot).segment().bond())?;
        // A pod on an uplink has news of all that matters to it, except its port.
        let has_link = self.board.tables.bond(tenant.bond).choice().active().is_some();
        if !visit.is_audit || !tenant.bond.is_uplink() || port.link.up != has_link {
            chores::tend(&tenant, self.board.tables, &visit.site.host.netlink, &self.monitor)?;
        }
        Ok(made)
    }

    /// The attachment's tenant, which the monitor then knows.
    fn admit(&mut self, visit: Visit<'_>, bond: BondId) -> Result<Arc<Tenant>> {
        let Visit { record, site, slot, .. } = visit;
        let served = self.served.get_mut(&record.id()).context("the attachment has ended")?;
        if let Some(tenant) = &served.tenant {
            return Ok(tenant.clone());
        }
        let links = (site.link.index, visit.port()?.link.index);
        let tenant = Arc::new(Tenant::new(record, (slot, bond), &site.netns, links)?);
        let copy = tenant.clone();
        self.monitor.call(move |monitor| monitor.join(copy))??;
        self.board.add_user(slot, bond, record);
        Ok(served.tenant.insert(tenant).clone())
    }

    fn serve_own(
        &mut self,
        kernel: &mut Kernel,
        visit: Visit<'_>,
        own: &Own<'_>,
    ) -> Result<Vec<Part>> {
        let Visit { record, site, slot, .. } = visit;
        let id = BondId::own(slot);
        kernel.bonds.connect_own(slot, visit.port()?.link.index);
        let last = self.served.get(&record.id()).and_then(|served| served.spec.as_ref());
        let mut crew = Crew { xdp: own.options.xdp, ..visit.crew(kernel, id, site.pod_end()) };
        let spec = own.spec(&mut crew, last)?;
        let Crew { mut made, problems, .. } = crew;
        if own.policy == MacPolicy::Active {
            made.extend(visit.attach(kernel, Hook::BondIn, site.pod_end())?.then_some(Part::Hook));
        }
        let labels =
            Seat::all().zip(own.members).map(|(seat, it)| (seat, it.name.to_string(), it.mac));
        self.board.add_user(slot, id, record);
        self.board.publish(id, members::card(&spec, labels.collect(), problems));
        let newcomers = self.run_bond(kernel, &spec, record.netns.cookie)?;
        let tenant = self.admit(visit, id)?;
        members::catch_up(&tenant.newsfeed, &spec, &newcomers, tenant.newsfeed.take_overflow())?;
        self.served.entry(record.id()).and_modify(|served| served.spec = Some(spec));
        Ok(made)
    }
}

impl Own<'_> {
    fn spec(&self, crew: &mut Crew<'_>, last: Option<&Spec>) -> Result<Spec> {
        let links = Facts::list(crew.netlink)?;
        let mut spec = Spec {
            id: crew.id,
            options: self.options.clone(),
            primary: None,
            policy: Some(self.policy),
            all_active: self.all_active,
            probe_tag: None,
            seats: Default::default(),
            wire: last
                .map_or_else(|| Wire::open(crew.netns).map(Arc::new), |it| Ok(it.wire.clone()))?,
        };
        let is_new =
            crew.kernel.bonds.tables.bond(crew.id).choice().switches() == 0 && last.is_none();
        for (seat, member) in Seat::all().zip(self.members) {
            if self.options.primary.as_deref() == Some(member.name.as_str()) {
                spec.primary = Some(seat);
            }
            let Some(facts) = find_member(crew, seat, member, &links) else {
                crew.problems.push(format!("the member {} is gone", member.name));
                continue;
            };
            // One member's trouble must not stop a running bond from failing over.
            match crew.seat(seat, facts, last.and_then(|last| last.seats[seat.index()].as_ref())) {
                Ok(mut seated) => {
                    seated.probe_mac =
                        (self.policy == MacPolicy::None).then(|| probe_mac(crew, seat));
                    spec.seats[seat.index()] = Some(seated);
                }
                Err(error) if is_new => bail!(error),
                Err(error) => crew.problems.push(format!("{error:#}")),
            }
        }
        Ok(spec)
    }
}

/// By its index, which a pod cannot change, and at first by the plugin's mark.
fn find_member<'a>(
    crew: &Crew<'_>,
    seat: Seat,
    member: &Member,
    links: &'a [Facts],
) -> Option<&'a Facts> {
    let known = IfIndex(crew.kernel.bonds.tables.bond(crew.id).member(seat).ifindex.get() as u32);
    let is_marked = |link: &&Facts| {
        OwnerAlias::parse(&link.alias)
            .is_some_and(|mark| mark.owner == crew.key && mark.former.name == member.name)
    };
    links.iter().find(|link| link.index == known).or_else(|| links.iter().find(is_marked))
}

/// Where all members have the bond's address, a standby's probe from it would
/// draw the pod's traffic to that standby.
fn probe_mac(crew: &Crew<'_>, seat: Seat) -> Mac {
    let Mac(mut octets) = veth::mac_for(crew.key);
    octets[0] ^= 0x08;
    octets[5] ^= seat.index() as u8;
    Mac(octets)
}
