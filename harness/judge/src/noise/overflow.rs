//! Whether rounding explains a step that only one arm skipped.

use parity_schema::arm::Precision;
use parity_schema::record::ArmRecord;

use super::{NoiseError, Reference};
use crate::case::Side;
use crate::skips::LoneSkip;

/// One rank's or one microbatch's part of a gradient may be this many times the whole, where the
/// parts cancel.
const MOST_PARTIAL: f64 = 4.0;
/// No rounding shrinks a gradient by this factor.
const LEAST_MARGIN: f64 = 0.5;

/// A lone skip, with what is known of the loss scale.
#[derive(Clone, Copy)]
pub(super) struct Overflow {
    pub(super) skip: LoneSkip,
    scale: f64,
    /// Whether the arm that made its update was in fp16 too.
    are_both_scaled: bool,
}

impl Overflow {
    /// Until that step, two arms in fp16 have had the same scale.
    pub(super) fn between(baseline: &ArmRecord, candidate: &ArmRecord) -> Option<Self> {
        let skip = LoneSkip::first(baseline, candidate)?;
        let arms = [candidate, baseline];
        let scaled = arms.iter().find_map(|arm| arm.observed.scaled_steps.get(&skip.step))?;
        let is_fp16 = |arm: &&ArmRecord| {
            arm.declared.is_some_and(|it| it.strategy.precision == Precision::Fp16)
        };
        Some(Self { skip, scale: scaled.scale, are_both_scaled: arms.iter().all(is_fp16) })
    }

    /// Whether the reference's gradients are near enough to fp16's limit for both arms to be right.
    pub(super) fn is_honest(&self, reference: &dyn Reference) -> Result<bool, NoiseError> {
        let overflows = |factor: f64| {
            reference.overflows(self.skip.step, factor * self.scale).map_err(NoiseError::Rerun)
        };
        Ok(overflows(MOST_PARTIAL)? == Some(true)
            && (!self.are_both_scaled || overflows(LEAST_MARGIN)? == Some(false)))
    }

    pub(super) fn note(&self) -> String {
        let LoneSkip { step, side } = self.skip;
        let other = if side == Side::Baseline { Side::Candidate } else { Side::Baseline };
        format!(
            "the {side} skipped step {step} and the {other} did not, as the gradients' size at a \
             loss scale of {} explains; their curves are not compared after it, and a lower \
             `initial_loss_scale` would keep them together",
            self.scale
        )
    }
}
