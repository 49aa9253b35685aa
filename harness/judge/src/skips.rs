//! The steps that fp16's loss scaler skips. A gradient near the end of fp16's range may overflow in
//! one honest arm and not in another, and from then on their curves are of different runs.

use parity_schema::arm::Precision;
use parity_schema::record::ArmRecord;

use crate::case::Side;

/// The first step that only one arm of a pair skipped.
#[derive(Clone, Copy)]
pub(crate) struct LoneSkip {
    pub(crate) step: i64,
    /// The arm that skipped it.
    pub(crate) side: Side,
}

/// A trainer's log shows such a step as a finite loss beside a norm that is not.
pub(crate) fn is_skipped(arm: &ArmRecord, step: i64) -> bool {
    let is_fp16 = arm.declared.is_some_and(|it| it.strategy.precision == Precision::Fp16);
    let Some((loss, Some(norm))) = arm.measured.curve.at(step) else { return false };
    is_fp16 && loss.is_finite() && !norm.is_finite()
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
