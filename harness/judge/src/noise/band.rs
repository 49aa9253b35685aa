//! The gap that honest rounding explains at each step, in the loss and the gradient norm.

use parity_schema::arm::Precision;
use parity_schema::record::Curve;

use super::floors;

const FACTOR: f64 = 8.0;
/// Gaps grow in bursts, and two runs seldom have theirs at the same step.
const LOOKAHEAD_STEPS: i64 = 10;
/// Nothing has been amplified before the first update, so later steps widen step 1 at most this much.
const FIRST_STEP_WIDENING: f64 = 4.0;
/// How far a flipped token moves a run varies more than rounding does.
const FLIP_WIDENING: f64 = 2.0;

#[derive(Clone, Debug)]
pub struct Band {
    steps: Vec<i64>,
    /// The norm's is relative, and `None` if the runs that were measured have no norm.
    widths: Vec<(f64, Option<f64>)>,
    is_zero: bool,
}

/// How many times larger the larger of two norms is, less 1.
pub(crate) fn norm_gap(a: f64, b: f64) -> f64 {
    if a == b { 0.0 } else { (a - b).abs() / a.abs().min(b.abs()) }
}

impl Band {
    /// From a baseline and its honest variants. It covers the steps that all of them have. A value
    /// that is not finite is no measure of rounding, and widens nothing.
    pub fn measure(baseline: &Curve, variants: &[&Curve], precision: Precision) -> Self {
        let mut steps = Vec::new();
        let mut peaks = Vec::new();
        let mut loss_peak = 0.0;
        let mut norm_peak = None;
        let widen = |peak: f64, gap: f64| if gap.is_finite() { peak.max(gap) } else { peak };
        for &step in &baseline.steps {
            let others: Option<Vec<_>> = variants.iter().map(|curve| curve.at(step)).collect();
            let Some(((loss, norm), others)) = baseline.at(step).zip(others) else { continue };
            for (other_loss, other_norm) in others {
                loss_peak = widen(loss_peak, (loss - other_loss).abs());
                if let Some((a, b)) = norm.zip(other_norm) {
                    norm_peak = Some(widen(norm_peak.unwrap_or(0.0), norm_gap(a, b)));
                }
            }
            steps.push(step);
            peaks.push((loss_peak, norm_peak));
        }
        let floors = floors(precision);
        let width = |index: usize| {
            let step = steps[index];
            let (own_loss, own_norm) = peaks[index];
            let (loss, norm) =
                peaks[steps.partition_point(|&it| it <= step.saturating_add(LOOKAHEAD_STEPS)) - 1];
            let most = if index == 0 && step <= 1 { FIRST_STEP_WIDENING } else { f64::INFINITY };
            let width =
                |ahead: f64, own: f64, floor| FACTOR * ahead.max(floor).min(most * own.max(floor));
            let norm = norm.map(|norm| width(norm, own_norm.unwrap_or(norm), floors.grad_norm));
            (width(loss, own_loss, floors.loss), norm)
        };
        Self { widths: (0..steps.len()).map(width).collect(), is_zero: loss_peak == 0.0, steps }
    }

    /// Whether no variant's loss ever differed, so that nothing was measured.
    pub fn is_zero(&self) -> bool {
        self.is_zero
    }

    /// From `step` on, allows for tokens that go to other experts, as in the runs of `flipping`.
    pub fn widened_from(mut self, step: i64, flipping: &Self) -> Self {
        for (&at, (loss, norm)) in
            self.steps.iter().zip(&mut self.widths).filter(|it| *it.0 >= step)
        {
            if let Some((wide_loss, wide_norm)) = flipping.at(at) {
                *loss = loss.max(wide_loss);
                *norm = norm.zip(wide_norm).map(|(own, wide)| own.max(FLIP_WIDENING * wide));
            }
        }
        self
    }

    /// A step that was not measured takes the next one's width. `None` past the last.
    pub(crate) fn at(&self, step: i64) -> Option<(f64, Option<f64>)> {
        self.widths.get(self.steps.partition_point(|&at| at < step)).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn widths(variant: [f64; 3]) -> Vec<f64> {
        let curve = |loss: [f64; 3]| Curve {
            steps: vec![1, 2, 3],
            loss: loss.into(),
            grad_norm: Vec::new(),
        };
        let band = Band::measure(&curve([5.0, 4.0, 3.0]), &[&curve(variant)], Precision::Fp32);
        band.widths.iter().map(|width| width.0).collect()
    }

    #[test]
    fn a_variant_that_blows_up_widens_nothing() {
        assert_eq!(widths([5.0, 4.0, f64::NAN]), [8e-6; 3]);
        assert_eq!(widths([5.0, f64::INFINITY, 3.0]), [8e-6; 3]);
    }

    #[test]
    fn later_chaos_does_not_blind_the_first_step() {
        assert_eq!(widths([5.0, 4.0, 3.5]), [3.2e-5, 4.0, 4.0]);
    }
}
