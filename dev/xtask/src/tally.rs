//! Adds up the closing lines of all test programs.

use std::fmt;

#[derive(Default)]
pub struct Tally {
    passed: usize,
    pub failed: usize,
    skipped: usize,
    /// Tests that only `--all` runs. libtest counts them as ignored.
    slow: usize,
    /// Tests that have said that they cannot run. libtest counts them as passed.
    unrun: usize,
    /// Skips for want of `../shared`. It is no part of the repository, so CI may lack it.
    without_shared: usize,
}

impl Tally {
    /// Takes the counts from `line`, if it closes a run of libtest or of the scenarios.
    pub fn add(&mut self, line: &str) {
        self.unrun += usize::from(line.starts_with("skipped: "));
        self.without_shared +=
            usize::from(line.starts_with("skipped: ") && line.contains("there is no ../shared/"));
        let libtest = line.strip_prefix("test result: ").and_then(|rest| rest.split_once(". "));
        let mut parts = libtest.map_or(line, |(_, counts)| counts).split([',', ';']);
        let mut count = |wanted: &str| {
            let (number, word) = parts.next()?.trim_start().split_once(' ')?;
            number.parse::<usize>().ok().filter(|_| word == wanted)
        };
        let (Some(passed), Some(failed)) = (count("passed"), count("failed")) else { return };
        self.failed += failed;
        if libtest.is_some() {
            let unrun = std::mem::take(&mut self.unrun);
            self.passed += passed.saturating_sub(unrun);
            self.skipped += unrun;
            self.slow += count("ignored").unwrap_or_default();
        } else {
            self.passed += passed;
            self.skipped += count("skipped").unwrap_or_default();
            self.slow += count("left to --all").unwrap_or_default();
        }
    }

    pub fn judge(&self, in_ci: bool) -> Result<(), &'static str> {
        match *self {
            Self { failed: 1.., .. } => Err("some tests failed"),
            Self { skipped, without_shared, .. } if in_ci && skipped > without_shared => {
                Err("in CI, a skip is a failure")
            }
            Self { passed: 0, skipped: 0, .. } => Err("no test has such a name"),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { passed, failed, skipped, slow, .. } = self;
        write!(f, "{passed} passed, {failed} failed, {skipped} skipped, {slow} left to --all")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tally(lines: &[&str]) -> Tally {
        let mut tally = Tally::default();
        lines.iter().for_each(|line| tally.add(line));
        tally
    }

    #[test]
    fn closing_lines_are_added_up_and_other_lines_are_not() {
        let tally = tally(&[
            "test result: FAILED. 5 passed; 1 failed; 2 ignored; 0 measured; 9 filtered out",
            "[3/4] pods::ten_passed ... ok (2.3 s)",
            "7 pods, 3 failed, 1 skipped",
            "40 passed, 0 failed, 3 skipped, 10 left to --all",
        ]);
        assert_eq!(tally.to_string(), "45 passed, 1 failed, 3 skipped, 12 left to --all");
        assert!(tally.judge(false).is_err());
    }

    #[test]
    fn a_missing_shared_folder_is_a_skip_that_ci_accepts() {
        let tally = tally(&[
            "skipped: files: there is no ../shared/compat",
            "test result: ok. 3 passed; 0 failed; 0 ignored",
        ]);
        assert_eq!((tally.skipped, tally.judge(true)), (1, Ok(())));
    }

    #[test]
    fn a_test_that_says_it_cannot_run_counts_as_skipped() {
        let tally =
            tally(&["skipped: mps: needs root", "test result: ok. 3 passed; 0 failed; 0 ignored"]);
        assert_eq!(tally.to_string(), "2 passed, 0 failed, 1 skipped, 0 left to --all");
    }

    #[test]
    fn a_slow_test_is_no_skip() {
        let quick = tally(&[
            "test result: ok. 3 passed; 0 failed; 1 ignored",
            "4 passed, 0 failed, 0 skipped, 9 left to --all",
        ]);
        assert_eq!(quick.judge(true), Ok(()));
    }

    #[test]
    fn a_skip_fails_only_in_ci_and_running_nothing_always_does() {
        let skipping = tally(&["4 passed, 0 failed, 1 skipped"]);
        assert!(skipping.judge(false).is_ok() && skipping.judge(true).is_err());
        assert!(tally(&["0 passed, 0 failed, 0 skipped"]).judge(false).is_err());
    }
}
