//! The protocols' numbers, and what a packet costs on the wire.

/// The length of an Ethernet header.
pub const ETHERNET: u32 = 14;
pub const IPV4: u16 = 0x0800;
pub const ARP: u16 = 0x0806;
pub const IPV6: u16 = 0x86dd;
pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;
pub const SCTP: u8 = 132;

/// IPv6 extension headers that are followed. Any more count as payload.
const MAX_EXTENSIONS: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Network {
    Ipv4,
    Ipv6,
    Other,
}

impl Network {
    #[inline(always)]
    pub const fn of(ether_type: u16) -> Self {
        match ether_type {
            IPV4 => Self::Ipv4,
            IPV6 => Self::Ipv6,
            _ => Self::Other,
        }
    }
}

/// A packet's size once it is cut into segments.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Size {
    /// With each segment's headers from Ethernet up.
    pub bytes: u32,
    pub segments: u32,
}

impl Size {
    /// The size of a packet of `len` bytes that will be cut every `gso_size`
    /// bytes of payload, or not at all if that is 0. `byte` reads at an offset
    /// from the network header.
    ///
    /// The segment count that a packet carries is not used: a packet socket or
    /// a guest can leave it unset.
    #[inline(always)]
    pub fn of(len: u32, gso_size: u32, network: Network, byte: impl Fn(u32) -> Option<u8>) -> Self {
        if gso_size == 0 {
            return Self { bytes: len, segments: 1 };
        }
        let headers = ETHERNET + repeated_headers(network, byte).unwrap_or(0);
        let segments = len.saturating_sub(headers).div_ceil(gso_size).max(1);
        let bytes = u64::from(len) + u64::from(segments - 1) * u64::from(headers);
        Self { bytes: bytes.min(u32::MAX.into()) as u32, segments }
    }
}

/// The network and transport headers' length, or `None` if they are cut off.
#[inline(always)]
fn repeated_headers(network: Network, byte: impl Fn(u32) -> Option<u8>) -> Option<u32> {
    let (len, protocol) = match network {
        Network::Ipv4 => (u32::from(byte(0)? & 0xf) * 4, byte(9)?),
        Network::Ipv6 => {
            let (mut len, mut next) = (40, byte(6)?);
            for _ in 0..MAX_EXTENSIONS {
                // Hop-by-hop options, routing, destination options.
                if !matches!(next, 0 | 43 | 60) {
                    break;
                }
                next = byte(len)?;
                len += (u32::from(byte(len + 1)?) + 1) * 8;
            }
            (len, next)
        }
        Network::Other => return None,
    };
    Some(match protocol {
        TCP => len + u32::from(byte(len + 12)? >> 4) * 4,
        UDP => len + 8,
        _ => len,
    })
}
