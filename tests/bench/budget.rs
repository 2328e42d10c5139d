//! Runs side by side, as far as the machine can carry them.

use std::{panic, sync::mpsc, thread};

use weir_tests::wait::millis;

#[derive(Debug, Clone, Copy)]
pub struct Budget {
    /// The most that the runs' weights may add up to. A heavier run goes alone.
    pub weight: f64,
    /// The most runs at once.
    pub jobs: Option<u16>,
}

/// Gives a run's weight back, even if it panics.
struct Share(f64, mpsc::Sender<f64>);

impl Drop for Share {
    fn drop(&mut self) {
        self.1.send(self.0).ok();
    }
}

impl Budget {
    pub const UNLIMITED: Self = Self { weight: f64::INFINITY, jobs: None };

    /// Starts the runs in their order, and returns their results in it.
    pub fn run<R: Sync, T: Send>(
        self,
        runs: &[R],
        weight_of: impl Fn(&R) -> f64,
        work: impl Fn(&R) -> T + Sync,
    ) -> Vec<T> {
        let (give_back, given_back) = mpsc::channel();
        let (mut running, mut used) = (0, 0.0);
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for run in runs {
                let weight = weight_of(run);
                while running > 0 && (used + weight > self.weight || Some(running) == self.jobs) {
                    used -= given_back.recv().unwrap_or_default();
                    running -= 1;
                }
                (running, used) = (running + 1, used + weight);
                let (share, work) = (Share(weight, give_back.clone()), &work);
                threads.push(scope.spawn(move || {
                    let _share = share;
                    work(run)
                }));
                // Or the first bursts of many runs would meet on the CPU.
                thread::sleep(millis(7));
            }
            let results = threads.into_iter().map(|thread| thread.join());
            results.map(|result| result.unwrap_or_else(|why| panic::resume_unwind(why))).collect()
        })
    }
}
