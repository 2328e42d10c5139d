//! Making the kernel look older to one process.

#![expect(unsafe_code, reason = "a filter must be set between fork and exec")]

use std::{io, os::unix::process::CommandExt, process::Command};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};

#[derive(Debug, Clone, Copy)]
pub enum Missing {
    /// `SO_NETNS_COOKIE`, as before 5.14.
    NetnsCookie,
    /// Any map. A program that uses none still loads.
    BpfMaps,
    /// Any BPF link, and so tcx, as before 6.6.
    BpfLinks,
}

/// Has `command` find this feature missing.
pub fn without(feature: Missing, command: &mut Command) -> &mut Command {
    const SO_NETNS_COOKIE: u32 = 71;
    const BPF_MAP_CREATE: u32 = 0;
    const BPF_LINK_CREATE: u32 = 28;
    let (call, argument, value, errno) = match feature {
        Missing::NetnsCookie => (libc::SYS_getsockopt, 2, SO_NETNS_COOKIE, libc::ENOPROTOOPT),
        Missing::BpfMaps => (libc::SYS_bpf, 0, BPF_MAP_CREATE, libc::EINVAL),
        Missing::BpfLinks => (libc::SYS_bpf, 0, BPF_LINK_CREATE, libc::EINVAL),
    };
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    // In `struct seccomp_data` the call's number is at 0, and its arguments start at 16.
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, call as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, 16 + 8 * argument, 0),
        step(BPF_JMP | BPF_JEQ, value, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let install = move || {
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: the kernel copies the filter, which outlives the call.
        match unsafe {
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(install) }
}
