//! One reply at a time, of all sizes in a drawn order. Each class of sizes is judged on its own.

use std::{ops::Range, thread, time::Instant};

use anyhow::Result;
use weir_tests::{
    traffic::{Route, Tcp, Unconnected},
    wait::secs,
};

use super::{
    draw::{Draw, mean_size},
    figures::{Part, Times},
    plan::Row,
    tally::Tally,
};

const CLASSES: [(&str, Range<f64>); 4] =
    [("1-10 KB", 1e3..1e4), ("10-100 KB", 1e4..1e5), ("0.1-1 MB", 1e5..1e6), ("1-3 MB", 1e6..3e6)];
/// No reply takes longer than this at the limit.
const MOST_SECONDS: f64 = 2.5;
const BULK_FLOWS: usize = 2;

/// The class and the size of each reply.
fn replies(row: &Row, draw: &mut Draw, beside_bulk: bool) -> Vec<(usize, usize)> {
    let (seconds, most) = if beside_bulk { (0.8, 30) } else { (2.0, 100) };
    let bytes_per_class = row.length(seconds).as_secs_f64() * row.rate.bytes_per_second();
    let mut replies = Vec::new();
    for (class, (_, sizes)) in CLASSES.iter().enumerate() {
        let sizes = sizes.start..sizes.end.min(MOST_SECONDS * row.rate.bytes_per_second());
        if !sizes.is_empty() {
            let count = (bytes_per_class / mean_size(&sizes)) as usize;
            for _ in 0..count.clamp(row.samples(5), row.samples(most)) {
                replies.push((class, draw.size(&sizes)));
            }
        }
    }
    draw.shuffle(&mut replies);
    replies
}

pub fn measure(row: &Row, route: Route<'_>, kept: bool, beside_bulk: bool) -> Result<Vec<Part>> {
    let mut draw = row.draw();
    let replies = replies(row, &mut draw, beside_bulk);
    // A shaper that stalls gets fewer samples, and does not hold up the benchmark.
    let most = row.length(25.0);
    let mut connection = if kept { Some(Unconnected::new(route)?.connect()?) } else { None };
    let mut bulk = None;
    if beside_bulk {
        bulk = Some(Tcp::lasting(most + secs(600)).flows(BULK_FLOWS).start(route)?);
        thread::sleep(secs(1));
    }
    let bulk_bytes = || bulk.as_ref().map_or(0, |bulk| bulk.received() as usize);

    let (mut tally, start, before) = (Tally::default(), Instant::now(), bulk_bytes());
    for &(_, size) in replies.iter().take_while(|_| start.elapsed() < most) {
        thread::sleep(draw.pause(0.005..0.035));
        connection = tally.fetch(route, connection, size)?;
        if !kept {
            tally.close(connection.take())?;
        }
    }
    tally.bytes += bulk_bytes() - before;
    // Beside bulk flows, it is the goodput of all together.
    let goodput = tally.goodput(row, if beside_bulk { start.elapsed() } else { tally.busy });
    let bulk = bulk.map(|bulk| bulk.stop()).transpose()?;
    tally.close(connection)?;

    let mut parts =
        vec![Part { goodput: Some(goodput), lost: Some(tally.lost), ..Part::default() }];
    for (class, &(name, _)) in CLASSES.iter().enumerate() {
        if replies.iter().any(|reply| reply.0 == class) {
            let timed = replies.iter().zip(&tally.times_ms).filter(|(reply, _)| reply.0 == class);
            let times_ms: Vec<_> = timed.map(|(_, &time)| time).collect();
            parts.push(Part { name, times: Some(Times::of(&times_ms)), ..Part::default() });
        }
    }
    if let Some(bulk) = bulk {
        parts.push(Part { name: "bulk", lost: Some(bulk.lost_segments()), ..Part::default() });
    }
    Ok(parts)
}
