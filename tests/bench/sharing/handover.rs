//! Three batch pods fill a link of 100M, and a high pod comes and goes.

use std::thread;

use anyhow::Result;
use serde::Serialize;
use weir_api::{rate::Direction, sharing::Class};
use weir_tests::{stats, traffic::Requests, wait::millis};

use super::{
    lab::{Lab, Scheme, Terms},
    load::{self, Sender},
};

const STEP_MS: u64 = 50;
/// Before the high pod starts, while it sends, and after it has stopped.
const STEPS: usize = 20;
const REQUESTS_PER_STEP: u64 = 10;

/// A value for each step.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Series {
    scheme: String,
    step_ms: u64,
    batch_bits_per_second: Vec<f64>,
    high_bits_per_second: Vec<f64>,
    median_round_trip_ms: Vec<f64>,
}

pub fn run(lab: &mut Lab) -> Result<Vec<Series>> {
    lab.set_speed(1e8)?;
    lab.direction = Direction::Egress;
    [Scheme::None, Scheme::Weir].into_iter().map(|scheme| record(lab, scheme)).collect()
}

fn record(lab: &mut Lab, scheme: Scheme) -> Result<Series> {
    let batch = Terms::of(Class::Normal);
    lab.set_scheme(scheme)?;
    lab.arrange(&[batch, batch, batch, Terms::of(Class::High)], None)?;
    let mut series = Series { scheme: scheme.to_string(), step_ms: STEP_MS, ..Series::default() };
    let mut senders = vec![Sender::tcp(&[0, 1, 2].map(|pod| lab.route(pod)), 4)?];
    thread::sleep(millis(1000));
    let asking = Requests::every(millis(STEP_MS / REQUESTS_PER_STEP)).start(lab.route(3))?;
    for step in 0..3 * STEPS {
        if step == STEPS {
            senders.push(Sender::tcp(&[lab.route(3)], 1)?);
        } else if step == 2 * STEPS {
            load::stop(senders.split_off(1))?;
        }
        let rates = load::rates(&senders, millis(STEP_MS));
        series.batch_bits_per_second.push(rates[0]);
        series.high_bits_per_second.push(rates.get(1).copied().unwrap_or(0.0));
    }
    let trips = asking.stop()?.round_trips;
    let in_ms: Vec<_> =
        trips.iter().map(|trip| trip.map_or(f64::INFINITY, |it| it.as_secs_f64() * 1e3)).collect();
    let per_step = (in_ms.len() / (3 * STEPS)).max(1);
    series.median_round_trip_ms =
        in_ms.chunks(per_step).take(3 * STEPS).map(stats::median).collect();
    load::stop(senders)?;
    Ok(series)
}
