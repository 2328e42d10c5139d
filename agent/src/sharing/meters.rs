//! The hooks that measure the load of the pools' links.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use weir_api::{paths::BpfDir, rate::Direction};
use weir_bpf::{Attached, HookPoint, Hooks, METERS_KEY, PoolMaps, Position};
use weir_dataplane::{
    maps::{Hook, Slot},
    sharing::METERS,
};
use weir_net::{
    link::{self, IfIndex, Link, LinkHandle},
    netlink::Netlink,
    tc::filter::{self, TcAttachType},
};
use weir_wiring::endpoint::Host;

/// How a link is measured in one direction.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Metering {
    #[default]
    Off,
    /// Ahead of any program that could take a packet away.
    First,
    /// Behind an uplink's own hook, which must be first, and so without its pods' ingress.
    BehindUplink,
}

pub type Meters = BTreeMap<IfIndex, weir_api::rate::PerDirection<Metering>>;

fn point<'a>(host: &'a Host, link: &'a Link, direction: Direction) -> HookPoint<'a> {
    let (hook, side) = match direction {
        Direction::Ingress => (Hook::LinkIn, TcAttachType::Ingress),
        Direction::Egress => (Hook::LinkOut, TcAttachType::Egress),
    };
    HookPoint {
        attachment: METERS_KEY,
        slot: Slot(link.index.0),
        instance: link.index.0 as usize,
        link: LinkHandle { netns: &host.netns, netlink: &host.netlink, link, is_on_host: true },
        position: Position::First,
        hook,
        side,
    }
}

/// Makes one direction of a link as `metering` says. Returns whether a hook had to be attached.
pub fn set(
    hooks: &Hooks,
    host: &Host,
    link: &Link,
    direction: Direction,
    metering: Metering,
) -> Result<bool> {
    let first = point(host, link, direction);
    let mut attached = match metering {
        Metering::Off => return hooks.detach(&first).map(|()| false),
        Metering::First => hooks.attach(&first)?,
        Metering::BehindUplink => Attached::Blocked,
    };
    if attached == Attached::Blocked {
        attached = hooks.attach(&HookPoint { position: Position::Anywhere, ..first })?;
    }
    ensure!(attached != Attached::Blocked, "another program's qdisc leaves no room for a hook");
    Ok(attached == Attached::Newly)
}

/// The link may be gone.
pub fn remove(hooks: &Hooks, maps: &mut PoolMaps, host: &Host, index: IfIndex) -> Result<()> {
    let found = link::by_index(&host.netlink, index)?;
    let link = found.clone().unwrap_or(Link { index, ..Link::default() });
    for direction in Direction::BOTH {
        let detached = hooks.detach(&point(host, &link, direction));
        if found.is_some() {
            detached?;
        }
    }
    maps.remove_meter(index)
}

/// For uninstalling: takes off the links what removing the pins does not. No agent may be running.
pub fn remove_filters(dir: &BpfDir) -> Result<()> {
    if !dir.map(METERS).exists() {
        return Ok(());
    }
    let host = Netlink::open()?;
    for index in PoolMaps::open(dir)?.metered_links()? {
        if link::by_index(&host, index)?.is_some() {
            filter::remove_ours(&host, index, TcAttachType::Ingress)?;
            filter::remove_ours(&host, index, TcAttachType::Egress)?;
        }
    }
    Ok(())
}
