//! Waiting for conditions, so that no test depends on the machine's speed.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

/// Long enough for an emulated machine on a busy host.
pub const PATIENCE: Duration = secs(60);

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Repeats `attempt` until it succeeds. After [`PATIENCE`] its last error is
/// the result. It is for set-up and for states that last, never for a measurement.
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    eventually_within(PATIENCE, what, attempt)
}

pub fn eventually_within<T>(
    limit: Duration,
    what: &str,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if start.elapsed() > limit => {
                return Err(error.context(format!("waited {limit:?} until {what}")));
            }
            Err(_) => thread::sleep((start.elapsed() / 5).clamp(millis(5), millis(250))),
        }
    }
}

/// Repeats an `experiment` while it gives `None`, which says that the machine did not meet
/// `condition`. Its first result or error stands.
pub fn first_conclusive<T>(
    condition: &str,
    mut experiment: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    eventually(condition, || experiment().transpose().context("it never did"))?
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn a_failed_experiment_is_not_repeated() {
        let mut outcomes = [Ok(None), Err(anyhow!("lost")), Ok(Some(()))].into_iter();
        let error = first_conclusive("it is quiet", || outcomes.next().unwrap()).unwrap_err();
        assert_eq!(error.to_string(), "lost");
    }
}
