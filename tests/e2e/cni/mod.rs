//! The CNI plugin: its verbs, its wiring, and what it leaves behind.

mod bonds;
mod crashes;
mod faults;
mod forgery;
mod interfaces;
mod support;
mod verbs;

use weir_tests::prelude::*;

pub fn cases() -> Vec<Case> {
    [
        verbs::cases(),
        faults::cases(),
        bonds::cases(),
        forgery::cases(),
        interfaces::cases(),
        crashes::cases(),
    ]
    .concat()
}
