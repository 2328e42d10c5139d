//! Recognising and removing what the stock `bandwidth` plugin puts on a host end.
//!
//! For a pod's ingress that is a root `tbf` with handle 1:. For its egress it is
//! an `ingress` qdisc, whose `u32` filter redirects to an ifb named `bwp...`.

use rtnetlink::packet_route::RouteNetlinkMessage;

use super::{
    HEADER_LEN, TCA_ACT_KIND, TCA_ACT_OPTIONS, TCA_MIRRED_PARMS, filter::Side, message, qdisc,
};
use crate::{
    Result,
    link::{IfIndex, Link},
    netlink::{self, Body, Netlink},
};

const TBF_HANDLE: u32 = 1 << 16;
const IFB_PREFIX: &str = "bwp";
/// Calico's host ends. From 3.30 on it gives them the very same `tbf` itself.
const CALICO_PREFIX: &str = "cali";

const TCA_U32_ACT: u16 = 7;
/// Where `struct tc_mirred` has its `ifindex`.
const MIRRED_IFINDEX: std::ops::Range<usize> = 24..28;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StockShaper {
    /// Whether it limits the pod's ingress.
    pub tbf: bool,
    /// Present if it limits the pod's egress.
    pub ifb: Option<Link>,
}

impl Netlink {
    /// On Calico's links a `tbf` counts only beside a `bwp` ifb, which a Calico
    /// that shapes would have deleted.
    pub fn stock_shaper(&self, host_end: &Link) -> Result<StockShaper> {
        let ifb = self.stock_redirect(host_end)?.map(|(_, ifb)| ifb);
        let may_be_calicos = host_end.name.starts_with(CALICO_PREFIX) && ifb.is_none();
        Ok(StockShaper { tbf: !may_be_calicos && self.has_stock_tbf(host_end)?, ifb })
    }

    pub fn remove_stock_ingress(&self, host_end: &Link) -> Result<()> {
        match self.has_stock_tbf(host_end)? {
            true => self.delete_qdisc(host_end.index, qdisc::ROOT),
            false => Ok(()),
        }
    }

    /// Other programs' filters stay, and with them the qdisc.
    pub fn remove_stock_egress(&self, host_end: &Link) -> Result<()> {
        let Some((priority, ifb)) = self.stock_redirect(host_end)? else { return Ok(()) };
        let mut filter = message(host_end.index, Side::Ingress.parent(), 0, None);
        filter.header.info = u32::from(priority) << 16;
        let deletion = RouteNetlinkMessage::DelTrafficFilter(filter);
        self.request("delete the stock plugin's filter", deletion, 0)?;
        if self.qdisc(host_end.index, qdisc::INGRESS)?.is_some_and(|it| it.kind == "ingress")
            && self.filters(host_end.index, Side::Ingress)?.is_empty()
        {
            self.delete_qdisc(host_end.index, qdisc::INGRESS)?;
        }
        self.delete_link(&ifb)
    }

    fn has_stock_tbf(&self, host_end: &Link) -> Result<bool> {
        let root = self.qdisc(host_end.index, qdisc::ROOT)?;
        Ok(root.is_some_and(|root| root.kind == "tbf" && root.handle == TBF_HANDLE))
    }

    /// The filter's priority, and the ifb that it leads to.
    fn stock_redirect(&self, host_end: &Link) -> Result<Option<(u16, Link)>> {
        let query = message(host_end.index, Side::Ingress.parent(), 0, None);
        let action = format_args!("list the filters of {}", host_end.name);
        for body in self.dump(action, RouteNetlinkMessage::GetTrafficFilter(query))? {
            let Some(target) = redirect_target(&body) else { continue };
            if let Some(link) = self.link_by_index(target)?
                && link.is_kind("ifb")
                && link.name.starts_with(IFB_PREFIX)
            {
                return Ok(Some(((body.field(16) >> 16) as u16, link)));
            }
        }
        Ok(None)
    }
}

/// Where a `u32` filter's `mirred` action sends packets.
fn redirect_target(filter: &Body) -> Option<IfIndex> {
    fn child(attributes: &[u8], wanted: u16) -> Option<&[u8]> {
        netlink::attributes(attributes).find(|(kind, _)| *kind == wanted).map(|(_, value)| value)
    }
    let is =
        |attributes, key, name| child(attributes, key).is_some_and(|it| netlink::text(it) == name);

    let attributes = filter.bytes().get(HEADER_LEN..).filter(|it| is(it, libc::TCA_KIND, "u32"))?;
    let actions = child(child(attributes, libc::TCA_OPTIONS)?, TCA_U32_ACT)?;
    let (_, mirred) =
        netlink::attributes(actions).find(|(_, it)| is(it, TCA_ACT_KIND, "mirred"))?;
    let parameters = child(child(mirred, TCA_ACT_OPTIONS)?, TCA_MIRRED_PARMS)?;
    netlink::number(parameters.get(MIRRED_IFINDEX)?).map(IfIndex)
}
