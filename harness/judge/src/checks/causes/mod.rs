//! Why a tensor is wrong, in words. A cause is named only where it explains the numbers.

pub(super) mod loss;
mod parts;
mod passes;
mod scale;
pub(super) mod tf32;

use std::ops::Range;

use self::scale::PureScale;
use super::inputs::is_other_batch;
use super::tensors::Outlier;
use crate::case::Case;
use crate::findings::Findings;
use crate::tensors::{Distance, OffRows};

/// Rounding to bf16 moves a tensor by less than this.
const BF16_GAP: f64 = 1e-2;
/// What is left of a sum that lacks terms: clearly not all of it, and clearly not nothing.
const PARTIAL_SUM: Range<f64> = 0.02..0.9;
/// A factor explains some rows if it leaves less than this share of their gap.
const MOST_UNEXPLAINED: f64 = 0.3;

/// What is known of one step, beyond the tensor at hand.
pub(super) struct Clues<'a> {
    case: &'a Case<'a>,
    step: i64,
    outliers: &'a [Outlier<'a>],
    /// Different data explains any gap, and so nothing else is guessed.
    may_guess: bool,
}

fn is_rounded(outlier: &Outlier) -> bool {
    let Distance { baseline, candidate, gap, .. } = outlier.distance;
    !baseline.is_bf16 && candidate.is_bf16 && gap < BF16_GAP && !outlier.is_unmoved
}

fn is_partial(distance: &Distance) -> bool {
    PARTIAL_SUM.contains(&distance.scale) && distance.candidate.norm < distance.baseline.norm
}

impl<'a> Clues<'a> {
    /// The step's gaps must be in the result already.
    pub(super) fn new(
        case: &'a Case,
        step: i64,
        outliers: &'a [Outlier],
        findings: &Findings,
    ) -> Self {
        Self { case, step, outliers, may_guess: !is_other_batch(case, step, findings) }
    }

    /// What holds for every one of `tensors`, if anything does.
    pub(super) fn shared(&self, tensors: &[Outlier]) -> Option<String> {
        if tensors.iter().all(|it| it.distance.candidate.norm == 0.0) {
            return Some("is zero".into());
        }
        if tensors.iter().all(|it| it.is_unmoved) {
            return Some("has not been updated".into());
        }
        if tensors.iter().all(is_rounded) {
            let words = "has been rounded to bf16, which suggests a sum or a collective in the \
                         wrong dtype";
            return Some(words.into());
        }
        Some(self.scale_words(PureScale::shared(tensors)?))
    }

    /// What is seen of one tensor, and its cause if that is known.
    pub(super) fn describe(&self, outlier: &Outlier) -> String {
        let Distance { baseline, candidate, .. } = outlier.distance;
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
        format!("{} ({})", self.pattern(outlier), size(outlier))
    }

    /// Whether two tensors are wrong in one way, so that one finding serves both.
    pub(super) fn are_alike(&self, one: &Outlier, other: &Outlier) -> bool {
        let without_figures = |outlier| {
            let described = self.describe(outlier);
            let pattern = described.split(" (").next().unwrap_or_default();
            pattern.replace(|letter: char| letter.is_ascii_digit(), "")
        };
        let are_scaled = PureScale::of(one).is_some() && PureScale::of(other).is_some();
        let have_one_scale = || PureScale::shared(&[one.clone(), other.clone()]).is_some();
        without_figures(one) == without_figures(other) && (!are_scaled || have_one_scale())
    }

    fn pattern(&self, outlier: &Outlier) -> String {
        let distance = &outlier.distance;
        if outlier.is_unmoved {
            "has not been updated".into()
        } else if let Some(index) = distance.only_difference {
            format!("differs in one element, number {index}")
        } else if let Some(lack) = parts::lacked(self, outlier) {
            lack
        } else if let Some(rows) = distance.rows.off.filter(|rows| rows.are_together) {
            rows_words(rows, &outlier.shape)
        } else if let Some(scale) = PureScale::of(outlier) {
            self.scale_words(scale)
        } else if is_rounded(outlier) {
            "has been rounded to bf16".into()
        } else if is_partial(distance) {
            format!("is off, and has only {:.0}% of the baseline's in it", 100.0 * distance.scale)
        } else {
            "is off".into()
        }
    }

    fn scale_words(&self, scale: PureScale) -> String {
        let scaled = self.case.candidate.observed.scaled_steps.get(&self.step);
        if let Some(scaled) = scaled.filter(|it| it.scale > 1.0 && scale.is_near(it.scale)) {
            return format!(
                "is {} times too large: that is the loss scale, so it was never unscaled",
                scaled.scale
            );
        }
        // No divisor is one tensor's alone.
        let is_shared = self.outliers.len() > 1;
        let Some(whole) = scale.whole_number().filter(|_| self.may_guess && is_shared) else {
            return scale.words();
        };
        let mut words = format!("{}, which suggests a wrong divisor", scale.words());
        if let Some(count) = as_many(self.case, self.step, whole) {
            words += &format!(": {count}");
        }
        words
    }
}

/// Says what the candidate has `count` of, if that is its number of ranks or of microbatches.
pub(super) fn as_many(case: &Case, step: i64, count: usize) -> Option<String> {
    let arm = case.candidate;
    let mut nouns = Vec::new();
    nouns.extend((arm.observed.ranks == Some(count)).then_some("ranks"));
    nouns.extend((parts::microbatches(arm, step) == Some(count)).then_some("microbatches"));
    (!nouns.is_empty()).then(|| format!("the candidate has as many {}", nouns.join(" and ")))
}

/// The statistic that is out of its bound, with that bound.
fn size(Outlier { distance, bound, .. }: &Outlier) -> String {
    let Distance { gap, scale, rows, .. } = *distance;
    let slope = (scale - 1.0).abs();
    let (what, seen, explained) = if bound.bound == 0.0 {
        return format!("a gap of {gap:.1e}, where equal bits are due");
    } else if gap <= bound.bound && rows.worst > bound.row {
        ("a row's gap of", rows.worst, bound.row)
    } else if gap <= bound.bound && slope > bound.slope {
        ("a slope that is off by", slope, bound.slope)
    } else {
        ("a gap of", gap, bound.bound)
    };
    format!("{what} {seen:.1e}, where rounding explains {explained:.1e}")
}

/// By their places along the first dimension, where a tensor of experts has one for each.
fn rows_words(rows: OffRows, shape: &[usize]) -> String {
    let each: usize = shape.iter().skip(1).product();
    let noun = match shape.len() {
        ..=1 => "element",
        2 => "row",
        _ => "slice",
    };
    let place = match rows.ends.map(|element| element / each.max(1)) {
        [first, last] if first == last => format!("{noun} {first}"),
        [first, last] => format!("{noun}s {first} to {last}"),
    };
    if rows.unexplained < MOST_UNEXPLAINED {
        format!("is scaled by {:.2} in {place}", rows.scale)
    } else {
        format!("is off in {place}")
    }
}
