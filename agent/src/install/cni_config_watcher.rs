//! Keeps what `weir-agent install` recorded in place while the agent runs.
//! Primary CNIs rewrite their file at every start.

use std::{
    collections::VecDeque,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::inotify::{AddWatchFlags, InitFlags, Inotify},
};
use tracing::{info, warn};
use weir_install::{
    PLUGIN, Setup, binary,
    conf_dir::{self, Ensured},
    conflist::Stock,
};

use super::{RELEASE, plugin_source, stock_in};
use crate::{status::store::StatusStore, supervisor::Supervisor};

/// The longest wait between two looks, for what inotify does not tell: a change
/// of mode, a new record, a folder that did not exist.
const TICK_MILLIS: u16 = 1000;
/// Lets a writer finish, and bounds the work that a busy folder can cause.
const SETTLE: Duration = Duration::from_millis(20);

pub fn spawn(supervisor: &Supervisor, state_dir: PathBuf, status: Arc<StatusStore>) -> Result<()> {
    let source = plugin_source()?;
    let watcher =
        CniConfigWatcher { state_dir, status, source, writes: Writes::default(), inotify: None };
    supervisor.spawn_thread("CNI config watcher", || watcher.run())
}

struct CniConfigWatcher {
    state_dir: PathBuf,
    status: Arc<StatusStore>,
    source: PathBuf,
    writes: Writes,
    /// Made when there is a folder to watch. Ticks alone will do without it.
    inotify: Option<Inotify>,
}

impl CniConfigWatcher {
    fn run(mut self) {
        let mut reported = None;
        loop {
            let problem = self.repair().err().map(|error| format!("{error:#}"));
            if let Some(problem) = problem.as_ref().filter(|_| problem != reported) {
                warn!("new pods may start without Weir: {problem}");
            }
            reported = problem;
            self.wait();
        }
    }

    fn repair(&mut self) -> Result<()> {
        let Some(setup) = Setup::load(&self.state_dir)? else { return Ok(()) };
        if let Some(dir) = &setup.conf_dir {
            self.watch(dir);
            // Whatever else fails or has to wait, a stale copy must not hide the primary's file.
            // An error here comes up again below.
            for path in conf_dir::follow(dir).unwrap_or_default() {
                info!(?path, "followed a change of the config that this is a copy of");
            }
        }
        // Before the entry, since one without its plugin would stop every new pod.
        for dir in setup.bin_dirs.iter().filter(|_| setup.release == RELEASE) {
            if !dir.join(PLUGIN).is_file() {
                binary::install(&self.source, dir, &setup.aliases)?;
                info!(?dir, "put the missing plugin back");
            }
        }
        let Some(dir) = &setup.conf_dir else { return Ok(()) };
        ensure!(
            self.writes.allows(Instant::now()),
            "another program keeps removing Weir's entry from {dir:?}; \
             with Cilium, set cni.exclusive=false"
        );
        if let Ensured::Written(path) = conf_dir::ensure(dir, self.stock())? {
            self.writes.note(Instant::now());
            info!(?path, "wrote Weir's entry");
        }
        Ok(())
    }

    fn stock(&self) -> Stock {
        // Until then the Node's mode annotation may be unknown.
        if !self.status.has_started() {
            return Stock::Undecided;
        }
        let settings = self.status.settings();
        stock_in(settings.mode, &settings.config)
    }

    fn watch(&mut self, dir: &Path) {
        if self.inotify.is_none() {
            self.inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok();
        }
        let events =
            AddWatchFlags::IN_CLOSE_WRITE | AddWatchFlags::IN_MOVE | AddWatchFlags::IN_DELETE;
        if let Some(inotify) = &self.inotify {
            // Adding it again follows a folder that was replaced.
            inotify.add_watch(dir, events).ok();
        }
    }

    fn wait(&self) {
        let mut sources: Vec<_> =
            self.inotify.iter().map(|fd| PollFd::new(fd.as_fd(), PollFlags::POLLIN)).collect();
        poll(&mut sources, TICK_MILLIS).ok();
        thread::sleep(SETTLE);
        // Which file changed does not matter: the next look reads the folder.
        while self.inotify.as_ref().is_some_and(|inotify| inotify.read_events().is_ok()) {}
    }
}

/// Recent writes of the conflist. Each makes the runtime reload, so a fight
/// with a program that undoes every one must not run at full speed.
#[derive(Default)]
struct Writes(VecDeque<Instant>);

impl Writes {
    const MOST: usize = 10;
    const WINDOW: Duration = Duration::from_secs(60);

    fn note(&mut self, now: Instant) {
        self.0.push_back(now);
    }

    fn allows(&mut self, now: Instant) -> bool {
        self.0.retain(|write| now - *write < Self::WINDOW);
        self.0.len() < Self::MOST
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fight_is_slowed_and_never_given_up() {
        let (start, mut writes) = (Instant::now(), Writes::default());
        let mut written = Vec::new();
        for second in 0..65 {
            let now = start + Duration::from_secs(second);
            if writes.allows(now) {
                writes.note(now);
                written.push(second);
            }
        }
        assert_eq!(written, (0..10).chain(60..65).collect::<Vec<_>>());
    }
}
