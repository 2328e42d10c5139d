//! Giving each of an uplink's links a seat, and taking it away again.

use anyhow::Result;
use rtnetlink::packet_route::link::LinkFlags;
use tracing::warn;
use weir_api::text::Quoted;
use weir_dataplane::bond::{Seat, Seats};
use weir_net::link::IfIndex;

use super::{Uplinks, give_back::give_back, held, resolve, wish::Wish};
use crate::{
    bond::{
        facts::Facts,
        members::{Crew, Label},
        spec::Spec,
    },
    telemetry::Part,
};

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

    pub(super) fn seat_links(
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
                crew.made.push(Part::Uplink);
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
            self.made.extend((!is_new).then_some(Part::Uplink));
            flags |= LinkFlags::Promisc;
        }
        if !link.is(flags) {
            self.netlink.set_flags(link.label(), flags, flags)?;
        }
        Ok(())
    }

    /// Lets go of a link, which may be gone. It carries on past errors.
    pub(super) fn unseat(&self, seat: Seat, link: IfIndex) {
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
