//! What the controller remembers of one attachment. All of it can be lost: the truth
//! is in the records and the kernel.

use std::{collections::BTreeMap, time::Instant};

use weir_api::{
    names::AttachmentId,
    record::{Phase, Record},
};
use weir_policy::limits::Plan;

use super::queue::Cause;
use crate::attachment::apply::Stage;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    /// There has been no pass, or the last one failed.
    Unsettled,
    /// A lifted limit's queue may hold packets until then, and the next pass removes it.
    Draining { until: Instant },
    /// ADD has returned, and some hooks are still to come.
    Partial,
    /// Any work that the next pass finds is a repair.
    Settled,
}

pub struct Entry {
    pub record: Record,
    /// What the last pass aimed for. `None` before the first.
    pub plan: Option<Plan>,
    pub progress: Progress,
    /// Whether the last pass failed, as a whole or for one of the limits.
    pub is_failing: bool,
    /// Set by DEL, which cannot always mark the record.
    pub is_released: bool,
}

/// The records of the interfaces that should have Weir's programs.
pub fn served(entries: &BTreeMap<AttachmentId, Entry>) -> impl Iterator<Item = &Record> {
    entries.values().filter(|entry| entry.is_served()).map(|entry| &entry.record)
}

impl Entry {
    pub const fn new(record: Record) -> Self {
        Self {
            record,
            plan: None,
            progress: Progress::Unsettled,
            is_failing: false,
            is_released: false,
        }
    }

    /// Whether the interface should have Weir's programs.
    pub fn is_served(&self) -> bool {
        self.record.phase == Phase::Ready && !self.is_released
    }

    pub fn is_leaving(&self) -> bool {
        self.record.phase == Phase::Releasing || self.is_released
    }

    /// When a pass that nobody waits for may run.
    pub fn earliest_pass(&self, now: Instant) -> Instant {
        match self.progress {
            Progress::Draining { until } => until,
            _ => now,
        }
    }

    /// How much a pass must do, and whether what it makes counts as a repair.
    pub fn stage(&self, cause: Cause, plan: &Plan) -> (Stage, bool) {
        let is_unchanged = self.progress == Progress::Settled && self.plan.as_ref() == Some(plan);
        match cause {
            _ if self.progress == Progress::Partial => (Stage::Remainder, false),
            Cause::Add => (Stage::Essential, false),
            Cause::Resync if is_unchanged => (Stage::Resync, true),
            Cause::Drift if is_unchanged => (Stage::Full, true),
            _ => (Stage::Full, false),
        }
    }
}
