//! Which links a bond has claimed.
//!
//! A claimed link's alias names its bond and its former state, for people and
//! for release 0.1.0. A pod with `NET_ADMIN` can write any alias on any link that
//! it has or makes, so an alias never decides what goes to the host. A [`Claim`]
//! in the link record does.

use serde::{Deserialize, Serialize};
use weir_api::{
    bond::{Member, MemberOrigin},
    names::{AttachmentId, Mac},
};
use weir_net::{
    link::{IfIndex, Link},
    nsid::NetnsId,
};

/// With the alias's format version.
const ALIAS_PREFIX: &str = "weir1 ";
const MAX_ALIAS_BYTES: usize = 255;

/// What a claimed link's alias says.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OwnerAlias {
    pub owner: AttachmentId,
    /// Without its addresses, and without an alias too long to fit.
    pub former: Member,
}

impl OwnerAlias {
    pub fn parse(alias: &str) -> Option<Self> {
        let (owner, former) = alias.strip_prefix(ALIAS_PREFIX)?.split_once(' ')?;
        let former = Member { addresses: Vec::new(), ..serde_json::from_str(former).ok()? };
        Some(Self { owner: owner.parse().ok()?, former })
    }

    pub(crate) fn text(owner: AttachmentId, member: &Member) -> String {
        let with_alias = |alias: &str| {
            let former =
                Member { alias: alias.to_owned(), addresses: Vec::new(), ..member.clone() };
            format!("{ALIAS_PREFIX}{owner} {}", serde_json::json!(former))
        };
        let text = with_alias(&member.alias);
        if text.len() <= MAX_ALIAS_BYTES { text } else { with_alias("") }
    }
}

/// One member of one bond.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    pub former: Member,
    /// Absent where only the record of release 0.1.0 tells of the member.
    device: Option<Device>,
    /// Absent until the link is in the pod.
    place: Option<Place>,
}

/// What a link takes with it from namespace to namespace.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    kind: Option<String>,
    bus_address: Option<String>,
    permanent_mac: Option<Mac>,
    peer: Option<IfIndex>,
    /// Unlike the rest, a pod can add to these.
    altnames: Vec<String>,
}

/// A link's numbers in the pod.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Place {
    index: IfIndex,
    peer_netns: Option<NetnsId>,
}

impl Device {
    fn of(link: &Link) -> Self {
        Self {
            kind: link.kind.clone(),
            bus_address: link.device.clone(),
            permanent_mac: link.permanent_mac,
            peer: link.peer,
            altnames: link.altnames.clone(),
        }
    }

    fn is(&self, link: &Link) -> bool {
        (&self.kind, &self.bus_address) == (&link.kind, &link.device)
            && (self.permanent_mac, self.peer) == (link.permanent_mac, link.peer)
    }
}

impl Place {
    fn of(link: &Link) -> Self {
        Self { index: link.index, peer_netns: link.peer_netns }
    }
}

impl Claim {
    /// For a link that has yet to be moved.
    pub fn new(former: Member, link: &Link) -> Self {
        Self { former, device: Some(Device::of(link)), place: None }
    }

    /// For a member that has nothing but its alias to be known by.
    pub fn by_alias(former: Member) -> Self {
        Self { former, device: None, place: None }
    }

    /// Notes what the link is in the pod.
    pub fn set_link(&mut self, link: &Link) {
        self.device.get_or_insert_with(|| Device::of(link));
        self.place = Some(Place::of(link));
    }

    /// Fixes which link is meant by a claim that has only an alias to go by. `index`
    /// is where an earlier agent found it.
    pub fn resolve(&mut self, owner: AttachmentId, links: &[Link], index: IfIndex) {
        let known = links.iter().find(|link| link.index == index && self.may_be(link));
        if let Some(link) = known.or_else(|| self.find_in_pod(owner, links)) {
            self.set_link(link);
        }
    }

    /// A link that a pod has made never goes to the host.
    fn may_be(&self, link: &Link) -> bool {
        link.kind.is_none() || link.peer_netns.is_some() || self.former.origin == MemberOrigin::Pod
    }

    /// The member among a pod's `links`.
    pub fn find_in_pod<'a>(&self, owner: AttachmentId, links: &'a [Link]) -> Option<&'a Link> {
        let is_member = |link: &&Link| match (&self.device, self.place) {
            (Some(device), Some(place)) => device.is(link) && place == Place::of(link),
            // ADD died, so the pod has not run.
            (Some(device), None) => device.is(link) && self.is_named_by(owner, link),
            (None, _) => self.is_named_by(owner, link) && self.may_be(link),
        };
        only(links.iter().filter(is_member))
    }

    /// The member among the host's `links`, once it has come back. A real NIC is
    /// known even if the pod has wiped its alias, while nobody else has set it up.
    pub fn find_on_host<'a>(&self, owner: AttachmentId, links: &'a [Link]) -> Option<&'a Link> {
        let is_member = |link: &&Link| match &self.device {
            Some(device) if !device.is(link) => false,
            Some(Device { bus_address: Some(_), .. }) if self.place.is_some() && !link.is_up() => {
                true
            }
            _ => self.is_named_by(owner, link),
        };
        only(links.iter().filter(is_member))
    }

    /// Whether the kernel gives the link to the host when its namespace ends. It
    /// deletes virtual ones.
    pub fn outlives_its_pod(&self) -> bool {
        self.place.is_some() && self.device.as_ref().is_some_and(|device| device.kind.is_none())
    }

    /// The link's altnames that it did not have when it was claimed.
    pub(crate) fn added_altnames(&self, link: &Link) -> Vec<String> {
        let Some(device) = &self.device else { return Vec::new() };
        link.altnames.iter().filter(|name| !device.altnames.contains(name)).cloned().collect()
    }

    fn is_named_by(&self, owner: AttachmentId, link: &Link) -> bool {
        OwnerAlias::parse(&link.alias)
            .is_some_and(|alias| alias.owner == owner && alias.former.name == self.former.name)
    }
}

/// Of several links that say the same, none is believed.
fn only<'a>(mut links: impl Iterator<Item = &'a Link>) -> Option<&'a Link> {
    let first = links.next()?;
    links.next().is_none().then_some(first)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWNER: AttachmentId = AttachmentId([7; 16]);

    fn member() -> Member {
        let json = r#"{"name":"nic0","mtu":1500,"origin":"host","up":true,"arp":true,"ipv6":true}"#;
        serde_json::from_str(json).unwrap()
    }

    fn veth(index: u32, peer_netns: Option<u32>, alias: &str) -> Link {
        Link {
            index: IfIndex(index),
            kind: Some("veth".into()),
            peer: Some(IfIndex(40)),
            peer_netns: peer_netns.map(NetnsId),
            alias: alias.to_owned(),
            ..Link::default()
        }
    }

    #[test]
    fn a_member_is_known_by_its_numbers_whatever_the_aliases_say() {
        let (alias, real) = (OwnerAlias::text(OWNER, &member()), veth(5, Some(0), "wiped"));
        let mut claim = Claim::new(member(), &real);
        claim.set_link(&real);
        let links = [veth(6, Some(0), &alias), real];
        assert_eq!(claim.find_in_pod(OWNER, &links), Some(&links[1]));
        // The pod has deleted the member, and given its index to a link of its own.
        assert_eq!(claim.find_in_pod(OWNER, &[veth(5, None, &alias)]), None);
    }

    #[test]
    fn an_alias_alone_never_picks_a_link_that_the_pod_made() {
        let (alias, claim) = (OwnerAlias::text(OWNER, &member()), Claim::by_alias(member()));
        let links = [veth(6, None, &alias), veth(5, Some(0), &alias)];
        assert_eq!(claim.find_in_pod(OWNER, &links), Some(&links[1]));
        assert_eq!(claim.find_in_pod(OWNER, &[links[1].clone(), veth(7, Some(0), &alias)]), None);
    }

    #[test]
    fn an_alias_gives_no_address() {
        let alias =
            OwnerAlias::text(OWNER, &member()).replace('}', r#","addresses":["10.0.0.1/8"]}"#);
        assert_eq!(OwnerAlias::parse(&alias), Some(OwnerAlias { owner: OWNER, former: member() }));
    }
}
