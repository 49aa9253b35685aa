//! An arm that is run again gives the same bits, whatever the standard.

use parity_schema::record::{ArmRecord, Record};
use parity_schema::result::Check;

use super::curves::printed_share;
use crate::case::{Case, Side};
use crate::comparison::{curve_bits, first_difference};
use crate::coverage::Seen;
use crate::findings::{Findings, Symptom};

pub(super) fn check(case: &Case, findings: &mut Findings) {
    let mut missing = Vec::new();
    for (side, arm) in case.arms() {
        let Some(again) = &arm.repeat else { continue };
        compare(side, &arm.measured, again, findings);
        let due = due_steps(arm).count();
        let repeated = repeated(arm, again).steps;
        if repeated < due {
            missing.push(format!("{} of the {due} steps of the {side}'s repeat", due - repeated));
        }
    }
    // The baseline's repeating itself would say nothing of the candidate.
    let candidate = case.candidate;
    let seen = candidate.repeat.as_ref().map(|again| repeated(candidate, again));
    let mut claim = findings.claim_of(Check::Repeat, due_steps(candidate).count());
    claim.saw(seen.unwrap_or_default(), "the candidate was not run again").missing(missing);
}

fn due_steps(arm: &ArmRecord) -> impl Iterator<Item = i64> {
    let last = arm.observed.repeat_steps.unwrap_or(i64::MAX);
    arm.measured.curve.steps.iter().copied().take_while(move |&step| step <= last)
}

fn repeated(arm: &ArmRecord, again: &Record) -> Seen {
    let mut seen = Seen::default();
    for (index, step) in due_steps(arm).enumerate() {
        if again.curve.at(step).is_some() {
            seen.add(printed_share(&arm.measured, index));
        }
    }
    seen
}

fn compare(side: Side, first: &Record, again: &Record, findings: &mut Findings) {
    let differs = |&step: &i64| {
        curve_bits(first, step).is_some_and(|bits| Some(bits) != curve_bits(again, step))
    };
    let in_curve = again.curve.steps.iter().copied().find(differs);
    let in_weights = first_difference(&first.digests.updated, &again.digests.updated);
    if let Some(step) = in_curve.into_iter().chain(in_weights).min() {
        let message = format!(
            "run again, the {side} gives other bits from step {step}: some sum has no fixed order"
        );
        findings.fail(Symptom::Repeat, Some(step), None, message);
    }
}
