//! Recognising and removing what the stock `bandwidth` plugin puts on a host end.
//!
//! For a pod's ingress that is a root `tbf` with handle 1:. For its egress it is
//! an `ingress` qdisc, whose `u32` filter redirects to an ifb named `bwp...`.

use rtnetlink::packet_route::RouteNetlinkMessage;

use super::{
    HEADER_LEN,
    filter::{self, TcAttachType},
    message, qdisc,
};
use crate::{
    Result,
    link::{self, IfIndex, Link},
    netlink::{self, Body, Netlink},
};

const TBF_HANDLE: u32 = 1 << 16;
const IFB_PREFIX: &str = "bwp";
/// Calico's host ends. From 3.30 on it gives them the very same `tbf` itself.
const CALICO_PREFIX: &str = "cali";

const TCA_ACT_KIND: u16 = 1;
const TCA_ACT_OPTIONS: u16 = 2;
const TCA_MIRRED_PARMS: u16 = 2;
const TCA_U32_ACT: u16 = 7;
/// Where `struct tc_mirred` has its `ifindex`.
const MIRRED_IFINDEX: std::ops::Range<usize> = 24..28;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct BandwidthShaper {
    /// Whether it limits the pod's ingress.
    pub tbf: bool,
    /// Present if it limits the pod's egress.
    pub ifb: Option<Link>,
}

/// On Calico's links a `tbf` counts only beside a `bwp` ifb, which a Calico
/// that shapes would have deleted.
pub fn find(netlink: &Netlink, host_end: &Link) -> Result<BandwidthShaper> {
    let ifb = redirect(netlink, host_end)?.map(|(_, ifb)| ifb);
    let may_be_calicos = host_end.name.starts_with(CALICO_PREFIX) && ifb.is_none();
    Ok(BandwidthShaper { tbf: !may_be_calicos && has_tbf(netlink, host_end)?, ifb })
}

pub fn remove_ingress(netlink: &Netlink, host_end: &Link) -> Result<()> {
    match has_tbf(netlink, host_end)? {
        true => qdisc::delete(netlink, host_end.index, qdisc::ROOT),
        false => Ok(()),
    }
}

/// Other programs' filters stay, and with them the qdisc.
pub fn remove_egress(netlink: &Netlink, host_end: &Link) -> Result<()> {
    let Some((priority, ifb)) = redirect(netlink, host_end)? else { return Ok(()) };
    let mut filter = message(host_end.index, TcAttachType::Ingress.parent(), 0, None);
    filter.header.info = u32::from(priority) << 16;
    let deletion = RouteNetlinkMessage::DelTrafficFilter(filter);
    netlink.request("delete the stock plugin's filter", deletion, 0)?;
    if qdisc::get(netlink, host_end.index, qdisc::INGRESS)?.is_some_and(|it| it.kind == "ingress")
        && filter::list(netlink, host_end.index, TcAttachType::Ingress)?.is_empty()
    {
        qdisc::delete(netlink, host_end.index, qdisc::INGRESS)?;
    }
    link::delete(netlink, &ifb)
}

fn has_tbf(netlink: &Netlink, host_end: &Link) -> Result<bool> {
    let root = qdisc::get(netlink, host_end.index, qdisc::ROOT)?;
    Ok(root.is_some_and(|root| root.kind == "tbf" && root.handle == TBF_HANDLE))
}

/// The filter's priority, and the ifb that it leads to.
fn redirect(netlink: &Netlink, host_end: &Link) -> Result<Option<(u16, Link)>> {
    let query = message(host_end.index, TcAttachType::Ingress.parent(), 0, None);
    let action = format_args!("list the filters of {}", host_end.name);
    for body in netlink.dump(action, RouteNetlinkMessage::GetTrafficFilter(query))? {
        let Some(target) = redirect_target(&body) else { continue };
        if let Some(link) = link::by_index(netlink, target)?
            && link.is_kind("ifb")
            && link.name.starts_with(IFB_PREFIX)
        {
            return Ok(Some(((body.field(16) >> 16) as u16, link)));
        }
    }
    Ok(None)
}

/// Where a `u32` filter's `mirred` action sends packets.
fn redirect_target(filter: &Body) -> Option<IfIndex> {
    let is = |attributes, key, name| {
        netlink::attribute(attributes, key).is_some_and(|it| netlink::text(it) == name)
    };

    let attributes = filter.bytes().get(HEADER_LEN..).filter(|it| is(it, libc::TCA_KIND, "u32"))?;
    let actions =
        netlink::attribute(netlink::attribute(attributes, libc::TCA_OPTIONS)?, TCA_U32_ACT)?;
    let (_, mirred) =
        netlink::attributes(actions).find(|(_, it)| is(it, TCA_ACT_KIND, "mirred"))?;
    let parameters =
        netlink::attribute(netlink::attribute(mirred, TCA_ACT_OPTIONS)?, TCA_MIRRED_PARMS)?;
    netlink::number(parameters.get(MIRRED_IFINDEX)?).map(IfIndex)
}
