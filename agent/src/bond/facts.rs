//! What netlink says about a link, as far as bonds need it.

use rtnetlink::packet_route::{
    RouteNetlinkMessage,
    link::{LinkAttribute, LinkExtentMask, LinkFlags, LinkMessage},
};
use weir_api::names::Mac;
use weir_net::{
    link::IfIndex,
    netlink::{Netlink, attributes, number, text},
};

/// The length of `struct ifinfomsg`.
const HEADER_LEN: usize = 16;
const IFLA_PROP_LIST: u16 = 52;
const IFLA_PERM_ADDRESS: u16 = 54;
const IFLA_PARENT_DEV_NAME: u16 = 56;
const IFLA_VLAN_ID: u16 = 1;
const IFLA_VLAN_PROTOCOL: u16 = 5;

/// A VLAN tag as it stands in a frame.
pub type Tag = [u8; 4];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Facts {
    pub index: IfIndex,
    pub name: String,
    pub altnames: Vec<String>,
    pub alias: String,
    /// The driver of a virtual link.
    pub kind: Option<String>,
    /// The bus address of a real one.
    pub device: Option<String>,
    pub mac: Option<Mac>,
    pub permanent_mac: Option<Mac>,
    pub mtu: u32,
    pub flags: LinkFlags,
    pub carrier: bool,
    pub carrier_changes: u32,
    /// Whether anything at all has it take every frame.
    pub is_promiscuous: bool,
    /// A veth's other end, or the link that this one sits on.
    pub peer: Option<IfIndex>,
    pub is_peer_elsewhere: bool,
    pub controller: Option<IfIndex>,
    /// The attributes of its driver, and those of its controller's.
    pub data: Vec<u8>,
    pub port_data: Vec<u8>,
}

/// One of the attributes in `bytes`.
pub fn attribute(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find(|(kind, _)| *kind == wanted).map(|(_, value)| value)
}

impl Facts {
    /// `None` for what a bridge says about its ports.
    pub fn parse(body: &[u8]) -> Option<Self> {
        let (header, rest) = body.split_at_checked(HEADER_LEN).filter(|_| body[0] == 0)?;
        let mut facts = Self {
            index: IfIndex(number(&header[4..])?),
            flags: LinkFlags::from_bits_retain(number(&header[8..])?),
            ..Self::default()
        };
        for (kind, value) in attributes(rest) {
            let number = number(value).unwrap_or_default();
            let inner = |kind| attribute(value, kind);
            match kind {
                libc::IFLA_IFNAME => facts.name = text(value),
                libc::IFLA_IFALIAS => facts.alias = text(value),
                libc::IFLA_ADDRESS => facts.mac = value.try_into().ok().map(Mac),
                libc::IFLA_MTU => facts.mtu = number,
                libc::IFLA_CARRIER => facts.carrier = value == [1],
                libc::IFLA_CARRIER_CHANGES => facts.carrier_changes = number,
                libc::IFLA_PROMISCUITY => facts.is_promiscuous = number != 0,
                libc::IFLA_LINK => facts.peer = Some(IfIndex(number)),
                libc::IFLA_LINK_NETNSID => facts.is_peer_elsewhere = true,
                libc::IFLA_MASTER => facts.controller = Some(IfIndex(number)),
                IFLA_PERM_ADDRESS => facts.permanent_mac = value.try_into().ok().map(Mac),
                IFLA_PARENT_DEV_NAME => facts.device = Some(text(value)),
                IFLA_PROP_LIST => facts.altnames = attributes(value).map(|it| text(it.1)).collect(),
                libc::IFLA_LINKINFO => {
                    facts.kind = inner(libc::IFLA_INFO_KIND).map(text);
                    facts.data = inner(libc::IFLA_INFO_DATA).unwrap_or_default().to_vec();
                    facts.port_data =
                        inner(libc::IFLA_INFO_SLAVE_DATA).unwrap_or_default().to_vec();
                }
                _ => {}
            }
        }
        Some(facts)
    }

    pub fn list(netlink: &Netlink) -> weir_net::Result<Vec<Self>> {
        let mut query = LinkMessage::default();
        query.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
        let bodies = netlink.dump("list links", RouteNetlinkMessage::GetLink(query))?;
        Ok(bodies.iter().filter_map(|body| Self::parse(body.bytes())).collect())
    }

    pub fn label(&self) -> (IfIndex, &str) {
        (self.index, &self.name)
    }

    pub fn is_kind(&self, kind: &str) -> bool {
        self.kind.as_deref() == Some(kind)
    }

    pub fn is(&self, flag: LinkFlags) -> bool {
        self.flags.contains(flag)
    }

    /// The link in the same namespace that this one sits on.
    pub fn parent(&self) -> Option<IfIndex> {
        self.peer.filter(|_| !self.is_peer_elsewhere && !self.is_kind("veth"))
    }

    pub fn tag(&self) -> Option<Tag> {
        let field = |kind| attribute(&self.data, kind)?.first_chunk::<2>().copied();
        let [a, b] = field(IFLA_VLAN_PROTOCOL).filter(|_| self.is_kind("vlan"))?;
        let [c, d] = u16::from_ne_bytes(field(IFLA_VLAN_ID)?).to_be_bytes();
        Some([a, b, c, d])
    }

    /// Whether netlink reports a lost carrier at once. For a link that has no
    /// peer under another index, the kernel may take a second.
    pub fn is_reported_promptly(&self) -> bool {
        self.peer.is_some_and(|peer| peer != self.index)
    }
}
