//! Reading, making, changing and deleting network interfaces.

use std::fmt;

use nix::errno::Errno;
use rtnetlink::{
    LinkMessageBuilder, LinkUnspec,
    packet_core::{NLM_F_CREATE, NLM_F_EXCL},
    packet_route::{
        RouteNetlinkMessage,
        link::{LinkAttribute, LinkExtentMask, LinkMessage},
    },
};
use serde::{Deserialize, Serialize};
use weir_api::names::{IfName, Mac};

use crate::{
    NetError, Result,
    error::unless,
    netlink::{self, Body, Netlink},
    nsid::NetnsId,
};

/// An interface's number. It is unique only within a namespace.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct IfIndex(pub u32);

impl fmt::Display for IfIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Hardware {
    Ethernet,
    InfiniBand,
    #[default]
    Other,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Link {
    pub index: IfIndex,
    pub name: String,
    /// The driver of a virtual link, such as `veth`.
    pub kind: Option<String>,
    /// The bus address of a real one.
    pub device: Option<String>,
    pub altnames: Vec<String>,
    pub permanent_mac: Option<Mac>,
    pub hardware: Hardware,
    pub alias: String,
    pub arp: bool,
    /// Absent for links that are not Ethernet.
    pub mac: Option<Mac>,
    pub mtu: u32,
    /// Administratively up.
    pub up: bool,
    /// The bridge or bond that the link belongs to.
    pub controller: Option<IfIndex>,
    /// A veth's other end, or a macvlan's or VLAN's parent.
    pub peer: Option<IfIndex>,
    /// Where `peer` is, if not in this namespace.
    pub peer_netns: Option<NetnsId>,
    pub gso_max_segs: u32,
    /// The most that `gso_max_segs` may be.
    pub tso_max_segs: u32,
}

impl Link {
    pub fn is_kind(&self, kind: &str) -> bool {
        self.kind.as_deref() == Some(kind)
    }

    fn parse(body: &Body) -> Self {
        const IFLA_PROP_LIST: u16 = 52;
        const IFLA_PERM_ADDRESS: u16 = 54;
        const IFLA_PARENT_DEV_NAME: u16 = 56;
        const IFLA_TSO_MAX_SEGS: u16 = 60;
        let mut link = Self {
            index: IfIndex(body.field(4)),
            up: body.field(8) & libc::IFF_UP as u32 != 0,
            arp: body.field(8) & libc::IFF_NOARP as u32 == 0,
            hardware: match body
                .bytes()
                .get(2..4)
                .map_or(0, |it| u16::from_ne_bytes([it[0], it[1]]))
            {
                libc::ARPHRD_ETHER => Hardware::Ethernet,
                libc::ARPHRD_INFINIBAND => Hardware::InfiniBand,
                _ => Hardware::Other,
            },
            ..Self::default()
        };
        for (kind, value) in body.attributes(16) {
            let number = netlink::number(value);
            match kind {
                libc::IFLA_IFNAME => link.name = netlink::text(value),
                libc::IFLA_IFALIAS => link.alias = netlink::text(value),
                libc::IFLA_ADDRESS => link.mac = value.try_into().ok().map(Mac),
                libc::IFLA_MTU => link.mtu = number.unwrap_or_default(),
                libc::IFLA_MASTER => link.controller = number.map(IfIndex),
                libc::IFLA_LINK => link.peer = number.filter(|index| *index != 0).map(IfIndex),
                libc::IFLA_LINK_NETNSID => link.peer_netns = number.map(NetnsId),
                libc::IFLA_GSO_MAX_SEGS => link.gso_max_segs = number.unwrap_or_default(),
                IFLA_TSO_MAX_SEGS => link.tso_max_segs = number.unwrap_or_default(),
                IFLA_PERM_ADDRESS => link.permanent_mac = value.try_into().ok().map(Mac),
                IFLA_PARENT_DEV_NAME => link.device = Some(netlink::text(value)),
                IFLA_PROP_LIST => {
                    link.altnames =
                        netlink::attributes(value).map(|(_, name)| netlink::text(name)).collect();
                }
                libc::IFLA_LINKINFO => {
                    link.kind = netlink::attributes(value)
                        .find(|(kind, _)| *kind == libc::IFLA_INFO_KIND)
                        .map(|(_, value)| netlink::text(value));
                }
                _ => {}
            }
        }
        link
    }
}

/// Starts a message that changes the link `index`.
pub fn change(index: IfIndex) -> LinkMessageBuilder<LinkUnspec> {
    LinkUnspec::new_with_index(index.0)
}

fn query(mut message: LinkMessage) -> RouteNetlinkMessage {
    message.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    RouteNetlinkMessage::GetLink(message)
}

impl Netlink {
    pub fn link_by_name(&self, name: &str) -> Result<Option<Link>> {
        self.get_link(&name, LinkUnspec::new_with_name(name).build())
    }

    /// A link that has to be there.
    pub fn existing_link(&self, name: &IfName) -> Result<Link> {
        (self.link_by_name(name.as_str())?)
            .ok_or_else(|| NetError::new(format_args!("read link {name}"), Errno::ENODEV))
    }

    pub fn link_by_index(&self, index: IfIndex) -> Result<Option<Link>> {
        self.get_link(&index, change(index).build())
    }

    fn get_link(&self, which: &dyn fmt::Display, message: LinkMessage) -> Result<Option<Link>> {
        match self.request(format_args!("read link {which}"), query(message), 0) {
            Err(error) if error.is(Errno::ENODEV) => Ok(None),
            other => Ok(other?.first().map(Link::parse)),
        }
    }

    pub fn links(&self) -> Result<Vec<Link>> {
        let bodies = self.dump("list links", query(LinkMessage::default()))?;
        Ok(bodies.iter().map(Link::parse).collect())
    }

    /// Fails with `EEXIST` if the name is taken.
    pub fn add_link(&self, action: impl fmt::Display, message: LinkMessage) -> Result<()> {
        let message = RouteNetlinkMessage::NewLink(message);
        self.request(action, message, NLM_F_CREATE | NLM_F_EXCL).map(drop)
    }

    pub fn set_link(&self, action: impl fmt::Display, message: LinkMessage) -> Result<()> {
        self.request(action, RouteNetlinkMessage::SetLink(message), 0).map(drop)
    }

    pub fn set_up(&self, link: &Link) -> Result<()> {
        self.set_link(format_args!("bring {} up", link.name), change(link.index).up().build())
    }

    /// A link that is already gone is no error.
    pub fn delete_link(&self, link: &Link) -> Result<()> {
        let message = RouteNetlinkMessage::DelLink(change(link.index).build());
        unless(
            &[Errno::ENODEV],
            self.request(format_args!("delete link {}", link.name), message, 0),
        )
    }
}
