//! Clears up after pods that ended without a DEL, where that can take long or
//! come late: IPAM plugins may hang, and the kernel returns a dead pod's NICs
//! only when its last socket has closed.

use std::{collections::BTreeSet, thread, time::Duration};

use tracing::warn;
use weir_api::text::Printable;
use weir_wiring::teardown;

use crate::dirs::Dirs;

const INTERVAL: Duration = Duration::from_secs(10);

pub fn run(dirs: &Dirs) {
    let mut reported = BTreeSet::new();
    loop {
        let mut errors = teardown::restore_orphaned_members(&dirs.run());
        errors.extend(teardown::release_orphaned_leases(&dirs.run(), &dirs.bpf(), &dirs.state_dir));
        let problems: BTreeSet<_> = errors.iter().map(ToString::to_string).collect();
        for problem in problems.difference(&reported) {
            warn!("{}; trying again every {INTERVAL:?}", Printable(problem));
        }
        reported = problems;
        thread::sleep(INTERVAL);
    }
}
