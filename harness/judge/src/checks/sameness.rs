//! What must have equal bits whatever the standard: an arm and its repeat, and a weight's copies.

use parity_schema::record::{Record, ReplicaMismatch};
use parity_schema::result::Check;

use crate::case::{Case, Role};
use crate::comparison::{curve_bits, first_difference};
use crate::findings::{Findings, Stage};

pub(super) fn check(case: &Case, findings: &mut Findings) {
    for (role, arm) in case.arms() {
        if let Some(repeat) = &arm.repeat {
            check_repeat(role, &arm.measured, repeat, findings);
        }
        if let Some(mismatches) = &arm.measured.replicas {
            check_replicas(role, mismatches, findings);
        }
    }
}

fn check_repeat(role: Role, first: &Record, again: &Record, findings: &mut Findings) {
    findings.ran(Check::Repeat);
    let mut steps = again.curve.steps.iter().copied();
    let in_curve = steps.find(|&step| curve_bits(first, step) != curve_bits(again, step));
    let in_weights = first_difference(&first.digests.updated, &again.digests.updated);
    if let Some(step) = in_curve.into_iter().chain(in_weights).min() {
        let message = format!(
            "run again, the {role} gives other bits from step {step}: some sum has no fixed order"
        );
        findings.fail(Stage::Repeat, Some(step), None, message);
    }
}

fn check_replicas(role: Role, mismatches: &[ReplicaMismatch], findings: &mut Findings) {
    // The baseline's copies being equal would say nothing of the candidate's.
    if role == Role::Candidate {
        findings.ran(Check::Replicas);
    }
    let Some(first) = mismatches.iter().min_by_key(|mismatch| mismatch.step) else { return };
    let ReplicaMismatch { step, tensor, ranks: [one, other] } = first;
    let mut message = format!(
        "the {role}'s copies of {tensor} on ranks {one} and {other} differ after step {step}"
    );
    if mismatches.len() > 1 {
        message += &format!(", and in the end so do those of {} more", mismatches.len() - 1);
    }
    findings.fail(Stage::Replicas, Some(*step), Some(tensor), message);
}
