//! Opening pinned maps as aya's types.

#![expect(unsafe_code, reason = "aya's marker trait for plain data is unsafe to implement")]

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, MapError};
use weir_api::paths::BpfDir;

/// `BPF_NOEXIST`.
pub const ONLY_IF_ABSENT: u64 = 1;

/// A map key or value of one of the dataplane's types.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct PodValue<T>(pub T);

// SAFETY: `bytemuck::Pod` promises no padding and that any bytes are valid.
unsafe impl<T: bytemuck::Pod> aya::Pod for PodValue<T> {}

/// Opens a pinned map as one of aya's map types.
pub fn open<T: TryFrom<Map, Error = MapError>>(dir: &BpfDir, name: &str) -> Result<T> {
    (MapData::from_pin(dir.map(name)).and_then(Map::from_map_data).and_then(T::try_from))
        .with_context(|| format!("cannot open the pinned map {name}"))
}

/// Passes over one errno of an update or a removal.
pub fn tolerate(errno: i32, result: Result<(), MapError>) -> Result<(), MapError> {
    match result {
        Err(MapError::SyscallError(error)) if error.io_error.raw_os_error() == Some(errno) => {
            Ok(())
        }
        other => other,
    }
}
