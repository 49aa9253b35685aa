//! The loss and the gradient norm, step by step.

use parity_schema::record::{Curve, Record};
use parity_schema::result::{Band, Check};

use super::gap_shape;
use crate::noise::norm_gap;
use crate::pair::{Judgement, Rank};
use crate::{JudgeError, Pair, Standard};
use parity_schema::words::counted;

/// A loss band wider than this share of the first loss would let almost anything pass.
const MEANINGFUL_LOSS_BAND: f64 = 0.05;
/// Past this, honest norms spike at different steps, and are not compared.
const MEANINGFUL_NORM_BAND: f64 = 1.0;

/// One number at one step, in both arms.
#[derive(Clone, Copy)]
pub(super) struct Point {
    pub(super) step: i64,
    pub(super) values: [f64; 2],
    pub(super) gap: f64,
    pub(super) allowed: f64,
}

impl Point {
    /// A NaN is never within anything.
    pub(super) fn holds(&self) -> bool {
        self.gap <= self.allowed
    }
}

/// The unit of the last digit that a log printed.
fn printed_unit(units: &[f64], index: usize) -> f64 {
    units.get(index).copied().unwrap_or(0.0)
}

fn points(pair: &Pair) -> (Vec<Point>, Vec<Point>) {
    let baseline = pair.baseline.record;
    let candidate = pair.candidate.record;
    let mut losses = Vec::new();
    let mut norms = Vec::new();
    for (b, &step) in baseline.curve.steps.iter().enumerate() {
        let Ok(c) = candidate.curve.steps.binary_search(&step) else { continue };
        let allowance = |units: fn(&Record) -> &[f64], band: Option<f64>| {
            let units = [printed_unit(units(baseline), b), printed_unit(units(candidate), c)];
            match (&pair.standard, band) {
                (Standard::Bitwise, _) => 0.0,
                (Standard::Noise(_), band) => {
                    band.unwrap_or(f64::INFINITY) + (units[0] + units[1]) / 2.0
                }
                // The finer value must round to the coarser, give or take its own last bit.
                (_, tolerance) => tolerance.unwrap_or(0.0).max(units[0].max(units[1]) * 0.500_001),
            }
        };
        let values = [baseline.curve.loss[b], candidate.curve.loss[c]];
        let (loss_band, norm_band) = match &pair.standard {
            Standard::Noise(band) => {
                band.at(step).map_or((None, None), |(loss, norm)| (Some(loss), norm))
            }
            // Decimal gaps are inexact in binary, and one that equals the tolerance is within it.
            Standard::Tolerance { atol, rtol } => {
                (Some((atol + rtol * values[0].abs()) * (1.0 + 1e-9)), None)
            }
            Standard::Bitwise | Standard::Printed => (None, None),
        };
        let allowed = allowance(|record| &record.resolution.loss, loss_band);
        losses.push(Point { step, values, gap: (values[0] - values[1]).abs(), allowed });

        let norm = |curve: &Curve, index| curve.grad_norm.get(index).copied().flatten();
        if let Some(values) =
            norm(&baseline.curve, b).zip(norm(&candidate.curve, c)).map(<[f64; 2]>::from)
        {
            let size = values[0].abs().min(values[1].abs()).max(f64::MIN_POSITIVE);
            let band =
                norm_band.filter(|&band| band <= MEANINGFUL_NORM_BAND).map(|band| band * size);
            let allowed = allowance(|record| &record.resolution.grad_norm, band) / size;
            // A scaler's skipped step logs an infinite norm, and two such logs agree.
            let is_same = values[0].is_nan() && values[1].is_nan();
            let gap = if is_same { 0.0 } else { norm_gap(values[0], values[1]) };
            norms.push(Point { step, values, gap, allowed });
        }
    }
    (losses, norms)
}

fn largest(values: impl Iterator<Item = f64>) -> Option<f64> {
    values.reduce(|a, b| if a.is_nan() || a > b { a } else { b })
}

fn share_used(points: &[Point]) -> Option<f64> {
    largest(points.iter().map(|it| if it.gap == 0.0 { 0.0 } else { it.gap / it.allowed }))
}

pub(super) fn check(pair: &Pair, judgement: &mut Judgement) -> Result<(), JudgeError> {
    let (losses, mut norms) = points(pair);
    let curves = [&pair.baseline.record.curve, &pair.candidate.record.curve];
    let Some(last) = losses.last() else {
        return Err(JudgeError::NothingToCompare(gap_shape::no_common_step(curves)));
    };
    let result = &mut *judgement.result;
    result.max_loss_gap = largest(losses.iter().map(|point| point.gap));
    result.max_grad_norm_gap = largest(norms.iter().map(|point| {
        if point.gap == 0.0 { 0.0 } else { (point.values[1] / point.values[0] - 1.0).abs() }
    }));
    result.first_differing_step =
        losses.iter().find(|point| point.gap != 0.0).map(|point| point.step);
    result.judged_through_step = Some(last.step);
    if matches!(pair.standard, Standard::Tolerance { .. }) {
        if let Some(gap) = result.max_grad_norm_gap.filter(|&gap| gap != 0.0) {
            judgement.note(format!("a tolerance holds the loss alone; the gradient norms are up to {gap:.1e} of their size apart"));
        }
        norms.clear();
    } else if norms.is_empty()
        && curves.iter().any(|curve| curve.grad_norm.iter().any(Option::is_some))
    {
        judgement
            .note("only one arm has gradient norms at these steps, so none was compared".into());
    }
    judgement.differs |= losses.iter().chain(&norms).any(|point| point.gap != 0.0);

    check_losses(pair, &losses, judgement)?;
    check_norms(&norms, judgement);
    check_coverage(pair, curves, losses.len(), judgement);
    if losses.iter().any(|point| point.allowed > 0.0) {
        let norm_allowed = |step| {
            let index = norms.binary_search_by_key(&step, |point| point.step);
            index.map_or(f64::INFINITY, |index| norms[index].allowed)
        };
        let with_norms = losses.iter().filter(|_| !norms.is_empty());
        judgement.result.band = Some(Band {
            steps: losses.iter().map(|point| point.step).collect(),
            loss: losses.iter().map(|point| point.allowed).collect(),
            grad_norm: with_norms.map(|point| norm_allowed(point.step)).collect(),
            loss_used: share_used(&losses).unwrap_or(0.0),
            grad_norm_used: share_used(&norms),
        });
    }
    Ok(())
}

fn check_losses(
    pair: &Pair,
    losses: &[Point],
    judgement: &mut Judgement,
) -> Result<(), JudgeError> {
    let mut is_finite = true;
    for (role, arm) in pair.arms() {
        let curve = &arm.record.curve;
        if let Some((&step, loss)) =
            curve.steps.iter().zip(&curve.loss).find(|it| !it.1.is_finite())
        {
            is_finite = false;
            judgement.fail(
                Rank::Loss,
                Some(step),
                None,
                format!("the {role}'s loss is {loss} at step {step}"),
            );
        }
    }
    let is_outside = |point: &Point| !point.holds() && point.gap.is_finite();
    if let Some(index) = losses.iter().position(is_outside) {
        let Point { step, values: [baseline, candidate], gap, allowed } = losses[index];
        let limit = match pair.standard {
            Standard::Bitwise => "equal bits are due".into(),
            Standard::Printed if allowed == 0.0 => "both are exact".into(),
            Standard::Printed => format!("the logs print it to {:.0e}", 2.0 * allowed),
            Standard::Tolerance { .. } => format!("the tolerance is {allowed:.1e}"),
            Standard::Noise(_) => format!("rounding explains {allowed:.1e}"),
        };
        // Gradients say more than the shape of a curve does.
        let shape = match pair.comparisons.is_empty() {
            true => format!("; {}", gap_shape::describe(pair, losses, index)),
            false => String::new(),
        };
        let message = format!(
            "at step {step} the loss is {candidate} against {baseline}, {gap:.1e} apart, and {limit}{shape}"
        );
        judgement.fail(Rank::Loss, Some(step), None, message);
    }

    match &pair.standard {
        Standard::Noise(band) => {
            if let Some(point) =
                losses.iter().find(|point| band.at(point.step).is_none() && is_finite)
            {
                return Err(JudgeError::NothingToCompare(format!(
                    "the noise runs have no step from {} on; run them as far as the arms, or compare fewer steps",
                    point.step
                )));
            }
        }
        Standard::Printed => judgement
            .note(match largest(losses.iter().map(|point| point.allowed)) {
            Some(allowed) if allowed > 0.0 => {
                format!("the losses were held to the precision printed, {:.0e}", 2.0 * allowed)
            }
            _ => "both sides store their losses at full precision, so they were held to equal bits"
                .into(),
        }),
        Standard::Bitwise | Standard::Tolerance { .. } => {
            judgement.ran(Check::Loss);
            return Ok(());
        }
    }
    let too_wide = MEANINGFUL_LOSS_BAND * losses[0].values[0].abs();
    if let Some(index) = losses.iter().position(|point| point.allowed > too_wide) {
        judgement.result.judged_through_step = index.checked_sub(1).map(|it| losses[it].step);
        let Point { step, allowed, .. } = losses[index];
        judgement.note(format!(
            "from step {step} the loss may be off by {allowed:.1e}, so it says little"
        ));
    }
    if judgement.result.judged_through_step.is_some() || matches!(pair.standard, Standard::Printed)
    {
        judgement.ran(Check::Loss);
    }
    Ok(())
}

fn check_norms(norms: &[Point], judgement: &mut Judgement) {
    if norms.iter().any(|point| point.allowed.is_finite() && point.values[0].is_finite()) {
        judgement.ran(Check::GradNorm);
    }
    if let Some(&Point { step, values: [baseline, candidate], allowed, .. }) =
        norms.iter().find(|it| !it.holds())
    {
        let limit = if allowed == 0.0 { "no gap".into() } else { format!("{allowed:.1e}") };
        let message = format!(
            "at step {step} the gradient norm is {candidate} against {baseline}, {:.1e} of it apart, and {limit} is allowed",
            (candidate / baseline - 1.0).abs()
        );
        judgement.fail(Rank::GradNorm, Some(step), None, message);
    }
}

/// An arm ended early if it would have logged again before the other's last step.
fn check_coverage(pair: &Pair, curves: [&Curve; 2], common: usize, judgement: &mut Judgement) {
    for (role, own, other) in
        [("baseline", curves[0], curves[1]), ("candidate", curves[1], curves[0])]
    {
        let (Some(&last), Some(&end)) = (own.steps.last(), other.steps.last()) else { continue };
        let mut intervals: Vec<i64> = own.steps.windows(2).map(|pair| pair[1] - pair[0]).collect();
        intervals.sort_unstable();
        let interval = intervals.get(intervals.len() / 2).copied().unwrap_or(1);
        if last + interval + pair.slack <= end {
            let message = format!(
                "the {role} stops at step {last}, and the other arm goes on to {end}; to compare \
                 only that far, ask for `--steps {last}`{}",
                gap_shape::shift_advice(curves)
            );
            judgement.fail(Rank::Loss, Some(last + interval), None, message);
        } else if own.steps.len() > common {
            let alone = counted(own.steps.len() - common, "step");
            judgement.note(format!(
                "compared {}; the {role} alone has {alone} more",
                counted(common, "step")
            ));
        }
    }
}
