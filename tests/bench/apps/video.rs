//! 30 frames a second that use part of the limit, with a key frame each second.

use std::time::Duration;

use anyhow::Result;
use weir_tests::traffic::{Frames, Route};

use super::{figures::Part, plan::Row};

const PER_SECOND: usize = 30;
/// What is left of the limit after Ethernet, IPv4 and UDP.
const PAYLOAD_SHARE: f64 = Frames::DATAGRAM as f64 / (Frames::DATAGRAM + 42) as f64;

pub fn measure(row: &Row, route: Route<'_>, large_keys: bool) -> Result<Vec<Part>> {
    let (mut draw, interval) = (row.draw(), 1.0 / PER_SECOND as f64);
    let count = (row.length(6.0).as_secs_f64() / interval) as usize;
    let load = draw.between(0.5..0.8);
    let mut sizes = Vec::new();
    for frame in 0..count {
        // The frame's time at the limit. The tuned plugin holds about 45 ms.
        let seconds = match (frame % PER_SECOND, large_keys) {
            (0, false) => draw.between(0.028..0.040),
            (0, true) => draw.between(0.060..0.120),
            _ => interval * load * draw.between(0.8..1.2),
        };
        sizes.push((seconds * row.rate.bytes_per_second() * PAYLOAD_SHARE) as usize);
    }
    let frames = Frames { interval: Duration::from_secs_f64(interval), sizes };
    let report = frames.run(route)?;

    // Only a whole frame is of any use.
    let (mut bytes, mut times_ms) = (0, Vec::new());
    for (time, size) in report.times.iter().zip(frames.sizes) {
        times_ms.push(time.map_or(f64::INFINITY, |time| time.as_secs_f64() * 1e3));
        bytes += if time.is_some() { size } else { 0 };
    }
    let goodput = bytes as f64 / (count as f64 * interval) / row.rate.bytes_per_second();
    Ok(vec![Part::whole(goodput, &times_ms, report.lost_datagrams as u64)])
}
