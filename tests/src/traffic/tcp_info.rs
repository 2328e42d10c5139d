//! The kernel's statistics of one TCP connection.

#![expect(unsafe_code, reason = "no crate in use wraps TCP_INFO")]

use std::{io, os::fd::AsRawFd};

use nix::errno::Errno;
use socket2::Socket;

pub struct TcpInfo {
    pub smoothed_rtt_micros: u32,
    pub retransmitted_segments: u32,
    /// Segments that the receiver reported getting twice.
    pub doubled_segments: u32,
    pub reorderings: u32,
    pub data_segments: u32,
}

impl TcpInfo {
    pub fn of(socket: &Socket) -> io::Result<Self> {
        // libc's `tcp_info` ends before `tcpi_data_segs_out`.
        let mut words = [0u32; 56];
        let mut len = size_of_val(&words) as libc::socklen_t;
        // SAFETY: the kernel writes at most `len` bytes to `words`, and both
        // outlive the call.
        Errno::result(unsafe {
            let value = words.as_mut_ptr().cast();
            libc::getsockopt(socket.as_raw_fd(), libc::SOL_TCP, libc::TCP_INFO, value, &mut len)
        })?;
        Ok(Self {
            smoothed_rtt_micros: words[17],
            retransmitted_segments: words[25],
            doubled_segments: words[54],
            reorderings: words[55],
            data_segments: words[39],
        })
    }
}
