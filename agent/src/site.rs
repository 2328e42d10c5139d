//! An attachment's place in the kernel: its namespace and its links. A site is
//! open for one visit only, since it keeps the namespace alive.

use anyhow::{Context, Result};
use weir_api::{paths::RunDir, record::Record};
use weir_dataplane::maps::Owner;
use weir_net::{
    ends::{self, HostEnd},
    link::{IfIndex, Link},
    link_record::LinkRecords,
    netlink::Netlink,
    netns::Netns,
};

use crate::kernel::Maps;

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

pub struct Site<'a> {
    pub host: &'a Host,
    pub netns: Netns,
    pub netlink: Netlink,
    pub link: Link,
    /// Whether this record has yet to be given a slot.
    pub is_new: bool,
    host_end: Option<HostEnd>,
}

/// A link, and the way to it.
#[derive(Clone, Copy)]
pub struct End<'a> {
    pub netns: &'a Netns,
    pub netlink: &'a Netlink,
    pub link: &'a Link,
}

impl<'a> Site<'a> {
    /// Finds the interface by the index in `maps` or in the link record, and by
    /// name only if neither has one: a pod must not shed its limit by renaming links.
    pub fn open(
        host: &'a Host,
        maps: &Maps,
        netns: Netns,
        record: &Record,
        run_dir: &RunDir,
    ) -> Result<Self> {
        let owner = (maps.slot(record.id()).and_then(|slot| maps.owner(slot)))
            .filter(|owner| owner.created_micros == record.created_micros);
        let netlink = netns.netlink()?;
        let noted = || LinkRecords::of(run_dir).load_for(record)?.interface;
        let link = match owner.map(|owner| IfIndex(owner.ifindex)).or_else(noted) {
            Some(index) => netlink.link_by_index(index)?,
            None => netlink.link_by_name(record.interface.as_str())?,
        };
        let link =
            link.with_context(|| format!("the pod has no interface {}", record.interface))?;
        let host_end = ends::host_end(&host.netlink, &netns, &netlink, &link)?;
        Ok(Self { host, netns, netlink, link, is_new: owner.is_none(), host_end })
    }

    pub fn owner(&self, record: &Record) -> Owner {
        let (attachment, created_micros) = (record.id().0, record.created_micros);
        Owner { attachment, created_micros, ifindex: self.link.index.0, reserved: 0 }
    }

    pub fn pod_end(&self) -> End<'_> {
        End { netns: &self.netns, netlink: &self.netlink, link: &self.link }
    }

    pub fn host_end(&self) -> Option<End<'_>> {
        self.host_end.as_ref().map(|end| match end {
            HostEnd::OnHost(link) => {
                End { netns: &self.host.netns, netlink: &self.host.netlink, link }
            }
            HostEnd::InPod(link) => End { link, ..self.pod_end() },
        })
    }
}
