//! Printing a result, as text or as JSON.

use std::{
    env,
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Context, Result};
use serde::Serialize;
use weir_api::text::Printable;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

pub struct Output(pub Format);

/// Whether anyone still reads the output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    Present,
    Gone,
}

impl Output {
    /// Prints `value` as JSON, or else the lines that `text` gives. Each line is
    /// escaped here, so a command can put users' text in it as it is.
    pub fn show(&self, value: &impl Serialize, text: impl FnOnce() -> Vec<String>) -> Result<()> {
        let page = match self.0 {
            Format::Json => serde_json::to_string_pretty(value)? + "\n",
            Format::Text => page(&text()),
        };
        write(&page).map(drop)
    }

    /// A remark for people, kept out of what a script reads.
    pub fn note(&self, remark: &str) {
        // There is nowhere left to report a failure.
        let _ = writeln!(io::stderr(), "{}", Printable(remark));
    }

    pub fn fail(&self, program: &str, error: &anyhow::Error) -> ExitCode {
        let message = format!("{error:#}");
        self.note(&format!("{program}: {message}"));
        // The error may be that the output cannot be written.
        let _ = self.show(&serde_json::json!({ "error": message }), Vec::new);
        ExitCode::FAILURE
    }
}

/// `COLUMNS`, or else the terminal's width. A pipe has none, so that a script gets whole names.
pub fn width() -> Option<usize> {
    let columns = env::var("COLUMNS").ok().and_then(|text| text.parse().ok()).filter(|it| *it > 0);
    columns.or(terminal_size::terminal_size_of(io::stdout()).map(|(width, _)| width.0.into()))
}

/// Breaks a line that is wider than the terminal, and indents the rest of it.
pub fn wrapped(line: &str, indent: usize) -> Vec<String> {
    let (line, indent) = (Printable(line).to_string(), " ".repeat(indent));
    let Some(width) = width() else { return vec![line] };
    let options = textwrap::Options::new(width).subsequent_indent(&indent);
    textwrap::wrap(&line, options).into_iter().map(String::from).collect()
}

pub fn page(lines: &[String]) -> String {
    lines.iter().map(|line| format!("{}\n", Printable(line))).collect()
}

/// A closed pipe, as after `| head`, is no error and changes no exit code.
pub fn write(page: &str) -> Result<Reader> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(page.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Reader::Gone),
        other => other.map(|()| Reader::Present).context("cannot write the output"),
    }
}
