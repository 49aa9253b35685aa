//! Two trainers that both stop early agree, and have not shown what was asked. One that stops
//! before the other is a finding of the loss check.

use parity_schema::record::Curve;

use crate::{AskedSteps, Evidence, JudgeError};

/// Fails if the records are too short to judge. Returns a note if they are short, and may be.
pub(crate) fn check(evidence: &Evidence) -> Result<Option<String>, JudgeError> {
    let Some(AskedSteps { steps, was_told }) = evidence.terms.asked_steps else { return Ok(None) };
    let mut arms = evidence.baseline.into_iter().chain([evidence.candidate]);
    if arms.any(|arm| reach(&arm.measured.curve) >= steps as i64) {
        return Ok(None);
    }
    let last = evidence.candidate.measured.curve.steps.last().unwrap_or(&0);
    let problem = format!("{steps} steps were asked for, and the records end at step {last}");
    if was_told {
        return Err(JudgeError::NothingToCompare(problem));
    }
    Ok(Some(format!("{problem}; pass {{steps}} to the trainer")))
}

/// The most steps that a run can have had. A log may count from 0, and leave out the steps between
/// its lines.
fn reach(curve: &Curve) -> i64 {
    match curve.steps[..] {
        [.., before, last] => 2 * last - before - i64::from(curve.steps[0] > 0),
        [only] => (2 * only - 1).max(1),
        [] => 0,
    }
}
