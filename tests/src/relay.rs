//! A cable between two tap devices.

#![expect(unsafe_code, reason = "the tap driver's ioctls")]

use std::{
    fs::{File, OpenOptions},
    io::{Read, Write},
    os::{
        fd::{AsFd, AsRawFd},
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
    poll::{PollFd, PollFlags, poll},
};

use crate::ns::Ns;

/// How often an idle relay looks whether it should end, in milliseconds.
const TICK: u8 = 100;

struct Taps {
    ends: [File; 2],
    is_whole: AtomicBool,
}

/// Carries frames until it is dropped, which removes both devices.
pub struct Relay(Arc<Taps>);

fn open(ns: &Ns, name: &str) -> Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
    let tap = ns.enter(|| options.open("/dev/net/tun").context("open /dev/net/tun"))?;
    let mut ifreq = [0u8; size_of::<libc::ifreq>()];
    ifreq[..name.len()].copy_from_slice(name.as_bytes());
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI) as i16;
    ifreq[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the kernel reads and writes one `struct ifreq`.
    Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, ifreq.as_mut_ptr()) })?;
    Ok(tap)
}

impl Relay {
    pub fn between(near: (&Ns, &str), far: (&Ns, &str)) -> Result<Self> {
        let ends = [open(near.0, near.1)?, open(far.0, far.1)?];
        let taps = Arc::new(Taps { ends, is_whole: true.into() });
        let shared = Arc::downgrade(&taps);
        thread::spawn(move || {
            let mut frame = vec![0; 1 << 16];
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
        for (mut from, mut to) in [(&self.ends[0], &self.ends[1]), (&self.ends[1], &self.ends[0])] {
            if let Ok(len) = from.read(frame)
                && self.is_whole.load(SeqCst)
            {
                to.write_all(&frame[..len]).ok();
            }
        }
    }
}
