//! Sending raw frames. The socket never blocks, and keeps its namespace alive.

#![expect(unsafe_code, reason = "nix cannot make a link-layer address")]

use std::{
    os::fd::{AsRawFd, OwnedFd},
    thread,
};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, setsockopt, socket, sockopt};

use crate::{NetError, Result, link::IfIndex, netns::Netns};

/// Room for the announcements of a full uplink.
const SEND_BYTES: usize = 8 << 20;

/// Sends whole frames out of any link of one namespace, and receives nothing.
pub struct PacketSocket(Option<OwnedFd>);

impl PacketSocket {
    pub fn open(netns: &Netns) -> Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let failed = |errno| NetError::new("open a packet socket, which needs CAP_NET_RAW", errno);
        let socket = (netns.run(|| socket(AddressFamily::Packet, SockType::Raw, flags, None))?)
            .map_err(failed)?;
        setsockopt(&socket, sockopt::SndBufForce, &SEND_BYTES).map_err(failed)?;
        Ok(Self(Some(socket)))
    }

    /// A frame that cannot be sent is like one that the network lost.
    pub fn send(&self, link: IfIndex, frame: &[u8]) {
        let (Some(socket), Some(&[high, low])) = (&self.0, frame.get(12..14)) else { return };
        let to = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: u16::from_ne_bytes([high, low]),
            sll_ifindex: link.0 as i32,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let (address, len) = ((&raw const to).cast(), size_of_val(&to) as libc::socklen_t);
        // SAFETY: the kernel reads the frame and the address, within their lengths.
        unsafe {
            libc::sendto(socket.as_raw_fd(), frame.as_ptr().cast(), frame.len(), 0, address, len);
        }
    }
}

impl Drop for PacketSocket {
    /// Closing a packet socket waits for RCU, which takes milliseconds.
    fn drop(&mut self) {
        let socket = self.0.take();
        // If no thread can start, the socket closes here.
        let _ = thread::Builder::new().name("close".into()).spawn(move || drop(socket));
    }
}
