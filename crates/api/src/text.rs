//! Text that a user wrote: reading it from bytes, and showing it.

use std::{
    borrow::Cow,
    fmt::{self, Write},
};

/// How much of a value an error message repeats.
const QUOTED_CHARS: usize = 80;

/// Displays a value in quotes, escaped and cut short, for an error message.
pub struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.char_indices().nth(QUOTED_CHARS) {
            Some((cut, _)) => write!(f, "{:?}... ({} bytes)", &self.0[..cut], self.0.len()),
            None => write!(f, "{:?}", self.0),
        }
    }
}

/// Displays text with everything that could steer a terminal or split a log
/// line escaped.
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '"' | '\'' | '\\' => f.write_char(c),
            _ => write!(f, "{}", c.escape_debug()),
        })
    }
}

/// Drops the byte order mark that some editors put before a file's text.
pub fn without_bom(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

/// Where bytes stop being UTF-8.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("it is not UTF-8: line {line} has the byte {byte:#04x}")]
pub struct NotUtf8 {
    line: usize,
    byte: u8,
}

/// A file's text, without its byte order mark.
pub fn decode(bytes: &[u8]) -> Result<&str, NotUtf8> {
    decode_verbatim(bytes).map(without_bom)
}

/// The same with the mark, for a file that will be written back.
pub fn decode_verbatim(bytes: &[u8]) -> Result<&str, NotUtf8> {
    str::from_utf8(bytes).map_err(|error| {
        let (valid, rest) = bytes.split_at(error.valid_up_to());
        NotUtf8 { line: valid.split(|&byte| byte == b'\n').count(), byte: rest[0] }
    })
}

/// As [`decode`], for JSON that runtimes and other plugins read too. Go's
/// `encoding/json` takes bytes that are not UTF-8 for U+FFFD, so a stray one in a
/// comment stops none of them, and must not stop Weir. The first such byte is
/// returned, for the caller to report.
pub fn decode_json(bytes: &[u8]) -> (Cow<'_, str>, Option<NotUtf8>) {
    match decode(bytes) {
        Ok(text) => (text.into(), None),
        Err(error) => (without_bom(&String::from_utf8_lossy(bytes)).to_owned().into(), Some(error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped() {
        let shown = Printable("a\x1b[2J\n\u{202e}\"é\"").to_string();
        assert_eq!(shown, r#"a\u{1b}[2J\n\u{202e}"é""#);
    }

    #[test]
    fn a_stray_byte_is_located_and_never_replaced_in_silence() {
        let bytes = b"\xef\xbb\xbfa\r\ncaf\xe9";
        let error = decode(bytes).unwrap_err();
        assert_eq!(error.to_string(), "it is not UTF-8: line 2 has the byte 0xe9");
        assert_eq!(decode_json(bytes), ("a\r\ncaf\u{fffd}".into(), Some(error)));
        assert_eq!(decode_json(&bytes[..4]), ("a".into(), None));
        assert_eq!(decode_verbatim(&bytes[..4]), Ok("\u{feff}a"));
    }

    #[test]
    fn long_values_are_cut() {
        let shown = Quoted(&"é".repeat(500)).to_string();
        assert_eq!(shown, format!("\"{}\"... (1000 bytes)", "é".repeat(80)));
    }
}
