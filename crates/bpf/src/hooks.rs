//! Keeping an attachment's stubs on their hooks, by tcx or as filters.

use std::{
    cell::Cell,
    fs, io,
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use aya::maps::MapData;
use weir_api::{names::AttachmentId, paths::BpfDir, status::AttachMethod, store};
use weir_dataplane::maps::{HOOKS, Hook, Slot};
use weir_net::{
    link::{IfIndex, LinkHandle},
    tc::filter::{self, TcAttachType},
};

use crate::{
    filters,
    pins::{unless_gone, unpin},
    probe::{Features, timed},
    stub,
    sys::{self, LinkInfo, Position},
    tcx_watch::{Check, HookKey, TcxWatch},
};

/// The hooks that share the ingress of the pod's interface, and take no packet away.
const BESIDE_POD_IN: [Hook; 2] = [Hook::PodQueue, Hook::BondIn];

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
    /// Another program's filter or qdisc is in the way, so the stub is not there.
    Blocked,
}

impl HookPoint<'_> {
    pub(crate) fn index(&self) -> IfIndex {
        self.link.link.index
    }

    fn key(&self) -> HookKey {
        (self.attachment, self.hook, self.instance)
    }
}

pub struct Hooks {
    /// Every tcx link that was last seen in its place.
    pub watch: TcxWatch,
    dir: BpfDir,
    method: AttachMethod,
    filters_on_pacers: bool,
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
            filters_on_pacers: features.filters_on_pacers,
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
        let attached = match self.method {
            AttachMethod::Tcx => self.attach_link(point),
            AttachMethod::Clsact => filters::attach(point, || self.stub(point)),
        };
        attached.with_context(|| format!("cannot attach {}", point.hook.program()))
    }

    /// Whether the stub runs once, and in its place.
    pub fn is_attached(&self, point: &HookPoint<'_>) -> Result<bool> {
        if self.method == AttachMethod::Clsact {
            return filters::is_attached(point);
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

    /// Whether [`Self::attach`] may move a stub that belongs first, which then runs twice
    /// for a moment.
    pub fn may_move(&self, point: &HookPoint<'_>) -> Result<bool> {
        match self.method {
            AttachMethod::Tcx => Ok(!self.is_attached(point)?),
            AttachMethod::Clsact => filters::may_move(point),
        }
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
        filters::detach(point)
    }

    /// Removes the folder for an ID's pins, if it is empty.
    pub fn remove_folder(&self, id: AttachmentId) {
        let _ = fs::remove_dir(self.dir.links(id));
    }

    /// Whether the hook is a filter of the link's pacer, or would be made one. That
    /// leaves the place of `clsact` to others.
    pub fn belongs_on_pacer(&self, point: &HookPoint<'_>) -> Result<bool> {
        Ok(self.filters_on_pacers && filters::belongs_on_pacer(point)?)
    }

    /// Whether anything else runs at the same place, and so may take a packet away.
    pub fn has_neighbours(&self, point: &HookPoint<'_>) -> Result<bool> {
        let own = || BESIDE_POD_IN.into_iter().chain([point.hook]);
        let filters = filter::list(point.link.netlink, point.index(), point.side)?;
        if filters.iter().any(|filter| !own().any(|hook| filters::runs(filter, hook))) {
            return Ok(true);
        }
        if self.method == AttachMethod::Clsact {
            return Ok(false);
        }
        let mut running = point.link.netns.run(|| sys::query_tcx(point.index(), point.side))??;
        for hook in own() {
            if let Some(link) = sys::open_pin(&self.pin_path(HookPoint { hook, ..*point }.key()))? {
                let program = sys::link_info(link.as_fd())?.program;
                running.retain(|id| *id != program);
            }
        }
        Ok(!running.is_empty())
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
}

/// Whether a netkit on the host has a program for what its pod sends. That can redirect a
/// packet before the host end's hooks see it.
pub fn has_netkit_program(host_end: IfIndex) -> bool {
    !sys::query_netkit_peer(host_end).is_ok_and(|programs| programs.is_empty())
}
