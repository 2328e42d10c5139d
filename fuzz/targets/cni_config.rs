//! CNI configs: no panic, printable errors, and a BOM and CRLF change nothing.

#![no_main]

use weir::config::{self, Config};

fn parse(bytes: &[u8]) -> weir::error::Result<Config> {
    Config::parse(&config::read(bytes)?)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match parse(bytes) {
        Ok(_) if bytes.starts_with(b"{") => {
            let saved = String::from_utf8_lossy(bytes).replace('\n', "\r\n");
            parse(format!("\u{feff}{saved}").as_bytes()).expect("the same config");
        }
        Ok(_) => {}
        Err(error) => assert!(!error.message.contains(char::is_control), "{:?}", error.message),
    }
});
