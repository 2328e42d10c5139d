//! The thread that makes the copies of an uplink's broadcasts that did not fit in a CPU's backlog.
//! Each of its copies is received before it sends the next, so it never fills one.

use std::{os::fd::AsFd, thread, time::Duration};

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use etherparse::{NetSlice, SlicedPacket, TransportSlice, checksum::Sum16BitWords};
use nix::poll::{PollFd, PollFlags, poll};
use tracing::warn;
use weir_bpf::{FloodLists, MmapArrays, monotonic_nanos};
use weir_dataplane::bond::{
    Interest,
    flood::{Audience, Deferred},
};
use weir_net::{link::IfIndex, netns::Netns, packet_socket::PacketSocket};

/// How often the programs are told that there is an agent to leave frames to.
const HEARTBEAT_MILLIS: u16 = 400;
/// The first frame is left here because a backlog is full. Its copies would overtake those that
/// wait there, so it gives them this long.
const HEAD_START: Duration = Duration::from_millis(2);

pub struct Flooder {
    arrays: MmapArrays,
    lists: FloodLists,
    /// Opened for the first frame, since most nodes have no uplink.
    socket: Option<PacketSocket>,
}

impl Flooder {
    pub const fn new(arrays: MmapArrays, lists: FloodLists) -> Self {
        Self { arrays, lists, socket: None }
    }

    /// The pods that are known to need a frame never wait behind more than one of the others'.
    pub fn run(mut self, [mut interested, mut others]: [RingBuf<MapData>; 2]) {
        loop {
            for (id, _) in self.arrays.uplinks() {
                self.arrays.bond(id).agent_seen_nanos.set(monotonic_nanos().unwrap_or_default());
            }
            if !self.serve(&mut interested, Audience::Interested)
                && !self.serve(&mut others, Audience::Others)
            {
                let mut rings =
                    [&interested, &others].map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN));
                if poll(&mut rings, HEARTBEAT_MILLIS).is_ok_and(|ready| ready > 0) {
                    thread::sleep(HEAD_START);
                }
            }
        }
    }

    /// Says whether there was a frame. It stays in the ring meanwhile, which keeps later ones behind it.
    fn serve(&mut self, ring: &mut RingBuf<MapData>, audience: Audience) -> bool {
        let Some(item) = ring.next() else { return false };
        if let Some((header, frame)) = item.split_at_checked(size_of::<Deferred>())
            && let Err(error) = self.copy(bytemuck::pod_read_unaligned(header), frame, audience)
        {
            warn!("cannot copy a broadcast: {error:#}");
        }
        true
    }

    fn copy(&mut self, about: Deferred, frame: &[u8], audience: Audience) -> Result<()> {
        let socket = match &self.socket {
            Some(socket) => socket,
            None => self.socket.insert(PacketSocket::open(&Netns::current()?)?),
        };
        let mut frame = frame.to_vec();
        finish_udp_checksum(&mut frame);
        for slot in self.lists.slots(about.segment)? {
            let is_interested = self.arrays.listener(slot).interest(about.topic) != Interest::None;
            let port = self.arrays.port(slot);
            // The slot may have gone to a pod on another VLAN since the list was read.
            if slot != about.sender
                && is_interested == (audience == Audience::Interested)
                && port.segment() == about.segment
            {
                socket.send(IfIndex(port.ifindex.get() as u32), &frame);
            }
        }
        Ok(())
    }
}

/// A datagram from this node has only its pseudo-header summed. The kernel notes beside the bytes
/// that a NIC is to do the rest, and a copy of the bytes has lost that note.
fn finish_udp_checksum(frame: &mut [u8]) {
    const UDP: u8 = 17;
    const CHECKSUM: usize = 6;
    let Ok(SlicedPacket { net: Some(net), transport: Some(TransportSlice::Udp(udp)), .. }) =
        SlicedPacket::from_ethernet(frame)
    else {
        return;
    };
    let addresses = match net {
        NetSlice::Ipv4(ip) => [ip.header().source(), ip.header().destination()].concat(),
        NetSlice::Ipv6(ip) => [ip.header().source(), ip.header().destination()].concat(),
        NetSlice::Arp(_) => return,
    };
    let pseudo_header = Sum16BitWords::new()
        .add_slice(&addresses)
        .add_2bytes([0, UDP])
        .add_2bytes(udp.length().to_be_bytes());
    if (!pseudo_header.ones_complement()).to_ne_bytes() == udp.checksum().to_be_bytes() {
        let checksum =
            Sum16BitWords::new().add_slice(udp.slice()).to_ones_complement_with_no_zero();
        let offset = udp.slice().as_ptr().addr() - frame.as_ptr().addr() + CHECKSUM;
        frame[offset..offset + 2].copy_from_slice(&checksum.to_ne_bytes());
    }
}
