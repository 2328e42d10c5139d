use proptest::{prelude::*, test_runner::RngSeed};
use weir_api::{
    quantity,
    rate::{Burst, Rate, RateError},
};

fn bits(text: &str) -> Result<u64, RateError> {
    text.parse().map(Rate::bits_per_second)
}

#[test]
fn values_mean_what_they_mean_to_containerd() {
    for (text, expected) in [
        ("10M", 10_000_000),
        ("1e7", 10_000_000),
        ("+10M", 10_000_000),
        ("10Mi", 10_485_760),
        ("1.5G", 1_500_000_000),
        ("1.5Gi", 1_610_612_736),
        ("1P", 1_000_000_000_000_000),
        ("1k", 1000),
        ("1.k", 1000),
        (".5M", 500_000),
        ("1E3", 1000),
        ("1000.5", 1001),
        ("10000000m", 10_000),
        ("1000.000000000000000000000000000000000000000000001", 1001),
    ] {
        assert_eq!(bits(text), Ok(expected), "{text}");
    }
    for text in ["10m", "0", "999", "-10M", "2P", "1E", "1e2000000000", "1e-2000000000"] {
        assert_eq!(bits(text), Err(RateError::RateRange(text.into())));
    }
    for text in ["10Mbps", "10 M", " 10M", "", "10K", "M", ".", "1.2.3", "1e", "1e1.5", "--1k"] {
        assert_eq!(bits(text), Err(RateError::Syntax(text.into())));
    }
}

#[test]
fn placeholder_bursts_mean_unset() {
    for bits in [0, 2_147_483_647, 4_294_967_295, 34_359_738_359] {
        assert_eq!(Burst::from_cni(bits), None);
    }
    assert_eq!(Burst::from_cni(2_147_483_646), Some(Burst::from_bits(2_147_483_646)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_printed_rate_reads_back(number in 1u64..100_000, unit in 0u32..5, base in 1000u64..1025) {
        let rate = Rate::clamped(number * base.pow(unit));
        prop_assert_eq!(rate.to_string().parse(), Ok(rate));
    }

    #[test]
    fn fractions_round_up(whole in 0u64..10_000, millionths in 0u64..1_000_000, unit in 0usize..6) {
        let (suffix, factor) =
            [("", 1), ("k", 1000), ("G", 1_000_000_000), ("Ki", 1 << 10), ("Ti", 1 << 40), ("e2", 100)][unit];
        let exact = (u128::from(whole * 1_000_000 + millionths) * factor).div_ceil(1_000_000);
        let parsed = quantity::parse(&format!("{whole}.{millionths:06}{suffix}"));
        prop_assert_eq!(parsed.map(u128::from), Ok(exact));
    }

    #[test]
    fn any_text_gives_a_rate_in_range_or_a_printable_error(text in "[0-9.eEkKMiP+\\- \\x1bé]{0,70}") {
        match text.parse::<Rate>() {
            Ok(rate) => prop_assert!((Rate::MIN..=Rate::MAX).contains(&rate)),
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
        }
    }
}
