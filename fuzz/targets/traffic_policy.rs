//! A policy's `spec`: it is refused with a printable message, or is saved without loss.

#![no_main]

use weir_api::traffic_policy::TrafficPolicy;

libfuzzer_sys::fuzz_target!(|text: &str| {
    match TrafficPolicy::parse(text) {
        Ok(policy) => {
            let saved = serde_json::to_string(&policy).unwrap();
            assert_eq!(serde_json::from_str::<TrafficPolicy>(&saved).unwrap(), policy);
        }
        Err(error) => assert!(!error.0.contains(char::is_control), "{:?}", error.0),
    }
});
