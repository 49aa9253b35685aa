//! An arm agrees with itself, at fp32 rounding whatever its precision.
//!
//! Every arm goes through the same questions, and answers those that its record can. Its optimizer
//! is held to AdamW from the moments that it `audited`, and from moments that are `rebuilt` out of
//! its gradients.

mod audited;
mod rebuilt;

use parity_schema::optimizer::Optimizer;
use parity_schema::record::{ArmRecord, Probe, Record};
use parity_schema::result::Check;
use parity_schema::settings::Training;
use parity_schema::words::listed;
use parity_spec::{SpecError, TensorSet};

use crate::adamw::FP32_ROUNDOFF;
use crate::case::{Case, Side};
use crate::comparison::first_difference;
use crate::findings::{Findings, Symptom};
use crate::tensors::global_norm;
use crate::{Comparison, Standard, Subject};

/// An exact norm is still rounded in its squares, its root, and the gradients' way to a file.
const EXACT_NORM_ROUNDINGS: f64 = 8.0;
/// The error of a sum in fp32 grows as the root of its length, and stays within this many of those.
const SUMMED_NORM_DEVIATIONS: f64 = 4.0;
/// A model's many tensors add up too, so no sum is taken to be shorter than this.
const LEAST_SUM_LENGTH: usize = 4096;

pub(super) fn check(case: &Case, findings: &mut Findings) -> Result<(), SpecError> {
    for (side, arm) in case.arms() {
        let coverage = check_arm(case, side, arm, findings)?;
        // The baseline's agreeing with itself would say nothing of the candidate.
        if side == Side::Candidate {
            coverage.report(case, findings);
        }
    }
    check_equal_weights(case, findings);
    Ok(())
}

/// What an arm's record let this check see.
#[derive(Default)]
struct Coverage {
    has_norm: bool,
    has_audit: bool,
    has_rebuilt_moments: bool,
}

impl Coverage {
    /// A pass on less than an audit says so, since it has the same word.
    fn report(&self, case: &Case, findings: &mut Findings) {
        let is_later_weight = |it: &Comparison| it.subject == Subject::Weights && it.step > 1;
        let has_weights = case.comparisons.iter().any(is_later_weight);
        if self.has_norm || self.has_rebuilt_moments {
            findings.ran(Check::Update);
        }
        if self.has_audit {
            return;
        }
        if self.has_rebuilt_moments {
            findings.note(rebuilt::note());
        } else if has_weights {
            findings
                .note("`update` covers the recorded weights, and not the optimizer's rule".into());
        } else if self.has_norm {
            findings.note("`update` covers the gradient norm, and not the optimizer".into());
        }
    }
}

fn check_arm(
    case: &Case,
    side: Side,
    arm: &ArmRecord,
    findings: &mut Findings,
) -> Result<Coverage, SpecError> {
    let mut coverage = Coverage::default();
    for (&step, probe) in &arm.measured.probes {
        coverage.has_norm |= check_norm(side, arm, step, probe, findings)?;
        if let Some(audit) = &probe.audit {
            coverage.has_audit = true;
            audited::check(case, side, step, audit, findings);
        }
    }
    check_mean(side, &arm.measured, findings);
    check_resume(side, arm, findings);
    if let Some(training) = adamw_settings(case) {
        coverage.has_rebuilt_moments =
            rebuilt::check(case, side, &arm.measured, training, findings)?;
    }
    Ok(coverage)
}

/// If one arm is known to run AdamW, both owe it. Two others may share an optimizer of their own.
fn adamw_settings<'a>(case: &Case<'a>) -> Option<&'a Training> {
    match case.baseline.observed.optimizer.or(case.candidate.observed.optimizer)? {
        Optimizer::AdamW => case.training,
    }
}

/// Holds the norm that an arm reports to its own gradients. Returns whether it has both.
fn check_norm(
    side: Side,
    arm: &ArmRecord,
    step: i64,
    probe: &Probe,
    findings: &mut Findings,
) -> Result<bool, SpecError> {
    let record = &arm.measured;
    let Some((_, Some(reported))) = record.curve.at(step) else { return Ok(false) };
    if probe.gradients.is_empty() {
        return Ok(false);
    }
    let gradients = TensorSet::open(&probe.gradients)?;
    let own = global_norm(&gradients)?;
    let shapes = gradients.names().filter_map(|name| gradients.shape(name));
    let longest = shapes.map(|shape| shape.iter().product()).fold(LEAST_SUM_LENGTH, usize::max);

    let roundings = if arm.observed.exact_norm {
        EXACT_NORM_ROUNDINGS
    } else {
        SUMMED_NORM_DEVIATIONS * (longest as f64).sqrt()
    };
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
    Ok(true)
}

/// A wrong weighting of ranks' losses can move the gradients less than bf16 rounding does.
fn check_mean(side: Side, record: &Record, findings: &mut Findings) {
    let losses = record.curve.steps.iter().zip(&record.curve.loss);
    for ((&step, loss), mean) in losses.zip(&record.token_means) {
        if (loss - mean).abs() > FP32_ROUNDOFF * mean.abs().max(1.0) {
            let message = format!(
                "at step {step} the {side} trained on a loss of {loss:.7}, and its own tokens' \
                 losses have a mean of {mean:.7}: tokens are weighted wrongly, as in a mean of \
                 ranks' means"
            );
            findings.fail(Symptom::Update, Some(step), None, message);
            return;
        }
    }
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
