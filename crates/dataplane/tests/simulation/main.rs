//! Modelled senders through the shaper, and through the token bucket that it must never do
//! worse than. The pacer is ideal, and no real time passes.

mod bottleneck;
mod closed_loop;
mod open_loop;
mod tcp;

/// A full frame, and the data in it.
const FRAME: u32 = 1514;
const MSS: u32 = 1448;

/// Nanoseconds since the simulation began.
type Nanos = u64;
const MILLI: Nanos = 1_000_000;
const SECOND: Nanos = 1000 * MILLI;

fn time_to_send(bytes: u32, bits_per_second: u64) -> Nanos {
    u64::from(bytes) * 8 * SECOND / bits_per_second
}

fn config(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Default::default()
    }
}
