//! The time for which a hypervisor has kept this machine's CPUs from running.

use std::{fs, sync::LazyLock, time::Duration};

/// The unit of `/proc/stat`.
const TICK: Duration = Duration::from_millis(10);
/// The place of the steal time in its first line, which sums all CPUs.
const FIELD: usize = 8;

static AT_START: LazyLock<Duration> = LazyLock::new(since_boot);

fn since_boot() -> Duration {
    let stat = fs::read_to_string("/proc/stat").unwrap_or_default();
    let ticks = stat.split_whitespace().nth(FIELD).and_then(|ticks| ticks.parse().ok());
    TICK * ticks.unwrap_or(0)
}

pub fn start_counting() {
    LazyLock::force(&AT_START);
}

/// Since [`start_counting`], or else since the first call.
pub fn so_far() -> Duration {
    let start = *AT_START;
    since_boot().saturating_sub(start)
}
