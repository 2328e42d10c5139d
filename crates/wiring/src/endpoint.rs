//! An attachment's place in the kernel: its namespace and its links.

use weir_api::names::IfName;
use weir_net::{
    Result,
    link::{self, GSO_MAX_SEGS, IfIndex, Link, LinkHandle},
    netlink::Netlink,
    netns::Netns,
    peer::{self, HostEnd},
    tc::{
        self, ifb,
        pacer::{self, Root},
    },
};

use crate::link_record::LinkRecord;

/// The node's own namespace.
pub struct Host {
    pub netns: Netns,
    pub netlink: Netlink,
}

impl Host {
    pub fn open() -> Result<Self> {
        Ok(Self { netns: Netns::current()?, netlink: Netlink::open()? })
    }
}

/// It keeps the pod's namespace alive, so it is open only while it is worked on.
pub struct Endpoint<'a> {
    pub host: &'a Host,
    pub netns: Netns,
    pub netlink: Netlink,
    pub link: Link,
    pub peer: Option<HostEnd>,
}

impl<'a> Endpoint<'a> {
    /// `None` if the pod has no such interface. The name counts only where the index
    /// is unknown: a pod must not shed its limit by renaming links.
    pub fn open(
        host: &'a Host,
        netns: Netns,
        name: &IfName,
        index: Option<IfIndex>,
    ) -> Result<Option<Self>> {
        let netlink = netns.netlink()?;
        let link = match index {
            Some(index) => link::by_index(&netlink, index)?,
            None => link::by_name(&netlink, name.as_str())?,
        };
        let Some(link) = link else { return Ok(None) };
        let peer = peer::host_end(&host.netlink, &netns, &netlink, &link)?;
        Ok(Some(Self { host, netns, netlink, link, peer }))
    }

    pub fn pod_end(&self) -> LinkHandle<'_> {
        LinkHandle {
            netns: &self.netns,
            netlink: &self.netlink,
            link: &self.link,
            is_on_host: false,
        }
    }

    pub fn host_end(&self) -> Option<LinkHandle<'_>> {
        let Host { netns, netlink } = self.host;
        Some(match self.peer.as_ref()? {
            HostEnd::OnHost(link) => LinkHandle { netns, netlink, link, is_on_host: true },
            HostEnd::InPod(link) => LinkHandle { link, ..self.pod_end() },
        })
    }

    /// Removes Weir's filters, pacers, GSO cap and ifb without the agent, whose
    /// pins the caller must remove. It carries on past errors, and returns the first.
    pub fn strip(&self, links: Option<&LinkRecord>) -> Result<()> {
        let restore_gso = || {
            let former = match links.and_then(|links| links.gso_max_segs) {
                Some(former) => former,
                // Release 0.1.0 noted nothing.
                None if matches!(pacer::root(&self.netlink, self.link.index)?, Root::Ours(_)) => {
                    GSO_MAX_SEGS
                }
                None => return Ok(()),
            };
            link::set_gso_max_segs(&self.netlink, &self.link, former)
        };
        restore_gso()
            .and(self.host_end().map_or(Ok(()), |end| tc::strip_link(end.netlink, end.link)))
            .and(tc::strip_link(&self.netlink, &self.link))
            .and(ifb::remove(&self.netlink, self.link.index))
    }
}
