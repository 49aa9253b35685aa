//! Both arms started from the same weights, and saw the same batches.

use parity_schema::result::Check;
use parity_schema::words::counted;

use crate::case::Case;
use crate::comparison::first_difference;
use crate::findings::{Findings, Symptom};

pub(super) fn check(case: &Case, findings: &mut Findings) {
    let baseline = &case.baseline.measured.digests;
    let candidate = &case.candidate.measured.digests;
    let common: Vec<&String> =
        baseline.weights.keys().filter(|name| candidate.weights.contains_key(*name)).collect();
    let differs = |name: &&String| baseline.weights[*name] != candidate.weights[*name];
    let differing: Vec<&String> = common.iter().copied().filter(differs).collect();
    if let Some(first) = differing.first() {
        let message = format!(
            "the arms started from different weights: {} of {}, first {first}",
            counted(differing.len(), "tensor"),
            common.len()
        );
        findings.fail(Symptom::Inputs, None, Some(first), message);
    }
    if let Some(step) = first_difference(&baseline.batches, &candidate.batches) {
        let message = format!("the arms saw different batches, first at step {step}");
        findings.fail(Symptom::Inputs, Some(step), None, message);
    }

    let has_weights = !common.is_empty();
    let has_batches = baseline.batches.keys().any(|step| candidate.batches.contains_key(step));
    match (has_weights, has_batches) {
        (false, false) => return,
        (true, false) => findings.note("`inputs` covers the weights, and not the batches".into()),
        (false, true) => findings.note("`inputs` covers the batches, and not the weights".into()),
        (true, true) => {}
    }
    findings.ran(Check::Inputs);
}
