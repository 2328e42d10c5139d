//! Pauses between attempts. All nodes see the same failure at the same moment,
//! so each pause is anywhere between zero and its window ("full jitter").

use std::time::Duration;

use backon::ExponentialBuilder;

const FIRST_WINDOW: Duration = Duration::from_secs(4);
pub const MAX_WINDOW: Duration = Duration::from_secs(30);

/// Windows that double, for ever. `backon`'s own jitter only adds to a delay, so
/// it is left off.
pub const WINDOWS: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(FIRST_WINDOW)
    .with_max_delay(MAX_WINDOW)
    .without_max_times();

pub fn full_jitter(window: Duration) -> Duration {
    window.mul_f64(fastrand::f64())
}

#[cfg(test)]
mod tests {
    use backon::BackoffBuilder;

    use super::*;

    #[test]
    fn the_retries_of_5000_nodes_fill_each_window_evenly() {
        let windows: Vec<_> = WINDOWS.build().take(5).collect();
        assert_eq!(windows, [4, 8, 16, 30, 30].map(Duration::from_secs));
        for window in windows {
            let mut quarters = [0; 4];
            for _ in 0..5000 {
                quarters[(full_jitter(window).div_duration_f64(window) * 4.0) as usize] += 1;
            }
            assert!(quarters.iter().all(|count| (1000..1500).contains(count)), "{quarters:?}");
        }
    }
}
