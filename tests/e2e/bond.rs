//! Bonds in eBPF: failover, what follows it, and shared uplinks.

mod after_switch;
mod detection;
mod recovery;
mod tools;
mod uplink;

use weir_tests::prelude::*;

pub fn cases() -> Vec<Case> {
    [detection::cases(), after_switch::cases(), uplink::cases(), recovery::cases()]
        .into_iter()
        .flatten()
        .collect()
}
