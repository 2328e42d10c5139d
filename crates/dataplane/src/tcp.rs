//! Reading a TCP segment's header, and the options of a SYN.

use core::ops::{Add, Sub};

use crate::wire::{Network, TCP};

/// The length of a header with no options.
const FIXED_LEN: u32 = 20;
/// What a sender assumes if the SYN names no maximum segment size.
const DEFAULT_MSS: u16 = 536;
/// A SYN with more options than this, padding included, is not understood.
const MAX_OPTIONS: usize = 16;
const MAX_SCALE: u8 = 14;

/// A packet, from its network header on.
pub trait Headers {
    /// `None` past the end. The words are in network byte order.
    fn words<const N: usize>(&self, offset: u32) -> Option<[u32; N]>;
    fn byte(&self, offset: u32) -> Option<u8>;
}

impl Headers for [u8] {
    fn words<const N: usize>(&self, offset: u32) -> Option<[u32; N]> {
        let (words, _) = self.get(offset as usize..)?.as_chunks();
        words.first_chunk().map(|words| words.map(u32::from_ne_bytes))
    }

    fn byte(&self, offset: u32) -> Option<u8> {
        self.get(offset as usize).copied()
    }
}

/// A sequence number. They wrap, so subtract two to compare them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Seq(pub u32);

impl Add<u32> for Seq {
    type Output = Self;

    #[inline(always)]
    fn add(self, bytes: u32) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl Sub for Seq {
    type Output = i32;

    #[inline(always)]
    fn sub(self, other: Self) -> i32 {
        self.0.wrapping_sub(other.0).cast_signed()
    }
}

bitflags::bitflags! {
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Flags: u8 {
        const FIN = 1;
        const SYN = 2;
        const RST = 4;
        const ACK = 0x10;
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Segment {
    /// A hash of the addresses and ports that is the same in both directions.
    pub connection: u32,
    pub seq: Seq,
    pub ack: Seq,
    /// Bytes of data. It is 65,535 for any more.
    pub payload: u32,
    /// Where the TCP header starts.
    pub offset: u32,
    pub header_len: u32,
    /// As it is written, and so without its scale.
    pub window: u16,
    pub flags: Flags,
}

impl Segment {
    pub const EMPTY: Self = Self {
        connection: 0,
        seq: Seq(0),
        ack: Seq(0),
        payload: 0,
        offset: 0,
        header_len: 0,
        window: 0,
        flags: Flags::empty(),
    };

    /// Where these fields are in the header.
    pub const SEQ: u32 = 4;
    pub const WINDOW: u32 = 14;
    pub const CHECKSUM: u32 = 16;

    /// `None` for any other protocol, for a fragment, and behind an IPv6 extension header.
    #[inline(always)]
    pub fn parse(network: Network, packet: &(impl Headers + ?Sized)) -> Option<Self> {
        let (offset, len, source, destination) = match network {
            Network::Ipv4 => {
                let [first, fragment, protocol, source, destination] = packet.words(0)?;
                let is_fragment = u32::from_be(fragment) & 0x3fff != 0;
                if (u32::from_be(protocol) >> 16) as u8 != TCP || is_fragment {
                    return None;
                }
                let first = u32::from_be(first);
                let offset = (first >> 24 & 0xf) * 4;
                (offset, (first & 0xffff).saturating_sub(offset), source, destination)
            }
            Network::Ipv6 => {
                let [second, a, b, c, d, e, f, g, h] = packet.words(4)?;
                if (u32::from_be(second) >> 8) as u8 != TCP {
                    return None;
                }
                (40, u32::from_be(second) >> 16, fold([a, b, c, d]), fold([e, f, g, h]))
            }
            Network::Other => return None,
        };
        let [ports, seq, ack, fourth] = packet.words(offset)?;
        let fourth = u32::from_be(fourth);
        let header_len = (fourth >> 28) * 4;
        // BIG TCP writes a length of 0.
        let payload = if len == 0 { u16::MAX.into() } else { len.checked_sub(header_len)? };
        (header_len >= FIXED_LEN).then_some(Self {
            connection: mix(mix(source) ^ ports & 0xffff)
                .wrapping_add(mix(mix(destination) ^ ports >> 16)),
            seq: Seq(u32::from_be(seq)),
            ack: Seq(u32::from_be(ack)),
            payload,
            offset,
            header_len,
            window: fourth as u16,
            flags: Flags::from_bits_truncate((fourth >> 16) as u8),
        })
    }

    #[inline(always)]
    pub fn is_pure_ack(&self) -> bool {
        self.payload == 0 && self.flags == Flags::ACK
    }

    #[inline(always)]
    pub fn end(&self) -> Seq {
        self.seq + self.payload
    }
}

#[inline(always)]
const fn mix(word: u32) -> u32 {
    let product = word.wrapping_mul(0x9e37_79b1);
    product ^ product >> 15
}

#[inline(always)]
const fn fold([a, b, c, d]: [u32; 4]) -> u32 {
    mix(mix(mix(a) ^ b) ^ c) ^ d
}

/// What a SYN or a SYN-ACK says of its sender.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SynOptions {
    /// The most data that it takes in one segment, beside timestamps if it uses those.
    pub mss: u16,
    pub has_scale: bool,
    pub scale: u8,
}

impl SynOptions {
    /// `None` if the connection's window must be left alone: TCP-MD5 and TCP-AO sign it,
    /// and MPTCP shares it among subflows. The same goes for options that make no sense.
    #[inline(always)]
    pub fn parse(segment: &Segment, packet: &(impl Headers + ?Sized)) -> Option<Self> {
        Self::parse_at(segment.offset, segment.header_len, packet)
    }

    /// The same for the header at `offset`.
    #[inline(always)]
    pub fn parse_at(offset: u32, len: u32, packet: &(impl Headers + ?Sized)) -> Option<Self> {
        const END: u8 = 0;
        const PADDING: u8 = 1;
        const MSS: u8 = 2;
        const SCALE: u8 = 3;
        const TIMESTAMPS: u8 = 8;
        const MD5: u8 = 19;
        const AUTHENTICATION: u8 = 29;
        const MULTIPATH: u8 = 30;

        // The offsets of the options that matter, or 0. They are read after the loop, since
        // each branch in it multiplies the verifier's paths.
        let (mut mss, mut scale, mut timestamps) = (0, 0, 0);
        let (mut at, end) = (offset + FIXED_LEN, offset + len);
        for _ in 0..MAX_OPTIONS {
            if at >= end {
                break;
            }
            let kind = packet.byte(at)?;
            match kind {
                END => at = end,
                PADDING => at += 1,
                MD5 | AUTHENTICATION | MULTIPATH => return None,
                _ => {
                    mss += at * is(kind, MSS);
                    scale += at * is(kind, SCALE);
                    timestamps |= is(kind, TIMESTAMPS);
                    at += u32::from(packet.byte(at + 1)?);
                }
            }
        }
        // An option that is there twice has a sum of offsets that is past the end.
        if at != end || mss >= end || scale >= end {
            return None;
        }
        let mss = match mss {
            0 => DEFAULT_MSS,
            at => u16::from_be_bytes([packet.byte(at + 2)?, packet.byte(at + 3)?]),
        };
        Some(Self {
            mss: mss.max(DEFAULT_MSS) - 12 * timestamps as u16,
            has_scale: scale != 0,
            scale: if scale == 0 { 0 } else { packet.byte(scale + 2)?.min(MAX_SCALE) },
        })
    }
}

/// 1 if they are equal and else 0, without a branch.
#[inline(always)]
fn is(kind: u8, wanted: u8) -> u32 {
    core::hint::black_box(u32::from(kind ^ wanted).wrapping_sub(1)) >> 31
}
