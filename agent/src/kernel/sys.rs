//! The `bpf` commands that aya does not offer for a program that it did not
//! load from an object.

#![expect(unsafe_code, reason = "raw system calls")]

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya_obj::generated::{
    BPF_F_AFTER, BPF_F_BEFORE, BPF_F_XDP_HAS_FRAGS, bpf_attach_type, bpf_cmd, bpf_insn,
    bpf_prog_type,
};
use weir_net::{link::IfIndex, tc::filter::Side};

use super::Position;

/// The most programs that tcx allows on one hook.
const MAX_TCX_PROGRAMS: usize = 64;

/// `union bpf_attr`, filled by 32-bit word. Each command says which words mean
/// what.
#[repr(C, align(8))]
struct Attr([u32; 20]);

impl Attr {
    fn new(words: &[u32]) -> Self {
        let mut attr = Self([0; 20]);
        attr.0[..words.len()].copy_from_slice(words);
        attr
    }

    /// Puts an address in two words. Weir is built for little-endian machines.
    fn pointer<T>(mut self, word: usize, pointer: *const T) -> Self {
        let address = pointer.expose_provenance() as u64;
        self.0[word..word + 2].copy_from_slice(&[address as u32, (address >> 32) as u32]);
        self
    }

    /// # Safety
    ///
    /// Each pointer must be valid for what `command` does with it.
    unsafe fn call(&mut self, command: bpf_cmd) -> io::Result<i32> {
        // SAFETY: `self` is valid for its size; the rest is the caller's.
        let result = unsafe {
            libc::syscall(libc::SYS_bpf, command as u32, &raw mut *self, size_of::<Self>())
        };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
    }

    /// # Safety
    ///
    /// As for `call`, and `command` must return a new descriptor.
    unsafe fn open(mut self, command: bpf_cmd) -> io::Result<OwnedFd> {
        // SAFETY: the caller's.
        unsafe { self.call(command).map(|fd| OwnedFd::from_raw_fd(fd)) }
    }
}

fn word(fd: BorrowedFd<'_>) -> u32 {
    fd.as_raw_fd() as u32
}

const fn attach_type(side: Side) -> u32 {
    match side {
        Side::Ingress => bpf_attach_type::BPF_TCX_INGRESS as u32,
        Side::Egress => bpf_attach_type::BPF_TCX_EGRESS as u32,
    }
}

/// Loads a program. The kernel keeps 15 bytes of its name.
pub fn load_program(kind: bpf_prog_type, name: &str, code: &[bpf_insn]) -> io::Result<OwnedFd> {
    load(kind, name, code, |_| ())
}

/// A program can only call one that was loaded alike: for frames of any size.
pub fn load_xdp_program(name: &str, code: &[bpf_insn]) -> io::Result<OwnedFd> {
    // prog_flags, expected_attach_type
    load(bpf_prog_type::BPF_PROG_TYPE_XDP, name, code, |words| {
        (words[11], words[17]) = (BPF_F_XDP_HAS_FRAGS, bpf_attach_type::BPF_XDP as u32);
    })
}

/// `adjust` may set the words that are no pointers.
fn load(
    kind: bpf_prog_type,
    name: &str,
    code: &[bpf_insn],
    adjust: fn(&mut [u32; 20]),
) -> io::Result<OwnedFd> {
    // prog_type, insn_cnt, insns, license, ..., prog_name
    let mut attr = Attr::new(&[kind as u32, code.len() as u32])
        .pointer(2, code.as_ptr())
        .pointer(4, c"Dual MIT/GPL".as_ptr());
    let name = &name.as_bytes()[..name.len().min(15)];
    bytemuck::cast_slice_mut(&mut attr.0[12..16])[..name.len()].copy_from_slice(name);
    adjust(&mut attr.0);
    // SAFETY: the kernel reads `insn_cnt` instructions and a C string.
    unsafe { attr.open(bpf_cmd::BPF_PROG_LOAD) }
}

/// Attaches by tcx to a link in the calling thread's namespace.
pub fn attach_tcx(
    program: BorrowedFd<'_>,
    link: IfIndex,
    side: Side,
    position: Position,
) -> io::Result<OwnedFd> {
    let flags = if position == Position::First { BPF_F_BEFORE } else { BPF_F_AFTER };
    // SAFETY: no pointers. prog_fd, target_ifindex, attach_type, flags
    unsafe {
        Attr::new(&[word(program), link.0, attach_type(side), flags]).open(bpf_cmd::BPF_LINK_CREATE)
    }
}

/// The same for XDP. `mode` is one of the `XDP_FLAGS`.
pub fn attach_xdp(program: BorrowedFd<'_>, link: IfIndex, mode: u32) -> io::Result<OwnedFd> {
    let words = [word(program), link.0, bpf_attach_type::BPF_XDP as u32, mode];
    // SAFETY: no pointers. prog_fd, target_ifindex, attach_type, flags
    unsafe { Attr::new(&words).open(bpf_cmd::BPF_LINK_CREATE) }
}

/// The IDs of a link's tcx programs, in the order in which they run.
pub fn query_tcx(link: IfIndex, side: Side) -> io::Result<Vec<u32>> {
    let mut ids = vec![0u32; MAX_TCX_PROGRAMS];
    // target_ifindex, attach_type, query_flags, attach_flags, prog_ids, count
    let mut attr = Attr::new(&[link.0, attach_type(side), 0, 0, 0, 0, ids.len() as u32])
        .pointer(4, ids.as_mut_ptr());
    // SAFETY: the kernel writes at most `count` IDs.
    unsafe { attr.call(bpf_cmd::BPF_PROG_QUERY) }?;
    ids.truncate(attr.0[6] as usize);
    Ok(ids)
}

pub fn pin(object: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the kernel reads a C string. pathname, bpf_fd
    unsafe { Attr::new(&[0, 0, word(object)]).pointer(0, path.as_ptr()).call(bpf_cmd::BPF_OBJ_PIN) }
        .map(drop)
}

/// `None` if nothing is pinned there.
pub fn open_pin(path: &Path) -> io::Result<Option<OwnedFd>> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the kernel reads a C string. pathname
    match unsafe { Attr::new(&[]).pointer(0, path.as_ptr()).open(bpf_cmd::BPF_OBJ_GET) } {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// The ID of a link's program.
pub fn link_program(link: BorrowedFd<'_>) -> io::Result<u32> {
    Ok(link_info(link)?[2])
}

/// The interface of an XDP link, or 0 if that is gone.
pub fn xdp_link_target(link: BorrowedFd<'_>) -> io::Result<IfIndex> {
    Ok(IfIndex(link_info(link)?[4]))
}

/// The start of `struct bpf_link_info`: type, id, prog_id, padding, ifindex.
fn link_info(link: BorrowedFd<'_>) -> io::Result<[u32; 5]> {
    let mut info = [0u32; 5];
    // bpf_fd, info_len, info
    let mut attr =
        Attr::new(&[word(link), size_of_val(&info) as u32]).pointer(2, info.as_mut_ptr());
    // SAFETY: the kernel writes at most `info_len` bytes.
    unsafe { attr.call(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD) }?;
    Ok(info)
}

/// Detaches now. Removing the pin alone would do it some time later.
pub fn detach(link: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: no pointers. link_fd
    unsafe { Attr::new(&[word(link)]).call(bpf_cmd::BPF_LINK_DETACH) }.map(drop)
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
