//! Keeping an attachment's stubs on their hooks, by tcx or by clsact.

use std::{
    fs, io,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use weir_api::{names::AttachmentId, status::AttachMethod, store};
use weir_dataplane::maps::{Hook, Slot};
use weir_net::{
    link::IfIndex,
    netlink::Netlink,
    netns::Netns,
    tc::filter::{Action, Filter, Side},
};

use super::{Kernel, stub, sys};

/// Filters without a priority of their own count down from this one.
const LAST_PRIORITY: u16 = 0xfff0;
/// Away from the 1 that other CNIs use, and expect to find their own under.
const FIRST_HANDLE: u32 = 0x5745;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Position {
    /// Ahead of any program that could end the chain.
    First,
    /// Behind the others, for a program that takes the packet away.
    Last,
}

/// One place where a stub runs.
#[derive(Debug, Clone, Copy)]
pub struct HookPoint<'a> {
    pub attachment: AttachmentId,
    pub slot: Slot,
    pub hook: Hook,
    /// Tells pins apart where one attachment has a hook on several links.
    pub instance: usize,
    pub netns: &'a Netns,
    pub netlink: &'a Netlink,
    pub link: IfIndex,
    pub side: Side,
    pub position: Position,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Attached {
    Already,
    Newly,
    /// Another kind of filter has the first priority, so the stub is not there.
    Blocked,
}

impl HookPoint<'_> {
    fn is_in_position(&self, index: usize, of: usize) -> bool {
        index == if self.position == Position::First { 0 } else { of - 1 }
    }

    fn filter_name(&self, action: Action) -> String {
        match action {
            Action::Direct => format!("{}:{}", self.hook.program(), self.slot.0),
            Action::Redirect(target) => format!("{}:{}:{target}", self.hook.program(), self.slot.0),
        }
    }

    /// Also true for a filter that an earlier attachment of the link left.
    fn is_same_hook(&self, filter: &Filter) -> bool {
        let program = filter.name.as_deref().and_then(|name| name.split_once(':'));
        program.is_some_and(|(program, _)| program == self.hook.program())
    }
}

impl Kernel {
    /// Attaches the stub, or moves it if another program has taken its place.
    /// The new one is attached before the old one goes, so no packet misses it.
    pub fn attach(&self, point: &HookPoint<'_>) -> Result<Attached> {
        self.attach_with(point, Action::Direct)
    }

    /// The same, with the action that a filter needs where there is no tcx.
    pub fn attach_with(&self, point: &HookPoint<'_>, action: Action) -> Result<Attached> {
        let attached = match self.features.attach {
            AttachMethod::Tcx => self.attach_link(point),
            AttachMethod::Clsact => self.attach_filter(point, action),
        };
        attached.with_context(|| format!("cannot attach {}", point.hook.program()))
    }

    /// Whether the stub runs once, and in its place.
    pub fn is_attached(&self, point: &HookPoint<'_>) -> Result<bool> {
        if self.features.attach == AttachMethod::Clsact {
            let filters = point.netlink.filters(point.link, point.side)?;
            let name = Some(point.filter_name(Action::Direct));
            let index = filters.iter().position(|filter| filter.name == name);
            return Ok(index.is_some_and(|index| point.is_in_position(index, filters.len()))
                && filters.iter().filter(|filter| point.is_same_hook(filter)).count() == 1);
        }
        let Some(link) = sys::open_pin(&self.pin_path(point))? else { return Ok(false) };
        let ours = sys::link_program(link.as_fd())?;
        let running = point.netns.run(|| sys::query_tcx(point.link, point.side))??;
        let index = running.iter().position(|id| *id == ours);
        Ok(index.is_some_and(|index| point.is_in_position(index, running.len())))
    }

    pub fn detach(&self, point: &HookPoint<'_>) -> Result<()> {
        if self.features.attach == AttachMethod::Tcx {
            return Ok(unpin(&self.pin_path(point))?);
        }
        let filters = point.netlink.filters(point.link, point.side)?;
        for filter in filters.iter().filter(|filter| point.is_same_hook(filter)) {
            point.netlink.delete_filter(point.link, point.side, filter)?;
        }
        Ok(())
    }

    fn stub(&self, point: &HookPoint<'_>) -> io::Result<OwnedFd> {
        stub::load(self.maps.hooks(), point.hook, point.slot)
    }

    fn pin_path(&self, point: &HookPoint<'_>) -> PathBuf {
        self.dir.links(point.attachment).join(format!(
            "{}-{}",
            point.hook.program(),
            point.instance
        ))
    }

    fn attach_link(&self, point: &HookPoint<'_>) -> Result<Attached> {
        let path = self.pin_path(point);
        if self.is_attached(point)? {
            return Ok(Attached::Already);
        }
        let stub = self.stub(point)?;
        let link = point
            .netns
            .run(|| sys::attach_tcx(stub.as_fd(), point.link, point.side, point.position))??;
        store::create_private_dir(&self.dir.links(point.attachment))?;
        unpin(&path)?;
        sys::pin(link.as_fd(), &path)?;
        Ok(Attached::Newly)
    }

    fn attach_filter(&self, point: &HookPoint<'_>, action: Action) -> Result<Attached> {
        let HookPoint { netlink, link, side, .. } = *point;
        ensure!(
            netlink.ensure_clsact(link, side)?,
            "another program's ingress qdisc leaves no room for clsact"
        );
        let filters = netlink.filters(link, side)?;
        let name = Some(point.filter_name(action));
        let placed = (filters.iter().enumerate())
            .find(|(index, filter)| {
                filter.name == name && point.is_in_position(*index, filters.len())
            })
            .map(|(_, filter)| filter)
            // Nothing can go behind a filter with a still later priority.
            .or_else(|| {
                filters
                    .iter()
                    .find(|filter| filter.name == name && point.position == Position::Last)
            });

        if placed.is_none() {
            let priority = if point.position == Position::First { 1 } else { LAST_PRIORITY };
            let handle = (FIRST_HANDLE..u32::MAX)
                .find(|handle| filters.iter().all(|filter| filter.handle != *handle));
            let filter =
                Filter { priority, handle: handle.context("no filter handle is free")?, name };
            match netlink.add_filter(link, side, &filter, self.stub(point)?.as_fd(), action) {
                Err(error) if error.is(Errno::EINVAL) => return Ok(Attached::Blocked),
                other => other?,
            }
        }
        for old in
            filters.iter().filter(|filter| point.is_same_hook(filter) && Some(*filter) != placed)
        {
            netlink.delete_filter(link, side, old)?;
        }
        Ok(if placed.is_some() { Attached::Already } else { Attached::Newly })
    }
}

/// Detaches and removes a pinned link, if there is one.
pub fn unpin(path: &Path) -> io::Result<()> {
    let Some(link) = sys::open_pin(path)? else { return Ok(()) };
    // Some kinds of link cannot be told to, and detach when their pin goes.
    let _ = sys::detach(link.as_fd());
    fs::remove_file(path)
}
