//! Where equal bits are due, attached arms are held to each other by their digests alone.

use parity_schema::record::ArmRecord;
use parity_schema::result::Check;

use super::tensors::unread_words;
use crate::case::Case;
use crate::coverage::Seen;
use crate::findings::{Findings, Symptom};
use crate::{Standard, attached};

fn gradients(arm: &ArmRecord, step: i64) -> Option<&String> {
    attached::recording(arm)?.at(step)?.gradients.as_ref()
}

fn updated(arm: &ArmRecord, step: i64) -> Option<&String> {
    arm.measured.digests.updated.get(&step)
}

pub(super) fn check(case: &Case, findings: &mut Findings) {
    let are_attached = case.arms().iter().all(|(_, arm)| attached::recording(arm).is_some());
    if !are_attached || !matches!(case.standard, Standard::Bitwise) {
        return;
    }
    let unread = unread_words(case);
    let mut gradient_steps = 0;
    let mut update_steps = 0;
    let skipped = case.arms().map(|(_, arm)| attached::skipped_steps(arm));
    let is_skipped_by_both = |step: &i64| skipped.iter().all(|steps| steps.contains(step));
    for &step in case.candidate.measured.curve.steps.iter().filter(|it| !is_skipped_by_both(it)) {
        if let Some((due, seen)) =
            gradients(case.baseline, step).zip(gradients(case.candidate, step))
            && unread.is_none()
        {
            gradient_steps += 1;
            if due != seen {
                let message = format!(
                    "at step {step} the gradients differ, where equal bits are due; \
                     `--expect noise` says which, and by how much"
                );
                findings.fail(Symptom::Gradients, Some(step), None, message);
                break;
            }
        }
        if let Some((due, seen)) = updated(case.baseline, step).zip(updated(case.candidate, step)) {
            update_steps += 1;
            if due != seen {
                if !findings.has_failed(Check::Update) {
                    let message =
                        format!("the weights differ after step {step}, where equal bits are due");
                    findings.fail(Symptom::Update, Some(step), None, message);
                }
                break;
            }
        }
    }
    let why_not = unread.as_deref().unwrap_or("the arms have no step in common");
    findings.claim(Check::Gradients).saw(Seen::exactly(gradient_steps), why_not);
    findings.claim(Check::Update).saw(Seen::exactly(update_steps), "the gradients parted first");
}
