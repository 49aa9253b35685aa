//! The likely cause of a wrong tensor, in words, where its pattern shows one.

use std::ops::Range;

use super::tensors::Outlier;
use crate::tensors::Distance;

/// Rounding to bf16 moves a tensor by less than this.
const BF16_GAP: f64 = 1e-2;
/// Scaling a tensor rounds it, so a scale is never known better than this, even to a bound of 0.
const LEAST_SLACK: f64 = 1e-6;
/// However wide the bound, a factor further than this from a whole number is not called one.
const MOST_SLACK: f64 = 0.05;
/// What is left of a sum that lacks terms: clearly not all of it, and clearly not nothing.
const PARTIAL_SUM: Range<f64> = 0.02..0.9;

/// A factor that is all there is to a tensor's error.
#[derive(Clone, Copy)]
struct PureScale {
    factor: f64,
    /// How far off the factor may be, relative to its size.
    slack: f64,
}

impl PureScale {
    fn of(outlier: &Outlier) -> Option<Self> {
        let Distance { scale, residual, gap, .. } = outlier.distance;
        let slack = outlier.bound.max(LEAST_SLACK);
        let explains_most = residual < gap / 2.0;
        let is_pure = residual <= slack * scale.abs() && explains_most && scale != 0.0;
        is_pure.then_some(Self { factor: scale, slack: slack.min(MOST_SLACK) })
    }

    fn words(self) -> String {
        let whole = |factor: f64| {
            let nearest = factor.round();
            (nearest >= 2.0 && (factor / nearest - 1.0).abs() <= self.slack).then_some(nearest)
        };
        match (whole(self.factor), whole(self.factor.recip())) {
            (Some(times), _) => {
                format!("is exactly {times} times too large, which suggests a wrong divisor")
            }
            (_, Some(2.0)) => "is half its size, which suggests a wrong divisor".into(),
            (_, Some(parts)) => format!("is 1/{parts} of its size, which suggests a wrong divisor"),
            _ => format!("is scaled by {:.6}", self.factor),
        }
    }
}

fn is_rounded(distance: &Distance) -> bool {
    !distance.baseline.is_bf16 && distance.candidate.is_bf16 && distance.gap < BF16_GAP
}

/// A cause that all of the tensors have in common.
pub(super) fn shared(outliers: &[Outlier]) -> Option<String> {
    if outliers.iter().all(|outlier| outlier.distance.candidate.norm == 0.0) {
        return Some("is zero".into());
    }
    if outliers.iter().all(|outlier| is_rounded(&outlier.distance)) {
        return Some(
            "has been rounded to bf16, which suggests a sum or a collective in the wrong dtype"
                .into(),
        );
    }
    let scales: Vec<PureScale> = outliers.iter().map(PureScale::of).collect::<Option<_>>()?;
    let surest = scales.iter().copied().min_by(|a, b| a.slack.total_cmp(&b.slack))?;
    // Each of two factors may be off by as much, in opposite directions.
    let agrees = |(scale, outlier): (&PureScale, &Outlier)| {
        (scale.factor / surest.factor - 1.0).abs() <= 2.0 * outlier.bound.max(scale.slack)
    };
    scales.iter().zip(outliers).all(agrees).then(|| surest.words())
}

pub(super) fn describe(outlier: &Outlier) -> String {
    let Outlier { distance, bound, .. } = outlier;
    let Distance { gap, scale, baseline, candidate, .. } = *distance;
    if !candidate.norm.is_finite() {
        return "is not finite".into();
    }
    if !baseline.norm.is_finite() {
        return "is not finite in the baseline".into();
    }
    if baseline.norm == 0.0 {
        return "should be zero, and is not".into();
    }
    if candidate.norm == 0.0 {
        return "is zero".into();
    }
    let cause = if let Some(index) = distance.only_difference {
        format!("differs in one element, number {index}")
    } else if let Some(scale) = PureScale::of(outlier) {
        scale.words()
    } else if is_rounded(distance) {
        "has been rounded to bf16".into()
    } else if PARTIAL_SUM.contains(&scale) && candidate.norm < baseline.norm {
        format!(
            "looks like a partial sum, with {:.0}% of it, which suggests a missing reduction",
            100.0 * scale
        )
    } else {
        "is off".into()
    };
    if *bound == 0.0 {
        format!("{cause} (a gap of {gap:.1e}, where equal bits are due)")
    } else {
        format!("{cause} (a gap of {gap:.1e}, where rounding explains {bound:.1e})")
    }
}
