//! A port's neighbour timer, which gives the programs a frame to announce a switch with.
//!
//! The kernel keeps asking for an address that never answers, with or without the agent. The hook
//! on the port takes each request, so none reaches the pod or the network.

use anyhow::Result;
use rtnetlink::packet_route::link::LinkFlags;
use weir_dataplane::bond::topic::TIMER_ADDRESS;
use weir_net::{
    link::{self, LinkHandle},
    neighbour,
    sysctl::{self, Sysctls},
};

/// The longest that a switch goes unannounced while the agent is down.
const INTERVAL_MILLIS: &str = "200";
/// Six years' worth.
const REQUESTS: &str = "1000000000";
/// The port answers no request, whatever its address.
const IGNORE_ALL: &str = "8";

/// It may be repeated, and has to be whenever the port has lost carrier.
pub fn start(LinkHandle { netns, netlink, link: port, .. }: LinkHandle<'_>) -> Result<()> {
    if port.is(LinkFlags::Noarp) {
        let sysctls = Sysctls::of(netns)?;
        sysctls.set(&sysctl::ipv4(&port.name, "arp_ignore"), IGNORE_ALL)?;
        sysctls.set(&format!("ipv4/neigh/{}/retrans_time_ms", port.name), INTERVAL_MILLIS)?;
        sysctls.set(&format!("ipv4/neigh/{}/mcast_solicit", port.name), REQUESTS)?;
        link::set_flags(netlink, port, LinkFlags::Noarp, LinkFlags::empty())?;
    }
    Ok(neighbour::solicit_outside_limit(netlink, port.index, TIMER_ADDRESS.into())?)
}
