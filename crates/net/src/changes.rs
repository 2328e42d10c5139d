//! Learning from one socket which links' qdiscs, filters or settings have changed,
//! on the host and in every pod. It keeps no pod's namespace alive.

use std::{
    collections::BTreeSet,
    io::{self, IoSliceMut},
    os::fd::{AsFd, AsRawFd},
    time::Duration,
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::socket::{ControlMessageOwned, MsgFlags, NetlinkAddr, recvmsg, setsockopt, sockopt},
};
use rtnetlink::sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};

use crate::{NetError, Result, link::IfIndex, netlink, nsid::NetnsId};

/// The kernel charges only what is waiting to be read.
const QUEUE_BYTES: usize = 4 << 20;
/// The most datagrams read in one turn, so that no pod can keep the reader busy.
const READ_BATCH: usize = 8192;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Changes {
    pub host_links: BTreeSet<IfIndex>,
    /// The other namespaces in which anything has changed, and those that have ended.
    pub namespaces: BTreeSet<NetnsId>,
    /// Whether some changes were lost.
    pub has_overflowed: bool,
}

impl Changes {
    /// Takes in a datagram from `origin`, which is `None` for the host.
    ///
    /// A new qdisc is no change: the kernel announces every one that is merely read.
    /// One that replaces another comes with the other's deletion.
    pub fn add(&mut self, origin: Option<NetnsId>, datagram: &[u8]) {
        for (kind, body) in netlink::messages(datagram) {
            match (kind, origin) {
                (libc::RTM_NEWQDISC | libc::RTM_NEWTCLASS | libc::RTM_NEWNSID, _) => {}
                (_, Some(netns)) => drop(self.namespaces.insert(netns)),
                (libc::RTM_DELNSID, None) => self.namespaces.extend(NetnsId::parse(body)),
                // `struct ifinfomsg` and `struct tcmsg` have the index in the same place.
                (_, None) => {
                    self.host_links.extend(body.get(4..).and_then(netlink::number).map(IfIndex));
                }
            }
        }
    }
}

pub struct ChangeWatcher {
    socket: Socket,
    buffer: Vec<u8>,
}

impl ChangeWatcher {
    /// Hears the calling thread's namespace, and each that has a [`NetnsId`] there.
    pub fn open() -> Result<Self> {
        let open = || -> io::Result<Socket> {
            let mut socket = Socket::new(NETLINK_ROUTE)?;
            socket.bind(&SocketAddr::new(0, (libc::RTMGRP_LINK | libc::RTMGRP_TC) as u32))?;
            socket.add_membership(libc::RTNLGRP_NSID)?;
            socket.set_listen_all_namespaces(true)?;
            socket.set_non_blocking(true)?;
            setsockopt(&socket, sockopt::RcvBufForce, &QUEUE_BYTES)?;
            Ok(socket)
        };
        let action = "listen to all namespaces, which needs CAP_NET_BROADCAST";
        let socket = open().map_err(|error| NetError::new(action, error))?;
        Ok(Self { socket, buffer: vec![0; netlink::RECEIVE_BYTES] })
    }

    /// Returns once there is something to read, or after `timeout`.
    pub fn wait(&self, timeout: Duration) {
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
        // A signal only ends the wait early.
        let _ = poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], timeout);
    }

    /// What has changed since the last call.
    pub fn read(&mut self) -> Changes {
        let mut changes = Changes::default();
        for _ in 0..READ_BATCH {
            match self.receive() {
                Ok(Some((origin, len))) => changes.add(origin, &self.buffer[..len]),
                Ok(None) => {}
                Err(Errno::ENOBUFS) => changes.has_overflowed = true,
                Err(_) => break,
            }
        }
        changes
    }

    /// A datagram's namespace and length. `None` unless the kernel sent it.
    fn receive(&mut self) -> nix::Result<Option<(Option<NetnsId>, usize)>> {
        let (mut data, mut control) = ([IoSliceMut::new(&mut self.buffer)], nix::cmsg_space!(u32));
        let (fd, flags) = (self.socket.as_raw_fd(), MsgFlags::empty());
        let message = recvmsg::<NetlinkAddr>(fd, &mut data, Some(&mut control), flags)?;
        if message.address.is_none_or(|sender| sender.pid() != 0) {
            return Ok(None);
        }
        let origin = match message.cmsgs()?.next() {
            Some(ControlMessageOwned::Unknown(nsid)) => netlink::number(&nsid.data_bytes),
            _ => None,
        };
        Ok(Some((origin.map(NetnsId), message.bytes)))
    }
}
