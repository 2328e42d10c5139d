//! Network sysctls, in the calling thread's namespace.

use std::{fs, io};

use crate::{NetError, Result};

/// `None` if the kernel has no such setting, as when it runs without IPv6.
pub fn get(key: &str) -> Result<Option<String>> {
    match fs::read_to_string(format!("/proc/sys/net/{key}")) {
        Ok(value) => Ok(Some(value.trim().to_owned())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(NetError::new(format_args!("read the sysctl net/{key}"), error)),
    }
}

/// Writes only a change: writing some keys has side effects on every link.
pub fn set(key: &str, value: &str) -> Result<()> {
    if get(key)?.is_none_or(|old| old == value) {
        return Ok(());
    }
    fs::write(format!("/proc/sys/net/{key}"), value)
        .map_err(|error| NetError::new(format_args!("set the sysctl net/{key}"), error))
}

/// The key of one link's IPv6 setting.
pub fn ipv6(link: &str, setting: &str) -> String {
    format!("ipv6/conf/{link}/{setting}")
}

/// The key of one link's IPv4 setting.
pub fn ipv4(link: &str, setting: &str) -> String {
    format!("ipv4/conf/{link}/{setting}")
}
