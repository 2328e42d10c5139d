//! What a run has left out because the machine lacks a tool.

use std::collections::{BTreeMap, BTreeSet};

use crate::setup::conda;

/// The tools that come from conda-forge, as the rig and the lints name them.
const FROM_CONDA: [&str; 5] = ["cargo-deny", "cnitool", "helm", "Kubernetes", "rust-src"];

#[derive(Debug, Default)]
pub struct MissingTools {
    /// The cases and lints that each tool would have let run.
    skipped: BTreeMap<String, BTreeSet<String>>,
}

impl MissingTools {
    pub fn add(&mut self, tool: &str, skipped: &str) {
        self.skipped.entry(tool.to_owned()).or_default().insert(skipped.to_owned());
    }

    pub fn tools(&self) -> impl Iterator<Item = &String> {
        self.skipped.keys()
    }

    /// Lines for the summary: each tool, what needs it, and how to get it.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (tool, skipped) in &self.skipped {
            lines.push(format!("SKIPPED for lack of {tool}:"));
            for name in skipped {
                lines.push(format!("    {name}"));
            }
            lines.push(format!("  {}", remedy(tool)));
        }
        lines
    }
}

fn remedy(tool: &str) -> String {
    if FROM_CONDA.contains(&tool) {
        format!("It comes from conda-forge. {}.", conda::HOW_TO_GET_A_CLIENT)
    } else {
        "Run `cargo xtask setup`, or see \"Tools\" in docs/development.md.".to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tool_is_listed_with_its_cases_and_its_own_remedy() {
        let mut missing = MissingTools::default();
        for (tool, case) in [("cnitool", "x::a"), ("podman", "x::b"), ("cnitool", "x::a")] {
            missing.add(tool, case);
        }
        let lines = missing.lines();
        assert_eq!(lines[..2], ["SKIPPED for lack of cnitool:", "    x::a"]);
        assert!(lines[2].contains("micromamba"), "{lines:?}");
        assert_eq!(lines[3..5], ["SKIPPED for lack of podman:", "    x::b"]);
        assert!(lines[5].contains("cargo xtask setup"), "{lines:?}");
    }
}
