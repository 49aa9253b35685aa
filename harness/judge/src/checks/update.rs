//! An arm agrees with itself, at fp32 rounding whatever its precision.

use parity_schema::record::{Audit, Probe, Record};
use parity_schema::result::Check;
use parity_spec::{SpecError, TensorSet};

use super::recorded_update;
use crate::pair::{Judgement, Rank, first_difference};
use crate::tensors::{sort_backward, square_sum};
use crate::{Arm, Pair, Standard};
use parity_schema::words::{counted, listed};

const FP32_ROUNDING: f64 = f32::EPSILON as f64 / 2.0;

pub(super) fn check(pair: &Pair, judgement: &mut Judgement) -> Result<(), SpecError> {
    for (role, arm) in pair.arms() {
        // The baseline's agreeing with itself would say nothing of the candidate.
        let mut ran = false;
        for (&step, probe) in &arm.record.probes {
            ran |= check_norm((role, arm), step, probe, judgement)?;
            if let Some(audit) = &probe.audit {
                check_audit(pair, role, step, audit, judgement);
            }
        }
        check_mean(role, arm.record, judgement);
        if let Some(lost @ [_, ..]) = arm.record.lost_in_resume.as_deref() {
            let step = arm.declared.and_then(|it| it.resume).map(|resume| resume.step as i64 + 1);
            let message =
                format!("the {role}'s resumed state is not its saved state: {}", listed(lost));
            judgement.fail(Rank::State, step, None, message);
        }
        if !arm.is_built_in {
            ran |= recorded_update::check(pair, role, arm.record, judgement)?;
        }
        if ran && role == "candidate" {
            judgement.ran(Check::Update);
        }
    }
    check_equal_weights(pair, judgement);
    Ok(())
}

/// A wrong weighting of ranks' losses can move the gradients less than bf16 rounding does.
fn check_mean(role: &str, record: &Record, judgement: &mut Judgement) {
    let steps = record.curve.steps.iter().zip(record.curve.loss.iter().zip(&record.token_means));
    let is_off =
        |(loss, mean): (&f64, &f64)| (loss - mean).abs() > FP32_ROUNDING * mean.abs().max(1.0);
    if let Some((&step, (loss, mean))) = steps.into_iter().find(|&(_, values)| is_off(values)) {
        let message = format!(
            "at step {step} the {role} trained on a loss of {loss:.7}, and its own tokens' losses \
             have a mean of {mean:.7}: tokens are weighted wrongly, as in a mean of ranks' means"
        );
        judgement.fail(Rank::Update, Some(step), None, message);
    }
}

/// Returns whether there was a norm to check.
fn check_norm(
    (role, arm): (&str, Arm),
    step: i64,
    probe: &Probe,
    judgement: &mut Judgement,
) -> Result<bool, SpecError> {
    let (Some((_, Some(reported))), false) =
        (arm.record.curve.at(step), probe.gradients.is_empty())
    else {
        return Ok(false);
    };
    let gradients = TensorSet::open(&probe.gradients)?;
    let mut squares = 0.0;
    let mut longest = 0;
    for name in gradients.names() {
        let values = gradients.read(name)?.values;
        squares = squares + square_sum(&values);
        longest = longest.max(values.len());
    }
    let own = f64::sqrt(squares);
    // Another trainer adds up its squares in fp32, with an error that grows with their number.
    let roundings = if arm.is_built_in { 8.0 } else { 4.0 * (longest as f64).sqrt().max(64.0) };
    let index = arm.record.curve.steps.partition_point(|&at| at < step);
    let printed = arm.record.resolution.grad_norm.get(index).map_or(0.0, |unit| unit / 2.0);
    if own.is_finite()
        && (reported.is_nan() || (reported - own).abs() > roundings * FP32_ROUNDING * own + printed)
    {
        let message = format!(
            "at step {step} the {role} clipped by a gradient norm of {reported:.7}, and its own \
             gradients have a norm of {own:.7}: some part is counted twice or left out"
        );
        judgement.fail(Rank::Update, Some(step), None, message);
    }
    Ok(true)
}

fn check_audit(pair: &Pair, role: &str, step: i64, audit: &Audit, judgement: &mut Judgement) {
    let mut stale: Vec<&String> = audit.stale.iter().collect();
    sort_backward(&mut stale, pair.table, |name| name);
    if let [first, ..] = stale[..] {
        let message = format!(
            "at step {step} the {role} computed with stale weights, not its cast master weights: {}, first {first}",
            counted(stale.len(), "tensor")
        );
        judgement.fail(Rank::State, Some(step), Some(first), message);
    }
    let mut wrong: Vec<_> =
        audit.updates.iter().filter(|it| it.weight > 1.0 || it.moments > 1.0).collect();
    sort_backward(&mut wrong, pair.table, |residual| &residual.tensor);
    if let [first, ..] = wrong[..] {
        let cause = match first {
            _ if first.moments > 1.0 => "its moments do not follow from its clipped gradient",
            _ if first.weight_if_undecayed <= 1.0 => "weight decay was left out",
            _ => "its change does not follow from its moments",
        };
        let message = format!(
            "at step {step} the {role}'s update of {} is not AdamW's: {cause} ({} in all)",
            first.tensor,
            counted(wrong.len(), "tensor")
        );
        judgement.fail(Rank::Update, Some(step), Some(&first.tensor), message);
    }
}

/// Where equal bits are due, weights that part while the curves are still equal blame the update.
fn check_equal_weights(pair: &Pair, judgement: &mut Judgement) {
    let baseline = pair.baseline.record;
    let candidate = pair.candidate.record;
    let Some(step) = first_difference(&baseline.digests.updated, &candidate.digests.updated) else {
        return;
    };
    judgement.differs |= !matches!(pair.standard, Standard::Tolerance { .. });
    if matches!(pair.standard, Standard::Bitwise)
        && (1..=step).all(|it| baseline.curve.at(it) == candidate.curve.at(it))
    {
        let message = format!(
            "the weights differ after step {step}, though the loss and the gradient norm are equal"
        );
        judgement.fail(Rank::Update, Some(step), None, message);
    }
}
