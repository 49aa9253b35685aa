//! Copies of a weight are equal to the bit across ranks, whatever the standard.

use parity_schema::record::{ArmRecord, ReplicaMismatch};
use parity_schema::result::Check;

use super::ranks;
use crate::case::{Case, Side};
use crate::coverage::Seen;
use crate::findings::{Findings, Symptom};

pub(super) fn check(case: &Case, findings: &mut Findings) {
    for (side, arm) in case.arms() {
        report(side, arm.measured.replicas.as_deref().unwrap_or_default(), findings);
    }
    // The baseline's copies being equal would say nothing of the candidate's.
    let candidate = case.candidate;
    let mut claim = findings.claim(Check::Replicas);
    if let Some(why) = why_unseen(candidate) {
        claim.not_run(why);
        return;
    }
    claim.saw(Seen::exactly(candidate.measured.curve.steps.len()), "the candidate has no step");
    if candidate.observed.ranks.is_none() {
        claim.unseen(["how many ranks the candidate compared".into()]);
    }
}

/// An empty list of mismatches is also what one rank alone gives.
fn why_unseen(arm: &ArmRecord) -> Option<&'static str> {
    let resumed_from = arm.declared.and_then(|declared| declared.resume);
    let had_more_ranks = resumed_from.is_some_and(|resume| resume.layout.ranks() > 1);
    match (&arm.measured.replicas, arm.observed.ranks) {
        (None, _) => Some("the candidate did not compare its ranks' copies"),
        (_, Some(..=1)) if !had_more_ranks => Some("the candidate ran on one rank"),
        (_, None) if arm.declared.is_some() && !ranks::has_traced_several(arm) => Some(
            "nothing shows that the candidate had several ranks; have it write `observed.json`",
        ),
        _ => None,
    }
}

fn report(side: Side, mismatches: &[ReplicaMismatch], findings: &mut Findings) {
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
