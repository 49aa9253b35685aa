//! The one road from evidence to a verdict.

use parity_schema::judged::{JudgedPair, ObservedRun};
use parity_schema::record::{ArmRecord, Record, Resolution};
use parity_schema::result::{Check, PairResult, Verdict};

use crate::case::Case;
use crate::coverage::{self, Claim};
use crate::findings::Findings;
use crate::skips::is_skipped;
use crate::{
    Comparison, Criterion, Divergence, Evidence, JudgeError, Noise, Standard, Subject, attached,
    checks, steps,
};

/// Judges a pair. `heading` is its result so far, as from [`PairResult::unjudged`], with whatever
/// describes the pair and its arms. What comes back is final.
///
/// Records that allow no verdict give [`Verdict::Error`], with the reason.
pub fn decide(evidence: &Evidence, heading: PairResult) -> JudgedPair {
    let mut result = JudgedPair::from(heading);
    result.expected = evidence.terms.expected();
    result.baseline_observed = evidence.baseline.map(observed).unwrap_or_default();
    result.candidate_observed = observed(evidence.candidate);
    if let Err(error) = weigh(evidence, &mut result) {
        result.verdict = Verdict::Error;
        result.passed = false;
        result.reason = Some(error.to_string());
        coverage::complete(&mut result);
    }
    result
}

fn observed(arm: &ArmRecord) -> ObservedRun {
    let mut run = arm.observed.run.clone().unwrap_or_default();
    run.ranks = arm.observed.ranks;
    run
}

fn weigh(evidence: &Evidence, result: &mut JudgedPair) -> Result<(), JudgeError> {
    attached::check_readable(evidence)?;
    let checked = match evidence.baseline {
        Some(baseline) => compare(baseline, evidence, result)?,
        None => hold_to_itself(evidence, result)?,
    };
    if let Some(divergence) = evidence.terms.divergence {
        result.reason = unmet_divergence(divergence, evidence, &checked, result);
        result.passed = result.reason.is_none();
    }
    // After the divergence, so that no expected failure excuses a golden.
    if let Some(goldens) = evidence.goldens {
        goldens.hold(evidence, result)?;
    }
    coverage::complete(result);
    if evidence.baseline.is_none() && result.passed && !coverage::has_run(result, Check::Golden) {
        let problem = "the pair has neither a baseline nor a golden";
        return Err(JudgeError::NothingToCompare(problem.into()));
    }
    coverage::check_required(&evidence.terms.require, result)
}

/// What the checks found, beyond what a result says.
pub(crate) struct Checked {
    /// How many of the findings say only that an arm stopped early.
    early_stops: usize,
}

fn compare(
    baseline: &ArmRecord,
    evidence: &Evidence,
    result: &mut JudgedPair,
) -> Result<Checked, JudgeError> {
    let direct = || Comparison::direct(&baseline.measured, &evidence.candidate.measured);
    let (standard, mut comparisons) = match (evidence.terms.criterion, evidence.noise) {
        (Criterion::Bitwise, _) => (Standard::Bitwise, direct()),
        (Criterion::Printed, _) => (Standard::Printed, direct()),
        (Criterion::Tolerance { atol, rtol }, _) => {
            (Standard::Tolerance { atol, rtol }, Vec::new())
        }
        (Criterion::Noise, Some(noise)) => {
            result.notes.extend_from_slice(noise.notes());
            (Standard::Noise(noise.band().clone()), noise.comparisons(&baseline.measured))
        }
        (Criterion::Noise, None) if attached::are_identical(baseline, evidence.candidate) => {
            (Standard::Bitwise, direct())
        }
        (Criterion::Noise, None) => {
            let problem = "the pair is held to noise, and none was measured";
            return Err(JudgeError::NothingToCompare(problem.into()));
        }
    };
    // The gradients of a skipped step have overflowed.
    comparisons.retain(|it| {
        let is_own_probe = baseline.measured.probes.get(&it.step) == Some(&it.baseline);
        let has_overflowed = is_skipped(evidence.candidate, it.step)
            || (is_own_probe && is_skipped(baseline, it.step));
        it.subject == Subject::Weights || !has_overflowed
    });
    let table = evidence.table();
    let parting = evidence.noise.and_then(Noise::parting);
    let shadow = evidence.noise.and_then(Noise::shadow);
    let followed = parting.and_then(|parting| parting.followed.clone());
    result.shadow = shadow.map(|shadow| shadow.curve.clone()).or(followed);
    let shadowing = shadow.map(|shadow| {
        let mut arm = baseline.clone();
        arm.measured.curve = shadow.curve.clone();
        arm.observed.microbatches = shadow.microbatches.clone();
        arm.measured.resolution = Resolution::default();
        // Its own probes belong to its own curve. The first holds its starting weights.
        arm.measured.probes.retain(|&step, _| step == 1);
        arm.measured.probes.values_mut().for_each(|probe| probe.gradients.clear());
        arm.repeat = None;
        arm
    });
    let case = Case {
        baseline: shadowing.as_ref().unwrap_or(baseline),
        candidate: evidence.candidate,
        standard: &standard,
        comparisons: &comparisons,
        table: table.as_ref(),
        training: evidence.setup.map(|setup| &setup.training),
        slack: evidence.terms.slack,
        asked_steps: evidence.terms.asked_steps,
        shadow,
        sites: evidence.noise.and_then(Noise::sites),
        norms: evidence.noise.and_then(Noise::norms),
        parting,
    };
    run_checks(&case, result)
}

/// The candidate's own curve stands in for a baseline, so that a loss which is not finite fails.
fn hold_to_itself(evidence: &Evidence, result: &mut JudgedPair) -> Result<Checked, JudgeError> {
    let curve = evidence.candidate.measured.curve.clone();
    let itself = ArmRecord::new(Record { curve, ..Record::default() });
    let checked = compare(&itself, evidence, result)?;
    // Equalling itself is no pass.
    for check in [
        Check::Inputs,
        Check::Gradients,
        Check::Routing,
        Check::Loss,
        Check::GradNorm,
        Check::Activations,
    ] {
        result.coverage.remove(&check);
        Claim::of(result, check, 0).not_run("the pair has no baseline but its golden");
    }
    Ok(checked)
}

/// Fills in the checks, findings, gaps and verdict of `result`. It passes unless it diverged.
pub(crate) fn run_checks(case: &Case, result: &mut JudgedPair) -> Result<Checked, JudgeError> {
    let mut findings = Findings::new(result, steps::run_length(case));
    checks::run(case, &mut findings)?;
    let verdict = if findings.has_failure() {
        Verdict::Diverged
    } else if findings.differs {
        Verdict::Close
    } else {
        Verdict::Bitwise
    };
    let checked = Checked { early_stops: findings.early_stops };
    findings.finish();
    result.verdict = verdict;
    result.passed = verdict != Verdict::Diverged;
    Ok(checked)
}

/// Why a pair that should have diverged does not pass, if it does not.
fn unmet_divergence(
    divergence: Divergence,
    evidence: &Evidence,
    checked: &Checked,
    result: &PairResult,
) -> Option<String> {
    let mut baseline_losses = evidence.baseline.iter().flat_map(|arm| &arm.measured.curve.loss);
    if baseline_losses.any(|loss| !loss.is_finite()) {
        return Some("the baseline's loss is not finite, so its divergence shows nothing".into());
    }
    if result.verdict != Verdict::Diverged {
        return Some("a divergence was expected, and no check found one".into());
    }
    if result.findings.len() == checked.early_stops {
        return Some("a divergence was expected, and an arm only stopped early".into());
    }
    let check = divergence.check?;
    let has_failed = result.findings.iter().any(|finding| finding.check == check);
    (!has_failed)
        .then(|| format!("a divergence in `{check}` was expected, and only other checks failed"))
}
