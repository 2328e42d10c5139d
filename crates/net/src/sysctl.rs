//! Network sysctls. The functions are for the calling thread's namespace.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::fd::OwnedFd,
    sync::OnceLock,
};

use rustix::{
    fs::{Mode, OFlags, openat},
    mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen},
};

use crate::{NetError, Result, netns::Netns};

/// Another namespace's sysctls, for the agent. Its container has `/proc/sys` read-only, so they
/// are reached through a `proc` of its own, which is mounted nowhere.
pub struct Sysctls<'a> {
    proc: &'static OwnedFd,
    netns: &'a Netns,
}

impl<'a> Sysctls<'a> {
    pub fn of(netns: &'a Netns) -> Result<Self> {
        static PROC: OnceLock<OwnedFd> = OnceLock::new();
        if let Some(proc) = PROC.get() {
            return Ok(Self { proc, netns });
        }
        let mount = || {
            let context = fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
            fsconfig_create(&context)?;
            fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
        };
        let proc = mount().map_err(|errno| NetError::new("mount proc", errno))?;
        Ok(Self { proc: PROC.get_or_init(|| proc), netns })
    }

    fn open(&self, key: &str, access: OFlags) -> Result<io::Result<File>> {
        let path = format!("sys/net/{key}");
        let open = || Ok(openat(self.proc, path, access | OFlags::CLOEXEC, Mode::empty())?.into());
        self.netns.run(open)
    }

    pub fn get(&self, key: &str) -> Result<String> {
        (self.open(key, OFlags::RDONLY)?.and_then(io::read_to_string))
            .map(|value| value.trim().to_owned())
            .map_err(|error| NetError::new(format_args!("read the sysctl net/{key}"), error))
    }

    pub fn set(&self, key: &str, value: &str) -> Result<()> {
        (self.open(key, OFlags::WRONLY)?.and_then(|mut file| file.write_all(value.as_bytes())))
            .map_err(|error| NetError::new(format_args!("set the sysctl net/{key}"), error))
    }
}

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
