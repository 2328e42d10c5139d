//! Keeping one member's programs in place, for a pod's bond or an uplink.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, bail};
use weir_api::{
    bond::XdpMode,
    bond_status::{BondStatus, LinkStatus},
    names::{AttachmentId, Mac},
    record::NetnsCookie,
};
use weir_dataplane::{
    bond::{BondId, Device, Seat, Trait},
    maps::{Hook, Slot},
};
use weir_net::{link::IfIndex, netlink::Netlink, netns::Netns, tc::filter::Side};

use super::{
    Bonds,
    board::Card,
    facts::Facts,
    sockets::Newsfeed,
    spec::{Seated, Spec},
    sysfs::Sysfs,
};
use crate::{
    kernel::{Attached, HookPoint, Kernel, Position, XdpPoint},
    telemetry::Part,
};

/// One pass over one bond's members.
pub struct Crew<'a> {
    pub kernel: &'a Kernel,
    pub id: BondId,
    /// The ID under which its links are pinned.
    pub key: AttachmentId,
    pub netns: &'a Netns,
    pub netlink: &'a Netlink,
    pub xdp: XdpMode,
    /// What was not there.
    pub made: Vec<Part>,
    pub problems: Vec<String>,
}

impl Crew<'_> {
    pub fn point(&self, hook: Hook, number: u32, link: IfIndex) -> HookPoint<'_> {
        HookPoint {
            attachment: self.key,
            slot: Slot(number),
            hook,
            instance: 0,
            netns: self.netns,
            netlink: self.netlink,
            link,
            side: Side::Ingress,
            position: Position::Last,
        }
    }

    /// The host's programs could drop the pods' frames, or end the chain, so on
    /// an uplink Weir's goes first. In a pod it takes every frame, and goes last.
    pub fn member_point(&self, seat: Seat, link: IfIndex) -> HookPoint<'_> {
        let (hook, position) = match self.id.is_uplink() {
            true => (Hook::UplinkIn, Position::First),
            false => (Hook::MemberIn, Position::Last),
        };
        let point = self.point(hook, self.id.member(seat).0, link);
        HookPoint { instance: seat.index(), position, ..point }
    }

    /// Says whether the hook had to be attached.
    pub fn attach(&self, point: HookPoint<'_>) -> Result<bool> {
        match self.kernel.attach(&point)? {
            Attached::Blocked if point.position == Position::First => {
                self.attach(HookPoint { position: Position::Last, ..point })
            }
            Attached::Blocked => bail!("another program's filter is where Weir's must go"),
            attached => Ok(attached == Attached::Newly),
        }
    }

    /// The same, telling the programs while the hook may run twice.
    fn attach_member(&self, point: HookPoint<'_>) -> Result<bool> {
        if self.kernel.is_attached(&point)? {
            return Ok(false);
        }
        let traits = &self.kernel.bonds.tables.bond(self.id).traits;
        traits.set(traits.get() | Trait::MovingHook as u64);
        let attached = self.attach(point);
        traits.set(traits.get() & !(Trait::MovingHook as u64));
        attached
    }

    /// Readies a link to be chosen. `last` is what the seat held before.
    pub fn seat(&mut self, seat: Seat, facts: &Facts, last: Option<&Seated>) -> Result<Seated> {
        let last = last.filter(|last| {
            last.facts.index == facts.index
                && last.files.as_ref().is_none_or(|files| files.carrier_changes().is_some())
        });
        let attached = self.attach_member(self.member_point(seat, facts.index));
        if attached.with_context(|| format!("the link {}", facts.name))? && last.is_some() {
            self.made.push(Part::Hook);
        }
        let has_xdp = self.keep_xdp(seat, facts, last)?;
        let open = || Sysfs::mount(self.netns)?.link(&facts.name).map(Arc::new);
        let files = last.and_then(|last| last.files.clone()).map_or_else(open, Ok);
        let files = files.inspect_err(|error| {
            self.problems.push(format!("{error:#}; a lost carrier may be seen a second late"));
        });
        let files = files.ok();
        let speed = files.as_ref().and_then(|files| files.speed()).or(last.and_then(|it| it.speed));
        Ok(Seated { facts: facts.clone(), probe_mac: None, files, speed, has_xdp })
    }

    /// Says whether it runs.
    fn keep_xdp(&mut self, seat: Seat, facts: &Facts, last: Option<&Seated>) -> Result<bool> {
        let (attachment, member) = (self.key, self.id.member(seat));
        // A veth's or tap's XDP saves nothing, and virtio's turns off offloads.
        let is_free = !self.id.is_uplink()
            && facts.kind.is_none()
            && facts.device.as_ref().is_some_and(|device| !device.starts_with("virtio"));
        let is_demanded = self.xdp == XdpMode::On;
        if self.xdp == XdpMode::Off || !(is_demanded || is_free) {
            return self.kernel.detach_xdp(attachment, member).map(|()| false);
        }
        let point = XdpPoint { attachment, member, netns: self.netns, link: facts.index };
        if self.kernel.has_xdp(&point)? {
            return Ok(true);
        }
        // A driver that has refused once would again.
        if !is_demanded && last.is_some_and(|last| !last.has_xdp) {
            return Ok(false);
        }
        let attached = self.kernel.attach_xdp(&point, is_demanded);
        match &attached {
            Ok(()) => self.made.extend(last.filter(|last| last.has_xdp).map(|_| Part::Hook)),
            Err(error) if is_demanded => {
                self.problems.push(format!("xdp is on, but {} refuses it: {error:#}", facts.name));
            }
            Err(_) => {}
        }
        Ok(attached.is_ok())
    }
}

/// A seat, the name to show for it, and the address that its link came with.
pub type Label = (Seat, String, Option<Mac>);

pub fn card(spec: &Spec, labels: Vec<Label>, problems: Vec<String>) -> Card {
    let (seats, links) = (labels.into_iter())
        .map(|(seat, name, permanent_mac)| {
            let member = spec.seats[seat.index()].as_ref();
            let (speed, xdp) = member.map_or((None, false), |it| (it.speed, it.has_xdp));
            (seat, LinkStatus { name, permanent_mac, speed, xdp, ..LinkStatus::default() })
        })
        .unzip();
    let status = BondStatus {
        mode: "active-backup".to_owned(),
        mac_policy: spec.policy,
        options: Some(spec.options.clone()),
        links,
        problems,
        ..BondStatus::default()
    };
    Card { status, seats, is_polled: spec.needs_poll() }
}

impl Bonds {
    /// Hands a bond to the tracer and to the monitor, which has made its choice
    /// when this returns.
    pub(super) fn run_bond(
        &mut self,
        kernel: &mut Kernel,
        spec: &Spec,
        cookie: NetnsCookie,
    ) -> Result<Vec<IfIndex>> {
        let device = |member: &Seated| Device {
            netns_cookie: cookie.0,
            ifindex: member.facts.index.0.into(),
        };
        let devices: BTreeMap<_, _> =
            spec.seated().map(|(seat, member)| (device(member), spec.id.member(seat))).collect();
        let copy = spec.clone();
        let newcomers = self.monitor.call(move |monitor| monitor.configure(copy))?;
        // Not before, or the tracer could choose a seat that is still empty.
        kernel.bonds.watch(spec.id, &devices)?;
        self.start_tracing();
        Ok(newcomers)
    }
}

/// Has the monitor told the state of links that it may have missed news of.
pub fn catch_up(newsfeed: &Newsfeed, spec: &Spec, newcomers: &[IfIndex], all: bool) -> Result<()> {
    (spec.seated().map(|(_, member)| member.facts.index))
        .filter(|index| all || newcomers.contains(index))
        .try_for_each(|index| newsfeed.ask(index))
}
