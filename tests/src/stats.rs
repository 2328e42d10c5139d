//! Summaries of measurements. Each is NaN for no values.

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The smallest value that at least `share` of the values do not exceed.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (share * sorted.len() as f64).ceil() as usize;
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

pub fn median(values: &[f64]) -> f64 {
    quantile(values, 0.5)
}

pub fn min(values: &[f64]) -> f64 {
    quantile(values, 0.0)
}

pub fn max(values: &[f64]) -> f64 {
    quantile(values, 1.0)
}

/// Jain's fairness index: 1 for equal shares, 1/n if one of n has it all.
pub fn jain(shares: &[f64]) -> f64 {
    let squares: f64 = shares.iter().map(|share| share * share).sum();
    shares.iter().sum::<f64>().powi(2) / (shares.len() as f64 * squares)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn summaries() {
        let values = [4.0, 1.0, f64::INFINITY, 3.0, 2.0];
        assert_eq!([min(&values), median(&values), quantile(&values, 0.8)], [1.0, 3.0, 4.0]);
        assert_eq!(max(&values), f64::INFINITY);
        assert!(median(&[]).is_nan());
        assert_eq!([jain(&[2.0, 2.0]), jain(&[5.0, 0.0, 0.0, 0.0])], [1.0, 0.25]);
    }
}
