//! Reading, making, changing and deleting network interfaces.

use std::fmt;

use nix::errno::Errno;
use rtnetlink::{
    LinkMessageBuilder, LinkUnspec,
    packet_core::{NLM_F_CREATE, NLM_F_EXCL},
    packet_route::{
        RouteNetlinkMessage,
        link::{LinkAttribute, LinkExtentMask, LinkFlags, LinkMessage},
    },
};
use serde::{Deserialize, Serialize};
use weir_api::names::{IfName, Mac};

use crate::{
    NetError, Result,
    error::unless,
    netlink::{self, Netlink},
    netns::Netns,
    nsid::NetnsId,
};

/// The kernel's default `gso_max_segs`.
pub const GSO_MAX_SEGS: u32 = 65_535;
/// The length of `struct ifinfomsg`.
pub(crate) const HEADER_LEN: usize = 16;

/// A VLAN tag as it stands in a frame.
pub type VlanTag = [u8; 4];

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
    /// Absent for links that are not Ethernet.
    pub mac: Option<Mac>,
    pub mtu: u32,
    /// The bridge or bond that the link belongs to.
    pub controller: Option<IfIndex>,
    /// A veth's other end, or a macvlan's or VLAN's parent.
    pub peer: Option<IfIndex>,
    /// Where `peer` is, if not in this namespace.
    pub peer_netns: Option<NetnsId>,
    pub gso_max_segs: u32,
    /// The most that `gso_max_segs` may be.
    pub tso_max_segs: u32,
    pub tx_queue_len: u32,
    pub flags: LinkFlags,
    pub carrier: bool,
    pub carrier_changes: u32,
    /// Whether anything at all has it take every frame.
    pub is_promiscuous: bool,
    /// The same for every multicast frame.
    pub is_allmulti: bool,
    /// The attributes of its driver, and those of its controller's.
    pub data: Vec<u8>,
    pub port_data: Vec<u8>,
}

impl Link {
    /// Reads a message's body. `None` for what a bridge says about its ports.
    ///
    /// Attributes are picked out one by one, so that a newer kernel's cannot fail it.
    pub fn parse(body: &[u8]) -> Option<Self> {
        const IFLA_PROP_LIST: u16 = 52;
        const IFLA_PERM_ADDRESS: u16 = 54;
        const IFLA_PARENT_DEV_NAME: u16 = 56;
        const IFLA_TSO_MAX_SEGS: u16 = 60;
        const IFLA_ALLMULTI: u16 = 61;
        let (header, rest) = body.split_first_chunk::<HEADER_LEN>()?;
        if header[0] != libc::AF_UNSPEC as u8 {
            return None;
        }
        let mut link = Self {
            index: IfIndex(netlink::number(&header[4..])?),
            flags: LinkFlags::from_bits_retain(netlink::number(&header[8..])?),
            hardware: match u16::from_ne_bytes([header[2], header[3]]) {
                libc::ARPHRD_ETHER => Hardware::Ethernet,
                libc::ARPHRD_INFINIBAND => Hardware::InfiniBand,
                _ => Hardware::Other,
            },
            ..Self::default()
        };
        for (kind, value) in netlink::attributes(rest) {
            let number = netlink::number(value);
            let inner = |kind| netlink::attribute(value, kind);
            match kind {
                libc::IFLA_IFNAME => link.name = netlink::text(value),
                libc::IFLA_IFALIAS => link.alias = netlink::text(value),
                libc::IFLA_ADDRESS => link.mac = value.try_into().ok().map(Mac),
                libc::IFLA_MTU => link.mtu = number.unwrap_or_default(),
                libc::IFLA_TXQLEN => link.tx_queue_len = number.unwrap_or_default(),
                libc::IFLA_CARRIER => link.carrier = value == [1],
                libc::IFLA_CARRIER_CHANGES => link.carrier_changes = number.unwrap_or_default(),
                libc::IFLA_PROMISCUITY => link.is_promiscuous = number.unwrap_or_default() != 0,
                IFLA_ALLMULTI => link.is_allmulti = number.unwrap_or_default() != 0,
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
                    link.kind = inner(libc::IFLA_INFO_KIND).map(netlink::text);
                    link.data = inner(libc::IFLA_INFO_DATA).unwrap_or_default().to_vec();
                    link.port_data = inner(libc::IFLA_INFO_SLAVE_DATA).unwrap_or_default().to_vec();
                }
                _ => {}
            }
        }
        Some(link)
    }

    pub fn is_kind(&self, kind: &str) -> bool {
        self.kind.as_deref() == Some(kind)
    }

    /// Whether it is one end of a pair: a veth or a netkit.
    pub fn is_pair(&self) -> bool {
        self.is_kind("veth") || self.is_kind("netkit")
    }

    /// An ipvlan in this mode gets what comes from its parent only at netfilter's `input`
    /// hook, so none of its own hooks sees that.
    pub fn is_ipvlan_l3s(&self) -> bool {
        const IFLA_IPVLAN_MODE: u16 = 1;
        const IPVLAN_MODE_L3S: u16 = 2;
        (self.is_kind("ipvlan") || self.is_kind("ipvtap"))
            && netlink::attribute(&self.data, IFLA_IPVLAN_MODE)
                == Some(&IPVLAN_MODE_L3S.to_ne_bytes())
    }

    pub fn is(&self, flag: LinkFlags) -> bool {
        self.flags.contains(flag)
    }

    /// Administratively up.
    pub fn is_up(&self) -> bool {
        self.is(LinkFlags::Up)
    }

    /// The link in the same namespace that this one sits on.
    pub fn parent(&self) -> Option<IfIndex> {
        if self.peer_netns.is_some() || self.is_pair() { None } else { self.peer }
    }

    pub fn vlan_tag(&self) -> Option<VlanTag> {
        const IFLA_VLAN_ID: u16 = 1;
        const IFLA_VLAN_PROTOCOL: u16 = 5;
        if !self.is_kind("vlan") {
            return None;
        }
        let field = |kind| netlink::attribute(&self.data, kind)?.first_chunk::<2>().copied();
        let [a, b] = field(IFLA_VLAN_PROTOCOL)?;
        let [c, d] = u16::from_ne_bytes(field(IFLA_VLAN_ID)?).to_be_bytes();
        Some([a, b, c, d])
    }

    /// Whether netlink reports a lost carrier at once. For a link that has no
    /// peer under another index, the kernel may take a second.
    pub fn is_reported_promptly(&self) -> bool {
        self.peer.is_some_and(|peer| peer != self.index)
    }
}

/// A link, and the way to it.
#[derive(Debug, Clone, Copy)]
pub struct LinkHandle<'a> {
    pub netns: &'a Netns,
    pub netlink: &'a Netlink,
    pub link: &'a Link,
    pub is_on_host: bool,
}

/// Starts a message that changes the link `index`.
pub fn change(index: IfIndex) -> LinkMessageBuilder<LinkUnspec> {
    LinkUnspec::new_with_index(index.0)
}

fn query(mut message: LinkMessage) -> RouteNetlinkMessage {
    message.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    RouteNetlinkMessage::GetLink(message)
}

pub fn by_name(netlink: &Netlink, name: &str) -> Result<Option<Link>> {
    get(netlink, &name, LinkUnspec::new_with_name(name).build())
}

/// A link that has to be there.
pub fn existing(netlink: &Netlink, name: &IfName) -> Result<Link> {
    (by_name(netlink, name.as_str())?)
        .ok_or_else(|| NetError::new(format_args!("read link {name}"), Errno::ENODEV))
}

pub fn by_index(netlink: &Netlink, index: IfIndex) -> Result<Option<Link>> {
    get(netlink, &index, change(index).build())
}

fn get(netlink: &Netlink, which: &dyn fmt::Display, message: LinkMessage) -> Result<Option<Link>> {
    match netlink.request(format_args!("read link {which}"), query(message), 0) {
        Err(error) if error.is(Errno::ENODEV) => Ok(None),
        other => Ok(other?.first().and_then(|body| Link::parse(body.bytes()))),
    }
}

pub fn list(netlink: &Netlink) -> Result<Vec<Link>> {
    let bodies = netlink.dump("list links", query(LinkMessage::default()))?;
    Ok(bodies.iter().filter_map(|body| Link::parse(body.bytes())).collect())
}

/// Fails with `EEXIST` if the name is taken.
pub fn add(netlink: &Netlink, action: impl fmt::Display, message: LinkMessage) -> Result<()> {
    let message = RouteNetlinkMessage::NewLink(message);
    netlink.request(action, message, NLM_F_CREATE | NLM_F_EXCL).map(drop)
}

pub fn set(netlink: &Netlink, action: impl fmt::Display, message: LinkMessage) -> Result<()> {
    netlink.request(action, RouteNetlinkMessage::SetLink(message), 0).map(drop)
}

pub fn set_up(netlink: &Netlink, link: &Link) -> Result<()> {
    set(netlink, format_args!("bring {} up", link.name), change(link.index).up().build())
}

pub fn set_mac(netlink: &Netlink, link: &Link, mac: Mac) -> Result<()> {
    let message = change(link.index).address(mac.0.to_vec()).build();
    set(netlink, format_args!("give {} the MAC {mac}", link.name), message)
}

/// A link that is already gone is no error.
pub fn delete(netlink: &Netlink, link: &Link) -> Result<()> {
    let message = RouteNetlinkMessage::DelLink(change(link.index).build());
    unless(&[Errno::ENODEV], netlink.request(format_args!("delete link {}", link.name), message, 0))
}

/// Sets those of `mask` that are in `flags`, and clears the rest of them.
pub fn set_flags(netlink: &Netlink, link: &Link, mask: LinkFlags, flags: LinkFlags) -> Result<()> {
    let mut change = change(link.index).build();
    (change.header.change_mask, change.header.flags) = (mask, flags & mask);
    set(netlink, format_args!("change the flags of {}", link.name), change)
}

pub fn set_tx_queue_len(netlink: &Netlink, link: &Link, len: u32) -> Result<()> {
    let message = change(link.index).append_extra_attribute(LinkAttribute::TxQueueLen(len));
    set(netlink, format_args!("set txqueuelen of {}", link.name), message.build())
}

/// Sets how many segments new sockets put in one packet, within what the link can do.
pub fn set_gso_max_segs(netlink: &Netlink, link: &Link, segments: u32) -> Result<()> {
    let most = if link.tso_max_segs == 0 { GSO_MAX_SEGS } else { link.tso_max_segs };
    let segments = segments.min(most).min(GSO_MAX_SEGS);
    if segments == link.gso_max_segs {
        return Ok(());
    }
    let message = change(link.index).append_extra_attribute(LinkAttribute::GsoMaxSegs(segments));
    set(netlink, format_args!("set gso_max_segs of {}", link.name), message.build())
}
