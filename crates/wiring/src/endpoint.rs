//! An attachment's place in the kernel: its namespace and its links.

use weir_api::names::{AttachmentId, IfName};
use weir_net::{
    Result, ifb,
    link::{self, GSO_MAX_SEGS, IfIndex, Link, LinkHandle},
    netlink::Netlink,
    netns::Netns,
    peer::{self, HostEnd},
    tc::{
        self,
        filter::{self, TcAttachType},
        pacer::{self, Root},
    },
};

use crate::{link_record::LinkRecord, queue_len, tso_sizing};

/// The node's own namespace.
pub struct Host {
    pub netns: Netns,
    pub netlink: Netlink,
}

impl Host {
    pub fn open() -> Result<Self> {
        Ok(Self { netns: Netns::current()?, netlink: Netlink::open()? })
    }

    /// Removes the attachment's ifb on the host, which would outlast its pod.
    pub fn remove_ifb(&self, id: AttachmentId) -> Result<()> {
        ifb::remove(&self.netns, &self.netlink, &ifb::name(id))
    }
}

/// It keeps the pod's namespace alive, so it is open only while it is worked on.
pub struct Endpoint<'a> {
    pub host: &'a Host,
    pub netns: Netns,
    pub netlink: Netlink,
    pub link: Link,
    pub peer: Option<HostEnd>,
    siblings: Vec<Pair>,
}

/// A sibling of the interface, with its host end.
struct Pair {
    /// Its place in the link record, from 1.
    number: usize,
    pod_end: Link,
    host_end: Link,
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
        Ok(Some(Self { host, netns, netlink, link, peer, siblings: Vec::new() }))
    }

    /// Finds those of the record's siblings that still lead to the host.
    pub fn open_siblings(&mut self, links: &LinkRecord) -> Result<()> {
        self.siblings.clear();
        for (number, sibling) in (1..).zip(&links.siblings) {
            if let Some(pod_end) = link::by_index(&self.netlink, sibling.interface)?
                && let Some(HostEnd::OnHost(host_end)) =
                    peer::host_end(&self.host.netlink, &self.netns, &self.netlink, &pod_end)?
                && matches!(self.peer, Some(HostEnd::OnHost(_)))
            {
                self.siblings.push(Pair { number, pod_end, host_end });
            }
        }
        Ok(())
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

    /// The interface as number 0, and then its siblings.
    pub fn pod_ends(&self) -> Vec<(usize, LinkHandle<'_>)> {
        let siblings = self.siblings.iter();
        let siblings =
            siblings.map(|it| (it.number, LinkHandle { link: &it.pod_end, ..self.pod_end() }));
        [(0, self.pod_end())].into_iter().chain(siblings).collect()
    }

    /// The host ends of those, or none.
    pub fn host_ends(&self) -> Vec<(usize, LinkHandle<'_>)> {
        let Some(first) = self.host_end() else { return Vec::new() };
        let siblings = self.siblings.iter();
        let siblings = siblings.map(|it| (it.number, LinkHandle { link: &it.host_end, ..first }));
        [(0, first)].into_iter().chain(siblings).collect()
    }

    /// The tap to which a VM's runtime, such as Kata, redirects all that the interface receives.
    pub fn mirror_tap(&self) -> Result<Option<Link>> {
        for filter in filter::list(&self.netlink, self.link.index, TcAttachType::Ingress)? {
            if let Some(target) = filter.redirects_to.filter(|_| filter.takes_all_protocols) {
                return Ok(link::by_index(&self.netlink, target)?.filter(|it| it.is_kind("tun")));
            }
        }
        Ok(None)
    }

    /// Removes Weir's filters, pacers, GSO caps and ifbs without the agent, whose
    /// pins the caller must remove. It carries on past errors, and returns the first.
    pub fn strip(&self, id: AttachmentId, links: Option<&LinkRecord>) -> Result<()> {
        let mut outcome = Ok(());
        for (_, end) in self.pod_ends() {
            outcome = outcome.and(restore_gso(end, links));
        }
        for (_, end) in self.host_ends().into_iter().chain(self.pod_ends()) {
            outcome = outcome.and(tc::strip_link(end.netlink, end.link));
        }
        let tap = self.mirror_tap();
        outcome
            .and(links.map_or(Ok(()), |links| queue_len::restore(self, links)))
            .and(links.map_or(Ok(()), |links| tso_sizing::restore(&self.netns, links)))
            .and(tap.and_then(|tap| tap.map_or(Ok(()), |tap| tc::strip_link(&self.netlink, &tap))))
            .and(ifb::remove(&self.netns, &self.netlink, &ifb::name(id)))
            .and(ifb::remove(&self.netns, &self.netlink, &ifb::former_name(self.link.index)))
    }
}

fn restore_gso(end: LinkHandle<'_>, links: Option<&LinkRecord>) -> Result<()> {
    let former = match links.cloned().and_then(|mut it| *it.former_gso_max_segs(end.link.index)) {
        Some(former) => former,
        // Release 0.1.0 noted nothing.
        None if matches!(pacer::root(end.netlink, end.link.index)?, Root::Ours(_)) => GSO_MAX_SEGS,
        None => return Ok(()),
    };
    link::set_gso_max_segs(end.netlink, end.link, former)
}
