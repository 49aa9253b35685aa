//! Each gradient's norm, at the steps of a long run whose whole tensors were not kept.

use parity_schema::result::Check;
use parity_schema::words::listed;

use crate::case::Case;
use crate::coverage::{BLIND, widest};
use crate::findings::{Findings, Symptom};
use crate::layers::merged;
use crate::noise::{HeldNorm, norm_gap};
use crate::tensors::sort_backward;

/// Runs that have drifted further apart move in bursts, as their global norms do. Only a gradient
/// that is gone, or is no number, then says anything.
fn is_off(held: &HeldNorm) -> bool {
    if held.seen.is_nan() {
        return held.due.is_finite();
    }
    let gap = norm_gap(held.due, held.seen);
    gap > held.bound && (held.bound < BLIND || gap.is_infinite())
}

pub(super) fn check(case: &Case, findings: &mut Findings) {
    let Some(noise) = case.norms else { return };
    let mut sighted = 0;
    for (step, mut tensors) in noise.hold(&case.candidate.gradient_norms) {
        sighted += u64::from(widest(tensors.iter().map(|it| it.bound)).is_some());
        tensors.retain(is_off);
        sort_backward(&mut tensors, case.table, |it| it.name);
        if let Some((first, rest)) = tensors.split_first() {
            findings.fail(
                Symptom::Gradients,
                Some(step),
                Some(first.name),
                words(step, first, rest),
            );
            break;
        }
    }
    findings.result.coverage.entry(Check::Gradients).or_default().norm_steps = Some(sighted);
}

fn words(step: i64, first: &HeldNorm, rest: &[HeldNorm]) -> String {
    let HeldNorm { name, due, seen, bound } = first;
    let mut words = format!(
        "at step {step} the gradient of {name} has {:.3} times the baseline's norm (drift explains \
         from {:.3} to {:.3})",
        seen / due,
        (1.0 + bound).recip(),
        1.0 + bound
    );
    if !rest.is_empty() {
        let names = Vec::from_iter(rest.iter().map(|it| it.name.clone()));
        words += &format!("; also off: {}", listed(&merged(&names)));
    }
    words
}
