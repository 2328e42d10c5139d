//! Recognising and removing what the stock `bandwidth` plugin puts on a host end.
//!
//! For a pod's ingress that is a root `tbf` with handle 1:. For its egress it is
//! an `ingress` qdisc, whose `u32` filter redirects to an ifb named `bwp...`.

use rtnetlink::packet_route::{RouteNetlinkMessage, link::LinkAttribute};

use super::{
    filter::{self, Parent, TcAttachType},
    message, qdisc,
};
use crate::{
    Result,
    link::{self, Link},
    netlink::Netlink,
};

const TBF_HANDLE: u32 = 1 << 16;
const IFB_PREFIX: &str = "bwp";
/// The alias of an ifb whose work Weir does.
const UNUSED: &str = "replaced by Weir, and kept for the bandwidth plugin's CHECK";
/// Calico's host ends. From 3.30 on it gives them the very same `tbf` itself.
const CALICO_PREFIX: &str = "cali";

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
    Ok(BandwidthShaper { tbf: !may_be_calicos && tbf(netlink, host_end)?.is_some(), ifb })
}

pub fn remove_ingress(netlink: &Netlink, host_end: &Link) -> Result<()> {
    match tbf(netlink, host_end)? {
        Some(tbf) => qdisc::delete(netlink, host_end.index, qdisc::ROOT, &tbf),
        None => Ok(()),
    }
}

/// Other programs' filters stay, and with them the qdisc. So does the ifb, which then gets
/// no packets: the plugin's CHECK fails without it.
pub fn remove_egress(netlink: &Netlink, host_end: &Link) -> Result<()> {
    let Some((priority, ifb)) = redirect(netlink, host_end)? else { return Ok(()) };
    let mut filter = message(host_end.index, Parent::from(TcAttachType::Ingress).handle(), 0, None);
    filter.header.info = u32::from(priority) << 16;
    let deletion = RouteNetlinkMessage::DelTrafficFilter(filter);
    netlink.request("delete the stock plugin's filter", deletion, 0)?;
    if let Some(ingress) = qdisc::get(netlink, host_end.index, qdisc::INGRESS)?
        && ingress.kind == "ingress"
        && filter::list(netlink, host_end.index, TcAttachType::Ingress)?.is_empty()
    {
        qdisc::delete(netlink, host_end.index, qdisc::INGRESS, &ingress)?;
    }
    let labelled =
        link::change(ifb.index).append_extra_attribute(LinkAttribute::IfAlias(UNUSED.into()));
    link::set(netlink, format_args!("set the alias of {}", ifb.name), labelled.build())
}

/// Whether the link is one of the plugin's ifbs, and Weir has not taken its place.
pub fn is_ifb_in_use(link: &Link) -> bool {
    is_its_ifb(link) && link.alias != UNUSED
}

/// Deletes the plugin's ifb, unless its own DEL has.
pub fn remove_ifb(netlink: &Netlink, name: &str) -> Result<()> {
    let ifb = link::by_name(netlink, name)?.filter(is_its_ifb);
    ifb.map_or(Ok(()), |ifb| link::delete(netlink, &ifb))
}

fn is_its_ifb(link: &Link) -> bool {
    link.is_kind("ifb") && link.name.starts_with(IFB_PREFIX)
}

fn tbf(netlink: &Netlink, host_end: &Link) -> Result<Option<qdisc::Qdisc>> {
    let root = qdisc::get(netlink, host_end.index, qdisc::ROOT)?;
    Ok(root.filter(|root| root.kind == "tbf" && root.handle == TBF_HANDLE))
}

/// The filter's priority, and the ifb that it leads to.
fn redirect(netlink: &Netlink, host_end: &Link) -> Result<Option<(u16, Link)>> {
    for filter in filter::list(netlink, host_end.index, TcAttachType::Ingress)? {
        if let Some(target) = filter.redirects_to
            && let Some(ifb) = link::by_index(netlink, target)?.filter(is_its_ifb)
        {
            return Ok(Some((filter.priority, ifb)));
        }
    }
    Ok(None)
}
