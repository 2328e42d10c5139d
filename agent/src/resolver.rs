//! Name lookups in a statically linked agent.

#![expect(unsafe_code, reason = "no crate wraps this glibc function")]

use std::ffi::{c_char, c_int};

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
}

/// Keeps lookups to the two sources that glibc has built in. Any other in the
/// node's `nsswitch.conf` would load the node's own libc beside this one.
pub fn use_built_in_sources() {
    // SAFETY: both strings end in NUL, and live for ever.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}
