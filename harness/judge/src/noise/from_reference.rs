//! Noise as a reference implementation shows it on one rank. The baseline has no part in that, so a
//! bug in the baseline cannot widen its own bounds.

use std::collections::BTreeMap;
use std::path::PathBuf;

use parity_schema::arm::Precision;
use parity_schema::gradient_norms::GradientNorms;
use parity_schema::record::{ArmRecord, Curve, Probe, Record};
use parity_spec::{SpecError, Table, TensorSet};

use super::flips::{self, Flip};
use super::norms::{Drift, NormNoise};
use super::{
    Band, Noise, NoiseError, Perturbation, ProbeNoise, RerunError, Rounding, SiteNoise, Trained,
    from_variants,
};
use crate::format::Format;
use crate::samples::{Compared, Samples};
use crate::tensors::{Distance, for_each, holds_routing};
use crate::{Subject, precision};

/// One token that goes to another expert moves a run as far as this precision's rounding does.
const FLIP_PRECISION: Precision = Precision::Bf16;
/// A pair that misses its bounds by at most this factor gets more samples of its noise.
const NEAR_MISS: f64 = 3.0;
/// So many more of one step.
const TAIL_SAMPLES: u64 = 3;
/// Drift is measured in so many runs, and after a near miss in so many.
const DRIFT_RUNS: u64 = 2;
const MOST_DRIFT_RUNS: u64 = 8;

/// What a [`Reference`] is asked for, unless a near miss or a flipped token asks for more.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ReferenceRuns {
    /// That of its whole runs, and of one replay at each probe.
    pub precision: Precision,
    /// That of one more replay at each probe.
    pub finer: Precision,
    /// How many whole runs it makes.
    pub whole: usize,
}

impl ReferenceRuns {
    /// For arms that compute in these precisions.
    pub fn of(one: Precision, other: Precision) -> Self {
        let precision = precision::coarser(one, other);
        Self { precision, finer: precision::row(precision).finer, whole: 1 + DRIFT_RUNS as usize }
    }
}

/// An honest implementation of a pair's training, on one rank if that fits. The tensors of its
/// records must last until the verdict. Its whole runs skip just the steps that the candidate did.
pub trait Reference {
    /// The parameters of the model.
    fn table(&self) -> &Table;

    /// The number of tokens in a step.
    fn tokens_per_step(&self) -> usize;

    /// Whether the baseline is this very run, so that it need not be made again.
    fn is_baseline(&self, precision: Precision) -> bool;

    /// Whether the baseline can run a step from given weights and routing.
    fn can_replay_baseline(&self) -> bool;

    /// The whole run, with weights and gradients kept at `probes`.
    fn train(
        &self,
        precision: Precision,
        perturbation: Option<Perturbation>,
        probes: &[i64],
    ) -> Result<Record, RerunError>;

    /// Those of the run that [`Self::train`] makes with no probes, if it has any.
    fn gradient_norms(
        &self,
        _precision: Precision,
        _perturbation: Option<Perturbation>,
    ) -> Result<GradientNorms, RerunError> {
        Ok(GradientNorms::new())
    }

    /// One step, from the weights of `start` or at step 1 from the seed, and with the routing of
    /// `start` pinned.
    fn replay(&self, replayer: Replayer, step: i64, start: &Probe) -> Result<Probe, RerunError>;

    /// As [`Self::replay`] by the reference, with those weights perturbed. `None` if it cannot.
    fn replay_perturbed(
        &self,
        _precision: Precision,
        _perturbation: Perturbation,
        _step: i64,
        _start: &Probe,
    ) -> Result<Option<Probe>, RerunError> {
        Ok(None)
    }

    /// The files of the sample of activations that came with a `replay` of `step`, if any did.
    fn samples(&self, _step: i64, _replay: &Probe) -> Vec<PathBuf> {
        Vec::new()
    }

    /// The probe of `step` in a run that goes no further. `None` if that run cannot be made.
    fn look(&self, _run: Look, _step: i64) -> Result<Option<Probe>, RerunError> {
        Ok(None)
    }

    /// Of the steps that the candidate skipped, those at which it overflows fp16 too, at `factor`
    /// times the candidate's loss scale.
    fn overflows(&self, _factor: f64) -> Result<Vec<i64>, RerunError> {
        Ok(Vec::new())
    }

    /// The baseline, run again so that it skips just the candidate's steps. `None` if it cannot be.
    fn follow_skips(&self) -> Result<Option<ArmRecord>, RerunError> {
        Ok(None)
    }
}

/// A run that is made again, to see one of its steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Look {
    /// The pair's baseline.
    Baseline,
    /// Its candidate.
    Candidate,
    /// The reference, in this precision and from weights that may be perturbed.
    Reference(Precision, Option<Perturbation>),
}

/// Who runs a step again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replayer {
    /// The pair's baseline, in its own layout and precision.
    Baseline,
    /// The reference, in this precision.
    Reference(Precision),
}

pub(super) fn measure(pair: &Trained, reference: &dyn Reference) -> Result<Noise, NoiseError> {
    let mut measurement = Measurement {
        pair,
        reference,
        notes: Vec::new(),
        sampled: BTreeMap::new(),
        honest: Vec::new(),
        drifts_like: pair.coarsest,
    };
    let band = measurement.band()?;

    let mut probes = Vec::new();
    let mut drifted = ProbeNoise::direct(pair.baseline, pair.candidate);
    drifted.retain(|it| measurement.is_one_run_at(it.step) && !pair.skipped.contains(&it.step));
    for (&step, probe) in &pair.candidate.probes {
        if !measurement.can_isolate(step, probe)? {
            continue;
        }
        drifted.retain(|direct| direct.step != step);
        // Nothing can be learnt from a step that starts after the run has blown up.
        let has_blown_up = pair.candidate.curve.at(step).is_some_and(|(loss, _)| !loss.is_finite());
        if step == 1 || !has_blown_up {
            probes.push(measurement.isolated_step(step, probe)?);
        }
    }
    if !drifted.is_empty() {
        measurement.bound_drift(&mut drifted)?;
        probes.extend(drifted);
        probes.sort_by_key(|probe| probe.step);
    }
    let norms = measurement.norms(&probes)?;
    let format = Format::of_precision(pair.precision);
    let sites = SiteNoise::measure(measurement.sampled, &measurement.honest, format, 1.0);
    Ok(Noise { sites, norms, ..Noise::new(band, probes, measurement.notes) })
}

/// Whether some of the gradients in `seen` are out of their bounds, and none is far out.
fn is_near_miss(rounding: &Rounding, due: Option<&Probe>, seen: &Probe) -> Result<bool, SpecError> {
    let due = TensorSet::open(due.map_or(&[], |probe| &probe.gradients))?;
    let seen = TensorSet::open(&seen.gradients)?;
    let mut misses = Vec::new();
    let distances = for_each(due.names(), |name| Distance::of(name, &due, &seen))?;
    let rounding =
        rounding.between(distances.iter().filter_map(|(name, it)| Some((*name, it.as_ref()?))));
    for (name, distance) in distances {
        let held = distance.map(|distance| (distance.gap, rounding.hold(name, &distance)));
        misses.extend(held.filter(|(_, it)| !it.holds).map(|(gap, it)| gap / it.bound));
    }
    Ok(!misses.is_empty() && misses.iter().all(|&miss| miss <= NEAR_MISS))
}

struct Measurement<'a> {
    pair: &'a Trained<'a>,
    reference: &'a dyn Reference,
    notes: Vec<String>,
    /// By step, the baseline's samples from the candidate's weights.
    sampled: BTreeMap<i64, Vec<PathBuf>>,
    /// The reference's samples at those steps, against the same in a finer precision.
    honest: Vec<Compared>,
    /// The precision whose rounding moves a run as far as the arms may honestly drift.
    drifts_like: Precision,
}

impl Measurement<'_> {
    /// Whether the arms have made the same updates before this step.
    fn is_one_run_at(&self, step: i64) -> bool {
        self.pair.end.is_none_or(|skipped| step <= skipped)
    }

    fn train(&self, moved: Option<Perturbation>, probes: &[i64]) -> Result<Record, NoiseError> {
        self.reference.train(self.pair.precision, moved, probes).map_err(NoiseError::Rerun)
    }

    /// The runs whose starting weights are one rounding of `like` away.
    fn perturbed(
        &self,
        like: Precision,
        runs: u64,
        probes: &[i64],
    ) -> Result<Vec<Record>, NoiseError> {
        let perturbations = (1..=runs).map(|seed| Perturbation::by_roundoff(like, seed));
        perturbations.map(|perturbation| self.train(Some(perturbation), probes)).collect()
    }

    /// Bounds from a few perturbed runs, or from more if the pair has `used` a little more than
    /// those. Drift has a long tail, and the first runs may all have stayed close by chance.
    fn sample_drift<Bounds>(
        &self,
        from_runs: impl Fn(u64) -> Result<Bounds, NoiseError>,
        used: impl Fn(&Bounds) -> f64,
    ) -> Result<Bounds, NoiseError> {
        let bounds = from_runs(DRIFT_RUNS)?;
        let used = used(&bounds);
        // In fp32, one more run that flips a token would hide far more than a near miss.
        let may_flip = self.reference.table().routing().is_some()
            && !Format::of_precision(self.pair.coarsest).is_coarse();
        let is_near_miss = used > 1.0 && used <= NEAR_MISS;
        if is_near_miss && !may_flip { from_runs(MOST_DRIFT_RUNS) } else { Ok(bounds) }
    }

    fn band(&mut self) -> Result<Band, NoiseError> {
        let plain = if self.reference.is_baseline(self.pair.precision) {
            self.pair.baseline.curve.clone()
        } else {
            self.train(None, &[])?.curve
        };
        let flipped = self.first_honest_flip()?;
        let band_like = |precision, runs| -> Result<Band, NoiseError> {
            let runs = self.perturbed(precision, runs, &[])?;
            let curves: Vec<&Curve> = runs.iter().map(|run| &run.curve).collect();
            Ok(Band::measure(&plain, &curves, precision))
        };
        let from_runs = |runs| {
            let band = band_like(self.pair.coarsest, runs)?.ended_by(self.pair.end);
            let Some(step) = flipped else { return Ok(band) };
            Ok(band.widened_from(step, &band_like(FLIP_PRECISION, runs)?))
        };
        let Trained { baseline, candidate, .. } = self.pair;
        self.sample_drift(from_runs, |band| band.used(&baseline.curve, &candidate.curve))
    }

    /// The step from which the arms choose other experts, if that began with a near tie.
    fn first_honest_flip(&mut self) -> Result<Option<i64>, NoiseError> {
        match flips::first(self.pair, self.reference)? {
            None => Ok(None),
            Some(Flip::Honest { step }) => {
                self.drifts_like = FLIP_PRECISION;
                Ok(Some(step))
            }
            Some(Flip::Unexplained { step, .. }) if !self.is_one_run_at(step) => Ok(None),
            Some(Flip::Unexplained { step, why }) => {
                self.notes.push(format!(
                    "the arms choose different experts from step {step}, and that widens no band: \
                     {why}"
                ));
                Ok(None)
            }
        }
    }

    /// For the steps whose whole gradients are not among the `probes`.
    fn norms(&self, probes: &[ProbeNoise]) -> Result<Option<NormNoise>, NoiseError> {
        let Trained { precision, baseline_norms, candidate_norms, .. } = *self.pair;
        if baseline_norms.is_empty() {
            return Ok(None);
        }
        let of = |moved| self.reference.gradient_norms(precision, moved).map_err(NoiseError::Rerun);
        let plain = if self.reference.is_baseline(precision) { baseline_norms } else { &of(None)? };
        let is_probed =
            |step| probes.iter().any(|it| (it.step, it.subject) == (step, Subject::Gradients));
        let from_runs = |runs| {
            let moved = |seed| of(Some(Perturbation::by_roundoff(self.drifts_like, seed)));
            let perturbed = (1..=runs).map(moved).collect::<Result<Vec<_>, _>>()?;
            let drift = Drift {
                plain,
                perturbed: perturbed.iter().collect(),
                probes,
                is_coarse: Format::of_precision(self.drifts_like).is_coarse(),
                is_shadow: false,
                widening: 1.0,
            };
            Ok(drift.bound(baseline_norms, |step| !is_probed(step) && self.is_one_run_at(step)))
        };
        self.sample_drift(from_runs, |noise| {
            noise.as_ref().map_or(0.0, |it| it.used(candidate_norms))
        })
    }

    /// The baseline's own probe at step 1, which starts from the candidate's weights as it is.
    fn baseline_first_step(&self) -> Option<&Probe> {
        self.pair.baseline.probes.get(&1).filter(|probe| !probe.gradients.is_empty())
    }

    /// Whether the baseline's gradients can be had from the weights that the candidate had.
    fn can_isolate(&self, step: i64, probe: &Probe) -> Result<bool, NoiseError> {
        if probe.gradients.is_empty() || step < 1 || self.pair.skipped.contains(&step) {
            return Ok(false);
        }
        if step == 1 {
            return Ok(self.baseline_first_step().is_some());
        }
        let weights = TensorSet::open(&probe.weights)?;
        let mut params = self.reference.table().params.iter();
        let are_whole = params.all(|param| weights.shape(&param.name) == Some(&param.shape));
        Ok(are_whole && self.reference.can_replay_baseline())
    }

    /// Bounds one step's gradients by that step's own rounding, with no drift in them.
    fn isolated_step(&mut self, step: i64, probe: &Probe) -> Result<ProbeNoise, NoiseError> {
        let reference = self.reference;
        let has_routing = |probe: &Probe| {
            holds_routing(probe, reference.table(), Some(reference.tokens_per_step()))
        };
        let mut start = probe.clone();
        let can_pin = has_routing(probe)?;
        if !can_pin {
            start.routing.clear();
        }
        let replay = |replayer| reference.replay(replayer, step, &start).map_err(NoiseError::Rerun);

        let routes = |record: &Record| record.digests.routing.get(&step).cloned();
        let due = routes(self.pair.baseline);
        let routes_alike = due.is_some() && due == routes(self.pair.candidate);
        let must_pin = can_pin && !routes_alike && reference.can_replay_baseline();
        let baseline_replay =
            if step > 1 || must_pin { Some(replay(Replayer::Baseline)?) } else { None };
        let baseline_is_pinned = match self.baseline_first_step() {
            Some(own) if baseline_replay.is_none() => routes_alike && has_routing(own)?,
            _ => true,
        };

        let precision = self.pair.precision;
        let coarse = replay(Replayer::Reference(precision))?;
        let fine = replay(Replayer::Reference(precision::row(precision).finer))?;
        let mut rounding = Rounding::against_finer(&coarse, &fine, precision)?;
        for arm in [&self.pair.plan.baseline, &self.pair.plan.candidate] {
            rounding = rounding.with_sum_in(arm.strategy.reduce_precision, arm.ranks());
        }
        if reference.table().routing().is_some() && !(can_pin && baseline_is_pinned) {
            rounding = rounding.pooled();
            self.notes.push(
                "an outside arm's routing cannot be pinned, so every gradient has the widest bound"
                    .into(),
            );
        } else {
            rounding = rounding.pinned();
            let files = match &baseline_replay {
                Some(replay) => reference.samples(step, replay),
                None => self.pair.baseline_samples.get(&step).cloned().unwrap_or_default(),
            };
            self.sampled.insert(step, files);
            let open = |replay| Samples::open(&reference.samples(step, replay));
            self.honest.extend(open(&fine)?.compare(&open(&coarse)?));
        }
        let due = baseline_replay.as_ref().or(self.baseline_first_step());
        if Format::of_precision(precision).is_coarse() && is_near_miss(&rounding, due, probe)? {
            rounding = rounding.with_tails(&fine, &self.perturbed_steps(step, &start)?)?;
        }
        let subject = Subject::Gradients;
        Ok(ProbeNoise { step, subject, replay: baseline_replay, rounding: Some(rounding) })
    }

    /// An error of low rank is like one number, and one sample of that may be small by chance.
    fn perturbed_steps(&self, step: i64, start: &Probe) -> Result<Vec<Probe>, NoiseError> {
        let precision = self.pair.precision;
        let mut probes = Vec::new();
        for seed in 1..=TAIL_SAMPLES {
            let perturbation = Perturbation::by_roundoff(precision, seed);
            let probe = self.reference.replay_perturbed(precision, perturbation, step, start);
            probes.extend(probe.map_err(NoiseError::Rerun)?);
        }
        Ok(probes)
    }

    /// Where no step can be replayed, tensors are compared as they are, drift and all.
    fn bound_drift(&mut self, drifted: &mut [ProbeNoise]) -> Result<(), NoiseError> {
        let steps: Vec<i64> = drifted.iter().map(|probe| probe.step.max(1)).collect();
        let plain = self.train(None, &steps)?;
        let variants = self.perturbed(self.pair.coarsest, DRIFT_RUNS, &steps)?;
        let variants: Vec<&Record> = variants.iter().collect();
        let notes = from_variants::bound(drifted, &plain, &variants, self.pair.coarsest)?;
        self.notes.extend(notes);
        Ok(())
    }
}
