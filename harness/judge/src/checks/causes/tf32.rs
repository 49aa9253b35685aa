//! Matrix products that round their fp32 inputs to TF32, as a GPU may do unasked.

use parity_schema::record::ArmRecord;
use parity_schema::result::Check;

use crate::case::Case;
use crate::findings::Findings;
use crate::tensors::median;

/// TF32 moves the usual gradient by more than this, and fp32 by far less.
const LEAST_USUAL_GAP: f64 = 2e-5;
/// A larger gap in any gradient has another cause, which TF32 must not be blamed for.
const LARGEST_GAP: f64 = 1e-2;
/// Rounding points every way, so a gap with more than this share in its scale is a wrong factor.
const MOST_IN_SCALE: f64 = 0.9;

fn uses_tf32(arm: &ArmRecord) -> bool {
    arm.observed.run.iter().flat_map(|run| &run.dtypes.compute).any(|dtype| dtype == "tfloat32")
}

pub(in crate::checks) fn check(case: &Case, findings: &mut Findings) {
    // A shadow's bounds allow for the coarser arm.
    let Some(step) = findings.first_step(Check::Gradients).filter(|_| case.shadow.is_none()) else {
        return;
    };
    let at_step = || findings.result.gradients.iter().filter(|it| it.step == step);
    let are_small = at_step().all(|it| it.gap < LARGEST_GAP);
    let usual_gap = median(at_step().map(|it| it.gap).collect());
    let usual_scale = median(at_step().map(|it| (it.scale - 1.0).abs()).collect());
    if !are_small || usual_gap < LEAST_USUAL_GAP || usual_scale > MOST_IN_SCALE * usual_gap {
        return;
    }
    for (side, own, other) in case.arms_with_others() {
        if uses_tf32(own) && !uses_tf32(other) {
            let cause = format!(
                "the {side}'s matrix products round their inputs to TF32, which has 10 of fp32's 23 \
                 bits and can explain gaps of this size"
            );
            findings.add_cause(step, &cause);
        }
    }
}
