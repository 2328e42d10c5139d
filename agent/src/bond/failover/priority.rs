//! The monitor's scheduling.

#![expect(unsafe_code, reason = "nix does not wrap sched_setscheduler")]

use tracing::debug;

/// The lowest real-time priority, so that busy cores do not delay a failover.
pub fn run_ahead_of_pods() {
    // SAFETY: zeros are a valid `sched_param`, which the kernel only reads.
    let status = unsafe {
        let mut priority: libc::sched_param = std::mem::zeroed();
        priority.sched_priority = 1;
        let policy = libc::SCHED_RR | libc::SCHED_RESET_ON_FORK;
        libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &raw const priority)
    };
    if status != 0 {
        debug!("failover runs at normal priority; more would need CAP_SYS_NICE");
    }
}
