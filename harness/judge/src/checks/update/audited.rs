//! What an arm's ranks measured of one step, element by element, with [`crate::adamw`].

use parity_schema::record::{Audit, UpdateResidual};
use parity_schema::words::counted;

use crate::case::{Case, Side};
use crate::findings::{Findings, Symptom};
use crate::tensors::sort_backward;

/// A residual is in units of the most that rounding can explain.
const EXPLAINED: f64 = 1.0;

pub(super) fn check(case: &Case, side: Side, step: i64, audit: &Audit, findings: &mut Findings) {
    let mut stale: Vec<&String> = audit.stale.iter().collect();
    sort_backward(&mut stale, case.table, |name| name);
    if let Some(first) = stale.first() {
        let message = format!(
            "at step {step} the {side} computed with stale weights, not its cast master weights: \
             {}, first {first}",
            counted(stale.len(), "tensor")
        );
        findings.fail(Symptom::State, Some(step), Some(first), message);
    }

    let is_wrong = |it: &&UpdateResidual| it.weight > EXPLAINED || it.moments > EXPLAINED;
    let mut wrong: Vec<&UpdateResidual> = audit.updates.iter().filter(is_wrong).collect();
    sort_backward(&mut wrong, case.table, |residual| &residual.tensor);
    if let Some(first) = wrong.first() {
        let message = format!(
            "at step {step} the {side}'s update of {} is not AdamW's: {} ({} in all)",
            first.tensor,
            cause(first),
            counted(wrong.len(), "tensor")
        );
        findings.fail(Symptom::Update, Some(step), Some(&first.tensor), message);
    }
}

fn cause(residual: &UpdateResidual) -> &'static str {
    if residual.moments > EXPLAINED {
        "its moments do not follow from its clipped gradient"
    } else if residual.weight_if_undecayed <= EXPLAINED {
        "weight decay was left out"
    } else {
        "its change does not follow from its moments"
    }
}
