//! The outcomes of all stages, added up.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Debug, Default)]
pub struct Tally {
    passed: usize,
    skipped: usize,
    failures: Vec<String>,
    seen: BTreeSet<String>,
    ran: BTreeSet<String>,
    may_skip: BTreeSet<String>,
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
        self.seen.insert(name.clone());
        match line.split(' ').next() {
            Some("skipped") => return self.skipped += 1,
            Some("passed") => self.passed += 1,
            _ => self.fail(format!("{name} ({stage})")),
        }
        self.ran.insert(name);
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
    fn restarts_are_counted_for_each_stage() {
        let mut tally = Tally::default();
        assert_eq!(tally.restarts(), None);
        for stage in ["6.12", "6.1", "6.12"] {
            tally.restart(stage);
        }
        assert!(tally.restarts().unwrap().ends_with(": 1 of 6.1, 2 of 6.12"));
    }
}
