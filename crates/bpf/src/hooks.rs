//! Keeping an attachment's stubs on their hooks, by tcx or by clsact.

use std::{
    cell::Cell,
    fs, io,
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use aya::maps::MapData;
use nix::errno::Errno;
use weir_api::{names::AttachmentId, paths::BpfDir, status::AttachMethod, store};
use weir_dataplane::maps::{HOOKS, Hook, Slot};
use weir_net::{
    link::{IfIndex, LinkHandle},
    tc::filter::{self, Action, Filter, TcAttachType},
};

use crate::{
    pins::{unless_gone, unpin},
    probe::{Features, timed},
    stub,
    sys::{self, LinkInfo, Position},
    tcx_watch::{Check, HookKey, TcxWatch},
};

/// Filters without a priority of their own count down from this one.
const LAST_PRIORITY: u16 = 0xfff0;
/// Away from the 1 that other CNIs use, and expect to find their own under.
const FIRST_HANDLE: u32 = 0x5745;

/// A normal RCU grace period takes several ticks of the kernel's timer.
const SHORTEST_GRACE_PERIOD: Duration = Duration::from_millis(2);

/// One place where a stub runs.
#[derive(Debug, Clone, Copy)]
pub struct HookPoint<'a> {
    pub attachment: AttachmentId,
    pub slot: Slot,
    pub hook: Hook,
    /// Tells pins apart where one attachment has a hook on several links.
    pub instance: usize,
    pub link: LinkHandle<'a>,
    pub side: TcAttachType,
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
    fn index(&self) -> IfIndex {
        self.link.link.index
    }

    fn key(&self) -> HookKey {
        (self.attachment, self.hook, self.instance)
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

pub struct Hooks {
    /// Every tcx link that was last seen in its place.
    pub watch: TcxWatch,
    dir: BpfDir,
    method: AttachMethod,
    programs: MapData,
    /// The least time that attaching has taken.
    quickest_attach: Cell<Duration>,
}

impl Hooks {
    pub(crate) fn open(dir: &BpfDir, features: Features) -> Result<Self> {
        Ok(Self {
            watch: TcxWatch::default(),
            dir: dir.clone(),
            method: features.attach,
            programs: MapData::from_pin(dir.map(HOOKS))?,
            quickest_attach: features.attach_time.into(),
        })
    }

    /// Whether this kernel waits for RCU at each new hook, as 6.12 does and some later
    /// ones do not. It goes by the quickest so far, which a busy CPU cannot spoil for long.
    pub fn is_attaching_slow(&self) -> bool {
        self.quickest_attach.get() > SHORTEST_GRACE_PERIOD
    }

    /// Attaches the stub, or moves it if another program has taken its place.
    /// The new one is attached before the old one goes, so no packet misses it.
    pub fn attach(&self, point: &HookPoint<'_>) -> Result<Attached> {
        self.attach_with(point, Action::Direct)
    }

    /// The same, with the action that a filter needs where there is no tcx.
    pub fn attach_with(&self, point: &HookPoint<'_>, action: Action) -> Result<Attached> {
        let attached = match self.method {
            AttachMethod::Tcx => self.attach_link(point),
            AttachMethod::Clsact => self.attach_filter(point, action),
        };
        attached.with_context(|| format!("cannot attach {}", point.hook.program()))
    }

    /// Whether the stub runs once, and in its place.
    pub fn is_attached(&self, point: &HookPoint<'_>) -> Result<bool> {
        if self.method == AttachMethod::Clsact {
            let filters = filter::list(point.link.netlink, point.index(), point.side)?;
            let name = Some(point.filter_name(Action::Direct));
            let index = filters.iter().position(|filter| filter.name == name);
            return Ok(index.is_some_and(|index| point.position.is_at(index, filters.len()))
                && filters.iter().filter(|filter| point.is_same_hook(filter)).count() == 1);
        }
        let Some(link) = sys::open_pin(&self.pin_path(point.key()))? else { return Ok(false) };
        let info = sys::link_info(link.as_fd())?;
        let running = point.link.netns.run(|| sys::query_tcx(point.index(), point.side))??;
        let is_in_place = point.position.holds(info.program, &running);
        if is_in_place {
            self.start_watching(point, info);
        }
        Ok(is_in_place)
    }

    fn start_watching(&self, point: &HookPoint<'_>, info: LinkInfo) {
        let check = if point.link.is_on_host {
            let (link, side, position) = (point.index(), point.side, point.position);
            Check::OnHost { link, side, position, program: info.program }
        } else {
            Check::InPod { link_id: info.id }
        };
        self.watch.insert(point.key(), check);
    }

    /// Removes a hook's pin, and returns its link, still attached.
    pub(crate) fn take_link(&self, id: AttachmentId, hook: Hook) -> io::Result<Option<OwnedFd>> {
        let path = self.pin_path((id, hook, 0));
        let Some(link) = sys::open_pin(&path)? else { return Ok(None) };
        unless_gone(fs::remove_file(path))?;
        Ok(Some(link))
    }

    pub fn detach(&self, point: &HookPoint<'_>) -> Result<()> {
        if self.method == AttachMethod::Tcx {
            self.watch.remove(point.key());
            return Ok(unpin(&self.pin_path(point.key()))?);
        }
        let filters = filter::list(point.link.netlink, point.index(), point.side)?;
        for filter in filters.iter().filter(|filter| point.is_same_hook(filter)) {
            filter::delete(point.link.netlink, point.index(), point.side, filter)?;
        }
        Ok(())
    }

    fn stub(&self, point: &HookPoint<'_>) -> io::Result<OwnedFd> {
        stub::load(self.programs.fd().as_fd(), point.hook, point.slot)
    }

    fn pin_path(&self, (attachment, hook, instance): HookKey) -> PathBuf {
        self.dir.links(attachment).join(format!("{}-{instance}", hook.program()))
    }

    fn attach_link(&self, point: &HookPoint<'_>) -> Result<Attached> {
        let path = self.pin_path(point.key());
        if self.is_attached(point)? {
            return Ok(Attached::Already);
        }
        let stub = self.stub(point)?;
        let (link, time) = point.link.netns.run(|| {
            timed(|| sys::attach_tcx(stub.as_fd(), point.index(), point.side, point.position))
        })?;
        let link = link?;
        self.quickest_attach.set(self.quickest_attach.get().min(time));
        store::create_private_dir(&self.dir.links(point.attachment))?;
        unpin(&path)?;
        sys::pin(link.as_fd(), &path)?;
        self.start_watching(point, sys::link_info(link.as_fd())?);
        Ok(Attached::Newly)
    }

    fn attach_filter(&self, point: &HookPoint<'_>, action: Action) -> Result<Attached> {
        let (netlink, link, side) = (point.link.netlink, point.index(), point.side);
        ensure!(
            filter::ensure_clsact(netlink, link, side)?,
            "another program's ingress qdisc leaves no room for clsact"
        );
        let filters = filter::list(netlink, link, side)?;
        let name = Some(point.filter_name(action));
        let placed = (filters.iter().enumerate())
            .find(|(index, filter)| {
                filter.name == name && point.position.is_at(*index, filters.len())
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
            match filter::add(netlink, link, side, &filter, self.stub(point)?.as_fd(), action) {
                Err(error) if error.is(Errno::EINVAL) => return Ok(Attached::Blocked),
                other => other?,
            }
        }
        for old in
            filters.iter().filter(|filter| point.is_same_hook(filter) && Some(*filter) != placed)
        {
            filter::delete(netlink, link, side, old)?;
        }
        Ok(if placed.is_some() { Attached::Already } else { Attached::Newly })
    }
}
