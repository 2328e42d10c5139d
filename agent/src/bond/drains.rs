//! Which links are drained: by `weirctl drain`, which outlasts the agent but not a reboot, and by
//! the Node's annotation.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
    slice,
};

use serde::{Deserialize, Serialize};
use tracing::warn;
use weir_api::{
    names::{AttachmentId, UplinkName},
    paths::RunDir,
    store::{self, StoreError, Versioned},
};
use weir_dataplane::bond::MemberMask;
use weir_net::link::Link;

use super::{
    spec::{BondSpec, MemberName},
    uplink::resolve,
};

/// Whose member a link is.
#[derive(Debug, Clone, Copy)]
pub enum BondName<'a> {
    Uplink(&'a UplinkName),
    Attachment(AttachmentId),
}

/// By name, since a link that is removed and comes back, as for new firmware, gets a new index.
#[derive(Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stored {
    uplinks: BTreeMap<UplinkName, BTreeSet<String>>,
    attachments: BTreeMap<AttachmentId, BTreeSet<String>>,
}

impl Versioned for Stored {
    const VERSION: u32 = 1;
}

pub struct Drains {
    path: PathBuf,
    stored: Stored,
    /// What the annotation names, and those of them that are links of the host.
    annotated: Vec<String>,
    on_host: Vec<Link>,
}

impl Drains {
    pub const FILE: &str = "drains.json";

    pub fn load(run_dir: &RunDir) -> Self {
        let path = run_dir.path().join(Self::FILE);
        let stored =
            store::load(&path).inspect_err(|error| warn!("drains from weirctl are lost: {error}"));
        let stored = stored.ok().flatten().unwrap_or_default();
        Self { path, stored, annotated: Vec::new(), on_host: Vec::new() }
    }

    pub fn annotated(&self) -> &[String] {
        &self.annotated
    }

    /// Returns the selectors that name none of `host_links`.
    pub fn set_annotated<'a>(
        &mut self,
        selectors: &'a [String],
        host_links: &[Link],
    ) -> Vec<&'a str> {
        self.annotated = selectors.to_vec();
        self.on_host.clear();
        let mut unknown = Vec::new();
        for selector in selectors {
            match resolve::find(selector, host_links) {
                Some(link) => self.on_host.push(link.clone()),
                None => unknown.push(selector.as_str()),
            }
        }
        unknown
    }

    /// What `weirctl` has drained. A link that was absent then is there as the node config
    /// names it, which may be by its MAC or PCI address.
    pub fn stored(&self, bond: BondName<'_>) -> impl Iterator<Item = &str> {
        let links = match bond {
            BondName::Uplink(name) => self.stored.uplinks.get(name),
            BondName::Attachment(id) => self.stored.attachments.get(&id),
        };
        links.into_iter().flatten().map(String::as_str)
    }

    /// Changes nothing unless the change could be saved.
    pub fn change(
        &mut self,
        bond: BondName<'_>,
        change: impl FnOnce(&mut BTreeSet<String>),
    ) -> Result<(), StoreError> {
        let mut next = self.stored.clone();
        change(match bond {
            BondName::Uplink(name) => next.uplinks.entry(name.clone()).or_default(),
            BondName::Attachment(id) => next.attachments.entry(id).or_default(),
        });
        self.replace(next)
    }

    /// Forgets the drains of bonds that have ended.
    pub fn retain(&mut self, is_alive: impl Fn(BondName<'_>) -> bool) {
        let mut next = self.stored.clone();
        next.uplinks.retain(|name, _| is_alive(BondName::Uplink(name)));
        next.attachments.retain(|id, _| is_alive(BondName::Attachment(*id)));
        self.replace(next).unwrap_or_else(|error| warn!("{error}"));
    }

    fn replace(&mut self, mut next: Stored) -> Result<(), StoreError> {
        next.uplinks.retain(|_, links| !links.is_empty());
        next.attachments.retain(|_, links| !links.is_empty());
        if next == self.stored {
            return Ok(());
        } else if next == Stored::default() {
            store::remove(&self.path)?;
        } else {
            store::save(&self.path, &next)?;
        }
        self.stored = next;
        Ok(())
    }

    pub fn mask(&self, bond: BondName<'_>, spec: &BondSpec) -> MemberMask {
        let is_drained = |member: &&MemberName| {
            let link = spec.link(member.index);
            self.stored(bond).any(|selector| names(selector, member, link))
                || self.is_annotated(bond, member, link)
        };
        spec.names.iter().filter(is_drained).map(|member| member.index).collect()
    }

    /// Whether the annotation names the member, or the host's link that it is a part of.
    pub fn is_annotated(
        &self,
        bond: BondName<'_>,
        member: &MemberName,
        link: Option<&Link>,
    ) -> bool {
        // Only an uplink's member is in the host's namespace itself.
        let parent = link.and_then(Link::parent).filter(|_| matches!(bond, BondName::Uplink(_)));
        let is_beneath = |host: &Link| {
            parent == Some(host.index) || link.is_some_and(|link| is_part_of(link, host))
        };
        self.annotated.iter().any(|selector| names(selector, member, link))
            || self.on_host.iter().any(is_beneath)
    }
}

/// Whether `selector` is the member's name, altname, MAC or PCI address. It goes by what the link
/// came with: a pod can rename it, and a bond gives it another MAC.
pub fn names(selector: &str, member: &MemberName, link: Option<&Link>) -> bool {
    let as_it_came = Link {
        name: member.name.clone(),
        permanent_mac: member.permanent_mac,
        mac: None,
        ..link.cloned().unwrap_or_default()
    };
    resolve::find(selector, slice::from_ref(&as_it_came)).is_some()
}

/// A pod's macvlan or VLAN on `host`, or a virtual function of it.
fn is_part_of(link: &Link, host: &Link) -> bool {
    if link.peer_netns.is_some() && !link.is_pair() {
        return link.peer == Some(host.index);
    }
    let (Some(function), Some(physical)) = (&link.device, &host.device) else { return false };
    fs::read_link(format!("/sys/bus/pci/devices/{function}/physfn"))
        .is_ok_and(|path| path.ends_with(physical))
}
