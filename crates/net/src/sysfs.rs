//! A link's files in sysfs. Its count of carrier changes is the one source that
//! is never late and never waits for RTNL.

use std::{
    fs::File,
    io::{self, Read},
    os::{fd::OwnedFd, unix::fs::FileExt},
};

use rustix::{
    fs::{Mode, OFlags, openat},
    mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen},
};
use weir_api::bond_status::Speed;

use crate::{NetError, Result, netns::Netns};

/// One namespace's sysfs, mounted nowhere. It does not keep the namespace alive.
pub struct Sysfs(OwnedFd);

impl Sysfs {
    pub fn mount(netns: &Netns) -> Result<Self> {
        let mount = || {
            let context = fsopen("sysfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
            fsconfig_create(&context)?;
            fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)
        };
        netns.run(mount)?.map(Self).map_err(|errno| NetError::new("mount sysfs", errno))
    }

    pub fn link(&self, name: &str) -> Result<LinkFiles> {
        let open = || {
            let dir = open(&self.0, &format!("class/net/{name}"))?.into();
            io::Result::Ok(LinkFiles { changes: open(&dir, "carrier_changes")?, dir })
        };
        open().map_err(|error| NetError::new(format_args!("open the link {name} in sysfs"), error))
    }
}

fn open(dir: &OwnedFd, path: &str) -> io::Result<File> {
    Ok(openat(dir, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// They follow the link through a change of name.
pub struct LinkFiles {
    dir: OwnedFd,
    changes: File,
}

impl LinkFiles {
    /// `None` once the link is gone.
    pub fn carrier_changes(&self) -> Option<u32> {
        let mut digits = [0; 16];
        let len = self.changes.read_at(&mut digits, 0).ok()?;
        str::from_utf8(&digits[..len]).ok()?.trim().parse::<i32>().ok().map(i32::cast_unsigned)
    }

    /// This does wait for RTNL.
    pub fn speed(&self) -> Option<Speed> {
        let read = |name| {
            let mut text = String::new();
            open(&self.dir, name).ok()?.read_to_string(&mut text).ok().map(|_| text)
        };
        Some(Speed {
            megabits_per_second: read("speed")?.trim().parse().ok()?,
            full_duplex: read("duplex")?.trim() == "full",
        })
    }
}
