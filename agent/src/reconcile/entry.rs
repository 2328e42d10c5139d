//! What the reconciler remembers of one attachment. All of it can be lost: a
//! visit finds the truth in the kernel.

use std::time::Instant;

use weir_api::record::{Phase, Record};

use crate::limits::Plan;

pub struct Entry {
    pub record: Record,
    /// What the last visit aimed for.
    pub plan: Option<Plan>,
    /// Whether the last visit left nothing to do, so that any work that the
    /// next one finds is drift.
    pub is_settled: bool,
    /// Set by DEL, which cannot always mark the record.
    pub is_released: bool,
    pub due: Instant,
}

impl Entry {
    pub fn new(record: Record) -> Self {
        Self { record, plan: None, is_settled: false, is_released: false, due: Instant::now() }
    }

    /// Whether the interface should have Weir's programs.
    pub fn is_served(&self) -> bool {
        self.record.phase == Phase::Ready && !self.is_released
    }

    pub fn was_visited(&self) -> bool {
        self.plan.is_some()
    }

    /// Makes a visit due, for a change that is no drift.
    pub fn hurry(&mut self) {
        self.is_settled = false;
        self.due = self.due.min(Instant::now());
    }
}
