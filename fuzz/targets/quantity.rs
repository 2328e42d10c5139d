//! Quantities: no panic, agreement with floating point, and printable errors.

#![no_main]

use weir_api::{
    quantity,
    rate::{Burst, Limit, Rate},
    sharing::{Capacity, Class, Guarantee},
};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let (Ok(exact), Ok(rough @ 0.0..1e15)) = (quantity::parse(text), text.parse::<f64>()) {
        assert!((exact as f64 - rough).abs() <= 1.5, "{exact} is not {rough}");
    }
    match text.parse::<Rate>() {
        Ok(rate) => {
            assert!((Rate::MIN..=Rate::MAX).contains(&rate));
            assert_eq!(rate.to_string().parse(), Ok(rate));
        }
        Err(error) => assert!(!error.to_string().contains(char::is_control)),
    }
    if let Ok(guarantee) = text.parse::<Guarantee>() {
        assert_eq!(guarantee.to_string().parse(), Ok(guarantee));
    }
    for error in [text.parse::<Capacity>().err(), text.parse::<Class>().err()].iter().flatten() {
        assert!(!error.contains(char::is_control));
    }
    let _ = (text.parse::<Burst>(), text.parse::<Limit>());
});
