//! The kernel's numbers for an attachment's namespace and links.
//!
//! A record names these by paths and names, which can be hidden from the agent
//! or changed by the pod. The plugin notes the numbers at ADD, before the pod
//! runs. The agent notes them for a pod that it adopts, or that release 0.1.0
//! added.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use weir_api::{
    names::AttachmentId,
    paths::RunDir,
    rate::PerDirection,
    record::{Kind, NetnsCookie, Record},
    store::{self, StoreError, Versioned},
};
use weir_net::{
    Result,
    link::IfIndex,
    netlink::Netlink,
    netns::Netns,
    nsid::{self, NetnsId},
};

use crate::claim::Claim;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LinkRecord {
    /// Which of the attachment's records this belongs to.
    pub created_micros: u64,
    /// The node's own namespace, in which the pod's has the number `nsid`.
    pub host: NetnsCookie,
    pub nsid: NetnsId,
    /// The pod's interface. Absent until ADD has made it.
    pub interface: Option<IfIndex>,
    /// What the interface's `gso_max_segs` was, while the agent has it capped.
    pub gso_max_segs: Option<u32>,
    /// A bond's own links. They stay here after the record has gone, for as long
    /// as one may still come back to the host.
    pub members: Vec<Claim>,
    /// Other links to the host that the interface's plugin has made. They are counted
    /// with the interface, and share its limits.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub siblings: Vec<Sibling>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tallies: Option<PerDirection<Tally>>,
    /// The links whose `txqueuelen` was 0, while they may have a qdisc of Weir's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub zero_queue_len: Vec<End>,
    /// The pod's former `net.ipv4.tcp_tso_rtt_log`, while the agent has changed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tcp_tso_rtt_log: Option<String>,
}

/// A link in the pod, or on the host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct End {
    pub index: IfIndex,
    pub is_on_host: bool,
}

/// The most siblings of one interface. EKS gives a pod one for each network card.
pub const MAX_SIBLINGS: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sibling {
    pub interface: IfIndex,
    pub gso_max_segs: Option<u32>,
}

/// The traffic of one direction that the links' own counters have counted, and no hook.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Tally {
    /// While this is true, the links' counters are to be added to the two numbers.
    pub is_running: bool,
    pub bytes: i64,
    pub packets: i64,
}

impl Versioned for LinkRecord {
    const VERSION: u32 = 1;
}

impl LinkRecord {
    /// The calling thread must be in the node's own namespace.
    pub fn new(record: &Record, pod: &Netns) -> Result<Self> {
        Ok(Self {
            created_micros: record.created_micros,
            host: Netns::current()?.cookie()?,
            nsid: nsid::get_or_assign(&Netlink::open()?, pod)?,
            interface: None,
            gso_max_segs: None,
            members: Vec::new(),
            siblings: Vec::new(),
            tallies: None,
            zero_queue_len: Vec::new(),
            tcp_tso_rtt_log: None,
        })
    }

    /// Returns false if the link is listed already, or the list is full.
    pub fn add_sibling(&mut self, interface: IfIndex) -> bool {
        let is_new = !self.has(interface) && self.siblings.len() < MAX_SIBLINGS;
        if is_new {
            self.siblings.push(Sibling { interface, gso_max_segs: None });
        }
        is_new
    }

    /// Whether the link is the interface, or one of its siblings.
    pub fn has(&self, link: IfIndex) -> bool {
        self.interface == Some(link) || self.siblings.iter().any(|it| it.interface == link)
    }

    /// What the `gso_max_segs` of the interface or a sibling was, while it is capped.
    pub fn former_gso_max_segs(&mut self, link: IfIndex) -> &mut Option<u32> {
        match self.siblings.iter_mut().find(|it| it.interface == link) {
            Some(sibling) => &mut sibling.gso_max_segs,
            None => &mut self.gso_max_segs,
        }
    }
}

/// The link records in a run dir.
#[derive(Debug, Clone)]
pub struct LinkRecords(pub PathBuf);

impl LinkRecords {
    pub fn of(run_dir: &RunDir) -> Self {
        Self(run_dir.path().join("link-records"))
    }

    pub fn path(&self, id: AttachmentId) -> PathBuf {
        self.0.join(format!("{id}.json"))
    }

    pub fn ids(&self) -> Vec<AttachmentId> {
        store::ids_in(&self.0).unwrap_or_default()
    }

    /// `None` also for one that is damaged: every user can do without.
    pub fn load(&self, id: AttachmentId) -> Option<LinkRecord> {
        store::load(&self.path(id)).ok()?
    }

    /// The one that belongs to `record`, and not to an earlier one of its ID.
    pub fn load_for(&self, record: &Record) -> Option<LinkRecord> {
        self.load(record.id()).filter(|links| links.created_micros == record.created_micros)
    }

    /// The members of `record`'s bond, as well as they are known.
    pub fn claims_for(&self, record: &Record) -> Vec<Claim> {
        let Kind::Bonded(bond) = &record.kind else { return Vec::new() };
        match self.load_for(record) {
            Some(links) if links.members.len() == bond.members().len() => links.members,
            _ => bond.members().iter().cloned().map(Claim::by_alias).collect(),
        }
    }

    pub fn save(
        &self,
        id: AttachmentId,
        links: &LinkRecord,
    ) -> std::result::Result<(), StoreError> {
        store::save(&self.path(id), links)
    }

    /// Saves what `change` makes of the record, if there is one and `change` returns true.
    pub fn update(
        &self,
        id: AttachmentId,
        change: impl FnOnce(&mut LinkRecord) -> bool,
    ) -> std::result::Result<(), StoreError> {
        match self.load(id) {
            Some(mut links) => {
                if change(&mut links) {
                    self.save(id, &links)
                } else {
                    Ok(())
                }
            }
            None => Ok(()),
        }
    }

    pub fn remove(&self, id: AttachmentId) -> std::result::Result<(), StoreError> {
        store::remove(&self.path(id))
    }
}
