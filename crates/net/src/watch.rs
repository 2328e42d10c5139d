//! Following one namespace's links. The socket never blocks, and keeps its
//! namespace alive.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use rtnetlink::{
    packet_route::RouteNetlinkMessage,
    sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE},
};

use crate::{
    NetError, Result,
    link::{self, IfIndex, Link},
    netlink,
    netns::Netns,
};

/// The most datagrams read in one turn, so that no namespace starves another.
const READ_BATCH: usize = 32;

#[derive(Debug)]
pub enum LinkEvent {
    Changed(Box<Link>),
    Deleted(IfIndex),
    /// An address has changed, or some events were lost.
    Other,
}

pub struct LinkWatcher {
    socket: Socket,
    has_overflowed: AtomicBool,
}

impl LinkWatcher {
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
        let socket =
            netns.run(open)?.map_err(|error| NetError::new("listen for link changes", error))?;
        Ok(Self { socket, has_overflowed: AtomicBool::new(false) })
    }

    /// Has the link's state sent as an event, in order with the rest. Unlike
    /// reading, this waits for RTNL.
    pub fn ask(&self, index: IfIndex) -> Result<()> {
        let query =
            netlink::encode(RouteNetlinkMessage::GetLink(link::change(index).build()), 0, 0);
        let sent = self.socket.send(&query, 0);
        sent.map(drop).map_err(|error| NetError::new("ask for a link's state", error))
    }

    /// Whether events were lost since the last call.
    pub fn take_overflow(&self) -> bool {
        self.has_overflowed.swap(false, SeqCst)
    }

    pub fn read(&self, buffer: &mut Vec<u8>) -> Vec<LinkEvent> {
        let mut events = Vec::new();
        for _ in 0..READ_BATCH {
            buffer.clear();
            match self.socket.recv_from(buffer, 0) {
                Ok((_, sender)) if sender.port_number() == 0 => {
                    events.extend(netlink::messages(buffer).filter_map(parse))
                }
                // A pod with NET_ADMIN can write here too.
                Ok(_) => {}
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    self.has_overflowed.store(true, SeqCst);
                    events.push(LinkEvent::Other);
                }
                Err(_) => break,
            }
        }
        events
    }
}

impl AsFd for LinkWatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn parse((kind, body): (u16, &[u8])) -> Option<LinkEvent> {
    Some(match kind {
        libc::RTM_NEWLINK => LinkEvent::Changed(Box::new(Link::parse(body)?)),
        libc::RTM_DELLINK => LinkEvent::Deleted(Link::parse(body)?.index),
        _ => LinkEvent::Other,
    })
}
