//! TCP-MD5, as BGP uses it.

#![expect(unsafe_code, reason = "no crate in use wraps TCP_MD5SIG")]

use std::{io, net::Ipv4Addr, os::fd::AsRawFd};

use nix::errno::Errno;
use socket2::Socket;

const KEY: &[u8] = b"a key for tests";

/// Signs what `socket` exchanges with `peer`.
pub fn sign(socket: &Socket, peer: Ipv4Addr) -> io::Result<()> {
    // `struct tcp_md5sig`: a `sockaddr_storage`, the key's length, and the key.
    let mut value = [0u8; 216];
    value[..2].copy_from_slice(&(libc::AF_INET as u16).to_ne_bytes());
    value[4..8].copy_from_slice(&peer.octets());
    value[130..132].copy_from_slice(&(KEY.len() as u16).to_ne_bytes());
    value[136..][..KEY.len()].copy_from_slice(KEY);
    // SAFETY: the kernel reads no more than the length of `value`, which outlives the call.
    Errno::result(unsafe {
        let (pointer, len) = (value.as_ptr().cast(), value.len() as libc::socklen_t);
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_TCP, libc::TCP_MD5SIG, pointer, len)
    })?;
    Ok(())
}
