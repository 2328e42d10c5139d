//! The commands in a page of the manual, and the output that it shows for them.

use anyhow::{Context, Result, bail, ensure};

/// How far a figure marked with `~` may be from the one shown, as a part of it.
const TOLERANCE: f64 = 0.4;

/// A fenced block of Markdown.
#[derive(Debug)]
pub struct Block<'a> {
    pub language: &'a str,
    pub text: &'a str,
}

pub fn blocks(page: &str) -> Result<Vec<Block<'_>>> {
    let parts: Vec<_> = page.split("```").collect();
    ensure!(parts.len() % 2 == 1, "a block does not end");
    let mut blocks = Vec::new();
    for part in parts.iter().skip(1).step_by(2) {
        let (language, text) = part.split_once('\n').context("a block has no lines")?;
        blocks.push(Block { language, text });
    }
    Ok(blocks)
}

#[derive(Debug, PartialEq, Eq)]
pub struct Step {
    pub command: String,
    pub shown: Vec<String>,
}

/// Reads a `console` block. A command starts with `$ `, and goes on after a final `\`.
pub fn steps(text: &str) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    for line in text.replace("\\\n", "").lines() {
        if let Some(command) = line.strip_prefix("$ ") {
            steps.push(Step { command: command.to_owned(), shown: Vec::new() });
        } else {
            let step = steps.last_mut().with_context(|| format!("{line:?} follows no command"))?;
            step.shown.push(line.to_owned());
        }
    }
    Ok(steps)
}

impl Step {
    /// `printed` must have the lines that are shown, in their order. It may have others too.
    pub fn compare(&self, printed: &str) -> Result<()> {
        let mut lines = printed.lines();
        for shown in &self.shown {
            if !lines.any(|line| line_matches(shown, line)) {
                bail!("no line is like\n{shown}\nin\n{printed}");
            }
        }
        Ok(())
    }
}

/// Word by word. A last word `…` stands for the rest of the line.
fn line_matches(shown: &str, printed: &str) -> bool {
    let shown: Vec<_> = shown.split_whitespace().collect();
    let mut printed: Vec<_> = printed.split_whitespace().collect();
    if shown.last() == Some(&"…") {
        printed.truncate(shown.len());
    }
    shown.len() == printed.len() && shown.iter().zip(printed).all(|(a, b)| word_matches(a, b))
}

fn word_matches(shown: &str, printed: &str) -> bool {
    if let Some((start, end)) = shown.split_once('…') {
        return printed.strip_prefix(start).is_some_and(|rest| rest.ends_with(end));
    }
    if let Some(about) = shown.strip_prefix('~') {
        let (Some(about), Some(found)) = (figure(about), figure(printed)) else { return false };
        return (found - about).abs() <= TOLERANCE * about;
    }
    shown == printed
}

/// Such as `9.98M` or `9983211.4`.
fn figure(word: &str) -> Option<f64> {
    for (suffix, factor) in [('k', 1e3), ('M', 1e6), ('G', 1e9)] {
        if let Some(number) = word.strip_suffix(suffix) {
            return Some(number.parse::<f64>().ok()? * factor);
        }
    }
    word.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_are_read_with_their_output() {
        let page = "Text.\n```sh\nmake\n```\n$ prose\n```console\n$ a \\\n b\none\n$ c\n```\n";
        let blocks = blocks(page).unwrap();
        assert_eq!(blocks.iter().map(|it| it.language).collect::<Vec<_>>(), ["sh", "console"]);
        let first = Step { command: "a  b".into(), shown: vec!["one".into()] };
        let second = Step { command: "c".into(), shown: Vec::new() };
        assert_eq!(steps(blocks[1].text).unwrap(), [first, second]);
        assert!(steps("output\n$ a\n").is_err());
        assert!(super::blocks("```console\n$ a\n").is_err());
    }

    #[test]
    fn further_lines_pass_and_missing_or_swapped_ones_do_not() {
        let step = &steps("$ a\none\ntwo\n").unwrap()[0];
        assert!(step.compare("first\none\nnew\n  two\nlast").is_ok());
        for printed in ["", "one", "two\none", "one\ntwo more"] {
            assert!(step.compare(printed).is_err(), "{printed:?}");
        }
    }

    #[test]
    fn only_what_is_marked_may_vary() {
        for (shown, printed, matches) in [
            ("web-… ~10.0M 10M", "web-x7   9.61M 10M", true),
            ("~1.00M", "950k", true),
            ("~10000000", "9983211.4", true),
            ("Agent: …", "Agent: ready, version 1", true),
            ("Agent: …", "Agent:", false),
            ("… up", "lab1 is up", false),
            ("web-…", "client", false),
            ("@[…]", "@[1", false),
            ("10M", "11M", false),
            ("~10.0M", "0", false),
            ("~10.0M", "15.0M", false),
            ("~10.0M", "10.0G", false),
            ("~10.0M", "-", false),
        ] {
            assert_eq!(line_matches(shown, printed), matches, "{shown:?} and {printed:?}");
        }
    }
}
