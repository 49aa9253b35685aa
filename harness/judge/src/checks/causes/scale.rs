//! An error that is one factor on all of a tensor.

use crate::checks::tensors::Outlier;
use crate::tensors::Distance;

/// Scaling a tensor rounds it, so a scale is never known better than this, even to a bound of 0.
const LEAST_SLACK: f64 = 1e-6;
/// However wide the bound, a factor further than this from a whole number is not called one.
const MOST_SLACK: f64 = 0.05;
/// With more slack, a factor's later digits are noise.
const SHARP_SLACK: f64 = 1e-3;

#[derive(Clone, Copy)]
pub(super) struct PureScale {
    factor: f64,
    /// How far off the factor may be, relative to its size.
    slack: f64,
}

impl PureScale {
    /// `None` unless rounding explains what the factor leaves.
    fn fitted(Outlier { distance, bound, .. }: &Outlier) -> Option<Self> {
        let Distance { scale, residual, .. } = *distance;
        let is_pure = residual <= bound.bound.max(LEAST_SLACK) * scale.abs() && scale != 0.0;
        is_pure.then_some(Self { factor: scale, slack: bound.slope.max(LEAST_SLACK) })
    }

    /// `None` unless the factor is what is wrong with this tensor.
    pub(super) fn of(outlier: &Outlier) -> Option<Self> {
        let Distance { residual, gap, .. } = outlier.distance;
        let has_only_slope =
            gap <= outlier.bound.bound && outlier.distance.rows.worst <= outlier.bound.row;
        Self::fitted(outlier).filter(|_| residual < gap / 2.0 || has_only_slope)
    }

    /// The one factor of all these tensors, some of which it may leave within their bounds.
    pub(super) fn shared(tensors: &[Outlier]) -> Option<Self> {
        let of = |it: &Outlier| if it.bound.holds { Self::fitted(it) } else { Self::of(it) };
        let scales: Vec<Self> = tensors.iter().map(of).collect::<Option<_>>()?;
        let sureness = |scale: &Self| scale.slack.powi(-2);
        let weighted = scales.iter().map(|it| it.factor * sureness(it)).sum::<f64>();
        let factor = weighted / scales.iter().map(sureness).sum::<f64>();
        let slack = scales.iter().map(|it| it.slack).reduce(f64::min)?;
        let agrees = |scale: &Self| (scale.factor / factor - 1.0).abs() <= scale.slack + slack;
        scales.iter().all(agrees).then_some(Self { factor, slack })
    }

    fn nearest_whole(self, factor: f64) -> Option<usize> {
        let nearest = factor.round();
        let is_near = (factor / nearest - 1.0).abs() <= self.slack.min(MOST_SLACK);
        (nearest >= 2.0 && is_near).then_some(nearest as usize)
    }

    /// The one that it multiplies or divides by.
    pub(super) fn whole_number(self) -> Option<usize> {
        self.nearest_whole(self.factor).or(self.nearest_whole(self.factor.recip()))
    }

    pub(super) fn is_near(self, factor: f64) -> bool {
        (self.factor / factor - 1.0).abs() <= self.slack.min(MOST_SLACK)
    }

    pub(super) fn words(self) -> String {
        match (self.nearest_whole(self.factor), self.nearest_whole(self.factor.recip())) {
            (Some(times), _) => format!("is exactly {times} times too large"),
            (_, Some(2)) => "is half its size".into(),
            (_, Some(parts)) => format!("is 1/{parts} of its size"),
            _ if self.slack > SHARP_SLACK => format!("is scaled by {:.3}", self.factor),
            _ => format!("is scaled by {:.6}", self.factor),
        }
    }
}
