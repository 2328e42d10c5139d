//! Requests: no panic, printable errors, and what is accepted reads back.

#![no_main]

use weir_api::protocol::{Envelope, VERSION};

libfuzzer_sys::fuzz_target!(|line: &[u8]| {
    match Envelope::parse(line) {
        Ok(request) => {
            let envelope = Envelope { version: VERSION, request };
            let again = Envelope::parse(&serde_json::to_vec(&envelope).unwrap());
            assert_eq!(again, Ok(envelope.request));
        }
        Err(refusal) => assert!(!refusal.message.contains(char::is_control)),
    }
});
