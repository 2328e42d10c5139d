//! Showing text that a user wrote.

use std::fmt::{self, Write};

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped() {
        let shown = Printable("a\x1b[2J\n\u{202e}\"é\"").to_string();
        assert_eq!(shown, r#"a\u{1b}[2J\n\u{202e}"é""#);
    }

    #[test]
    fn long_values_are_cut() {
        let shown = Quoted(&"é".repeat(500)).to_string();
        assert_eq!(shown, format!("\"{}\"... (1000 bytes)", "é".repeat(80)));
    }
}
