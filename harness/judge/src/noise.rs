//! Turns honest runs into bounds. docs/verdicts.md gives the method, and how its constants were
//! chosen.

use std::collections::BTreeMap;

use parity_schema::arm::Precision;
use parity_schema::record::{Curve, Probe};
use parity_spec::{SpecError, TensorSet};

use crate::Subject;
use crate::tensors::Distance;

/// A tensor may be this many times its own error against a finer step.
const OWN_ERROR_FACTOR: f64 = 5.0;
/// Variants share much of their rounding with the baseline, and drift has a long tail.
const VARIANT_FACTOR: f64 = 20.0;
const BAND_FACTOR: f64 = 8.0;
/// Gaps grow in bursts, and two runs seldom have theirs at the same step.
const LOOKAHEAD_STEPS: usize = 10;

/// The least noise that a precision is granted: in a tensor, the loss, and the gradient norm.
fn floors(precision: Precision) -> [f64; 3] {
    match precision {
        Precision::Bf16 => [2e-3, 5e-4, 2.5e-3],
        Precision::Fp32 | Precision::Fp64 => [1e-7, 1e-6, 2e-6],
    }
}

/// How far honest rounding moves each tensor of one step, and each layer's routing scores.
#[derive(Clone, Debug)]
pub struct Rounding {
    errors: BTreeMap<String, f64>,
    /// No tensor is taken to be quieter than this.
    least: f64,
    factor: f64,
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
        let mut rounding =
            Self::measure(Subject::Gradients, finer, &[own], precision, OWN_ERROR_FACTOR)?;
        let [own, finer] = [TensorSet::open(&own.routing)?, TensorSet::open(&finer.routing)?];
        for name in own.names().filter(|name| name.ends_with(".scores")) {
            let gaps = score_gaps(&own.read(name)?.values, &finer.read(name)?.values);
            rounding
                .scores
                .insert(name.to_owned(), gaps.map(|gap| gap.max(floors(Precision::Fp32)[0])));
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
        Self::measure(subject, baseline, variants, precision, VARIANT_FACTOR)
    }

    fn measure(
        subject: Subject,
        reference: &Probe,
        others: &[&Probe],
        precision: Precision,
        factor: f64,
    ) -> Result<Self, SpecError> {
        let (reference, mut errors) = (TensorSet::open(subject.files(reference))?, BTreeMap::new());
        for other in others {
            let other = TensorSet::open(subject.files(other))?;
            for name in reference.names() {
                if let Some(distance) =
                    Distance::of(name, [&reference, &other])?.filter(|it| it.gap.is_finite())
                {
                    let error = errors.entry(name.to_owned()).or_insert(0.0);
                    *error = distance.gap.max(*error);
                }
            }
        }
        let mut moved: Vec<f64> = errors.values().copied().filter(|&error| error > 0.0).collect();
        moved.sort_by(f64::total_cmp);
        let least =
            moved.get(moved.len() / 2).map_or(0.0, |median| *median).max(floors(precision)[0]);
        Ok(Self { errors, least, factor, scores: BTreeMap::new() })
    }

    /// Whether nothing moved, so that nothing was measured.
    pub fn is_zero(&self) -> bool {
        self.largest() == 0.0
    }

    /// Allows for gradients that `ranks` ranks add up in bf16.
    pub fn with_bf16_sum(self, ranks: usize) -> Self {
        Self { least: self.least.max(floors(Precision::Bf16)[0] * (ranks as f64).sqrt()), ..self }
    }

    /// Allows any tensor the noise of the noisiest, as when a token may go to any expert.
    pub fn pooled(self) -> Self {
        Self { least: self.least.max(self.largest()), ..self }
    }

    fn largest(&self) -> f64 {
        self.errors.values().copied().fold(0.0, f64::max)
    }

    /// A tensor that was not measured under this name gets the widest bound.
    pub(crate) fn bound(&self, tensor: &str) -> f64 {
        self.factor
            * self.errors.get(tensor).map_or_else(|| self.largest(), |it| *it).max(self.least)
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

/// The gap that honest rounding explains at each step, in the loss and the gradient norm.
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
    /// From a baseline and its honest variants. It covers the steps that all of them have.
    pub fn measure(baseline: &Curve, variants: &[&Curve], precision: Precision) -> Self {
        let (mut steps, mut peaks) = (Vec::new(), Vec::new());
        let (mut loss_peak, mut norm_peak) = (0.0, None);
        let widen = |peak: f64, gap: f64| if gap.is_nan() { f64::INFINITY } else { peak.max(gap) };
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
        let [_, loss_floor, norm_floor] = floors(precision);
        let width = |index: usize| {
            let ahead = steps.partition_point(|&step| {
                step <= steps[index].saturating_add(LOOKAHEAD_STEPS as i64)
            });
            let (loss, norm) = peaks[ahead - 1];
            (
                BAND_FACTOR * loss.max(loss_floor),
                norm.map(|norm| BAND_FACTOR * norm.max(norm_floor)),
            )
        };
        Self { widths: (0..steps.len()).map(width).collect(), is_zero: loss_peak == 0.0, steps }
    }

    /// Whether no variant's loss ever differed, so that nothing was measured.
    pub fn is_zero(&self) -> bool {
        self.is_zero
    }

    /// From `step` on, this band is at least as wide as `wider`.
    pub fn widened_from(mut self, step: i64, wider: &Self) -> Self {
        for (&at, (loss, norm)) in
            self.steps.iter().zip(&mut self.widths).filter(|it| *it.0 >= step)
        {
            if let Some((wide_loss, wide_norm)) = wider.at(at) {
                (*loss, *norm) = (loss.max(wide_loss), norm.zip(wide_norm).map(|(a, b)| a.max(b)));
            }
        }
        self
    }

    /// A step that was not measured takes the next one's width. `None` past the last.
    pub(crate) fn at(&self, step: i64) -> Option<(f64, Option<f64>)> {
        self.widths.get(self.steps.partition_point(|&at| at < step)).copied()
    }
}
