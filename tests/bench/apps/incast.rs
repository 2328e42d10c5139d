//! 50 open connections answer at once. A round ends with the last reply.

use std::{thread, time::Instant};

use anyhow::Result;
use weir_tests::traffic::{Route, Unconnected};

use super::{figures::Part, plan::Row, tally::Tally};

const SENDERS: usize = 50;
/// The clients read in turn, so a reply must fit a new connection's window.
const MOST_BYTES: f64 = 40e3;

pub fn measure(row: &Row, route: Route<'_>) -> Result<Vec<Part>> {
    let mut connections = Vec::new();
    for _ in 0..SENDERS {
        connections.push(Unconnected::new(route)?.connect()?);
    }
    let (mut draw, mut tally, start) = (row.draw(), Tally::default(), Instant::now());
    for _ in (0..row.samples(40)).take_while(|_| start.elapsed() < row.length(15.0)) {
        thread::sleep(draw.pause(0.05..0.25));
        let round = draw.between(0.02..0.1) * row.rate.bytes_per_second();
        let size = (round / SENDERS as f64).clamp(200.0, MOST_BYTES) as usize;
        let has_ended = tally.time(size * SENDERS, || {
            connections.iter().try_for_each(|connection| connection.ask(size))?;
            connections.iter().try_for_each(|connection| connection.receive(size))
        })?;
        if !has_ended {
            for connection in connections.drain(..) {
                tally.lost += connection.abort()?;
            }
            break;
        }
    }
    tally.close(connections)?;
    Ok(vec![tally.part(row)])
}
