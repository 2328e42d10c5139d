//! The node's shared uplinks: taking their links, following them as they come
//! and go, and giving them back.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use rtnetlink::packet_route::link::LinkFlags;
use tracing::warn;
use weir_api::{
    annotations::Annotations,
    bond::BondOptions,
    names::{AttachmentId, UplinkName},
    node_config::NodeConfig,
    paths::BpfDir,
    record::NetnsCookie,
    text::Quoted,
};
use weir_dataplane::bond::{Bond, BondId, MAX_SEATS, MAX_UPLINKS, Seat, Seats};
use weir_net::{link::IfIndex, netlink::Netlink, tc::filter::Side};

use super::{
    Bonds,
    facts::Facts,
    members::{self, Crew, Label},
    monitor::vlan_tag,
    resolve,
    sockets::{Newsfeed, Wire},
    spec::Spec,
};
use crate::{
    kernel::{Kernel, Tables},
    reconcile::Host,
};

/// How often the links' hooks are checked when nothing is known to have changed.
const AUDIT_INTERVAL: Duration = Duration::from_secs(2);

/// What one uplink should be.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Wish {
    /// With an error, it keeps the links that it has.
    selectors: Result<Vec<String>, String>,
    options: Option<BondOptions>,
    probe_vlan: u16,
}

pub type Wishes = BTreeMap<UplinkName, Wish>;

/// The uplinks of the node config, and those that pods are `using` without it.
pub fn wishes<'a>(
    config: &NodeConfig,
    node: &Annotations,
    using: impl Iterator<Item = &'a UplinkName>,
) -> Wishes {
    let mut wishes = Wishes::new();
    for (name, uplink) in &config.uplinks {
        let wish = Wish {
            selectors: resolve::selectors(name, uplink, node),
            options: Some(uplink.options.clone()),
            probe_vlan: uplink.vlans.iter().flatten().next().copied().unwrap_or(0),
        };
        wishes.insert(name.clone(), wish);
    }
    for name in using {
        if !wishes.contains_key(name) {
            let gone = "it has left the node config, and keeps its links until its pods end";
            let wish = Wish { selectors: Err(gone.to_owned()), options: None, probe_vlan: 0 };
            wishes.insert(name.clone(), wish);
        }
    }
    wishes
}

/// The host's sockets, which are open only while there are uplinks.
struct Sockets {
    newsfeed: Arc<Newsfeed>,
    wire: Arc<Wire>,
    cookie: NetnsCookie,
}

#[derive(Default)]
pub struct Uplinks {
    sockets: Option<Sockets>,
    /// The host's links as of the last news.
    links: Vec<Facts>,
    running: BTreeMap<UplinkName, Spec>,
    failures: BTreeMap<UplinkName, String>,
    /// What the last pass aimed for, and when the next is due.
    last: Option<(Wishes, Instant)>,
}

impl Uplinks {
    pub fn id(&self, name: &UplinkName) -> Result<BondId> {
        self.running.get(name).map(|spec| spec.id).ok_or_else(|| match self.failures.get(name) {
            Some(failure) => anyhow!("{failure}"),
            None => anyhow!("the node config has no uplink \"{name}\""),
        })
    }
}

fn key_of(name: &UplinkName) -> Result<AttachmentId> {
    Ok(AttachmentId::new(&name.as_str().parse()?, &"<uplink>".parse()?))
}

fn held(bond: &Bond) -> [Option<IfIndex>; MAX_SEATS] {
    bond.members.each_ref().map(|it| Some(IfIndex(it.ifindex.get() as u32)).filter(|it| it.0 != 0))
}

impl Bonds {
    /// Makes the kernel match `wishes`, if anything may have changed, and
    /// returns the kind of each part that it had to repair.
    pub fn keep_uplinks(
        &mut self,
        kernel: &mut Kernel,
        host: &Host,
        wishes: Wishes,
    ) -> Result<Vec<&'static str>> {
        let is_stale = self.monitor.host_changed.load(SeqCst);
        let last = self.uplinks.last.as_ref().filter(|(last, _)| *last == wishes);
        if last.is_some_and(|(_, due)| Instant::now() < *due && (!is_stale || wishes.is_empty())) {
            return Ok(Vec::new());
        }
        let is_audit = last.is_some();
        self.retire_uplinks(kernel, host, &wishes)?;
        self.survey(host, !wishes.is_empty())?;
        let has_overflowed =
            self.uplinks.sockets.as_ref().is_some_and(|it| it.newsfeed.take_overflow());
        let mut made = Vec::new();
        self.uplinks.failures.clear();
        for (name, wish) in &wishes {
            match self.keep_uplink(kernel, host, name, wish, has_overflowed) {
                Ok(parts) => made.extend(parts.into_iter().filter(|_| is_audit)),
                Err(error) => {
                    self.uplinks.failures.insert(name.clone(), format!("uplink {name}: {error:#}"));
                }
            }
        }
        self.board.set_problems(self.uplinks.failures.values().cloned().collect());
        self.uplinks.last = Some((wishes, Instant::now() + AUDIT_INTERVAL));
        Ok(made)
    }

    /// Opens or closes the host's sockets, and lists its links if they have changed.
    fn survey(&mut self, host: &Host, is_needed: bool) -> Result<()> {
        let is_opening = is_needed && self.uplinks.sockets.is_none();
        if is_opening {
            let newsfeed = Arc::new(Newsfeed::of_links(&host.netns)?);
            let (wire, cookie) = (Arc::new(Wire::open(&host.netns)?), host.netns.cookie()?);
            let copy = newsfeed.clone();
            self.monitor.call(move |monitor| monitor.follow_host(Some(copy)))??;
            self.uplinks.sockets = Some(Sockets { newsfeed, wire, cookie });
        } else if !is_needed && self.uplinks.sockets.take().is_some() {
            self.monitor.call(|monitor| monitor.follow_host(None))??;
        }
        if is_needed && (self.monitor.host_changed.swap(false, SeqCst) || is_opening) {
            let links = Facts::list(&host.netlink);
            self.uplinks.links =
                links.inspect_err(|_| self.monitor.host_changed.store(true, SeqCst))?;
        }
        Ok(())
    }

    fn retire_uplinks(&mut self, kernel: &mut Kernel, host: &Host, wishes: &Wishes) -> Result<()> {
        let wanted = wishes.keys().map(key_of).collect::<Result<BTreeSet<_>>>()?;
        for (id, key) in self.board.tables.uplinks() {
            // A pod whose record is damaged still needs its uplink.
            if wanted.contains(&key) || kernel.bonds.has_stations(id) {
                continue;
            }
            self.monitor.call(move |monitor| monitor.remove(id))?;
            self.board.withdraw(id);
            self.uplinks.running.retain(|_, spec| spec.id != id);
            give_back_all(&host.netlink, self.board.tables.bond(id))?;
            kernel.forget(key)?;
            kernel.bonds.free_bond(id)?;
        }
        Ok(())
    }

    fn keep_uplink(
        &mut self,
        kernel: &mut Kernel,
        host: &Host,
        name: &UplinkName,
        wish: &Wish,
        has_overflowed: bool,
    ) -> Result<Vec<&'static str>> {
        let (tables, key) = (self.board.tables, key_of(name)?);
        let id = (tables.claim_uplink(key))
            .with_context(|| format!("a node holds at most {MAX_UPLINKS} uplinks"))?;
        let sockets = self.uplinks.sockets.as_ref().context("the host is not watched")?;
        let (newsfeed, cookie) = (sockets.newsfeed.clone(), sockets.cookie);
        let last = self.uplinks.running.get(name);
        let options = wish.options.as_ref().or(last.map(|last| &last.options));
        let mut spec = Spec {
            options: options.cloned().unwrap_or_default(),
            probe_tag: vlan_tag(wish.probe_vlan),
            wire: sockets.wire.clone(),
            seats: Default::default(),
            primary: None,
            policy: None,
            all_active: false,
            id,
        };
        let (netns, netlink, xdp) = (&host.netns, &host.netlink, spec.options.xdp);
        let (made, problems) = (Vec::new(), Vec::new());
        let mut crew = Crew { kernel, id, key, netns, netlink, xdp, made, problems };
        // The monitor empties the seat of a link that leaves, but its pins stay.
        let mut before = held(tables.bond(id));
        for (seat, member) in last.into_iter().flat_map(Spec::seated) {
            before[seat.index()].get_or_insert(member.facts.index);
        }
        let labels = self.uplinks.seat_links(&mut crew, &mut spec, wish, last);
        let mut card = members::card(&spec, labels, std::mem::take(&mut crew.problems));
        card.status.uplink = Some(name.clone());
        self.board.publish(id, card);

        let made = crew.made;
        let newcomers = self.run_bond(kernel, &spec, cookie)?;
        self.uplinks.running.insert(name.clone(), spec.clone());
        members::catch_up(&newsfeed, &spec, &newcomers, has_overflowed)?;
        let (problems, xdp) = (Vec::new(), spec.options.xdp);
        let crew = Crew { kernel, id, key, netns, netlink, xdp, made, problems };
        for seat in Seat::all().filter(|seat| spec.seats[seat.index()].is_none()) {
            before[seat.index()].into_iter().for_each(|link| crew.unseat(seat, link));
        }
        Ok(crew.made)
    }

    /// The largest MTU that all the uplink's links carry. It is an error if
    /// none of them is on this node.
    pub fn uplink_mtu(&self, name: &UplinkName, host: &Netlink) -> Result<u32> {
        let id = self.uplinks.id(name)?;
        let mut mtus = Vec::new();
        for link in held(self.board.tables.bond(id)).into_iter().flatten() {
            mtus.extend(host.link_by_index(link)?.map(|link| link.mtu));
        }
        mtus.into_iter().min().with_context(|| {
            let problems = self.board.card(id).unwrap_or_default().status.problems.join("; ");
            format!("the uplink \"{name}\" has no link on this node: {problems}")
        })
    }
}

impl Uplinks {
    /// The links that the wish names and that no other uplink has.
    fn find_links(&self, crew: &mut Crew<'_>, wish: &Wish) -> Vec<(String, Option<&Facts>)> {
        let tables = crew.kernel.bonds.tables;
        let selectors = match &wish.selectors {
            Ok(selectors) => selectors,
            Err(problem) => {
                crew.problems.push(problem.clone());
                let held = held(tables.bond(crew.id));
                let kept = self.links.iter().filter(|link| held.contains(&Some(link.index)));
                return kept.map(|link| (link.name.clone(), Some(link))).collect();
            }
        };
        let others = tables.uplinks().filter(|(id, _)| *id != crew.id);
        let taken: Vec<_> = others.flat_map(|(id, _)| held(tables.bond(id))).flatten().collect();
        let mut found: Vec<(String, Option<&Facts>)> = Vec::new();
        for selector in selectors {
            let link = resolve::find(selector, &self.links);
            let problem = match link {
                None => "is not on this node",
                Some(_) if found.iter().any(|(_, other)| *other == link) => {
                    crew.problems.push(format!("the link {} is named twice", Quoted(selector)));
                    continue;
                }
                Some(link) if taken.contains(&link.index) => "belongs to another uplink",
                Some(link) if link.mac.is_none() || link.is(LinkFlags::Loopback) => {
                    "is not Ethernet"
                }
                Some(link) => {
                    found.push((link.name.clone(), Some(link)));
                    continue;
                }
            };
            crew.problems.push(format!("the link {} {problem}", Quoted(selector)));
            found.push((selector.clone(), None));
        }
        found
    }

    fn seat_links(
        &self,
        crew: &mut Crew<'_>,
        spec: &mut Spec,
        wish: &Wish,
        last: Option<&Spec>,
    ) -> Vec<Label> {
        let found = self.find_links(crew, wish);
        let held = held(crew.kernel.bonds.tables.bond(crew.id));
        let indexes: Vec<_> = found.iter().map(|(_, link)| link.map(|link| link.index)).collect();
        let primary = spec.options.primary.as_ref().and_then(|it| resolve::find(it, &self.links));
        let mut labels = Vec::new();
        for ((name, link), seat) in found.into_iter().zip(resolve::seats(&indexes, held)) {
            labels.push((seat, name, link.and_then(|link| link.permanent_mac.or(link.mac))));
            let Some(link) = link else { continue };
            if let Some(old) = held[seat.index()].filter(|old| *old != link.index) {
                crew.unseat(seat, old);
            }
            let is_new = held[seat.index()] != Some(link.index);
            let seated = crew.seat(seat, link, last.and_then(|it| it.seats[seat.index()].as_ref()));
            match seated.and_then(|seated| crew.open_up(seat, link, is_new).map(|()| seated)) {
                Ok(seated) => spec.seats[seat.index()] = Some(seated),
                Err(error) => crew.problems.push(format!("{error:#}")),
            }
            if is_new && last.is_some() && spec.seats[seat.index()].is_some() {
                crew.made.push("uplink");
            }
            if primary == Some(link) {
                spec.primary = Some(seat);
            }
        }
        labels
    }
}

impl Crew<'_> {
    /// A NIC drops the pods' addresses and VLANs unless it is promiscuous. It is
    /// brought up only when it is new: an operator may take it down later.
    fn open_up(&mut self, seat: Seat, link: &Facts, is_new: bool) -> Result<()> {
        let mut flags = if is_new { LinkFlags::Up } else { LinkFlags::empty() };
        if !link.is(LinkFlags::Promisc) {
            let ours = &self.kernel.bonds.tables.bond(self.id).promiscuous;
            ours.set(Seats(ours.get() as u8).with(seat).0.into());
            self.made.extend((!is_new).then_some("uplink"));
            flags |= LinkFlags::Promisc;
        }
        if !link.is(flags) {
            self.netlink.set_flags(link.label(), flags, flags)?;
        }
        Ok(())
    }

    /// Lets go of a link, which may be gone. It carries on past errors.
    fn unseat(&self, seat: Seat, link: IfIndex) {
        let outcomes = [
            give_back(self.netlink, self.kernel.bonds.tables.bond(self.id), seat, link),
            self.kernel.detach_xdp(self.key, self.id.member(seat)),
            self.kernel.detach(&self.member_point(seat, link)),
        ];
        for error in outcomes.into_iter().filter_map(Result::err) {
            warn!("cannot let go of an uplink's link: {error:#}");
        }
    }
}

/// Takes off a link what is not pinned: clsact filters and promiscuous mode.
fn give_back(host: &Netlink, bond: &Bond, seat: Seat, index: IfIndex) -> Result<()> {
    let ours = Seats(bond.promiscuous.get() as u8);
    if let Some(link) = host.link_by_index(index)? {
        let filters = host.filters(index, Side::Ingress)?;
        for filter in filters.iter().filter(|filter| filter.is_ours()) {
            host.delete_filter(index, Side::Ingress, filter)?;
            host.remove_unused_clsact(index)?;
        }
        if ours.has(seat) {
            host.set_flags((index, &link.name), LinkFlags::Promisc, LinkFlags::empty())?;
        }
    }
    bond.promiscuous.set(ours.without(Seats::only(seat)).0.into());
    Ok(())
}

fn give_back_all(host: &Netlink, bond: &Bond) -> Result<()> {
    let seated = Seat::all().zip(held(bond)).filter_map(|(seat, link)| Some((seat, link?)));
    seated.map(|(seat, link)| give_back(host, bond, seat, link)).fold(Ok(()), Result::and)
}

/// For uninstalling: takes off every uplink's links what removing the pins
/// does not. No agent may be running.
pub fn give_back_uplinks(dir: &BpfDir) -> Result<()> {
    if !dir.map(weir_dataplane::bond::BONDS).exists() {
        return Ok(());
    }
    let (tables, host) = (Tables::open(dir)?, &Netlink::open()?);
    tables.uplinks().map(|(id, _)| give_back_all(host, tables.bond(id))).fold(Ok(()), Result::and)
}
