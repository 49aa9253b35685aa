//! The steps that fp16's loss scaler skips. A gradient near the end of fp16's range may overflow in
//! one honest arm and not in another, and from then on their curves are of different runs.

use parity_schema::arm::Precision;
use parity_schema::record::ArmRecord;

use crate::attached;
use crate::case::Side;

/// The first step that only one arm of a pair skipped.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LoneSkip {
    pub(crate) step: i64,
    /// The arm that skipped it.
    pub(crate) side: Side,
}

/// The steps at which an arm's loss scaler made no update.
pub fn skipped_steps(arm: &ArmRecord) -> Vec<i64> {
    arm.measured.curve.steps.iter().copied().filter(|&step| is_skipped(arm, step)).collect()
}

/// A log shows such a step as a finite loss beside a norm that is not. An attached arm gives no norm.
pub(crate) fn is_skipped(arm: &ArmRecord, step: i64) -> bool {
    let is_fp16 = arm.declared.is_some_and(|it| it.strategy.precision == Precision::Fp16);
    match arm.measured.curve.at(step) {
        Some((loss, Some(norm))) => is_fp16 && loss.is_finite() && !norm.is_finite(),
        Some((_, None)) => attached::recorded(arm, step).is_some_and(|it| it.has_scaler),
        None => false,
    }
}

impl LoneSkip {
    pub(crate) fn first(baseline: &ArmRecord, candidate: &ArmRecord) -> Option<Self> {
        let has_norm = |arm: &ArmRecord, step| {
            arm.measured.curve.at(step).and_then(|(_, norm)| norm).is_some_and(f64::is_finite)
        };
        let at = |&step: &i64| match [is_skipped(baseline, step), is_skipped(candidate, step)] {
            [true, false] if has_norm(candidate, step) => Some(Self { step, side: Side::Baseline }),
            [false, true] if has_norm(baseline, step) => Some(Self { step, side: Side::Candidate }),
            _ => None,
        };
        candidate.measured.curve.steps.iter().find_map(at)
    }
}
