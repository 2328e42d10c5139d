//! The one rule for threads and tasks that must keep running: if any of them ends,
//! or anything panics, the process ends. A new agent finds everything pinned, whereas
//! one that has lost a part would look healthy and do nothing.

use std::{panic, thread};

use anyhow::{Context, Result};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

#[derive(Clone)]
pub struct Supervisor(UnboundedSender<&'static str>);

/// The names of the parts that have stopped.
pub type Stopped = UnboundedReceiver<&'static str>;

/// Reports its part when it is dropped, which it also is by a panic.
struct Running(Supervisor, &'static str);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.report(self.1);
    }
}

impl Supervisor {
    pub fn new() -> (Self, Stopped) {
        let (sender, stopped) = unbounded_channel();
        (Self(sender), stopped)
    }

    /// Covers the threads and tasks that are meant to end, such as one connection's.
    pub fn watch_for_panics(&self) {
        let (supervisor, print) = (self.clone(), panic::take_hook());
        panic::set_hook(Box::new(move |info| {
            print(info);
            supervisor.report("task that panicked");
        }));
    }

    pub fn spawn_thread(
        &self,
        name: &'static str,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let running = Running(self.clone(), name);
        let spawned = thread::Builder::new().name(name.to_owned()).spawn(move || {
            let _running = running;
            work();
        });
        spawned.map(drop).with_context(|| format!("cannot start the {name} thread"))
    }

    pub fn spawn_task(&self, name: &'static str, work: impl Future<Output = ()> + Send + 'static) {
        let running = Running(self.clone(), name);
        tokio::spawn(async move {
            let _running = running;
            work.await;
        });
    }

    fn report(&self, name: &'static str) {
        // Nobody listens once the process is ending.
        let _ = self.0.send(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_part_is_reported_when_it_returns_or_panics_and_not_before() {
        let (supervisor, mut stopped) = Supervisor::new();
        supervisor.spawn_task("runs", std::future::pending());
        supervisor.spawn_task("returns", async {});
        assert_eq!(stopped.recv().await, Some("returns"));
        supervisor.spawn_thread("panics", || panic!("on purpose")).unwrap();
        assert_eq!(stopped.recv().await, Some("panics"));
        assert!(stopped.is_empty());
    }
}
