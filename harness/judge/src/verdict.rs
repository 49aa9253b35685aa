//! The one road from evidence to a verdict.

use parity_schema::record::{ArmRecord, Record};
use parity_schema::result::{Check, PairResult, Status, Verdict};

use crate::case::Case;
use crate::findings::{Findings, has_run};
use crate::{Comparison, Criterion, Divergence, Evidence, JudgeError, Standard, checks, length};

/// Judges a pair. `heading` is its result so far, as from [`PairResult::unjudged`], with whatever
/// describes the pair and its arms. What comes back is final.
///
/// Records that allow no verdict give [`Verdict::Error`], with the reason.
pub fn decide(evidence: &Evidence, heading: PairResult) -> PairResult {
    let mut result = PairResult { expected: evidence.terms.expected(), ..heading };
    if let Err(error) = weigh(evidence, &mut result) {
        result.verdict = Verdict::Error;
        result.passed = false;
        result.reason = Some(error.to_string());
    }
    result
}

fn weigh(evidence: &Evidence, result: &mut PairResult) -> Result<(), JudgeError> {
    result.notes.extend(length::check(evidence)?);
    match evidence.baseline {
        Some(baseline) => compare(baseline, evidence, result)?,
        None => hold_to_itself(evidence, result)?,
    }
    if let Some(divergence) = evidence.terms.divergence {
        result.reason = unmet_divergence(divergence, evidence, result);
        result.passed = result.reason.is_none();
    }
    // After the divergence, so that no expected failure excuses a golden.
    if let Some(goldens) = evidence.goldens {
        goldens.hold(evidence, result)?;
    }
    check_required(&evidence.terms.require, result)
}

fn compare(
    baseline: &ArmRecord,
    evidence: &Evidence,
    result: &mut PairResult,
) -> Result<(), JudgeError> {
    let direct = || Comparison::direct(&baseline.measured, &evidence.candidate.measured);
    let (standard, comparisons) = match (evidence.terms.criterion, evidence.noise) {
        (Criterion::Bitwise, _) => (Standard::Bitwise, direct()),
        (Criterion::Printed, _) => (Standard::Printed, direct()),
        (Criterion::Tolerance { atol, rtol }, _) => {
            (Standard::Tolerance { atol, rtol }, Vec::new())
        }
        (Criterion::Noise, Some(noise)) => {
            result.notes.extend_from_slice(noise.notes());
            (Standard::Noise(noise.band().clone()), noise.comparisons(&baseline.measured))
        }
        (Criterion::Noise, None) => {
            let problem = "the pair is held to noise, and none was measured";
            return Err(JudgeError::NothingToCompare(problem.into()));
        }
    };
    let table = evidence.table();
    let case = Case {
        baseline,
        candidate: evidence.candidate,
        standard: &standard,
        comparisons: &comparisons,
        table: table.as_ref(),
        training: evidence.setup.map(|setup| &setup.training),
        slack: evidence.terms.slack,
    };
    run_checks(&case, result)
}

/// The candidate's own curve stands in for a baseline, so that a loss which is not finite fails.
fn hold_to_itself(evidence: &Evidence, result: &mut PairResult) -> Result<(), JudgeError> {
    let curve = evidence.candidate.measured.curve.clone();
    compare(&ArmRecord::new(Record { curve, ..Record::default() }), evidence, result)?;
    // Equalling itself is no pass.
    for check in [Check::Inputs, Check::Loss, Check::GradNorm] {
        if result.checks.get(&check) == Some(&Status::Passed) {
            result.checks.insert(check, Status::NotRun);
        }
    }
    Ok(())
}

/// Fills in the checks, findings, gaps and verdict of `result`. It passes unless it diverged.
pub(crate) fn run_checks(case: &Case, result: &mut PairResult) -> Result<(), JudgeError> {
    let mut findings = Findings::new(result);
    checks::run(case, &mut findings)?;
    let verdict = if findings.has_failure() {
        Verdict::Diverged
    } else if findings.differs {
        Verdict::Close
    } else {
        Verdict::Bitwise
    };
    result.findings = findings.into_sorted();
    result.verdict = verdict;
    result.passed = verdict != Verdict::Diverged;
    Ok(())
}

/// Why a pair that should have diverged does not pass, if it does not.
fn unmet_divergence(
    divergence: Divergence,
    evidence: &Evidence,
    result: &PairResult,
) -> Option<String> {
    let mut baseline_losses = evidence.baseline.iter().flat_map(|arm| &arm.measured.curve.loss);
    if baseline_losses.any(|loss| !loss.is_finite()) {
        return Some("the baseline's loss is not finite, so its divergence shows nothing".into());
    }
    if result.verdict != Verdict::Diverged {
        return Some("a divergence was expected, and no check found one".into());
    }
    let check = divergence.check?;
    let has_failed = result.findings.iter().any(|finding| finding.check == check);
    (!has_failed)
        .then(|| format!("a divergence in `{check}` was expected, and only other checks failed"))
}

fn check_required(required: &[Check], result: &PairResult) -> Result<(), JudgeError> {
    match required.iter().find(|&&check| !has_run(result, check)) {
        Some(check) => Err(JudgeError::NothingToCompare(format!(
            "the pair requires the check `{check}`, and its records or its `expect` do not allow it"
        ))),
        None => Ok(()),
    }
}
