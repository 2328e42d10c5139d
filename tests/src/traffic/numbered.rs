//! Numbered UDP packets, to find loss, duplicates and reordering.

use std::time::Duration;

use anyhow::Result;

use super::{
    Route, Running,
    sequence::{Log, Sequence, runs},
};
use crate::wait::secs;

#[derive(Debug, Clone, Copy)]
pub struct Numbered(Sequence);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NumberedReport {
    pub sent: usize,
    pub lost: usize,
    pub duplicates: usize,
    /// Packets that came after one with a higher number.
    pub reordered: usize,
    /// The length of each run of lost packets.
    pub gaps: Vec<usize>,
}

impl Numbered {
    /// Packets of 64 bytes until stopped, or a million have gone.
    pub fn every(interval: Duration) -> Self {
        Self(Sequence { interval, count: 1_000_000, size: 64, grace: secs(2) })
    }

    pub fn count(self, count: usize) -> Self {
        Self(Sequence { count, ..self.0 })
    }

    /// Payload bytes in each packet.
    pub fn size(self, size: usize) -> Self {
        Self(Sequence { size, ..self.0 })
    }

    /// How long to wait for missing packets at the end.
    pub fn grace(self, grace: Duration) -> Self {
        Self(Sequence { grace, ..self.0 })
    }

    pub fn start(self, route: Route<'_>) -> Result<Running<NumberedReport>> {
        let (sender, receiver, target) = route.udp()?;
        Ok(Running::spawn(move |control| {
            let Log { sent, arrivals } = self.0.exchange(&sender, target, &receiver, control)?;
            Ok(NumberedReport::new(sent.len(), arrivals.iter().map(|&(number, _)| number)))
        }))
    }

    pub fn run(self, route: Route<'_>) -> Result<NumberedReport> {
        self.start(route)?.wait()
    }
}

impl NumberedReport {
    fn new(sent: usize, arrivals: impl IntoIterator<Item = usize>) -> Self {
        let mut report = Self { sent, ..Self::default() };
        let (mut missing, mut highest) = (vec![true; sent], 0);
        for number in arrivals {
            if !std::mem::take(&mut missing[number]) {
                report.duplicates += 1;
            } else if number < highest {
                report.reordered += 1;
            }
            highest = highest.max(number);
        }
        report.gaps = runs(missing);
        report.lost = report.gaps.iter().sum();
        report
    }

    /// Something was sent, and each packet came exactly once.
    pub fn is_complete(&self) -> bool {
        self.sent > 0 && self.lost == 0 && self.duplicates == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faults_are_told_apart() {
        let expected =
            NumberedReport { sent: 8, lost: 3, duplicates: 1, reordered: 1, gaps: vec![2, 1] };
        assert_eq!(NumberedReport::new(8, [0, 2, 1, 2, 5, 6]), expected);
    }
}
