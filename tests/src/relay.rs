//! A cable in user space: between two tap or tun devices, or from a packet socket to one.

#![expect(unsafe_code, reason = "the tap driver's ioctls, and a packet socket's options")]

use std::{
    fs::{File, OpenOptions},
    io::{Read, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::OpenOptionsExt,
    },
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
};

use anyhow::{Context, Result};
use nix::{
    errno::Errno,
    net::if_::if_nametoindex,
    poll::{PollFd, PollFlags, poll},
    sys::socket::{setsockopt, sockopt},
};
use socket2::{Domain, Socket, Type};

use crate::ns::Ns;

/// How often an idle relay looks whether it should end, in milliseconds.
const TICK: u8 = 100;

struct Taps {
    ends: [File; 2],
    /// What writes IPv4 to the near end, if that is a packet socket. On 6.1, the kernel
    /// cannot tell by itself what a frame for a macvlan or an ipvlan holds.
    ipv4_writer: Option<File>,
    is_whole: AtomicBool,
}

/// Carries frames until it is dropped, which removes both devices.
pub struct Relay(Arc<Taps>);

/// What a packet starts with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layer {
    Ethernet = libc::IFF_TAP as isize,
    Ip = libc::IFF_TUN as isize,
}

pub(crate) fn open(ns: &Ns, name: &str, flags: libc::c_int) -> Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
    let tap = ns.enter(|| options.open("/dev/net/tun").context("open /dev/net/tun"))?;
    let mut ifreq = [0u8; size_of::<libc::ifreq>()];
    ifreq[..name.len()].copy_from_slice(name.as_bytes());
    let flags = (flags | libc::IFF_NO_PI) as i16;
    ifreq[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the kernel reads and writes one `struct ifreq`.
    Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, ifreq.as_mut_ptr()) })?;
    Ok(tap)
}

/// A socket that reads and writes a link, as gVisor's does. Each packet has a
/// virtio header, which says what is left to do of its checksum.
fn open_packet_socket(ns: &Ns, name: &str, protocol: libc::c_int) -> Result<File> {
    const PACKET_VNET_HDR: libc::c_int = 15;
    const PACKET_IGNORE_OUTGOING: libc::c_int = 23;
    let (socket, index) = ns.enter(|| {
        Ok((Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?, if_nametoindex(name)?))
    })?;
    setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20))?;
    let (fd, on) = (socket.as_raw_fd(), libc::c_int::from(true));
    // SAFETY: zeros are a valid address. The kernel reads one integer, and one address.
    unsafe {
        for option in [PACKET_VNET_HDR, PACKET_IGNORE_OUTGOING] {
            Errno::result(libc::setsockopt(
                fd,
                libc::SOL_PACKET,
                option,
                (&raw const on).cast(),
                4,
            ))?;
        }
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (protocol as u16).to_be(),
            sll_ifindex: index.cast_signed(),
            ..std::mem::zeroed()
        };
        Errno::result(libc::bind(fd, (&raw const address).cast(), size_of_val(&address) as u32))?;
    }
    Ok(OwnedFd::from(socket).into())
}

impl Relay {
    /// Makes both devices.
    pub fn between(near: (&Ns, &str), far: (&Ns, &str), layer: Layer) -> Result<Self> {
        Self::start([open(near.0, near.1, layer as i32)?, open(far.0, far.1, layer as i32)?], None)
    }

    /// `near` is a link that exists.
    pub fn from_link(near: (&Ns, &str), far: (&Ns, &str), layer: Layer) -> Result<Self> {
        let device = open(far.0, far.1, layer as i32 | libc::IFF_VNET_HDR)?;
        let socket = |protocol| open_packet_socket(near.0, near.1, protocol);
        let ipv4_writer = (layer == Layer::Ethernet).then(|| socket(libc::ETH_P_IP)).transpose()?;
        Self::start([socket(libc::ETH_P_ALL)?, device], ipv4_writer)
    }

    fn start(ends: [File; 2], ipv4_writer: Option<File>) -> Result<Self> {
        let taps = Arc::new(Taps { ends, ipv4_writer, is_whole: true.into() });
        let shared = Arc::downgrade(&taps);
        thread::spawn(move || {
            let mut frame = vec![0; 1 << 17];
            while let Some(taps) = shared.upgrade() {
                taps.carry(&mut frame);
            }
        });
        Ok(Self(taps))
    }

    /// Only the near end notices, so a switch keeps what it has learnt.
    pub fn set_carrier(&self, on: bool) -> Result<()> {
        self.0.is_whole.store(on, SeqCst);
        let (tap, on) = (self.0.ends[0].as_raw_fd(), libc::c_int::from(on));
        // SAFETY: the kernel reads one integer.
        Errno::result(unsafe { libc::ioctl(tap, libc::TUNSETCARRIER, &raw const on) })?;
        Ok(())
    }
}

impl Taps {
    /// An end that is down refuses frames, which are then lost.
    fn carry(&self, frame: &mut [u8]) {
        let mut waits = self.ends.each_ref().map(|end| PollFd::new(end.as_fd(), PollFlags::POLLIN));
        poll(&mut waits, TICK).ok();
        if waits.iter().any(|wait| wait.revents().is_some_and(|it| it.contains(PollFlags::POLLERR)))
        {
            // A device has been deleted.
            poll(&mut [], TICK).ok();
        }
        let [near, far] = &self.ends;
        if let Some(frame) = self.read(near, frame) {
            (&*far).write_all(frame).ok();
        }
        if let Some(frame) = self.read(far, frame) {
            // Behind the virtio header and both addresses.
            let is_ipv4 = frame.get(22..24) == Some(&[8, 0]);
            self.ipv4_writer.as_ref().filter(|_| is_ipv4).unwrap_or(near).write_all(frame).ok();
        }
    }

    fn read<'a>(&self, mut end: &File, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let len = end.read(buffer).ok().filter(|_| self.is_whole.load(SeqCst))?;
        Some(&buffer[..len])
    }
}
