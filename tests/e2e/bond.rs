//! Bonds in eBPF: failover, what follows it, and shared uplinks.

mod after_switch;
mod balance;
mod broadcasts;
mod detection;
mod drain;
mod recovery;
mod settings;
mod tools;
mod uplink;

use weir_tests::prelude::*;

pub fn cases() -> Vec<Case> {
    [
        detection::cases(),
        after_switch::cases(),
        uplink::cases(),
        recovery::cases(),
        balance::cases(),
        drain::cases(),
        settings::cases(),
        broadcasts::cases(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
