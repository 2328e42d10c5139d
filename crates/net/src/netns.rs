//! Opening, entering and recognising network namespaces.

#![expect(unsafe_code, reason = "no crate in use wraps SO_NETNS_COOKIE")]

use std::{
    fs::{File, OpenOptions},
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::{fs::OpenOptionsExt, net::UnixDatagram},
    },
    path::Path,
};

use nix::{
    errno::Errno,
    sched::{CloneFlags, setns},
};
use weir_api::record::{NetnsCookie, NetnsRef};

use crate::{NetError, Result, netlink::Netlink};

/// An open network namespace. It keeps the namespace and its NICs alive, as
/// any socket made in it does, so hold neither longer than needed.
#[derive(Debug)]
pub struct Netns(File);

impl Netns {
    /// The calling thread's namespace.
    pub fn current() -> Result<Self> {
        Self::open(Path::new("/proc/thread-self/ns/net"))
    }

    /// That the file is a network namespace shows when it is first entered.
    pub fn open(path: &Path) -> Result<Self> {
        // Without O_NONBLOCK a FIFO in the namespace's place would hang us.
        (OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path))
            .map(Self)
            .map_err(|error| NetError::new(format_args!("open the namespace {path:?}"), error))
    }

    /// Opens the namespace that a record names. `None` means only that its path
    /// does not lead to it.
    pub fn find(wanted: &NetnsRef) -> Result<Option<Self>> {
        let netns = match Self::open(&wanted.path) {
            Err(error) if error.is(Errno::ENOENT) || error.is(Errno::ESRCH) => return Ok(None),
            other => other?,
        };
        match netns.cookie() {
            Ok(cookie) => Ok((cookie == wanted.cookie).then_some(netns)),
            // An unmounted namespace leaves an ordinary file behind.
            Err(error) if error.is(Errno::EINVAL) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Runs `work` on this thread inside the namespace. Sockets that it opens
    /// stay there.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        struct Return(Netns);

        impl Drop for Return {
            fn drop(&mut self) {
                if let Err(errno) = setns(&self.0, CloneFlags::CLONE_NEWNET) {
                    // Going on would apply the host's changes to a pod.
                    eprintln!("cannot return from a network namespace: {errno}");
                    std::process::abort();
                }
            }
        }

        let home = Self::current()?;
        setns(self, CloneFlags::CLONE_NEWNET)
            .map_err(|errno| NetError::new("enter the network namespace", errno))?;
        let _return = Return(home);
        Ok(work())
    }

    /// A netlink socket in the namespace.
    pub fn netlink(&self) -> Result<Netlink> {
        self.run(Netlink::open)?
    }

    pub fn cookie(&self) -> Result<NetnsCookie> {
        (self.run(UnixDatagram::unbound)?)
            .and_then(|socket| cookie_of(socket.as_fd()))
            .map_err(|error| NetError::new("read the namespace's cookie", error))
    }
}

impl AsFd for Netns {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn cookie_of(socket: BorrowedFd<'_>) -> io::Result<NetnsCookie> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let mut cookie = 0u64;
    let mut len = size_of::<u64>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `cookie`, and both
    // outlive the call.
    let status = unsafe {
        let value = (&raw mut cookie).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, SO_NETNS_COOKIE, value, &mut len)
    };
    Errno::result(status)?;
    Ok(NetnsCookie(cookie))
}
