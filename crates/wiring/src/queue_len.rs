//! Putting back a `txqueuelen` of 0, which many CNIs give their veths. The kernel raises it
//! to 1000 when the link gets any qdisc, and leaves it so.

use weir_net::{
    Result,
    link::{self, LinkHandle},
    tc::{
        pacer::{self, Root},
        qdisc,
    },
};

use crate::{
    endpoint::Endpoint,
    link_record::{End, LinkRecord},
};

const RAISED: u32 = 1000;

fn ends<'a>(endpoint: &'a Endpoint<'_>) -> impl Iterator<Item = (End, LinkHandle<'a>)> {
    let handles = endpoint.pod_ends().into_iter().chain(endpoint.host_ends());
    handles.map(|(_, it)| (End { index: it.link.index, is_on_host: it.is_on_host }, it))
}

/// Notes the links that have none, and says whether any is new.
pub fn note(endpoint: &Endpoint<'_>, links: &mut LinkRecord) -> bool {
    let before = links.zero_queue_len.len();
    for (end, handle) in ends(endpoint) {
        if handle.link.tx_queue_len == 0 && !links.zero_queue_len.contains(&end) {
            links.zero_queue_len.push(end);
        }
    }
    links.zero_queue_len.len() > before
}

/// Call it once Weir's qdiscs are gone. Another's qdisc would have raised the length too.
pub fn restore(endpoint: &Endpoint<'_>, links: &LinkRecord) -> Result<()> {
    for (end, LinkHandle { netlink, link, .. }) in ends(endpoint) {
        if links.zero_queue_len.contains(&end)
            && link.tx_queue_len == RAISED
            && pacer::root(netlink, link.index)? == Root::Default
            && qdisc::get(netlink, link.index, qdisc::INGRESS)?.is_none()
        {
            link::set_tx_queue_len(netlink, link, 0)?;
        }
    }
    Ok(())
}
