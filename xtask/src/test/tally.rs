//! The outcomes of all stages, added up.

use std::collections::{BTreeMap, BTreeSet};

use super::missing::MissingTools;

#[derive(Debug, Default)]
pub struct Tally {
    passed: usize,
    skipped: usize,
    failures: Vec<String>,
    seen: BTreeSet<String>,
    ran: BTreeSet<String>,
    may_skip: BTreeSet<String>,
    missing_tools: MissingTools,
    /// How often each stage started again.
    restarts: BTreeMap<String, usize>,
}

impl Tally {
    /// Takes a line of libtest's output.
    pub fn unit_test(&mut self, line: &str) {
        match line.strip_prefix("test ").and_then(|rest| rest.rsplit_once(" ... ")) {
            Some((_, "ok")) => self.passed += 1,
            Some((name, "FAILED")) => self.fail(format!("{name} (unit)")),
            Some((_, outcome)) if outcome.starts_with("ignored") => self.skipped += 1,
            _ => {}
        }
    }

    /// Takes a line of the harness's report: `OUTCOME SECONDS NAME`.
    pub fn case(&mut self, stage: &str, line: &str) {
        let name = line.rsplit(' ').next().unwrap_or_default().to_owned();
        let outcome = line.split(' ').next().unwrap_or_default();
        self.seen.insert(name.clone());
        if let Some(tool) = outcome.strip_prefix("needs:") {
            return self.skip_for_lack_of(tool, &name);
        }
        match outcome {
            "skipped" => return self.skipped += 1,
            "passed" => self.passed += 1,
            _ => self.fail(format!("{name} ({stage})")),
        }
        self.ran.insert(name);
    }

    /// Counts a case or a lint that cannot run without `tool`.
    pub fn skip_for_lack_of(&mut self, tool: &str, name: &str) {
        self.skipped += 1;
        self.allow_skipping(&[name]);
        self.missing_tools.add(tool, name);
    }

    pub fn missing_tools(&self) -> &MissingTools {
        &self.missing_tools
    }

    pub fn fail_missing_tools(&mut self) {
        for tool in self.missing_tools.tools() {
            self.failures.push(format!("{tool} is missing, which CI=true does not allow"));
        }
    }

    pub fn fail(&mut self, what: String) {
        self.failures.push(what);
    }

    pub fn failures(&self) -> &[String] {
        &self.failures
    }

    /// Counts a restart of the stage's virtual machine.
    pub fn restart(&mut self, stage: &str) {
        *self.restarts.entry(stage.to_owned()).or_default() += 1;
    }

    /// A line for the summary, if there were any.
    pub fn restarts(&self) -> Option<String> {
        if self.restarts.is_empty() {
            return None;
        }
        let counts: Vec<_> =
            self.restarts.iter().map(|(stage, count)| format!("{count} of {stage}")).collect();
        Some(format!("RESTARTS after an int3 oops in the guest: {}", counts.join(", ")))
    }

    /// It is no failure if these cases run on no kernel.
    pub fn allow_skipping(&mut self, cases: &[&str]) {
        self.may_skip.extend(cases.iter().map(|name| (*name).to_owned()));
    }

    pub fn fail_cases_that_never_ran(&mut self) {
        let never = self.seen.difference(&self.ran).filter(|name| !self.may_skip.contains(*name));
        self.failures.extend(never.map(|name| format!("{name} ran on no kernel")));
    }

    pub fn is_empty(&self) -> bool {
        self.passed + self.skipped + self.failures.len() == 0
    }

    pub fn summary(&self) -> String {
        format!("{} passed, {} failed, {} skipped", self.passed, self.failures.len(), self.skipped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_case_that_every_kernel_skips_fails() {
        let mut tally = Tally::default();
        for line in ["test a ... ok", "test b ... FAILED", "test result: ok. 1 passed"] {
            tally.unit_test(line);
        }
        for line in ["skipped 0.1 x::fq", "skipped 0.0 x::never", "passed 2.0 x::fq"] {
            tally.case("host", line);
        }
        tally.fail_cases_that_never_ran();
        assert_eq!(tally.failures(), ["b (unit)", "x::never ran on no kernel"]);
        assert_eq!(tally.summary(), "2 passed, 2 failed, 2 skipped");
    }

    #[test]
    fn allowing_a_skip_excuses_no_failure_and_no_other_case() {
        let mut tally = Tally::default();
        tally.allow_skipping(&["x::old", "x::broken"]);
        for line in ["skipped 0.0 x::old", "skipped 0.0 x::never", "failed 1.0 x::broken"] {
            tally.case("host", line);
        }
        tally.fail_cases_that_never_ran();
        assert_eq!(tally.failures(), ["x::broken (host)", "x::never ran on no kernel"]);
    }

    #[test]
    fn a_missing_tool_fails_only_in_ci() {
        let mut tally = Tally::default();
        tally.case("host", "needs:cnitool 0.0 x::client");
        tally.case("6.1", "skipped 0.0 x::client");
        tally.skip_for_lack_of("cargo-deny", "a lint");
        tally.fail_cases_that_never_ran();
        assert_eq!(tally.summary(), "0 passed, 0 failed, 3 skipped");
        assert!(tally.missing_tools().lines().contains(&"    x::client".to_owned()));

        tally.fail_missing_tools();
        assert_eq!(tally.summary(), "0 passed, 2 failed, 3 skipped");
        assert!(tally.failures()[1].starts_with("cnitool is missing"));
    }

    #[test]
    fn a_kernel_that_lacks_a_feature_lacks_no_tool() {
        let mut tally = Tally::default();
        tally.case("host", "skipped 0.0 x::fq");
        tally.fail_missing_tools();
        assert_eq!(tally.summary(), "0 passed, 0 failed, 1 skipped");
        assert!(tally.missing_tools().lines().is_empty());
    }

    #[test]
    fn restarts_are_counted_for_each_stage() {
        let mut tally = Tally::default();
        assert_eq!(tally.restarts(), None);
        for stage in ["6.12", "6.1", "6.12"] {
            tally.restart(stage);
        }
        assert!(tally.restarts().unwrap().ends_with(": 1 of 6.1, 2 of 6.12"));
    }
}
