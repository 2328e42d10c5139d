//! The node's shared uplinks: taking their links, following them as they come
//! and go, and giving them back.

mod give_back;
mod resolve;
mod seating;
mod wish;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use weir_api::{
    names::{AttachmentId, UplinkName},
    record::NetnsCookie,
};
use weir_dataplane::bond::{Bond, BondId, MAX_SEATS, MAX_UPLINKS, Seat};
use weir_net::{link::IfIndex, netlink::Netlink};

use self::{
    give_back::give_back_all,
    wish::{Wish, Wishes},
};
pub use self::{give_back::give_back_uplinks, wish::wishes};
use super::{
    Bonds,
    facts::Facts,
    frames::vlan_tag,
    members::{self, Crew},
    sockets::{Newsfeed, Wire},
    spec::Spec,
};
use crate::{kernel::Kernel, site::Host, telemetry::Part};

/// How often the links' hooks are checked when nothing is known to have changed.
const AUDIT_INTERVAL: Duration = Duration::from_secs(2);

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
    /// returns each part that it had to repair.
    pub fn keep_uplinks(
        &mut self,
        kernel: &mut Kernel,
        host: &Host,
        wishes: Wishes,
    ) -> Result<Vec<Part>> {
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
    ) -> Result<Vec<Part>> {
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
