//! The loss and the gradient norm, step by step.

mod gap_shape;
mod points;

use parity_schema::record::Curve;
use parity_schema::result::{Band, Check};
use parity_schema::words::counted;

use self::points::{Point, Points};
use crate::case::{Case, Side};
use crate::findings::{Findings, Symptom};
use crate::{JudgeError, Standard};

/// A loss band wider than this share of the first loss would let almost anything pass.
const MEANINGFUL_LOSS_BAND: f64 = 0.05;

pub(super) fn check(case: &Case, findings: &mut Findings) -> Result<(), JudgeError> {
    let Points { losses, mut norms } = Points::of(case);
    let Some(last) = losses.last() else {
        return Err(JudgeError::NothingToCompare(gap_shape::no_common_step(case)));
    };
    let result = &mut *findings.result;
    result.max_loss_gap = largest(losses.iter().map(|point| point.gap));
    result.max_grad_norm_gap = largest(norms.iter().map(gap_from_baseline));
    result.first_differing_step = losses.iter().find(|it| it.gap != 0.0).map(|it| it.step);
    result.judged_through_step = Some(last.step);

    let has_norms = |curve: &Curve| curve.grad_norm.iter().any(Option::is_some);
    if matches!(case.standard, Standard::Tolerance { .. }) {
        if let Some(gap) = result.max_grad_norm_gap.filter(|&gap| gap != 0.0) {
            findings.note(format!(
                "a tolerance holds the loss alone; the gradient norms are up to {gap:.1e} of their \
                 size apart"
            ));
        }
        norms.clear();
    } else if norms.is_empty() && case.arms().iter().any(|(_, it)| has_norms(&it.measured.curve)) {
        findings
            .note("only one arm has gradient norms at these steps, so none was compared".into());
    }
    findings.differs |= losses.iter().chain(&norms).any(|point| point.gap != 0.0);

    let are_finite = check_finite(case, findings);
    check_losses(case, &losses, findings);
    if are_finite {
        check_band_reaches(case, &losses)?;
    }
    mark_losses_judged(case, &losses, findings);
    check_norms(&norms, findings);
    check_ends(case, losses.len(), findings);
    if losses.iter().any(|point| point.allowed > 0.0) {
        findings.result.band = Some(band(&losses, &norms));
    }
    Ok(())
}

/// NaN if any value is.
fn largest(values: impl Iterator<Item = f64>) -> Option<f64> {
    values.reduce(|a, b| if a.is_nan() || a > b { a } else { b })
}

/// A norm's gap as results give it: relative to the baseline, and not to the smaller of the two.
fn gap_from_baseline(norm: &Point) -> f64 {
    if norm.gap == 0.0 { 0.0 } else { (norm.candidate / norm.baseline - 1.0).abs() }
}

/// What was allowed at each step, and how much of it was used.
fn band(losses: &[Point], norms: &[Point]) -> Band {
    let share_used = |points: &[Point]| {
        largest(points.iter().map(|it| if it.gap == 0.0 { 0.0 } else { it.gap / it.allowed }))
    };
    let norm_allowed = |loss: &Point| {
        let index = norms.binary_search_by_key(&loss.step, |norm| norm.step);
        index.map_or(f64::INFINITY, |index| norms[index].allowed)
    };
    Band {
        steps: losses.iter().map(|point| point.step).collect(),
        loss: losses.iter().map(|point| point.allowed).collect(),
        grad_norm: if norms.is_empty() {
            Vec::new()
        } else {
            losses.iter().map(norm_allowed).collect()
        },
        loss_used: share_used(losses).unwrap_or(0.0),
        grad_norm_used: share_used(norms),
    }
}

/// Returns whether every loss of both arms is finite.
fn check_finite(case: &Case, findings: &mut Findings) -> bool {
    let mut are_finite = true;
    for (side, arm) in case.arms() {
        let curve = &arm.measured.curve;
        let mut losses = curve.steps.iter().zip(&curve.loss);
        if let Some((&step, loss)) = losses.find(|(_, loss)| !loss.is_finite()) {
            are_finite = false;
            let message = format!("the {side}'s loss is {loss} at step {step}");
            findings.fail(Symptom::Loss, Some(step), None, message);
        }
    }
    are_finite
}

fn check_losses(case: &Case, losses: &[Point], findings: &mut Findings) {
    let is_outside = |point: &Point| !point.holds() && point.gap.is_finite();
    let Some(index) = losses.iter().position(is_outside) else { return };
    let Point { step, baseline, candidate, gap, allowed } = losses[index];
    let limit = match case.standard {
        Standard::Bitwise => "equal bits are due".into(),
        Standard::Printed if allowed == 0.0 => "both are exact".into(),
        Standard::Printed => format!("the logs print it to {:.0e}", 2.0 * allowed),
        Standard::Tolerance { .. } => format!("the tolerance is {allowed:.1e}"),
        Standard::Noise(_) => format!("rounding explains {allowed:.1e}"),
    };
    let mut message = format!(
        "at step {step} the loss is {candidate} against {baseline}, {gap:.1e} apart, and {limit}"
    );
    // Gradients say more than the shape of a curve does.
    if case.comparisons.is_empty() {
        message += &format!("; {}", gap_shape::describe(case, losses, index));
    }
    findings.fail(Symptom::Loss, Some(step), None, message);
}

fn check_band_reaches(case: &Case, losses: &[Point]) -> Result<(), JudgeError> {
    let Standard::Noise(band) = case.standard else { return Ok(()) };
    match losses.iter().find(|point| band.at(point.step).is_none()) {
        Some(Point { step, .. }) => Err(JudgeError::NothingToCompare(format!(
            "the noise runs have no step from {step} on; run them as far as the arms, or compare \
             fewer steps"
        ))),
        None => Ok(()),
    }
}

/// Says how far the losses were held to anything. A bound that the user chose always counts.
fn mark_losses_judged(case: &Case, losses: &[Point], findings: &mut Findings) {
    match case.standard {
        Standard::Bitwise | Standard::Tolerance { .. } => findings.ran(Check::Loss),
        Standard::Printed => {
            findings.note(printed_note(losses));
            end_where_too_wide(losses, findings);
            findings.ran(Check::Loss);
        }
        Standard::Noise(_) => {
            end_where_too_wide(losses, findings);
            if findings.result.judged_through_step.is_some() {
                findings.ran(Check::Loss);
            }
        }
    }
}

fn printed_note(losses: &[Point]) -> String {
    match largest(losses.iter().map(|point| point.allowed)) {
        Some(allowed) if allowed > 0.0 => {
            format!("the losses were held to the precision printed, {:.0e}", 2.0 * allowed)
        }
        _ => "both sides store their losses at full precision, so they were held to equal bits"
            .into(),
    }
}

fn end_where_too_wide(losses: &[Point], findings: &mut Findings) {
    let too_wide = MEANINGFUL_LOSS_BAND * losses[0].baseline.abs();
    let Some(index) = losses.iter().position(|point| point.allowed > too_wide) else { return };
    findings.result.judged_through_step = losses[..index].last().map(|point| point.step);
    let Point { step, allowed, .. } = losses[index];
    findings
        .note(format!("from step {step} the loss may be off by {allowed:.1e}, so it says little"));
}

fn check_norms(norms: &[Point], findings: &mut Findings) {
    if norms.iter().any(|point| point.allowed.is_finite() && point.baseline.is_finite()) {
        findings.ran(Check::GradNorm);
    }
    let Some(point) = norms.iter().find(|point| !point.holds()) else { return };
    let Point { step, baseline, candidate, allowed, .. } = *point;
    let limit = if allowed == 0.0 { "no gap".into() } else { format!("{allowed:.1e}") };
    let message = format!(
        "at step {step} the gradient norm is {candidate} against {baseline}, {:.1e} of it apart, \
         and {limit} is allowed",
        (candidate / baseline - 1.0).abs()
    );
    findings.fail(Symptom::GradNorm, Some(step), None, message);
}

/// An arm ended early if it would have logged again before the other's last step.
fn check_ends(case: &Case, common: usize, findings: &mut Findings) {
    let baseline = &case.baseline.measured.curve;
    let candidate = &case.candidate.measured.curve;
    for side in [Side::Baseline, Side::Candidate] {
        let (own, other) = match side {
            Side::Baseline => (baseline, candidate),
            Side::Candidate => (candidate, baseline),
        };
        let (Some(&last), Some(&end)) = (own.steps.last(), other.steps.last()) else { continue };
        let next = last + median_interval(own);
        if next + case.slack <= end {
            let message = format!(
                "the {side} stops at step {last}, and the other arm goes on to {end}; to compare \
                 only that far, ask for `--steps {last}`{}",
                gap_shape::shift_advice(case).unwrap_or_default()
            );
            findings.fail(Symptom::Loss, Some(next), None, message);
        } else if own.steps.len() > common {
            let both = counted(common, "step");
            let alone = counted(own.steps.len() - common, "step");
            findings.note(format!("compared {both}; the {side} alone has {alone} more"));
        }
    }
}

fn median_interval(curve: &Curve) -> i64 {
    let mut intervals: Vec<i64> = curve.steps.windows(2).map(|pair| pair[1] - pair[0]).collect();
    intervals.sort_unstable();
    intervals.get(intervals.len() / 2).copied().unwrap_or(1)
}
