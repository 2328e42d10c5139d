//! Whole frames, sent and heard on one link.

use std::{io::Read, net::Ipv4Addr, os::fd::AsRawFd};

use anyhow::{Context, Result};
use nix::{
    ifaddrs::getifaddrs,
    sys::socket::{LinkAddr, MsgFlags, SockaddrLike, bind, sendto, setsockopt, sockopt},
};
use socket2::{Domain, Protocol, Socket, Type};
use weir_api::names::Mac;

use crate::ns::Ns;

pub const ARP: [u8; 2] = [8, 6];

/// It does not make its link promiscuous.
pub struct RawSocket {
    socket: Socket,
    link: LinkAddr,
}

impl RawSocket {
    pub fn open(ns: &Ns, interface: &str) -> Result<Self> {
        ns.enter(|| {
            let addresses = getifaddrs()?.filter(|found| found.interface_name == interface);
            let mut links = addresses.filter_map(|found| found.address?.as_link_addr().copied());
            let link = links.next().context("no such interface")?;
            let all = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
            let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(all))?;
            setsockopt(&socket, sockopt::RcvBufForce, &(8 << 20))?;
            setsockopt(&socket, sockopt::SndBufForce, &(8 << 20))?;
            bind(socket.as_raw_fd(), &link as &dyn SockaddrLike)?;
            let raw = Self { socket, link };
            // Until it was bound, it heard every link.
            raw.take();
            Ok(raw)
        })
    }

    pub fn send(&self, frame: &[u8]) -> Result<()> {
        Ok(sendto(self.socket.as_raw_fd(), frame, &self.link, MsgFlags::empty()).map(drop)?)
    }

    /// What has passed the link since the last call, in either direction.
    pub fn take(&self) -> Vec<Vec<u8>> {
        let (mut frames, mut buffer) = (Vec::new(), [0; 256]);
        while let Ok(len) = (&self.socket).read(&mut buffer) {
            frames.push(buffer[..len].to_vec());
        }
        frames
    }
}

/// A broadcast. It is gratuitous if both addresses are the same.
pub fn arp_request(mac: Mac, sender: Ipv4Addr, target: Ipv4Addr) -> Vec<u8> {
    let request = [0, 1, 8, 0, 6, 4, 0, 1];
    [&[0xff; 6][..], &mac.0, &ARP, &request, &mac.0, &sender.octets(), &[0; 6], &target.octets()]
        .concat()
}
