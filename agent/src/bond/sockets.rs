//! The sockets that failover uses. Neither ever blocks the monitor, and each
//! keeps its namespace alive for as long as it is open.

#![expect(unsafe_code, reason = "nix cannot make a link-layer address")]

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use anyhow::{Context, Result};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, setsockopt, socket, sockopt};
use rtnetlink::{
    packet_core::{NLM_F_REQUEST, NetlinkBuffer, NetlinkHeader, NetlinkMessage, NetlinkPayload},
    packet_route::RouteNetlinkMessage,
    sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE},
};
use weir_net::{
    link::{self, IfIndex},
    netns::Netns,
};

use super::facts::Facts;

/// Room for the announcements of a full uplink.
const SEND_BYTES: usize = 8 << 20;
/// The most datagrams read in one turn, so that no namespace starves another.
const READ_BATCH: usize = 32;

/// Sends whole frames out of any link of one namespace, and receives nothing.
pub struct Wire(Option<OwnedFd>);

impl Wire {
    pub fn open(netns: &Netns) -> Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = (netns.run(|| socket(AddressFamily::Packet, SockType::Raw, flags, None))?)
            .context("cannot open a packet socket; CAP_NET_RAW is needed")?;
        setsockopt(&socket, sockopt::SndBufForce, &SEND_BYTES)?;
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

impl Drop for Wire {
    /// Closing a packet socket waits for RCU, which takes milliseconds.
    fn drop(&mut self) {
        let socket = self.0.take();
        // If no thread can start, the socket closes here.
        let _ = thread::Builder::new().name("close".into()).spawn(move || drop(socket));
    }
}

#[derive(Debug)]
pub enum News {
    Link(Box<Facts>),
    LinkGone(IfIndex),
    /// An address has changed, or some news was lost.
    Other,
}

/// One namespace's netlink notifications.
pub struct Newsfeed {
    socket: Socket,
    has_overflowed: AtomicBool,
}

impl Newsfeed {
    pub fn of_links(netns: &Netns) -> Result<Self> {
        Self::open(netns, libc::RTMGRP_LINK)
    }

    pub fn of_links_and_addresses(netns: &Netns) -> Result<Self> {
        Self::open(netns, libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR)
    }

    fn open(netns: &Netns, groups: i32) -> Result<Self> {
        let open = || {
            let mut socket = Socket::new(NETLINK_ROUTE)?;
            socket.bind(&SocketAddr::new(0, groups as u32))?;
            socket.set_non_blocking(true)?;
            io::Result::Ok(socket)
        };
        let socket = netns.run(open)?.context("cannot listen for link changes")?;
        Ok(Self { socket, has_overflowed: AtomicBool::new(false) })
    }

    /// Has the link's state sent as news, in order with the rest. This waits
    /// for RTNL, so it is not for the monitor.
    pub fn ask(&self, index: IfIndex) -> Result<()> {
        let query = RouteNetlinkMessage::GetLink(link::change(index).build());
        let mut request =
            NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(query));
        request.header.flags = NLM_F_REQUEST;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.socket.send(&bytes, 0).map(drop).context("cannot ask for a link's state")
    }

    /// Whether news was lost since the last call.
    pub fn take_overflow(&self) -> bool {
        self.has_overflowed.swap(false, SeqCst)
    }

    pub fn read(&self, buffer: &mut Vec<u8>) -> Vec<News> {
        let mut news = Vec::new();
        for _ in 0..READ_BATCH {
            buffer.clear();
            match self.socket.recv_from(buffer, 0) {
                Ok((_, sender)) if sender.port_number() == 0 => news.extend(parse(buffer)),
                // A pod with NET_ADMIN can write here too.
                Ok(_) => {}
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    self.has_overflowed.store(true, SeqCst);
                    news.push(News::Other);
                }
                Err(_) => break,
            }
        }
        news
    }
}

impl AsFd for Newsfeed {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The kernel sends each notification in a datagram of its own.
fn parse(datagram: &[u8]) -> Option<News> {
    let message = NetlinkBuffer::new_checked(datagram).ok()?;
    Some(match message.message_type() {
        libc::RTM_NEWLINK => News::Link(Box::new(Facts::parse(message.payload())?)),
        libc::RTM_DELLINK => News::LinkGone(Facts::parse(message.payload())?.index),
        _ => News::Other,
    })
}
