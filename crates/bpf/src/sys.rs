//! The `bpf` commands that aya does not offer for a program that it did not
//! load from an object.

#![expect(unsafe_code, reason = "raw system calls")]

use std::{
    ffi::CString,
    io, mem,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya_obj::generated::{
    BPF_F_AFTER, BPF_F_BEFORE, BPF_F_XDP_HAS_FRAGS, bpf_attach_type, bpf_attr, bpf_cmd, bpf_insn,
    bpf_link_info, bpf_prog_type,
};
use weir_net::{link::IfIndex, tc::filter::TcAttachType};

/// The most programs that tcx allows on one hook.
const MAX_TCX_PROGRAMS: usize = 64;

/// A program's place among others on its hook.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Position {
    /// Ahead of any program that could end the chain.
    First,
    /// Behind the others, for a program that takes the packet away.
    Last,
    /// The same at first, but it stays wherever others leave it.
    Anywhere,
}

impl Position {
    pub(crate) fn is_at(self, index: usize, of: usize) -> bool {
        match self {
            Self::First => index == 0,
            Self::Last => index == of - 1,
            Self::Anywhere => true,
        }
    }

    /// Whether `program` has this place among those that are `running`.
    pub(crate) fn holds(self, program: u32, running: &[u32]) -> bool {
        running.iter().position(|id| *id == program).is_some_and(|at| self.is_at(at, running.len()))
    }
}

#[derive(Debug, Clone, Copy)]
pub struct LinkInfo {
    pub id: u32,
    pub program: u32,
    /// The interface of a tcx or XDP link, or 0 once it is detached.
    pub link: IfIndex,
}

fn empty_attr() -> bpf_attr {
    // SAFETY: it holds only integers.
    unsafe { mem::zeroed() }
}

/// # Safety
///
/// Each pointer in `attr` must be valid for what `command` does with it.
unsafe fn call(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<i32> {
    // SAFETY: `attr` is valid for its size; the rest is the caller's.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command as u32, &raw mut *attr, size_of::<bpf_attr>())
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// # Safety
///
/// As for [`call`], and `command` must return a new descriptor.
unsafe fn call_for_fd(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller's.
    unsafe { call(command, attr).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

fn number(fd: BorrowedFd<'_>) -> u32 {
    fd.as_raw_fd().cast_unsigned()
}

fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

const fn attach_type(side: TcAttachType) -> bpf_attach_type {
    match side {
        TcAttachType::Ingress => bpf_attach_type::BPF_TCX_INGRESS,
        TcAttachType::Egress => bpf_attach_type::BPF_TCX_EGRESS,
    }
}

/// Loads a program. The kernel keeps 15 bytes of its name.
pub fn load_program(kind: bpf_prog_type, name: &str, code: &[bpf_insn]) -> io::Result<OwnedFd> {
    let mut attr = empty_attr();
    // SAFETY: any bytes are valid for any of the union's members.
    let load = unsafe { &mut attr.__bindgen_anon_3 };
    load.prog_type = kind as u32;
    load.insn_cnt = code.len() as u32;
    load.insns = address(code.as_ptr());
    load.license = address(c"Dual MIT/GPL".as_ptr());
    for (to, byte) in load.prog_name.iter_mut().zip(name.bytes().take(15)) {
        *to = byte as _;
    }
    // A program can only call one that was loaded alike: for frames of any size.
    if kind == bpf_prog_type::BPF_PROG_TYPE_XDP {
        load.prog_flags = BPF_F_XDP_HAS_FRAGS;
        load.expected_attach_type = bpf_attach_type::BPF_XDP as u32;
    }
    // SAFETY: the kernel reads `insn_cnt` instructions and a C string.
    unsafe { call_for_fd(bpf_cmd::BPF_PROG_LOAD, &mut attr) }
}

/// Attaches by tcx to a link in the calling thread's namespace.
pub fn attach_tcx(
    program: BorrowedFd<'_>,
    link: IfIndex,
    side: TcAttachType,
    position: Position,
) -> io::Result<OwnedFd> {
    let flags = if position == Position::First { BPF_F_BEFORE } else { BPF_F_AFTER };
    create_link(program, link, attach_type(side), flags)
}

/// The same for XDP. `mode` is one of the `XDP_FLAGS`.
pub fn attach_xdp(program: BorrowedFd<'_>, link: IfIndex, mode: u32) -> io::Result<OwnedFd> {
    create_link(program, link, bpf_attach_type::BPF_XDP, mode)
}

fn create_link(
    program: BorrowedFd<'_>,
    link: IfIndex,
    kind: bpf_attach_type,
    flags: u32,
) -> io::Result<OwnedFd> {
    let mut attr = empty_attr();
    attr.link_create.__bindgen_anon_1.prog_fd = number(program);
    attr.link_create.__bindgen_anon_2.target_ifindex = link.0;
    attr.link_create.attach_type = kind as u32;
    attr.link_create.flags = flags;
    // SAFETY: no pointers.
    unsafe { call_for_fd(bpf_cmd::BPF_LINK_CREATE, &mut attr) }
}

/// The IDs of a link's tcx programs, in the order in which they run.
pub fn query_tcx(link: IfIndex, side: TcAttachType) -> io::Result<Vec<u32>> {
    query(link, attach_type(side))
}

/// The programs that a netkit runs on what its peer sends.
pub fn query_netkit_peer(link: IfIndex) -> io::Result<Vec<u32>> {
    query(link, bpf_attach_type::BPF_NETKIT_PEER)
}

fn query(link: IfIndex, attach_type: bpf_attach_type) -> io::Result<Vec<u32>> {
    let mut ids = [0u32; MAX_TCX_PROGRAMS];
    let mut attr = empty_attr();
    attr.query.__bindgen_anon_1.target_ifindex = link.0;
    attr.query.attach_type = attach_type as u32;
    attr.query.prog_ids = address(ids.as_mut_ptr());
    attr.query.__bindgen_anon_2.count = MAX_TCX_PROGRAMS as u32;
    // SAFETY: the kernel writes at most `count` IDs, and then sets `count`.
    let count = unsafe {
        call(bpf_cmd::BPF_PROG_QUERY, &mut attr)?;
        attr.query.__bindgen_anon_2.count
    };
    Ok(ids[..MAX_TCX_PROGRAMS.min(count as usize)].to_vec())
}

pub fn pin(object: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut attr = empty_attr();
    attr.__bindgen_anon_4.pathname = address(path.as_ptr());
    attr.__bindgen_anon_4.bpf_fd = number(object);
    // SAFETY: the kernel reads a C string.
    unsafe { call(bpf_cmd::BPF_OBJ_PIN, &mut attr) }.map(drop)
}

/// `None` if nothing is pinned there.
pub fn open_pin(path: &Path) -> io::Result<Option<OwnedFd>> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut attr = empty_attr();
    attr.__bindgen_anon_4.pathname = address(path.as_ptr());
    // SAFETY: the kernel reads a C string.
    match unsafe { call_for_fd(bpf_cmd::BPF_OBJ_GET, &mut attr) } {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn open_link(id: u32) -> io::Result<OwnedFd> {
    let mut attr = empty_attr();
    attr.__bindgen_anon_6.__bindgen_anon_1.link_id = id;
    // SAFETY: no pointers.
    unsafe { call_for_fd(bpf_cmd::BPF_LINK_GET_FD_BY_ID, &mut attr) }
}

pub fn link_info(link: BorrowedFd<'_>) -> io::Result<LinkInfo> {
    // SAFETY: it holds only integers.
    let mut info: bpf_link_info = unsafe { mem::zeroed() };
    let mut attr = empty_attr();
    attr.info.bpf_fd = number(link);
    attr.info.info_len = size_of::<bpf_link_info>() as u32;
    attr.info.info = address(&raw mut info);
    // SAFETY: the kernel writes at most `info_len` bytes. Both kinds of link have
    // their ifindex first.
    let ifindex = unsafe {
        call(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attr)?;
        info.__bindgen_anon_1.xdp.ifindex
    };
    Ok(LinkInfo { id: info.id, program: info.prog_id, link: IfIndex(ifindex) })
}

/// Detaches now. Removing the pin alone would do it some time later.
pub fn detach(link: BorrowedFd<'_>) -> io::Result<()> {
    let mut attr = empty_attr();
    attr.link_detach.link_fd = number(link);
    // SAFETY: no pointers.
    unsafe { call(bpf_cmd::BPF_LINK_DETACH, &mut attr) }.map(drop)
}

/// Hands freed memory back to the system. Loading parses the kernel's BTF, and
/// glibc would keep those megabytes.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointers, and is safe among threads.
    unsafe {
        libc::malloc_trim(0);
    }
}
