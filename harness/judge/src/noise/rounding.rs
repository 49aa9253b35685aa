//! How far honest rounding moves each tensor of one step, and each layer's routing scores.

use std::collections::BTreeMap;

use parity_schema::arm::Precision;
use parity_schema::record::Probe;
use parity_spec::{SpecError, TensorSet};

use super::floors;
use crate::Subject;
use crate::tensors::Distance;

/// A tensor may be this many times its own error against a finer step. One step is one sample of
/// that error, and fp32 can afford the long tail of a tensor that few tokens reach.
const BF16_FACTOR: f64 = 5.0;
const FP32_FACTOR: f64 = 40.0;
/// In bf16, the allowance for that tail in a model with experts.
const EXPERT_WIDENING: f64 = 1.5;
/// Variants share much of their rounding with the baseline, and drift has a long tail.
const VARIANT_FACTOR: f64 = 20.0;
/// Rounding points every way, so it may use only this share of a bound along the tensor itself.
const SCALE_SHARE: f64 = 0.8;
/// A gradient below this share of the global norm is what rounding leaves of a true zero.
const NEGLIGIBLE: f64 = f32::EPSILON as f64;
/// Catches a first gradient that is zero or doubled, in any precision.
const UNMEASURED_BOUND: f64 = 0.9;

#[derive(Clone, Debug, Default)]
pub struct Rounding {
    errors: BTreeMap<String, f64>,
    /// No tensor is taken to be quieter than this.
    least: f64,
    factor: f64,
    negligible_norm: f64,
    /// By the name of a layer's scores: their root-mean-square error and their largest.
    scores: BTreeMap<String, [f64; 2]>,
}

impl Rounding {
    /// From one step in some precision, and the same step in a finer one.
    pub fn against_finer(
        own: &Probe,
        finer: &Probe,
        precision: Precision,
    ) -> Result<Self, SpecError> {
        let factor = if precision == Precision::Bf16 { BF16_FACTOR } else { FP32_FACTOR };
        let mut rounding = Self::measure(Subject::Gradients, finer, &[own], precision, factor)?;
        let [own, finer] = [TensorSet::open(&own.routing)?, TensorSet::open(&finer.routing)?];
        for name in own.names().filter(|name| name.ends_with(".scores")) {
            let gaps = score_gaps(&own.read(name)?.values, &finer.read(name)?.values);
            rounding
                .scores
                .insert(name.to_owned(), gaps.map(|gap| gap.max(floors(Precision::Fp32).tensor)));
        }
        if precision == Precision::Bf16 && !rounding.scores.is_empty() {
            rounding
                .errors
                .values_mut()
                .chain([&mut rounding.least])
                .for_each(|it| *it *= EXPERT_WIDENING);
        }
        Ok(rounding)
    }

    /// From a baseline's probe, and the same probe of its honest variants.
    pub fn among_variants(
        subject: Subject,
        baseline: &Probe,
        variants: &[&Probe],
        precision: Precision,
    ) -> Result<Self, SpecError> {
        let factor = if precision == Precision::Bf16 { VARIANT_FACTOR } else { FP32_FACTOR };
        Self::measure(subject, baseline, variants, precision, factor)
    }

    /// Where nothing was measured. Past step 1, only names, shapes and NaNs are held.
    pub fn unmeasured(step: i64) -> Self {
        Self {
            least: if step <= 1 { UNMEASURED_BOUND } else { f64::INFINITY },
            factor: 1.0,
            ..Self::default()
        }
    }

    fn measure(
        subject: Subject,
        reference: &Probe,
        others: &[&Probe],
        precision: Precision,
        factor: f64,
    ) -> Result<Self, SpecError> {
        let reference = TensorSet::open(subject.files(reference))?;
        let mut rounding = Self { factor, ..Self::default() };
        for other in others {
            let other = TensorSet::open(subject.files(other))?;
            let mut distances = Vec::new();
            for name in reference.names() {
                distances.extend(Distance::of(name, [&reference, &other])?.map(|it| (name, it)));
            }
            let squares =
                distances.iter().map(|(_, it)| it.norms[0].powi(2)).filter(|it| it.is_finite());
            if subject == Subject::Gradients {
                rounding.negligible_norm =
                    rounding.negligible_norm.max(NEGLIGIBLE * squares.sum::<f64>().sqrt());
            }
            for (name, distance) in distances {
                let is_measure = distance.gap.is_finite() && !rounding.is_negligible(&distance);
                let error = rounding.errors.entry(name.to_owned()).or_insert(0.0);
                *error = error.max(if is_measure { distance.gap } else { 0.0 });
            }
        }
        let mut moved: Vec<f64> =
            rounding.errors.values().copied().filter(|&error| error > 0.0).collect();
        moved.sort_by(f64::total_cmp);
        rounding.least =
            moved.get(moved.len() / 2).map_or(0.0, |median| *median).max(floors(precision).tensor);
        Ok(rounding)
    }

    /// Whether nothing moved, so that nothing was measured.
    pub fn is_zero(&self) -> bool {
        self.largest() == 0.0
    }

    /// Allows for gradients that `ranks` ranks add up in bf16.
    pub fn with_bf16_sum(self, ranks: usize) -> Self {
        let least =
            BF16_FACTOR / self.factor * floors(Precision::Bf16).tensor * (ranks as f64).sqrt();
        Self { least: self.least.max(least), ..self }
    }

    /// Allows any tensor the noise of the noisiest, as when a token may go to any expert.
    pub fn pooled(self) -> Self {
        Self { least: self.least.max(self.largest()), ..self }
    }

    fn largest(&self) -> f64 {
        self.errors.values().copied().fold(0.0, f64::max)
    }

    fn is_negligible(&self, distance: &Distance) -> bool {
        distance.norms.iter().all(|&norm| norm <= self.negligible_norm)
    }

    /// A tensor's bound, and whether it holds. One that was not measured under this name gets the
    /// widest.
    pub(crate) fn hold(&self, tensor: &str, distance: &Distance) -> (f64, bool) {
        let error = self.errors.get(tensor).map_or_else(|| self.largest(), |error| *error);
        let mut bound = self.factor * error.max(self.least);
        // Past 1 the baseline is mostly noise itself, and a gap relative to it can be far larger.
        bound *= bound.max(1.0);
        if self.is_negligible(distance) && distance.gap > bound {
            return (f64::INFINITY, true);
        }
        (
            bound,
            distance.gap <= bound
                && ((distance.scale - 1.0).abs() <= SCALE_SHARE * bound || bound.is_infinite()),
        )
    }

    pub(crate) fn score_bounds(&self, name: &str) -> Option<[f64; 2]> {
        self.scores.get(name).map(|errors| errors.map(|error| self.factor * error))
    }
}

/// The root-mean-square gap and the largest.
pub(crate) fn score_gaps(a: &[f32], b: &[f32]) -> [f64; 2] {
    let gaps = || a.iter().zip(b).map(|(a, b)| f64::from(a - b).abs());
    [(gaps().map(|gap| gap * gap).sum::<f64>() / a.len() as f64).sqrt(), gaps().fold(0.0, f64::max)]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holds(rounding: &Rounding, baseline: [f32; 2], candidate: [f32; 2]) -> bool {
        rounding.hold("w", &Distance::between(&baseline, &candidate)).1
    }

    #[test]
    fn a_wrong_scale_has_less_room_than_noise() {
        let rounding = Rounding { least: 0.02, factor: 5.0, ..Rounding::default() };
        assert!(holds(&rounding, [1.0, 0.0], [1.0, 0.09]));
        assert!(!holds(&rounding, [1.0, 0.0], [1.09, 0.0]));
    }

    #[test]
    fn only_the_residue_of_a_true_zero_is_let_off() {
        let rounding =
            Rounding { least: 1e-7, factor: 5.0, negligible_norm: 1e-7, ..Rounding::default() };
        assert!(holds(&rounding, [0.0, 0.0], [1e-17, 0.0]));
        assert!(!holds(&rounding, [0.0, 0.0], [1e-5, 0.0]));
    }

    #[test]
    fn with_nothing_measured_zeros_and_nans_still_fail() {
        assert!(!holds(&Rounding::unmeasured(1), [1.0, 2.0], [0.0, 0.0]));
        assert!(!holds(&Rounding::unmeasured(9), [1.0, 2.0], [f32::NAN, 2.0]));
        assert!(holds(&Rounding::unmeasured(9), [1.0, 2.0], [2.0, 1.0]));
    }
}
