//! Keeping one bond's programs on its members, for a pod's bond or an uplink.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use weir_api::{bond::XdpMode, names::AttachmentId};
use weir_bpf::{Attached, Datapath, HookPoint, Position, XdpPoint};
use weir_dataplane::{
    bond::{Bond, BondFlags, BondId, MAX_MEMBERS, MemberIndex},
    maps::{Hook, Slot},
};
use weir_net::{
    link::{IfIndex, Link, LinkHandle},
    netlink::Netlink,
    netns::Netns,
    sysfs::Sysfs,
    tc::filter::TcAttachType,
    watch::LinkWatcher,
};

use super::spec::{BondSpec, MemberLink};
use crate::status::counters::RepairKind;

/// Attaches a hook, and says whether it had to. One that cannot go first goes last.
pub fn attach(datapath: &Datapath, point: HookPoint<'_>) -> Result<bool> {
    match datapath.hooks.attach(&point)? {
        Attached::Blocked if point.position == Position::First => {
            attach(datapath, HookPoint { position: Position::Last, ..point })
        }
        Attached::Blocked => bail!("another program's filter is where Weir's must go"),
        attached => Ok(attached == Attached::Newly),
    }
}

/// One pass over one bond's members.
pub struct MemberAttacher<'a> {
    pub datapath: &'a Datapath,
    pub id: BondId,
    /// The ID under which its links are pinned.
    key: AttachmentId,
    /// The members' namespace.
    netns: &'a Netns,
    pub netlink: &'a Netlink,
    xdp: XdpMode,
    /// What was not there.
    pub created: Vec<RepairKind>,
    pub problems: Vec<String>,
}

impl<'a> MemberAttacher<'a> {
    pub fn new(
        datapath: &'a Datapath,
        spec: &BondSpec,
        key: AttachmentId,
        netns: &'a Netns,
        netlink: &'a Netlink,
    ) -> Self {
        let (id, xdp) = (spec.id, spec.options.xdp);
        Self { datapath, id, key, netns, netlink, xdp, created: Vec::new(), problems: Vec::new() }
    }

    pub fn bond(&self) -> &'static Bond {
        self.datapath.bonds.arrays.bond(self.id)
    }

    /// The host's programs could drop the pods' frames, or end the chain, so on
    /// an uplink Weir's goes first. In a pod it takes every frame, and goes last.
    fn point<'b>(&'b self, index: MemberIndex, link: &'b Link) -> HookPoint<'b> {
        let is_on_host = self.id.is_uplink();
        let (hook, position) = if is_on_host {
            (Hook::UplinkIn, Position::First)
        } else {
            (Hook::MemberIn, Position::Last)
        };
        HookPoint {
            attachment: self.key,
            slot: Slot(self.id.member(index).0),
            instance: index.get(),
            link: LinkHandle { netns: self.netns, netlink: self.netlink, link, is_on_host },
            side: TcAttachType::Ingress,
            hook,
            position,
        }
    }

    /// Says whether the hook had to be attached. The programs are told while it may run twice.
    fn attach_hook(&self, point: HookPoint<'_>) -> Result<bool> {
        if self.datapath.hooks.is_attached(&point)? {
            return Ok(false);
        }
        let (flags, moving) = (&self.bond().flags, BondFlags::MOVING_HOOK.bits());
        flags.set(flags.get() | moving);
        let attached = attach(self.datapath, point);
        flags.set(flags.get() & !moving);
        attached
    }

    /// Readies a link to be chosen. `last` is what the member was before.
    pub fn add_member(
        &mut self,
        member_index: MemberIndex,
        link: &Link,
        last: Option<&MemberLink>,
    ) -> Result<MemberLink> {
        let last = last.filter(|last| {
            last.link.index == link.index
                && last.files.as_ref().is_none_or(|files| files.carrier_changes().is_some())
        });
        let attached = self.attach_hook(self.point(member_index, link));
        if attached.with_context(|| format!("the link {}", link.name))? && last.is_some() {
            self.created.push(RepairKind::Hook);
        }
        let has_xdp = self.ensure_xdp(member_index, link, last)?;
        let open = || Sysfs::mount(self.netns)?.link(&link.name).map(Arc::new);
        let files = last.and_then(|last| last.files.clone()).map_or_else(open, Ok);
        let files = files.inspect_err(|error| {
            self.problems.push(format!("{error:#}; a lost carrier may be seen a second late"));
        });
        let files = files.ok();
        let speed = files.as_ref().and_then(|files| files.speed()).or(last.and_then(|it| it.speed));
        Ok(MemberLink { link: link.clone(), probe_mac: None, files, speed, has_xdp })
    }

    /// Says whether it runs.
    fn ensure_xdp(
        &mut self,
        member_index: MemberIndex,
        link: &Link,
        last: Option<&MemberLink>,
    ) -> Result<bool> {
        let (attachment, member) = (self.key, self.id.member(member_index));
        // A veth's or tap's XDP saves nothing, and virtio's turns off offloads.
        let is_free = !self.id.is_uplink()
            && link.kind.is_none()
            && link.device.as_ref().is_some_and(|device| !device.starts_with("virtio"));
        let is_demanded = self.xdp == XdpMode::On;
        if self.xdp == XdpMode::Off || !(is_demanded || is_free) {
            return self.datapath.xdp.detach(attachment, member).map(|()| false);
        }
        let point = XdpPoint { attachment, member, netns: self.netns, link: link.index };
        if self.datapath.xdp.is_attached(&point)? {
            return Ok(true);
        }
        // A driver that has refused once would again.
        if !is_demanded && last.is_some_and(|last| !last.has_xdp) {
            return Ok(false);
        }
        let attached = self.datapath.xdp.attach(&point, is_demanded);
        match &attached {
            Ok(()) => {
                self.created.extend(last.filter(|last| last.has_xdp).map(|_| RepairKind::Hook))
            }
            Err(error) if is_demanded => {
                self.problems.push(format!("xdp is on, but {} refuses it: {error:#}", link.name));
            }
            Err(_) => {}
        }
        Ok(attached.is_ok())
    }

    /// Lets go of a link, which may be gone. Its filters are the caller's to remove.
    pub fn remove_member(&self, index: MemberIndex, link: IfIndex) -> Result<()> {
        let link = Link { index: link, ..Link::default() };
        let xdp = self.datapath.xdp.detach(self.key, self.id.member(index));
        xdp.and(self.datapath.hooks.detach(&self.point(index, &link)))
    }
}

/// Has the monitor told the state of links whose events it may have missed.
pub fn catch_up(
    watcher: &LinkWatcher,
    spec: &BondSpec,
    newcomers: &[IfIndex],
    all: bool,
) -> Result<()> {
    (spec.present().map(|(_, member)| member.link.index))
        .filter(|index| all || newcomers.contains(index))
        .try_for_each(|index| Ok(watcher.ask(index)?))
}

/// The link that each member has in the maps.
pub fn member_links(bond: &Bond) -> [Option<IfIndex>; MAX_MEMBERS] {
    bond.members.each_ref().map(|it| Some(IfIndex(it.ifindex.get() as u32)).filter(|it| it.0 != 0))
}
