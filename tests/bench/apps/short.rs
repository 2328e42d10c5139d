//! Many connections of one reply each, which come at random and use part of the limit.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use weir_tests::{harness::is_emulated, traffic::Route};

use super::{draw::mean_size, figures::Part, plan::Row, tally::Tally};
use crate::budget::Budget;

/// The most connections at once.
const CLIENTS: usize = 16;

/// When each connection is due, and the size of its reply.
fn arrivals(row: &Row) -> Vec<(Duration, usize)> {
    let (mut draw, sizes) = (row.draw(), 500.0..20e3);
    let wanted = draw.between(0.4..0.7) * row.rate.bytes_per_second() / mean_size(&sizes);
    // Where the machine could not open so many, the replies are larger.
    let per_second = wanted.min(if is_emulated() { 100.0 } else { 500.0 });
    let (mut arrivals, mut due) = (Vec::new(), Duration::ZERO);
    while due < row.length(6.0) {
        arrivals.push((due, (draw.size(&sizes) as f64 * wanted / per_second) as usize));
        due += draw.gap(per_second);
    }
    arrivals
}

pub fn measure(row: &Row, route: Route<'_>) -> Result<Vec<Part>> {
    let (arrivals, next, start) = (arrivals(row), AtomicUsize::new(0), Instant::now());
    let client = |(): &()| {
        let mut tally = Tally::default();
        while let Some(&(due, size)) = arrivals.get(next.fetch_add(1, Ordering::Relaxed)) {
            thread::sleep(due.saturating_sub(start.elapsed()));
            let connection = tally.fetch(route, None, size)?;
            tally.close(connection)?;
        }
        anyhow::Ok(tally)
    };
    let mut all = Tally::default();
    for tally in Budget::UNLIMITED.run(&[(); CLIENTS], |()| 0.0, client) {
        let tally = tally?;
        all.times_ms.extend(tally.times_ms);
        all.bytes += tally.bytes;
        all.lost += tally.lost;
    }
    Ok(vec![Part::whole(all.goodput(row, start.elapsed()), &all.times_ms, all.lost)])
}
