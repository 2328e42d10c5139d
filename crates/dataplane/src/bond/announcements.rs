//! The frames that the programs send after a switch that no agent has followed up.

use bytemuck::{Pod, Zeroable};

use super::state::MemberMask;

/// The most that are stored for one pod interface.
pub const MAX_STORED_FRAMES: usize = 32;
/// Room for a neighbour advertisement with four VLAN tags. Shorter frames are padded.
pub const STORED_FRAME_BYTES: usize = 103;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct StoredFrame {
    /// The [`MemberMask`] of the members that it is for.
    pub members: u8,
    pub bytes: [u8; STORED_FRAME_BYTES],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Announcements {
    pub len: u32,
    pub frames: [StoredFrame; MAX_STORED_FRAMES],
}

crate::abi::assert_layout!(Announcements, 3332, { len: 0, frames: 4 });

impl Announcements {
    /// A frame that there is no room for is left out.
    pub fn push(&mut self, members: MemberMask, frame: &[u8]) {
        if let Some(stored) = self.frames.get_mut(self.len as usize)
            && let Some(bytes) = stored.bytes.get_mut(..frame.len())
        {
            bytes.copy_from_slice(frame);
            stored.members = members.0;
            self.len += 1;
        }
    }
}
