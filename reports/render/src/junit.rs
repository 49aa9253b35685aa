//! `junit.xml`: a suite for each scenario and a case for each pair.

use std::time::Duration;

use parity_schema::judged::{JudgedPair, JudgedRun};
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use crate::RenderError;
use crate::outcome::{FIGURE_HEADINGS, Outcome, by_scenario, describe, figures, problems, remarks};
use crate::text::{printable, printable_lines};

const FINDINGS_SHOWN: usize = 50;

pub(crate) fn junit_xml(result: &JudgedRun) -> Result<String, RenderError> {
    let mut report = Report::new("parity");
    report.set_time(duration(result.seconds));
    for (scenario, pairs) in by_scenario(result) {
        let mut suite = TestSuite::new(printable(scenario));
        suite.set_time(duration(pairs.iter().map(|pair| pair.seconds).sum()));
        suite.add_test_cases(pairs.into_iter().map(test_case));
        report.add_test_suite(suite);
    }
    if !result.complete {
        report.add_test_suite(incomplete_run());
    }
    report.to_string().map_err(|cause| RenderError::encoding("JUnit XML", cause))
}

fn test_case(pair: &JudgedPair) -> TestCase {
    let mut status = match Outcome::of(pair) {
        Outcome::Pass => TestCaseStatus::success(),
        Outcome::Fail => TestCaseStatus::non_success(NonSuccessKind::Failure),
        Outcome::Error => TestCaseStatus::non_success(NonSuccessKind::Error),
        Outcome::Skip => TestCaseStatus::skipped(),
    };
    let message = pair.reason.clone().or_else(|| pair.findings.first().map(describe));
    let message =
        message.unwrap_or_else(|| format!("expected {}, got {}", pair.expected, pair.verdict));
    // A success ignores all three.
    status.set_type(pair.verdict.name());
    status.set_message(printable(message.lines().next().unwrap_or_default()));
    status.set_description(printable_lines(&problems(pair, FINDINGS_SHOWN).join("\n")));

    let named_figures = FIGURE_HEADINGS.iter().zip(figures(pair));
    let mut output: Vec<String> =
        named_figures.map(|(heading, value)| format!("{heading}: {value}")).collect();
    output.extend(remarks(pair));
    if !pair.rerun.is_empty() {
        output.push(format!("rerun: {}", pair.rerun));
    }

    let mut case = TestCase::new(printable(&pair.name), status);
    case.set_classname(printable(&pair.scenario));
    case.set_time(duration(pair.seconds));
    case.set_system_out(printable_lines(&output.join("\n")));
    case
}

/// Without this, the finished pairs of an interrupted run would read as a green suite.
fn incomplete_run() -> TestSuite {
    let mut status = TestCaseStatus::non_success(NonSuccessKind::Error);
    status.set_type("incomplete");
    status.set_message("the run is incomplete: it stopped before every pair was judged");
    let mut case = TestCase::new("the run finished", status);
    case.set_classname("parity");
    let mut suite = TestSuite::new("parity");
    suite.add_test_case(case);
    suite
}

fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default()
}
