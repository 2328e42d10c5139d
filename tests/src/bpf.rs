//! Small BPF programs of the rig's own, loaded without an object file.

#![expect(unsafe_code, reason = "aya cannot load a program without an object file")]

pub mod edt;

use std::{
    ffi::CString,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
    path::Path,
};

use anyhow::{Context, Result};
use aya::{
    maps::{Array, IterableMap, MapData},
    programs::{LinkOrder, SchedClassifier, TcAttachType, tc},
};
use nix::errno::Errno;

use crate::ns::Ns;

/// `union bpf_attr`, with each pair of 32-bit fields as one little-endian word.
type Attr = [u64; 14];

const BPF_PROG_TYPE_SCHED_CLS: u64 = 3;
const EXIT: u64 = 0x95;

const fn instruction(code: u8, destination: u8, source: u8, offset: i16, immediate: i32) -> u64 {
    let registers = (source << 4 | destination) as u64;
    code as u64 | registers << 8 | (offset as u16 as u64) << 16 | (immediate as u32 as u64) << 32
}

const fn set(register: u8, value: i32) -> u64 {
    instruction(0xb7, register, 0, 0, value)
}

/// Loads `program` with the rest of `attr` as it is.
fn load(kind: u64, program: &[u64], mut attr: Attr) -> Result<OwnedFd> {
    const BPF_PROG_LOAD: libc::c_int = 5;
    attr[0] = kind | (program.len() as u64) << 32;
    attr[1] = program.as_ptr() as u64;
    attr[2] = c"Dual MIT/GPL".as_ptr() as u64;
    // SAFETY: the kernel only reads `attr` and what it points to, which outlive
    // the call, and returns a new descriptor.
    unsafe {
        let fd = Errno::result(libc::syscall(
            libc::SYS_bpf,
            BPF_PROG_LOAD,
            attr.as_ptr(),
            size_of::<Attr>(),
        ))?;
        Ok(OwnedFd::from_raw_fd(fd as libc::c_int))
    }
}

fn pin(object: &OwnedFd, path: &str) -> Result<()> {
    const BPF_OBJ_PIN: libc::c_int = 6;
    let path = CString::new(path)?;
    let attr = [path.as_ptr() as u64, object.as_raw_fd() as u64];
    // SAFETY: the kernel only reads `attr` and the path, which outlive the call.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_bpf, BPF_OBJ_PIN, attr.as_ptr(), size_of_val(&attr))
    })?;
    Ok(())
}

/// Takes a pinned link off its hook, and leaves the pin.
pub fn detach_link(pin: &Path) -> Result<()> {
    const BPF_OBJ_GET: libc::c_int = 7;
    const BPF_LINK_DETACH: libc::c_int = 34;
    let call = |command: libc::c_int, attr: [u64; 2]| {
        // SAFETY: the kernel only reads `attr` and the path, which outlive the call.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_bpf, command, attr.as_ptr(), size_of_val(&attr))
        })
    };
    let path = CString::new(pin.as_os_str().as_encoded_bytes())?;
    let fd = call(BPF_OBJ_GET, [path.as_ptr() as u64, 0])?;
    // SAFETY: the descriptor is new.
    let link = unsafe { OwnedFd::from_raw_fd(fd as libc::c_int) };
    call(BPF_LINK_DETACH, [link.as_raw_fd() as u64, 0])?;
    Ok(())
}

/// Loads, and does not attach, an empty program for `netif_carrier_off`.
pub fn load_fentry() -> Result<()> {
    const BPF_PROG_TYPE_TRACING: u64 = 26;
    const BPF_TRACE_FENTRY: u64 = 24;
    let btf = aya_obj::btf::Btf::from_sys_fs()?;
    let function = btf.id_by_type_name_kind("netif_carrier_off", aya_obj::btf::BtfKind::Func)?;
    let mut attr = Attr::default();
    attr[8] = BPF_TRACE_FENTRY << 32;
    attr[13] = u64::from(function) << 32;
    load(BPF_PROG_TYPE_TRACING, &[set(0, 0), EXIT], attr).map(drop)
}

/// Where another CNI puts its program.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    TcxFirst,
    TcxLast,
    /// A filter of priority 1, as Cilium's.
    Filter,
}

/// What a [`Foreign`] program does with an IPv4 packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// Leaves it to the next program.
    Next,
    /// Lets it in, and ends the chain.
    Accept,
    Drop,
    /// Hands it to that veth's peer by `bpf_redirect_peer`.
    RedirectPeer(u32),
}

/// Another CNI's TC program. It counts IPv4 packets, until it is dropped.
pub struct Foreign {
    program: SchedClassifier,
    count: Array<MapData, Counts>,
}

/// The packets, in all and by the top bit of their hash; and then the bits that
/// have been seen in `mark`, `tc_index` and `cb[0..=3]`.
type Counts = [u64; 9];

/// What a [`Foreign`] program has found in the fields that other CNIs read.
#[derive(Debug, Clone, Copy)]
pub struct Fields {
    /// Every bit that a packet has had in `mark` and in `tc_index`.
    pub marks: [u64; 2],
    /// The same for `cb[0..=3]`, where the kernel's own layers leave some.
    pub cb: [u64; 4],
    /// By the top bit of the hash, as RPS would spread them over two CPUs.
    pub by_hash: [u64; 2],
}

impl Foreign {
    pub fn new(verdict: Verdict) -> Result<Self> {
        const REDIRECT_PEER: i32 = 155;
        const PROTOCOL_OFFSET: i16 = 16;
        const ATOMIC: u8 = 0xdb;
        const ADD: i32 = 0;
        const OR: i32 = 0x40;
        const HASH_OFFSET: i16 = 68;
        const FIELD_OFFSETS: [i16; 6] = [8, 44, 48, 52, 56, 60];
        let count = Array::<MapData, Counts>::create(1, 0)?;
        let map = count.map().fd().as_fd().as_raw_fd();
        let mut code = vec![
            set(0, if matches!(verdict, Verdict::Next | Verdict::Drop) { -1 } else { 0 }),
            // if skb->protocol != IPv4, let it by
            instruction(0x61, 2, 1, PROTOCOL_OFFSET, 0),
            instruction(0x15, 2, 0, 1, 0x0800u16.to_be().into()),
            EXIT,
            // r5 = counts; counts[0] += 1
            instruction(0x18, 5, 2, 0, map),
            0,
            set(2, 1),
            instruction(ATOMIC, 5, 2, 0, ADD),
            // r4 = skb->hash >> 31
            instruction(0x61, 4, 1, HASH_OFFSET, 0),
            instruction(0x77, 4, 0, 0, 31),
        ];
        for half in 0..2 {
            // if r4 == half, counts[1 + half] += 1
            let add = instruction(ATOMIC, 5, 2, 8 * (1 + half), ADD);
            code.extend([instruction(0x55, 4, 0, 1, half.into()), add]);
        }
        for (offset, index) in FIELD_OFFSETS.into_iter().zip(3..) {
            // counts[index] |= the field
            let or = instruction(ATOMIC, 5, 2, 8 * index, OR);
            code.extend([instruction(0x61, 2, 1, offset, 0), or]);
        }
        if verdict == Verdict::Drop {
            code.push(set(0, 2));
        }
        if let Verdict::RedirectPeer(ifindex) = verdict {
            code.extend([
                set(1, ifindex as i32),
                set(2, 0),
                instruction(0x85, 0, 0, 0, REDIRECT_PEER),
            ]);
        }
        code.push(EXIT);
        let loaded =
            load(BPF_PROG_TYPE_SCHED_CLS, &code, Attr::default()).context("load a TC program")?;
        // A pin is aya's only way to take a program that it did not load.
        let path = &format!("/sys/fs/bpf/foreign-{}", loaded.as_raw_fd());
        pin(&loaded, path)?;
        let program = SchedClassifier::from_pin(path)?;
        std::fs::remove_file(path)?;
        Ok(Self { program, count })
    }

    pub fn attach(
        mut self,
        ns: &Ns,
        link: &str,
        side: TcAttachType,
        placement: Placement,
    ) -> Result<Self> {
        ns.enter(|| {
            let options = match placement {
                Placement::TcxFirst => tc::TcAttachOptions::TcxOrder(LinkOrder::first()),
                Placement::TcxLast => tc::TcAttachOptions::TcxOrder(LinkOrder::last()),
                Placement::Filter => {
                    // It may be there already.
                    let _ = tc::qdisc_add_clsact(link);
                    tc::TcAttachOptions::Netlink(tc::NlOptions {
                        priority: 1,
                        ..Default::default()
                    })
                }
            };
            Ok(self.program.attach_with_options(link, side, options).map(drop)?)
        })?;
        Ok(self)
    }

    pub fn packets(&self) -> Result<u64> {
        Ok(self.count.get(&0, 0)?[0])
    }

    pub fn fields(&self) -> Result<Fields> {
        let [_, low, high, mark, tc_index, cb @ ..] = self.count.get(&0, 0)?;
        Ok(Fields { marks: [mark, tc_index], cb, by_hash: [low, high] })
    }
}
