//! Two curves side by side, step by step.

use parity_schema::judged::JudgedPair;
use parity_schema::record::Curve;
use parity_schema::result::PairResult;

/// Each array holds the baseline's value and then the candidate's, where it has one.
#[derive(Clone, Copy)]
pub(crate) struct StepRow {
    pub(crate) step: i64,
    pub(crate) loss: [Option<f64>; 2],
    pub(crate) grad_norm: [Option<f64>; 2],
}

impl StepRow {
    pub(crate) fn loss_gap(&self) -> Option<f64> {
        Some((self.loss[1]? - self.loss[0]?).abs())
    }

    /// Relative to the baseline's norm, as its band is.
    pub(crate) fn grad_norm_gap(&self) -> Option<f64> {
        let baseline = self.grad_norm[0]?;
        let gap = (self.grad_norm[1]? - baseline).abs();
        Some(if gap == 0.0 { 0.0 } else { gap / baseline.abs() })
    }
}

pub(crate) fn step_rows(pair: &PairResult) -> Vec<StepRow> {
    side_by_side(&pair.baseline.curve, &pair.candidate.curve)
}

/// The rows that the gaps and the band are about. A shadow run takes the baseline's place in them.
pub(crate) fn judged_rows(pair: &JudgedPair) -> Vec<StepRow> {
    side_by_side(pair.shadow.as_ref().unwrap_or(&pair.baseline.curve), &pair.candidate.curve)
}

/// The first step at which two curves do not have the same bits, or that only one of them has.
pub(crate) fn first_difference(one: &Curve, other: &Curve) -> Option<i64> {
    // A NaN's payload does not survive being stored.
    let bits = |value: f64| (if value.is_nan() { f64::NAN } else { value }).to_bits();
    let differ = |values: [Option<f64>; 2]| values[0].map(bits) != values[1].map(bits);
    let rows = side_by_side(one, other);
    rows.iter().find(|row| differ(row.loss) || differ(row.grad_norm)).map(|row| row.step)
}

/// A row for every step that either curve has, in order.
fn side_by_side(baseline: &Curve, candidate: &Curve) -> Vec<StepRow> {
    let mut rows = Vec::new();
    for (side, curve) in [baseline, candidate].into_iter().enumerate() {
        for (index, &step) in curve.steps.iter().enumerate() {
            let mut row = StepRow { step, loss: [None; 2], grad_norm: [None; 2] };
            row.loss[side] = curve.loss.get(index).copied();
            row.grad_norm[side] = curve.grad_norm.get(index).copied().flatten();
            rows.push(row);
        }
    }
    // The sort is stable, so at a shared step the candidate's row follows the baseline's.
    rows.sort_by_key(|row| row.step);
    rows.dedup_by(|later, kept| {
        let shared = later.step == kept.step;
        if shared {
            kept.loss[1] = later.loss[1];
            kept.grad_norm[1] = later.grad_norm[1];
        }
        shared
    });
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    fn curve(steps: &[i64], loss: &[f64]) -> Curve {
        Curve { steps: steps.to_vec(), loss: loss.to_vec(), grad_norm: Vec::new() }
    }

    #[test]
    fn only_shared_steps_have_a_gap() {
        let rows = side_by_side(&curve(&[1, 2], &[5.0, -4.0]), &curve(&[2, 3], &[-4.5, 3.0]));
        let gaps: Vec<_> = rows.iter().map(|row| (row.step, row.loss_gap())).collect();
        assert_eq!(gaps, [(1, None), (2, Some(0.5)), (3, None)]);
    }

    #[test]
    fn curves_are_compared_by_their_bits() {
        let one = curve(&[1, 2], &[f64::NAN, 0.0]);
        assert_eq!(first_difference(&one, &one), None);
        assert_eq!(first_difference(&one, &curve(&[1, 2], &[f64::NAN, -0.0])), Some(2));
    }
}
