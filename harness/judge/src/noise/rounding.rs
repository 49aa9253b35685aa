//! How far honest rounding moves each tensor of one step, and each layer's routing scores.

use std::collections::BTreeMap;

use parity_schema::arm::Precision;
use parity_schema::float;
use parity_schema::record::Probe;
use parity_spec::{SpecError, TensorSet};
use serde::{Deserialize, Serialize};

use super::patterns::{Patterns, Pool, SlopeBound, Spread, Spreads};
use crate::format::Format;
use crate::tensors::{Distance, for_each, median, over_all};
use crate::{Subject, precision};

/// Rounding points every way, so it may use only this share of a bound along the tensor itself.
const SCALE_SHARE: f64 = 0.8;
/// A gradient below this share of the global norm is what rounding leaves of a true zero.
const NEGLIGIBLE: f64 = f32::EPSILON as f64;
/// Catches a first gradient that is zero or doubled, in any precision.
const UNMEASURED_BOUND: f64 = 0.9;
/// A tensor whose honest error reaches this may be a true zero, with nothing but noise in it.
const ALL_NOISE: f64 = 1.0;
/// A tensor that keeps less than this share of its norm has vanished.
const VANISHED: f64 = 0.01;
/// A perturbed step has its own rounding and the perturbation's, so only this much of it counts.
const TAIL_SHARE: f64 = 0.5;
/// Routers score in this, whatever the rest of the model computes in.
const SCORE_PRECISION: Precision = Precision::Fp32;

/// The bound of each tensor of one step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rounding {
    /// Each tensor's honest error, in relative L2.
    #[serde(with = "float")]
    errors: BTreeMap<String, f64>,
    /// No tensor is taken to be quieter than this.
    #[serde(with = "float")]
    least: f64,
    /// Turns an error into a bound.
    factor: f64,
    #[serde(with = "float")]
    negligible_norm: f64,
    /// The honest error of each layer's scores, by their name.
    scores: BTreeMap<String, ScoreGaps>,
    /// Whether both steps send every token to the same experts.
    #[serde(default)]
    is_pinned: bool,
    /// Sharper bounds, where the format is so coarse that gaps alone see little.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    patterns: Option<Patterns>,
}

/// One tensor against its bound.
#[derive(Clone, Copy)]
pub(crate) struct TensorBound {
    /// The largest gap that rounding explains.
    pub(crate) bound: f64,
    /// The furthest from 1 that it explains a slope to be.
    pub(crate) slope: f64,
    /// The largest gap of one row that it explains.
    pub(crate) row: f64,
    pub(crate) holds: bool,
    /// Whether it is only what rounding leaves of a zero, in both arms.
    pub(crate) is_true_zero: bool,
}

impl TensorBound {
    pub(crate) fn equal_bits(distance: &Distance) -> Self {
        Self { bound: 0.0, slope: 0.0, row: 0.0, holds: distance.gap == 0.0, is_true_zero: false }
    }
}

/// How far apart two layers' routing scores are. One wrong score shows only in the largest gap.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ScoreGaps {
    #[serde(with = "float")]
    pub(crate) root_mean_square: f64,
    #[serde(with = "float")]
    pub(crate) largest: f64,
}

impl ScoreGaps {
    pub(crate) fn between(one: &[f32], other: &[f32]) -> Self {
        let gaps = || one.iter().zip(other).map(|(a, b)| f64::from(a - b).abs());
        let squares: f64 = gaps().map(|gap| gap * gap).sum();
        Self {
            root_mean_square: (squares / one.len() as f64).sqrt(),
            largest: gaps().fold(0.0, f64::max),
        }
    }
}

impl Rounding {
    /// From one step in some precision, and the same step in a finer one.
    pub fn against_finer(
        own: &Probe,
        finer: &Probe,
        precision: Precision,
    ) -> Result<Self, SpecError> {
        let row = precision::row(precision);
        let mut rounding = Self { factor: row.finer_factor, ..Self::default() };
        let spreads = rounding.measure(Subject::Gradients, finer, &[own], precision)?;
        let format = Format::of_precision(precision);
        if format.is_coarse() {
            let samples = Vec::from_iter(&spreads);
            let pool = Pool { samples, epsilon: format.row().epsilon, widening: 1.0 };
            rounding = rounding.with_patterns(&pool, &pool.samples);
        }
        let has_experts = !rounding.scores.is_empty();
        if has_experts {
            rounding.least *= row.expert_widening;
            for error in rounding.errors.values_mut() {
                *error *= row.expert_widening;
            }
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
        let mut rounding =
            Self { factor: precision::row(precision).variant_factor, ..Self::default() };
        rounding.measure(subject, baseline, variants, precision)?;
        Ok(rounding)
    }

    /// From the `distances` of a shadow's gradients to a candidate's, of which only the former's
    /// norms count, and from how far a perturbation `moved` each of them in L2.
    pub(crate) fn of_shadow(
        distances: &BTreeMap<String, Distance>,
        moved: &BTreeMap<String, f64>,
        floor: f64,
        factor: f64,
    ) -> Self {
        let mut rounding = Self { factor, ..Self::default() };
        let squares = distances.values().map(|distance| distance.baseline.norm.powi(2));
        rounding.set_global_norm(squares.sum::<f64>().sqrt());
        for (name, distance) in distances {
            let norm = distance.baseline.norm;
            let error = moved.get(name).filter(|_| norm > rounding.negligible_norm);
            rounding.errors.insert(name.clone(), error.map_or(0.0, |error| error / norm));
        }
        rounding.set_least(floor);
        rounding
    }

    /// `here` are the samples of this step.
    pub(super) fn with_patterns(mut self, pool: &Pool, here: &[&Spreads]) -> Self {
        let error = |name: &str| self.errors.get(name).map_or(self.least, |it| it.max(self.least));
        self.patterns = Some(pool.patterns(here, error));
        self
    }

    /// Allows for the tails that `perturbed` steps show against the `finer` one.
    pub(super) fn with_tails(
        mut self,
        finer: &Probe,
        perturbed: &[Probe],
    ) -> Result<Self, SpecError> {
        let reference = TensorSet::open(&finer.gradients)?;
        for probe in perturbed {
            let moved = TensorSet::open(&probe.gradients)?;
            let spreads =
                Self::default().measure_tensors(Subject::Gradients, &reference, &moved)?;
            for (name, error) in &mut self.errors {
                *error = error.max(spreads.get(name).map_or(0.0, |it| TAIL_SHARE * it.gap));
            }
            self.patterns.iter_mut().for_each(|patterns| patterns.widen(&spreads, TAIL_SHARE));
        }
        Ok(self)
    }

    /// The slope of all these gradients together, and its bound if that was measured.
    pub(crate) fn hold_whole<'a>(
        &self,
        distances: impl Iterator<Item = &'a Distance> + Clone,
    ) -> Option<(f64, SlopeBound)> {
        let mean = |part: fn(&Distance) -> f64| {
            over_all(distances.clone().map(|it| (part(it), it.baseline.norm)))
        };
        let slope = mean(|it| it.scale);
        let residual = (mean(|it| it.gap.powi(2)) - (slope - 1.0).powi(2)).max(0.0).sqrt();
        let patterns = self.patterns.as_ref().filter(|_| slope.is_finite())?;
        let offsets =
            distances.clone().filter(|it| it.baseline.norm > 0.0).map(|it| it.scale - slope);
        Some((slope, patterns.whole(residual, &Vec::from_iter(offsets))))
    }

    /// For arms whose gradients are these `distances` apart, which may show that they round alike.
    pub(crate) fn between<'a>(
        &self,
        distances: impl IntoIterator<Item = (&'a str, &'a Distance)>,
    ) -> Self {
        let share = |(name, distance): (&'a str, &Distance)| {
            let share = distance.residual / self.errors.get(name)?.max(self.least);
            (share.is_finite() && distance.baseline.norm > 0.0).then_some((name, share))
        };
        let residuals = distances.into_iter().filter_map(share).collect();
        let mut narrowed = self.clone();
        narrowed.patterns.iter_mut().for_each(|patterns| patterns.narrow(&residuals));
        narrowed
    }

    /// The same of one, unless it is mostly noise, and so has no pattern to speak of.
    pub(crate) fn slope(&self, tensor: &str) -> Option<SlopeBound> {
        let error = self.errors.get(tensor)?.max(self.least);
        let patterns = self.patterns.as_ref().filter(|_| self.factor * error < ALL_NOISE)?;
        patterns.slopes.get(tensor).copied()
    }

    /// Whether a gradient of this `norm` is mostly its own rounding.
    pub(super) fn is_all_noise(&self, tensor: &str, norm: f64) -> bool {
        let error = self.errors.get(tensor).copied().unwrap_or_default();
        self.factor * error >= ALL_NOISE || norm <= self.negligible_norm
    }

    /// With `other`'s bounds where those are wider, but at most `most` times its own.
    pub(crate) fn widened_to(mut self, other: &Self, most: f64) -> Self {
        for (name, error) in &mut self.errors {
            let Some(theirs) = other.errors.get(name) else { continue };
            let wide = other.factor * theirs.max(other.least) / self.factor;
            *error = wide.min(most * error.max(self.least)).max(*error);
        }
        self
    }

    /// That of the median tensor.
    pub(crate) fn usual_bound(&self) -> f64 {
        self.factor * self.least
    }

    fn set_least(&mut self, floor: f64) {
        let moved = self.errors.values().copied().filter(|&error| error > 0.0);
        self.least = median(moved.collect()).max(floor);
    }

    /// Where nothing was measured. Past step 1, only names, shapes, NaNs and zeros are held.
    pub fn unmeasured(step: i64) -> Self {
        Self {
            least: if step <= 1 { UNMEASURED_BOUND } else { f64::INFINITY },
            factor: 1.0,
            ..Self::default()
        }
    }

    fn measure(
        &mut self,
        subject: Subject,
        reference: &Probe,
        others: &[&Probe],
        precision: Precision,
    ) -> Result<Vec<Spreads>, SpecError> {
        let tensors = TensorSet::open(subject.files(reference))?;
        let mut spreads = Vec::new();
        for other in others {
            let moved = TensorSet::open(subject.files(other))?;
            spreads.push(self.measure_tensors(subject, &tensors, &moved)?);
            if subject == Subject::Gradients {
                self.measure_scores(reference, other)?;
            }
        }
        self.set_least(precision::row(precision).floors.tensor);
        Ok(spreads)
    }

    fn measure_tensors(
        &mut self,
        subject: Subject,
        reference: &TensorSet,
        other: &TensorSet,
    ) -> Result<Spreads, SpecError> {
        let distances = for_each(reference.names(), |name| Distance::of(name, reference, other))?;
        let distances =
            Vec::from_iter(distances.into_iter().filter_map(|(name, it)| Some((name, it?))));
        if subject == Subject::Gradients {
            let squares = distances.iter().map(|(_, distance)| distance.baseline.norm.powi(2));
            let global_norm = squares.filter(|square| square.is_finite()).sum::<f64>().sqrt();
            self.negligible_norm = self.negligible_norm.max(NEGLIGIBLE * global_norm);
        }
        let mut spreads = Spreads::new();
        for (name, distance) in distances {
            let is_measure = distance.gap.is_finite() && !self.is_negligible(&distance);
            let error = self.errors.entry(name.to_owned()).or_insert(0.0);
            if is_measure {
                *error = error.max(distance.gap);
                spreads.insert(name.to_owned(), Spread::from(&distance));
            }
        }
        Ok(spreads)
    }

    fn measure_scores(&mut self, reference: &Probe, other: &Probe) -> Result<(), SpecError> {
        let reference = TensorSet::open(&reference.routing)?;
        let other = TensorSet::open(&other.routing)?;
        let floor = precision::row(SCORE_PRECISION).floors.tensor;
        for name in other.names().filter(|name| name.ends_with(".scores")) {
            if reference.shape(name) != other.shape(name) {
                continue;
            }
            let gaps = ScoreGaps::between(&other.read(name)?.values, &reference.read(name)?.values);
            let least = ScoreGaps { root_mean_square: floor, largest: floor };
            let worst = self.scores.entry(name.to_owned()).or_insert(least);
            worst.root_mean_square = worst.root_mean_square.max(gaps.root_mean_square);
            worst.largest = worst.largest.max(gaps.largest);
        }
        Ok(())
    }

    /// Whether nothing moved, so that nothing was measured.
    pub fn is_zero(&self) -> bool {
        self.largest() == 0.0
    }

    /// Allows for gradients that `ranks` ranks add up in bf16.
    pub fn with_bf16_sum(self, ranks: usize) -> Self {
        self.with_sum_in(Precision::Bf16, ranks)
    }

    /// Each addition rounds once, and roundings add up as a random walk does.
    pub(crate) fn with_sum_in(self, precision: Precision, ranks: usize) -> Self {
        let row = precision::row(precision);
        if !row.has_lossy_sums {
            return self;
        }
        let least = row.finer_factor / self.factor * row.floors.tensor * (ranks as f64).sqrt();
        // The patterns were measured without that sum, and hold only where it is the lesser noise.
        let patterns = self.patterns.filter(|_| least <= self.least);
        Self { least: self.least.max(least), patterns, ..self }
    }

    /// Allows any tensor the noise of the noisiest, as when a token may go to any expert. Later
    /// layers' scores then follow from other experts, and have no bound.
    pub fn pooled(self) -> Self {
        let least = self.least.max(self.largest());
        Self { least, scores: BTreeMap::new(), patterns: None, ..self }
    }

    fn largest(&self) -> f64 {
        self.errors.values().copied().fold(0.0, f64::max)
    }

    fn is_negligible(&self, distance: &Distance) -> bool {
        distance.baseline.norm <= self.negligible_norm
            && distance.candidate.norm <= self.negligible_norm
    }

    /// For bounds that were not measured, so that the residue of a true zero is still let off.
    pub(crate) fn set_global_norm(&mut self, norm: f64) {
        if norm.is_finite() {
            self.negligible_norm = self.negligible_norm.max(NEGLIGIBLE * norm);
        }
    }

    /// For steps that send every token to the same experts.
    pub(crate) fn pinned(self) -> Self {
        Self { is_pinned: true, ..self }
    }

    /// A tensor that was not measured under this name gets the widest bound.
    pub(crate) fn hold(&self, tensor: &str, distance: &Distance) -> TensorBound {
        let error = self.errors.get(tensor).copied().unwrap_or_else(|| self.largest());
        let mut bound = self.factor * error.max(self.least);
        // Past 1 the baseline is mostly noise itself, and a gap relative to it can be far larger.
        bound *= bound.max(1.0);
        let is_true_zero = self.is_negligible(distance);
        if is_true_zero && distance.gap > bound {
            let [bound, slope, row] = [f64::INFINITY; 3];
            return TensorBound { bound, slope, row, holds: true, is_true_zero };
        }
        let sharp = self.slope(tensor).filter(|_| !is_true_zero);
        let slope = sharp.map_or(f64::INFINITY, SlopeBound::at_one_step).min(SCALE_SHARE * bound);
        let row = sharp.and(self.patterns.as_ref()).and_then(|patterns| patterns.rows.get(tensor));
        let row = row.copied().unwrap_or(f64::INFINITY);
        let scale_holds = (distance.scale - 1.0).abs() <= slope || bound.is_infinite();
        let is_lost = !is_true_zero && self.is_lost(tensor, error, distance);
        let holds = distance.gap <= bound && scale_holds && distance.rows.worst <= row && !is_lost;
        TensorBound { bound, slope, row, holds, is_true_zero }
    }

    /// No bound is wide enough for a tensor that has vanished, or is no longer finite.
    fn is_lost(&self, tensor: &str, error: f64, distance: &Distance) -> bool {
        let Distance { baseline, candidate, .. } = distance;
        let has_vanished = error < ALL_NOISE && candidate.norm < VANISHED * baseline.norm;
        // Unless routing is pinned, an expert may honestly get no token.
        let may_be_idle = !self.is_pinned && tensor.contains("experts.");
        !candidate.norm.is_finite() || (has_vanished && !may_be_idle)
    }

    /// `None` if no honest run recorded this layer's scores.
    pub(crate) fn score_bounds(&self, layer: usize) -> Option<ScoreGaps> {
        let errors = self.scores.get(&format!("{layer}.scores"))?;
        Some(ScoreGaps {
            root_mean_square: self.factor * errors.root_mean_square,
            largest: self.factor * errors.largest,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holds(rounding: &Rounding, baseline: [f32; 2], candidate: [f32; 2]) -> bool {
        rounding.hold("w", &Distance::between(&baseline, &candidate)).holds
    }

    #[test]
    fn a_wrong_scale_has_less_room_than_noise() {
        let rounding = Rounding { least: 0.02, factor: 5.0, ..Rounding::default() };
        assert!(holds(&rounding, [1.0, 0.0], [1.0, 0.09]));
        assert!(!holds(&rounding, [1.0, 0.0], [1.09, 0.0]));
    }

    /// Of 8 gradients with 2% of noise, much of it along them.
    fn slopes_hold(across: f32, factors: [f32; 8]) -> [bool; 2] {
        let names = ["a", "b", "c", "d", "e", "f", "g", "h"];
        let spread = Spread { gap: 0.02, slope: 0.008, worst_row: 0.1, norm: 1.0, elements: 999 };
        let spreads = Spreads::from(names.map(|name| (name.to_owned(), spread)));
        let pool = Pool { samples: vec![&spreads], epsilon: 2f64.powi(-7), widening: 1.0 };
        let errors = names.map(|name| (name.to_owned(), 0.02)).into();
        let rounding = Rounding { errors, least: 0.02, factor: 5.0, ..Rounding::default() };
        let distances = factors.map(|factor| Distance::between(&[1.0, 0.0], &[factor, across]));
        let rounding = rounding.with_patterns(&pool, &[&spreads]);
        let rounding = rounding.between(names.into_iter().zip(&distances));
        let (slope, bound) = rounding.hold_whole(distances.iter()).unwrap();
        [rounding.hold("a", &distances[0]).holds, (slope - 1.0).abs() <= bound.at_one_step()]
    }

    #[test]
    fn a_slope_has_less_room_between_arms_that_round_alike() {
        let one = [1.03, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0];
        assert_eq!(slopes_hold(0.02, one), [true, true]);
        assert_eq!(slopes_hold(0.002, one), [false, true]);
        assert_eq!(slopes_hold(0.002, [1.01; 8]), [true, false]);
        let scattered = [1.009, 1.011, 1.009, 1.011, 1.009, 1.011, 1.009, 1.011];
        assert_eq!(slopes_hold(0.002, scattered), [true, true]);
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
        assert!(!holds(&Rounding::unmeasured(9), [1.0, 2.0], [0.0, 0.0]));
        assert!(!holds(&Rounding::unmeasured(9), [1.0, 2.0], [f32::INFINITY, 2.0]));
        assert!(holds(&Rounding::unmeasured(9), [1.0, 2.0], [2.0, 1.0]));
    }
}
