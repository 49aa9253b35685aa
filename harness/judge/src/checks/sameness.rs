//! What must have equal bits whatever the standard: an arm and its repeat, and a weight's copies.

use parity_schema::record::{Record, ReplicaMismatch};
use parity_schema::result::Check;

use crate::case::{Case, Side};
use crate::comparison::{curve_bits, first_difference};
use crate::findings::{Findings, Symptom};

pub(super) fn check(case: &Case, findings: &mut Findings) {
    for (side, arm) in case.arms() {
        if let Some(repeat) = &arm.repeat {
            check_repeat(side, &arm.measured, repeat, findings);
        }
        if let Some(mismatches) = &arm.measured.replicas {
            check_replicas(side, mismatches, findings);
        }
    }
}

fn check_repeat(side: Side, first: &Record, again: &Record, findings: &mut Findings) {
    findings.ran(Check::Repeat);
    let mut steps = again.curve.steps.iter().copied();
    let in_curve = steps.find(|&step| curve_bits(first, step) != curve_bits(again, step));
    let in_weights = first_difference(&first.digests.updated, &again.digests.updated);
    if let Some(step) = in_curve.into_iter().chain(in_weights).min() {
        let message = format!(
            "run again, the {side} gives other bits from step {step}: some sum has no fixed order"
        );
        findings.fail(Symptom::Repeat, Some(step), None, message);
    }
}

fn check_replicas(side: Side, mismatches: &[ReplicaMismatch], findings: &mut Findings) {
    // The baseline's copies being equal would say nothing of the candidate's.
    if side == Side::Candidate {
        findings.ran(Check::Replicas);
    }
    let Some(first) = mismatches.iter().min_by_key(|mismatch| mismatch.step) else { return };
    let ReplicaMismatch { step, tensor, ranks: [one, other] } = first;
    let mut message = format!(
        "the {side}'s copies of {tensor} on ranks {one} and {other} differ after step {step}"
    );
    if mismatches.len() > 1 {
        message += &format!(", and in the end so do those of {} more", mismatches.len() - 1);
    }
    findings.fail(Symptom::Replicas, Some(*step), Some(tensor), message);
}
