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

fn uses_tf32(arm: &ArmRecord) -> bool {
    arm.observed.run.iter().flat_map(|run| &run.dtypes.compute).any(|dtype| dtype == "tfloat32")
}

pub(in crate::checks) fn check(case: &Case, findings: &mut Findings) {
    // A shadow's bounds allow for the coarser arm.
    let Some(step) = findings.first_step(Check::Gradients).filter(|_| case.shadow.is_none()) else {
        return;
    };
    let at_step = findings.result.gradients.iter().filter(|it| it.step == step);
    let gaps: Vec<f64> = at_step.map(|it| it.gap).collect();
    let are_small = gaps.iter().all(|&gap| gap < LARGEST_GAP);
    if !are_small || median(gaps) < LEAST_USUAL_GAP {
        return;
    }
    for (side, own, other) in case.arms_with_others() {
        if uses_tf32(own) && !uses_tf32(other) {
            let cause = format!(
                "the {side}'s matrix products round their inputs to TF32, which has 10 of fp32's 23 \
                 bits and explains gaps of this size"
            );
            findings.add_cause(step, &cause);
        }
    }
}
