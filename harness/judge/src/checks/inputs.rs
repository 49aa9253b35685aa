//! Both arms started from the same weights, and saw the same batches.

use parity_schema::result::Check;
use parity_schema::words::{counted, listed, named_steps};

use crate::case::Case;
use crate::comparison::first_difference;
use crate::coverage::Seen;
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
    claim(case, !common.is_empty(), findings);
}

fn claim(case: &Case, has_weights: bool, findings: &mut Findings) {
    let baseline = &case.baseline.measured;
    let candidate = &case.candidate.measured;
    let has_batch = |step: &i64| {
        baseline.digests.batches.contains_key(step) && candidate.digests.batches.contains_key(step)
    };
    let in_both = candidate.curve.steps.iter().filter(|&&step| baseline.curve.at(step).is_some());
    let (with_batch, without_batch): (Vec<i64>, Vec<i64>) = in_both.copied().partition(has_batch);
    let has_batches = !with_batch.is_empty();

    let mut seen = Seen::exactly(with_batch.len().max(usize::from(has_weights)));
    let mut missing = Vec::new();
    let mut unseen = Vec::new();
    if has_batches && !without_batch.is_empty() {
        missing.push(format!("the digest of a batch at {}", named_steps(&without_batch)));
    }
    for ((side, own), (_, other)) in case.arms().into_iter().zip(case.arms().into_iter().rev()) {
        let own = &own.measured.digests.weights;
        let names = other.measured.digests.weights.keys();
        let lacked: Vec<String> = names.filter(|name| !own.contains_key(*name)).cloned().collect();
        if !has_weights || lacked.is_empty() {
            continue;
        }
        // One trainer may save a buffer or a tied weight that another does not.
        let is_due = case.table.is_some_and(|it| it.trained().any(|it| lacked.contains(&it.name)));
        let parts = if is_due { &mut missing } else { &mut unseen };
        parts.push(format!("the {side}'s starting weights of {}", listed(&lacked)));
        seen.sensitivity = f64::INFINITY;
    }
    if has_weights != has_batches {
        seen.sensitivity = f64::INFINITY;
    }
    match (has_weights, has_batches) {
        (true, false) => unseen.push("the batches".into()),
        (false, true) => unseen.push("the starting weights".into()),
        _ => {}
    }
    let why_not = "the arms do not both have digests of their weights or batches";
    findings.claim(Check::Inputs).saw(seen, why_not).missing(missing).unseen(unseen);
}
