//! The rate that someone most likely meant by one that Weir refuses.

use std::fmt;

use crate::{quantity, rate::Rate};

const BITS: [&str; 7] = ["", "b", "bit", "bits", "bps", "b/s", "bit/s"];
const BYTES: [&str; 3] = ["B", "Bps", "B/s"];

/// Displays as the end of an error message, or as nothing.
pub struct Suggestion<'a>(pub &'a str);

impl Suggestion<'_> {
    /// The rate in bits, and whether the unit says bytes.
    fn guess(&self) -> Option<(Rate, bool)> {
        let text = self.0.trim();
        let (number, suffix) = text.split_at(
            text.find(|c: char| !matches!(c, '0'..='9' | '.' | '+')).unwrap_or(text.len()),
        );
        let mut unit = suffix.trim_start();
        let mut prefix = String::new();
        if let Some(rest) = unit.strip_prefix(['k', 'K', 'm', 'M', 'g', 'G', 't', 'T']) {
            prefix = unit[..1].to_ascii_uppercase();
            unit = rest.strip_prefix(['i', 'I']).unwrap_or(rest);
            if unit.len() != rest.len() {
                prefix.push('i');
            }
        }
        let is_bytes = BYTES.contains(&unit);
        if !is_bytes && !BITS.contains(&unit.to_ascii_lowercase().as_str()) {
            return None;
        }
        let prefix = if prefix == "K" { "k" } else { &prefix };
        Some((Rate::new(quantity::parse(&format!("{number}{prefix}")).ok()?)?, is_bytes))
    }
}

impl fmt::Display for Suggestion<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((rate, is_bytes)) = self.guess() else { return Ok(()) };
        match Rate::new(rate.bits_per_second() * 8).filter(|_| is_bytes) {
            Some(bits) => write!(f, " (did you mean {bits} for bytes, or {rate} for bits?)"),
            None => write!(f, " (did you mean {rate}?)"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(text: &str) -> String {
        text.parse::<Rate>().unwrap_err().to_string()
    }

    #[test]
    fn a_rate_as_people_write_it_gets_the_right_one() {
        for (text, meant) in [
            ("10Mbit", "10M"),
            ("12Mbps", "12M"),
            ("1g", "1G"),
            ("10m", "10M"),
            ("500K", "500k"),
            (" 1.5 Gb/s\n", "1500M"),
            ("2mibit", "2Mi"),
            ("10MB", "80M for bytes, or 10M for bits"),
            ("1KiB/s", "8Ki for bytes, or 1Ki for bits"),
        ] {
            assert!(
                refusal(text).ends_with(&format!("(did you mean {meant}?)")),
                "{}",
                refusal(text)
            );
        }
        for text in ["", "fast", "0", "500", "-10M", "2P", "10 packets", "10é"] {
            assert!(!refusal(text).contains("did you"), "{}", refusal(text));
        }
    }
}
