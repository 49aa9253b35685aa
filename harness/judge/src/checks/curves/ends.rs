//! Neither arm stops before the other.

use parity_schema::words::counted;

use super::gap_shape;
use crate::case::Case;
use crate::findings::{Findings, Symptom};
use crate::steps::sides;

/// An arm ended early if it would have logged again before the other's last step.
pub(super) fn check(case: &Case, common: usize, findings: &mut Findings) {
    for (side, own, other) in sides(case).into_iter().rev() {
        let last = own.last();
        let end = other.last();
        let next = own.next_due();
        if next + case.slack <= end {
            let message = format!(
                "the {side} stops at step {last}, and the other arm goes on to {end}; to compare \
                 only that far, ask for `--steps {last}`{}",
                gap_shape::shift_advice(case).unwrap_or_default()
            );
            findings.fail(Symptom::Loss, Some(next), None, message);
            findings.early_stops += 1;
        } else if own.steps.len() > common {
            let both = counted(common, "step");
            let alone = counted(own.steps.len() - common, "step");
            findings.note(format!("compared {both}; the {side} alone has {alone} more"));
        }
    }
}
