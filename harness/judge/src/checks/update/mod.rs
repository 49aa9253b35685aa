//! An arm agrees with itself, at fp32 rounding whatever its precision.
//!
//! Every arm goes through the same questions, and answers those that its record can. Its optimizer
//! is held to AdamW from the moments that it `audited`, and from moments that are `rebuilt` out of
//! its gradients. A candidate that was `shadowed` is held to the baseline's optimizer instead.

mod audited;
mod rebuilt;
mod settings;
mod shadowed;

use std::collections::{BTreeMap, BTreeSet};

use parity_schema::optimizer::Optimizer;
use parity_schema::record::{ArmRecord, Probe, Record};
use parity_schema::result::Check;
use parity_schema::settings::Training;
use parity_schema::words::{listed, named_steps};
use parity_spec::{SpecError, TensorSet};

pub(super) use self::shadowed::check as check_shadowed;
use super::probes::due_steps;
use super::tensors::WeightsSeen;
use crate::adamw::{AUDIT_SENSITIVITY, FP32_ROUNDOFF};
use crate::case::{Case, Side};
use crate::comparison::first_difference;
use crate::coverage::Seen;
use crate::findings::{Findings, Symptom};
use crate::noise::norm_gap;
use crate::tensors::global_norm;
use crate::{Standard, attached};

/// An exact norm is still rounded in its squares, its root, and the gradients' way to a file.
const EXACT_NORM_ROUNDINGS: f64 = 8.0;
/// The error of a sum in fp32 grows as the root of its length, and stays within this many of those.
const SUMMED_NORM_DEVIATIONS: f64 = 4.0;
/// A model's many tensors add up too, so no sum is taken to be shorter than this.
const LEAST_SUM_LENGTH: usize = 4096;

/// Returns what was seen of the candidate. The baseline's agreeing with itself says nothing of it.
pub(super) fn check(case: &Case, findings: &mut Findings) -> Result<UpdatesSeen, SpecError> {
    let seen = check_arm(case, Side::Candidate, case.candidate, findings)?;
    check_arm(case, Side::Baseline, case.baseline, findings)?;
    check_equal_weights(case, findings);
    Ok(seen)
}

/// The updates that an arm was held to its optimizer in.
#[derive(Default)]
pub(super) struct UpdatesSeen {
    /// By step, the relative error that would have shown.
    bounds: BTreeMap<i64, f64>,
    /// The steps whose updates its probes were to show.
    due: BTreeSet<i64>,
    /// What was due and is not there, in words.
    missing: Vec<String>,
    has_audit: bool,
}

impl UpdatesSeen {
    /// A norm that fits the gradients is no pass: only weights show an update.
    pub(super) fn claim(mut self, weights: &WeightsSeen, findings: &mut Findings) {
        let unseen = if self.has_audit {
            None
        } else if self.bounds.is_empty() {
            (!weights.updates.is_empty()).then_some("the optimizer's rule")
        } else {
            Some("the optimizer's moments, and single elements")
        };
        if !self.has_audit {
            for (&step, &bound) in &weights.updates {
                let known = self.bounds.entry(step).or_insert(bound);
                *known = known.min(bound);
            }
            self.missing.extend_from_slice(&weights.missing);
        }
        let why_not = if weights.has_blind_steps {
            "the weights' bounds are as large as their change"
        } else {
            "the candidate has no weights after an update that can be held to anything"
        };
        let mut seen = Seen::default();
        self.bounds.values().for_each(|&bound| seen.add(bound));
        self.due.extend(self.bounds.keys());
        let mut claim = findings.claim_of(Check::Update, self.due.len());
        claim.saw(seen, why_not).missing(self.missing).unseen(unseen.map(String::from));
    }
}

fn check_arm(
    case: &Case,
    side: Side,
    arm: &ArmRecord,
    findings: &mut Findings,
) -> Result<UpdatesSeen, SpecError> {
    let mut seen = UpdatesSeen::default();
    for (&step, probe) in &arm.measured.probes {
        check_norm(side, arm, step, probe, findings)?;
        if let Some(audit) = &probe.audit {
            audited::check(case, side, step, audit, findings);
            seen.has_audit = true;
            seen.due.insert(step);
            // An audit vouches for the tensors beside it. At step 1 the weights are the seed.
            if !probe.gradients.is_empty() && (step == 1 || !probe.weights.is_empty()) {
                seen.bounds.insert(step, AUDIT_SENSITIVITY);
            } else {
                seen.missing.push(format!("the tensors that were audited at step {step}"));
            }
        }
    }
    check_mean(side, arm, findings);
    check_skips(side, arm, findings);
    check_resume(side, arm, findings);
    let rebuilt = match adamw_settings(case) {
        Some(training) => rebuilt::check(case, side, arm, training, findings)?,
        None => rebuilt::Rebuilt::default(),
    };
    if !seen.has_audit {
        let later_probes: Vec<i64> = due_steps(case).into_iter().filter(|&step| step > 1).collect();
        let has_weights = |step: &i64| {
            arm.measured.probes.get(step).is_some_and(|probe| !probe.weights.is_empty())
        };
        let (kept, lacked): (Vec<i64>, Vec<i64>) =
            later_probes.iter().partition(|it| has_weights(it));
        seen.due = later_probes.iter().map(|step| step - 1).collect();
        seen.bounds = rebuilt.bounds;
        seen.missing = rebuilt.missing;
        if !kept.is_empty() && !lacked.is_empty() {
            seen.missing.push(format!("the {side}'s weights at {}", named_steps(&lacked)));
        }
    }
    Ok(seen)
}

/// If one arm is known to run AdamW, both owe it. Two others may share an optimizer of their own.
fn adamw_settings<'a>(case: &Case<'a>) -> Option<&'a Training> {
    match case.baseline.observed.optimizer.or(case.candidate.observed.optimizer)? {
        Optimizer::AdamW => case.training,
    }
}

/// By how many roundings a norm of these tensors may be off, if it is summed in fp32.
fn norm_roundings(tensors: &TensorSet) -> f64 {
    let shapes = tensors.names().filter_map(|name| tensors.shape(name));
    let longest = shapes.map(|shape| shape.iter().product()).fold(LEAST_SUM_LENGTH, usize::max);
    SUMMED_NORM_DEVIATIONS * (longest as f64).sqrt()
}

/// How far the norms that a trainer reports are from those of its own gradients, as far as summing
/// in fp32 explains that. On a real model it is more than their noise.
pub(crate) fn norm_error(arm: &ArmRecord) -> Result<f64, SpecError> {
    let mut largest = 0.0_f64;
    if arm.observed.exact_norm || attached::recording(arm).is_some() {
        return Ok(largest);
    }
    for (&step, probe) in &arm.measured.probes {
        let Some((_, Some(reported))) = arm.measured.curve.at(step) else { continue };
        let gradients = TensorSet::open(&probe.gradients)?;
        let error = (reported / global_norm(&gradients)? - 1.0).abs();
        if error <= norm_roundings(&gradients) * FP32_ROUNDOFF {
            largest = largest.max(error);
        }
    }
    Ok(largest)
}

/// Holds the norm that an arm reports to its own gradients.
fn check_norm(
    side: Side,
    arm: &ArmRecord,
    step: i64,
    probe: &Probe,
    findings: &mut Findings,
) -> Result<(), SpecError> {
    let record = &arm.measured;
    let Some((_, Some(reported))) = record.curve.at(step) else { return Ok(()) };
    if probe.gradients.is_empty() {
        return Ok(());
    }
    let gradients = TensorSet::open(&probe.gradients)?;
    let own = global_norm(&gradients)?;
    let roundings =
        if arm.observed.exact_norm { EXACT_NORM_ROUNDINGS } else { norm_roundings(&gradients) };
    let index = record.curve.steps.partition_point(|&at| at < step);
    let unprinted = record.resolution.grad_norm.get(index).map_or(0.0, |unit| unit / 2.0);
    let allowed = roundings * FP32_ROUNDOFF * own + unprinted;
    if own.is_finite() && (reported.is_nan() || (reported - own).abs() > allowed) {
        let message = format!(
            "at step {step} the {side} clipped by a gradient norm of {reported:.7}, and its own \
             gradients have a norm of {own:.7}: some part is counted twice or left out"
        );
        findings.fail(Symptom::Update, Some(step), None, message);
    }
    Ok(())
}

/// A wrong weighting of ranks' losses can move the gradients less than bf16 rounding does.
fn check_mean(side: Side, arm: &ArmRecord, findings: &mut Findings) {
    let Record { curve, token_means, .. } = &arm.measured;
    let aux_loss = |step| arm.observed.aux_losses.get(step).copied().unwrap_or(0.0);
    let losses = curve.steps.iter().zip(&curve.loss).map(|(step, loss)| loss - aux_loss(step));
    let beside_means = Vec::from_iter(losses.zip(token_means));
    for (&step, &(loss, mean)) in curve.steps.iter().zip(&beside_means) {
        if (loss - mean).abs() > FP32_ROUNDOFF * mean.abs().max(1.0) {
            let is_one_factor = |&(other_loss, other_mean): &(f64, &f64)| {
                norm_gap(other_loss / other_mean, loss / mean) < FP32_ROUNDOFF
            };
            let cause = match (beside_means.len(), beside_means.iter().all(is_one_factor)) {
                (1, _) => "",
                (_, true) => ": every step has that factor, so the divisor is wrong",
                (_, false) => {
                    ": tokens are weighted wrongly, as in a mean of ranks' means, or of microbatches'"
                }
            };
            let message = format!(
                "at step {step} the {side} trained on a loss of {loss:.7}, and its own tokens' \
                 losses have a mean of {mean:.7}{cause}"
            );
            findings.fail(Symptom::Update, Some(step), None, message);
            return;
        }
    }
}

/// A step that overflows on any rank is skipped on every rank.
fn check_skips(side: Side, arm: &ArmRecord, findings: &mut Findings) {
    let mut steps = arm.observed.scaled_steps.iter();
    let Some((&step, scaled)) = steps.find(|(_, it)| !it.updated_ranks.is_empty()) else { return };
    let ranks = Vec::from_iter(scaled.updated_ranks.iter().map(|rank| format!("rank {rank}")));
    let message = format!(
        "at step {step} the {side}'s gradients overflowed, and {} did not skip the update",
        listed(&ranks)
    );
    findings.fail(Symptom::Update, Some(step), None, message);
}

fn check_resume(side: Side, arm: &ArmRecord, findings: &mut Findings) {
    let Some(lost @ [_, ..]) = arm.measured.lost_in_resume.as_deref() else { return };
    let resume = arm.declared.and_then(|declared| declared.resume);
    let step = resume.map(|resume| resume.step as i64 + 1);
    let message = format!("the {side}'s resumed state is not its saved state: {}", listed(lost));
    findings.fail(Symptom::State, step, None, message);
}

/// Where equal bits are due, weights that part while the curves are still equal blame the update.
fn check_equal_weights(case: &Case, findings: &mut Findings) {
    let baseline = &case.baseline.measured;
    let candidate = &case.candidate.measured;
    let Some(step) = first_difference(&baseline.digests.updated, &candidate.digests.updated) else {
        return;
    };
    findings.differs |= !matches!(case.standard, Standard::Tolerance { .. });
    if matches!(case.standard, Standard::Bitwise)
        && (1..=step).all(|earlier| baseline.curve.at(earlier) == candidate.curve.at(earlier))
    {
        let message = format!(
            "the weights differ after step {step}, though the loss and the gradient norm are equal"
        );
        findings.fail(Symptom::Update, Some(step), None, message);
    }
}
