//! XDP on a bond's members. As in TC, each has a stub that names it and calls
//! the one real program, which an upgrade swaps.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::PathBuf,
};

use anyhow::Result;
use aya::maps::MapData;
use aya_obj::generated::{BPF_PSEUDO_MAP_FD, bpf_insn, bpf_prog_type::BPF_PROG_TYPE_XDP};
use weir_api::{names::AttachmentId, paths::BpfDir, store};
use weir_dataplane::bond::{MemberId, XDP_HOOK, XDP_MEMBER, XDP_PROGRAM};
use weir_net::{link::IfIndex, netns::Netns};

use crate::{
    pins::unpin,
    stub::{CALL, EXIT, LOAD_IMMEDIATE_64, MOVE_IMMEDIATE, TAIL_CALL, instruction},
    sys,
};

const MOVE: u8 = 0xbf;
const ADD_IMMEDIATE: u8 = 0x07;
const STORE_IMMEDIATE_WORD: u8 = 0x62;
const JUMP_IF_EQUAL: u8 = 0x15;
const MAP_LOOKUP: i32 = 1;
const PASS: i32 = 2;
/// `XDP_FLAGS_SKB_MODE` and `XDP_FLAGS_DRV_MODE`.
const GENERIC: u32 = 2;
const NATIVE: u32 = 4;

#[derive(Debug, Clone, Copy)]
pub struct XdpPoint<'a> {
    pub attachment: AttachmentId,
    pub member: MemberId,
    pub netns: &'a Netns,
    pub link: IfIndex,
}

pub struct XdpHooks {
    dir: BpfDir,
    programs: MapData,
    scratch: MapData,
}

impl XdpHooks {
    pub(crate) fn open(dir: &BpfDir) -> Result<Self> {
        let open = |name| MapData::from_pin(dir.map(name));
        Ok(Self { dir: dir.clone(), programs: open(XDP_HOOK)?, scratch: open(XDP_MEMBER)? })
    }

    fn pin_path(&self, attachment: AttachmentId, member: MemberId) -> PathBuf {
        self.dir.links(attachment).join(format!("{XDP_PROGRAM}-{}", member.member_index().get()))
    }

    pub fn is_attached(&self, point: &XdpPoint<'_>) -> Result<bool> {
        let pin = sys::open_pin(&self.pin_path(point.attachment, point.member))?;
        Ok(pin.map(|link| sys::link_info(link.as_fd())).transpose()?.map(|info| info.link)
            == Some(point.link))
    }

    /// In the driver, or else, if `may_emulate`, behind it.
    pub fn attach(&self, point: &XdpPoint<'_>, may_emulate: bool) -> Result<()> {
        self.detach(point.attachment, point.member)?;
        let stub = self.stub(point.member)?;
        let attach = |mode| sys::attach_xdp(stub.as_fd(), point.link, mode);
        let link = point.netns.run(|| match attach(NATIVE) {
            Err(_) if may_emulate => attach(GENERIC),
            other => other,
        })??;
        store::create_private_dir(&self.dir.links(point.attachment))?;
        Ok(sys::pin(link.as_fd(), &self.pin_path(point.attachment, point.member))?)
    }

    pub fn detach(&self, attachment: AttachmentId, member: MemberId) -> Result<()> {
        Ok(unpin(&self.pin_path(attachment, member))?)
    }

    /// XDP has no scratch space of its own, so the member's ID goes through a
    /// per-CPU array.
    fn stub(&self, member: MemberId) -> io::Result<OwnedFd> {
        let map = |register, map: &MapData| -> [bpf_insn; 2] {
            let (fd, pseudo) = (map.fd().as_fd().as_raw_fd(), BPF_PSEUDO_MAP_FD as u8);
            [instruction(LOAD_IMMEDIATE_64, register, pseudo, 0, fd), instruction(0, 0, 0, 0, 0)]
        };
        let find_scratch = [
            instruction(MOVE, 6, 1, 0, 0),
            instruction(STORE_IMMEDIATE_WORD, 10, 0, -4, 0),
            instruction(MOVE, 2, 10, 0, 0),
            instruction(ADD_IMMEDIATE, 2, 0, 0, -4),
        ];
        let fill_scratch = [
            instruction(CALL, 0, 0, 0, MAP_LOOKUP),
            // To the last two instructions.
            instruction(JUMP_IF_EQUAL, 0, 0, 6, 0),
            instruction(STORE_IMMEDIATE_WORD, 0, 0, 0, member.0 as i32),
            instruction(MOVE, 1, 6, 0, 0),
        ];
        let call = [
            instruction(MOVE_IMMEDIATE, 3, 0, 0, 0),
            instruction(CALL, 0, 0, 0, TAIL_CALL),
            instruction(MOVE_IMMEDIATE, 0, 0, 0, PASS),
            instruction(EXIT, 0, 0, 0, 0),
        ];
        let (scratch, programs) = (map(1, &self.scratch), map(2, &self.programs));
        let code = [&find_scratch[..], &scratch, &fill_scratch, &programs, &call].concat();
        sys::load_program(BPF_PROG_TYPE_XDP, XDP_PROGRAM, &code)
    }
}
