//! Noise from the baseline's own command, run in the candidate's shadow.
//!
//! At each step the shadow takes the candidate's weights, and its gradients are what the
//! candidate's are held to. Then it takes the candidate's gradients, and so is its update. A second
//! shadow, with rounding noise on all that it takes, gives the bounds.

mod curves;
mod samples;

use std::collections::{BTreeMap, BTreeSet};
use std::panic::resume_unwind;
use std::path::PathBuf;

use parity_schema::float;
use parity_schema::record::{ArmRecord, Curve, Probe, Record};
use parity_schema::recording::{Flips, Microbatch, RecordedStep};
use parity_schema::words::{counted, listed, named_steps};
use parity_spec::{SpecError, TensorSet};
use serde::{Deserialize, Serialize};

use super::from_variants::bound;
use super::norms::{Drift, NormNoise, is_expert};
use super::patterns::{Pool, Spread, Spreads, UNLIKE_WIDENING};
use super::{Noise, NoiseError, ProbeNoise, RerunError, Rounding, norm_gap};
use crate::attached::{self, Repetition, recorded};
use crate::case::Side;
use crate::format::Format;
use crate::tensors::{Distance, for_each, median};
use crate::{JudgeError, Subject};

/// More than two clipping factors differ by, and enough to flip roundings inside an optimizer that
/// computes in bf16, as Muon does.
const LEAST_GRADIENT_PERTURBATION: f64 = 1.0 / (1 << 16) as f64;
/// A gradient whose noise is this many times that of the first step may have more than rounding in it.
const SUSPECT_GROWTH: f64 = 4.0;
/// A shorter gradient, such as a temperature's, passes through zero, where a norm has no bound.
const LEAST_NORM_ELEMENTS: usize = 16;

/// A baseline that can be run in the candidate's shadow.
pub trait Shadowing {
    /// The tensors of the record must last until the verdict. The first run has no perturbation.
    /// In the steps that they follow, all later runs record their
    /// [distances](RecordedStep::gradient_distances) from it, and need keep no tensors.
    fn follow(&self, perturbation: Option<ShadowPerturbation>) -> Result<ArmRecord, RerunError>;

    /// Whether the shadow reads its gradients at the same point as the baseline's own run did.
    fn reads_alike(&self) -> bool;
}

/// The relative sizes of the noise on what a shadow takes. The other sign gives the opposite noise.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ShadowPerturbation {
    /// On each weight, for forward and backward.
    pub weights: f64,
    /// On each gradient, for the update.
    pub gradients: f64,
    /// Tells one draw of the noise from another.
    pub seed: u64,
}

impl ShadowPerturbation {
    /// In fp32, a near tie that flips in the candidate flips under one of two opposite noises. In a
    /// coarse format ties flip anyway, and the risk is a first draw that was small by chance.
    fn another(self, format: Format) -> Self {
        if format.is_coarse() {
            return Self { seed: self.seed + 1, ..self };
        }
        Self { weights: -self.weights, gradients: -self.gradients, ..self }
    }
}

/// What a shadow run adds to a pair's noise.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Shadowed {
    /// Takes the place of the baseline's own.
    pub(crate) curve: Curve,
    /// From the first step on, as far as whole tensors were kept.
    pub(crate) updates: Vec<UpdateNoise>,
    /// Whether the two losses are the same quantity.
    pub(crate) has_like_losses: bool,
    /// The tensors whose updates follow from the shadow's own gradients.
    pub(crate) own_gradients: Vec<String>,
    /// By step and by the site of a router's scores, what pinning has changed.
    #[serde(default)]
    pub(crate) flips: BTreeMap<i64, BTreeMap<String, Flips>>,
    /// By step. The baseline's own run is watched at its first alone.
    #[serde(default)]
    pub(crate) microbatches: BTreeMap<i64, Vec<Microbatch>>,
    /// Saves reading the gradients again. A stored pair has none, and is judged from its files.
    #[serde(skip)]
    pub(crate) distances: Distances,
}

/// What the candidate's update at one step is held to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct UpdateNoise {
    pub(crate) step: i64,
    /// Its `weights` are those that the shadow's step ended with.
    pub(crate) replay: Probe,
    /// How far the perturbation moved each of them, in L2.
    #[serde(with = "float")]
    pub(crate) errors: BTreeMap<String, f64>,
    /// Of each gradient as the shadow's optimizer used it.
    #[serde(with = "float")]
    pub(crate) used_norms: BTreeMap<String, f64>,
    /// How far the perturbation moved each of those, relative to it.
    #[serde(with = "float")]
    pub(crate) used_errors: BTreeMap<String, f64>,
}

/// By step and by tensor, an L2 distance.
type Errors = BTreeMap<i64, BTreeMap<String, f64>>;

/// By step and by tensor, the candidate's gradient against the shadow's.
type Distances = BTreeMap<i64, BTreeMap<String, Distance>>;

struct Runs<'a> {
    baseline: &'a ArmRecord,
    candidate: &'a ArmRecord,
    shadow: ArmRecord,
    perturbed: Vec<ArmRecord>,
    format: Format,
    distances: Distances,
}

pub(super) fn measure(
    baseline: &ArmRecord,
    candidate: &ArmRecord,
    shadowing: &dyn Shadowing,
) -> Result<Noise, NoiseError> {
    attached::check_names(baseline, candidate)?;
    let follow = |perturbation| shadowing.follow(perturbation).map_err(NoiseError::Rerun);
    let shadow = follow(None)?;
    check_followed(baseline, candidate, &shadow, shadowing.reads_alike())?;

    // The baseline is trusted, so whatever it computes in counts.
    let format = Format::chosen(candidate)
        .max(Format::chosen(baseline))
        .max(Format::seen(baseline, |it| &it.activations));
    let weights = format.row().perturbation;
    let gradients = gradient_perturbation(baseline, candidate);
    let first = ShadowPerturbation { weights, gradients, seed: 0 };
    // Reading the tensors takes cores that a trainer leaves idle.
    let (perturbed, distances) = std::thread::scope(|scope| {
        let reading = scope.spawn(|| distances(&shadow, candidate));
        let perturbed = follow(Some(first));
        (perturbed, reading.join().unwrap_or_else(|panic| resume_unwind(panic)))
    });
    let perturbed = vec![perturbed?];
    let mut runs = Runs { baseline, candidate, shadow, perturbed, format, distances: distances? };
    // What a step draws by chance would pass for rounding.
    let is_first_step_unchecked = has_flipped(&runs.shadow, 1);
    if attached::owes_bits(baseline) && (is_first_step_unchecked || runs.has_noise_grown()) {
        attached::check_shadow_repeats(&follow(None)?, &runs.kept_steps())?;
    }

    let mut probes = runs.gradient_probes();
    let mut outliers = runs.steps_with_outliers(&probes);
    // A bug seldom spares a step.
    if outliers > 0 && outliers < probes.len() {
        runs.perturbed.push(follow(Some(first.another(format)))?);
        probes = runs.gradient_probes();
        outliers = runs.steps_with_outliers(&probes);
    }
    let gradients_hold = outliers == 0 && !probes.is_empty();
    let shadowed = Shadowed {
        curve: runs.curve(),
        updates: runs.updates(),
        has_like_losses: runs.has_like_losses(gradients_hold.then_some(&probes)),
        own_gradients: runs.own_gradients(),
        flips: runs.flips(),
        microbatches: runs.microbatches(),
        distances: runs.distances.clone(),
    };
    let mut notes = runs.notes();
    let mut free = runs.free_probes();
    let variants: Vec<&Record> = runs.perturbed.iter().map(|run| &run.measured).collect();
    notes.extend(bound(&mut free, &runs.shadow.measured, &variants, format.precision())?);
    probes.extend(free);
    let sites = runs.sites()?;
    let norms = runs.norms(&probes);
    Ok(Noise { shadow: Some(shadowed), sites, norms, ..Noise::new(runs.band(), probes, notes) })
}

/// Whether the shadow has sent any token to other experts than the baseline would.
fn has_flipped(shadow: &ArmRecord, step: i64) -> bool {
    recorded(shadow, step).is_some_and(|it| it.flips.values().any(|flips| flips.tokens > 0))
}

fn check_followed(
    baseline: &ArmRecord,
    candidate: &ArmRecord,
    shadow: &ArmRecord,
    reads_alike: bool,
) -> Result<(), JudgeError> {
    let unwritten = shadow.observed.recording.iter().flat_map(|it| &it.unwritten.weights);
    let (names, reasons): (Vec<String>, Vec<&String>) =
        unwritten.map(|(name, why)| (name.clone(), why)).unzip();
    if let Some(why) = reasons.first() {
        return Err(JudgeError::NothingToCompare(format!(
            "the baseline's {} cannot be written to ({why}); make that command the candidate",
            listed(&names)
        )));
    }
    let starts_alike = baseline.measured.digests.weights == candidate.measured.digests.weights;
    if !starts_alike || has_flipped(shadow, 1) {
        return Ok(());
    }
    attached::check_repetition(Side::Baseline, baseline, shadow, Repetition::Shadow, reads_alike)
}

/// Equal gradients stay equal on their way to fp32 weights, unless one arm must round the other's.
fn gradient_perturbation(baseline: &ArmRecord, candidate: &ArmRecord) -> f64 {
    let [one, other] = [baseline, candidate].map(|arm| Format::seen(arm, |it| &it.gradients));
    let stored =
        if one == other { Format::seen(baseline, |it| &it.weights) } else { one.max(other) };
    stored.row().perturbation.max(LEAST_GRADIENT_PERTURBATION)
}

/// For the steps, from the first, whose whole tensors both runs have.
fn distances(shadow: &ArmRecord, candidate: &ArmRecord) -> Result<Distances, SpecError> {
    let is_kept = |step: &i64| [shadow, candidate].iter().all(|arm| arm.updated.contains_key(step));
    let mut distances = Distances::new();
    for step in (1..).take_while(is_kept) {
        let due = TensorSet::open(gradient_files(shadow, step))?;
        let seen = TensorSet::open(gradient_files(candidate, step))?;
        let each = for_each(due.names(), |name| Distance::of(name, &due, &seen))?;
        let matched = each.into_iter().filter_map(|(name, it)| Some((name.to_owned(), it?)));
        distances.insert(step, matched.collect());
    }
    Ok(distances)
}

fn gradient_files(arm: &ArmRecord, step: i64) -> &[PathBuf] {
    arm.measured.probes.get(&step).map_or(&[], |probe| &probe.gradients)
}

fn updated_files(arm: &ArmRecord, step: i64) -> &[PathBuf] {
    arm.updated.get(&step).map_or(&[], Vec::as_slice)
}

fn used_norms(arm: &ArmRecord, step: i64) -> BTreeMap<String, f64> {
    recorded(arm, step).map(|recorded| recorded.used_norms.clone()).unwrap_or_default()
}

/// One sample may be small by chance, so no step is taken to be quieter than a tensor's usual.
fn pool(errors: &mut Errors) {
    let mut by_tensor: BTreeMap<String, Vec<f64>> = BTreeMap::new();
    for (name, &error) in errors.values().flatten() {
        by_tensor.entry(name.clone()).or_default().push(error);
    }
    let usual: BTreeMap<String, f64> =
        by_tensor.into_iter().map(|(name, all)| (name, median(all))).collect();
    for (name, error) in errors.values_mut().flatten() {
        *error = error.max(usual[name]);
    }
}

impl Runs<'_> {
    /// Those whose whole tensors both the candidate and the shadow have.
    fn kept_steps(&self) -> Vec<i64> {
        self.distances.keys().copied().collect()
    }

    fn overflowed_steps(&self) -> Vec<i64> {
        let arms = [self.candidate, &self.shadow].into_iter().chain(&self.perturbed);
        Vec::from_iter(BTreeSet::from_iter(arms.flat_map(attached::skipped_steps)))
    }

    /// The largest of the perturbed runs' `distances` from the shadow.
    fn errors(
        &self,
        steps: &[i64],
        distances: fn(&RecordedStep) -> &BTreeMap<String, f64>,
    ) -> Errors {
        let mut errors = Errors::new();
        for &step in steps {
            let of_step = errors.entry(step).or_default();
            let recorded = self.perturbed.iter().filter_map(|run| recorded(run, step));
            for (name, &gap) in recorded.flat_map(distances) {
                let error = of_step.entry(name.clone()).or_insert(0.0);
                if gap.is_finite() {
                    *error = error.max(gap);
                }
            }
        }
        pool(&mut errors);
        errors
    }

    fn has_noise_grown(&self) -> bool {
        let shares = |step: i64| -> BTreeMap<&String, f64> {
            let recorded = recorded(&self.perturbed[0], step);
            let moved = recorded.into_iter().flat_map(|it| &it.gradient_distances);
            let shares = moved.filter_map(|(name, gap)| {
                Some((name, gap / self.distances.get(&step)?.get(name)?.baseline.norm))
            });
            shares.filter(|(_, share)| share.is_finite()).collect()
        };
        let first = shares(1);
        let usual = median(first.values().copied().collect());
        let mut later = self.kept_steps().into_iter().skip(1).flat_map(shares);
        later.any(|(name, share)| {
            share > SUSPECT_GROWTH * first.get(name).map_or(usual, |own| own.max(usual))
        })
    }

    fn gradient_probes(&self) -> Vec<ProbeNoise> {
        let overflowed = self.overflowed_steps();
        let mut steps = self.kept_steps();
        steps.retain(|step| !overflowed.contains(step));
        let row = self.format.row();
        let spreads: BTreeMap<i64, Vec<Spreads>> =
            steps.iter().map(|&step| (step, self.spreads(step))).collect();
        let samples = spreads.values().flatten().collect();
        let pool = Pool { samples, epsilon: row.epsilon, widening: self.widening() };
        let probe = |(step, errors)| {
            let distances = &self.distances[&step];
            let mut rounding =
                Rounding::of_shadow(distances, &errors, row.tensor_floor, row.factor);
            let here = Vec::from_iter(spreads[&step].iter().filter(|it| !it.is_empty()));
            if self.format.is_coarse() && !here.is_empty() {
                rounding = rounding.with_patterns(&pool, &here);
            }
            let gradients = gradient_files(&self.shadow, step).to_vec();
            let replay = Some(Probe { gradients, ..Probe::default() });
            ProbeNoise { step, subject: Subject::Gradients, replay, rounding: Some(rounding) }
        };
        self.errors(&steps, |it| &it.gradient_distances).into_iter().map(probe).collect()
    }

    fn widening(&self) -> f64 {
        if attached::round_alike(self.baseline, self.candidate) { 1.0 } else { UNLIKE_WIDENING }
    }

    /// What each perturbation has done to the gradients of one step.
    fn spreads(&self, step: i64) -> Vec<Spreads> {
        let of_run = |recorded: &RecordedStep| {
            let spread = |(name, distance): (&String, &Distance)| {
                let norm = distance.baseline.norm;
                let spread = Spread {
                    gap: recorded.gradient_distances.get(name)? / norm,
                    slope: *recorded.gradient_slopes.get(name)?,
                    worst_row: *recorded.worst_rows.get(name)?,
                    norm,
                    elements: distance.elements,
                };
                (spread.gap + spread.worst_row).is_finite().then(|| (name.clone(), spread))
            };
            self.distances[&step].iter().filter_map(spread).collect()
        };
        self.perturbed.iter().filter_map(|run| recorded(run, step)).map(of_run).collect()
    }

    /// Those that a trainer keeps past the steps that the shadow has followed, with no bounds yet.
    fn free_probes(&self) -> Vec<ProbeNoise> {
        let followed = self.kept_steps().len() as i64;
        let mut probes = ProbeNoise::direct(&self.shadow.measured, &self.candidate.measured);
        probes.retain(|probe| probe.step > followed);
        for probe in &mut probes {
            let files = probe.subject.files(&self.shadow.measured.probes[&probe.step]).to_vec();
            probe.replay = Some(match probe.subject {
                Subject::Gradients => Probe { gradients: files, ..Probe::default() },
                Subject::Weights => Probe { weights: files, ..Probe::default() },
            });
        }
        probes
    }

    /// For the later steps, whose whole tensors were not kept.
    fn norms(&self, probes: &[ProbeNoise]) -> Option<NormNoise> {
        let plain = &self.shadow.gradient_norms;
        let has_experts = !self.flips().is_empty() || plain.keys().any(|name| is_expert(name));
        let drift = Drift {
            plain,
            perturbed: self.perturbed.iter().map(|run| &run.gradient_norms).collect(),
            probes,
            is_coarse: self.format.is_coarse() || has_experts,
            is_shadow: true,
            widening: self.widening(),
        };
        let overflowed = self.overflowed_steps();
        let is_long = |name: &String| {
            let first = self.distances.values().find_map(|distances| distances.get(name));
            first.is_none_or(|distance| distance.elements >= LEAST_NORM_ELEMENTS)
        };
        let mut due = plain.clone();
        due.retain(|name, _| is_long(name));
        drift.bound(&due, |step| !self.distances.contains_key(&step) && !overflowed.contains(&step))
    }

    fn steps_with_outliers(&self, probes: &[ProbeNoise]) -> usize {
        let has_outlier = |ProbeNoise { step, rounding, .. }: &&ProbeNoise| {
            let Some(rounding) = rounding else { return false };
            let mut distances = self.distances[step].iter().map(|(name, it)| (name.as_str(), it));
            let rounding = rounding.between(distances.clone());
            distances.any(|(name, distance)| !rounding.hold(name, distance).holds)
        };
        probes.iter().filter(has_outlier).count()
    }

    fn updates(&self) -> Vec<UpdateNoise> {
        let mut updates = Vec::new();
        for (step, errors) in self.errors(&self.kept_steps(), |it| &it.updated_distances) {
            let norms = used_norms(&self.shadow, step);
            let mut used_errors = BTreeMap::new();
            for (name, moved) in self.perturbed.iter().flat_map(|run| used_norms(run, step)) {
                let gap = norms.get(&name).map_or(0.0, |&norm| norm_gap(norm, moved));
                let error: &mut f64 = used_errors.entry(name).or_default();
                if gap.is_finite() {
                    *error = error.max(gap);
                }
            }
            let weights = updated_files(&self.shadow, step).to_vec();
            let replay = Probe { weights, ..Probe::default() };
            updates.push(UpdateNoise { step, replay, errors, used_norms: norms, used_errors });
        }
        updates
    }

    fn own_gradients(&self) -> Vec<String> {
        let unread = attached::unread_gradients(self.baseline, self.candidate).into_keys();
        let unwritten =
            self.shadow.observed.recording.iter().flat_map(|it| it.unwritten.gradients.keys());
        unread.map(String::from).chain(unwritten.cloned()).collect()
    }

    fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        let [due, seen] = [self.baseline, self.candidate].map(Format::chosen);
        if due != seen {
            notes.push(format!(
                "the baseline computes in {} and the candidate in {}; the coarser sets the bounds",
                due.name(),
                seen.name()
            ));
        }
        let kept = self.kept_steps().len();
        let all =
            self.candidate.measured.curve.steps.len().min(self.shadow.measured.curve.steps.len());
        if kept < all {
            notes.push(format!(
                "whole tensors were kept for {} of {all}; after that the arms drift apart, and only \
                 larger errors show. A larger --disk keeps more",
                counted(kept, "step")
            ));
        }
        let overflowed = self.overflowed_steps();
        if !overflowed.is_empty() {
            let steps = named_steps(&overflowed);
            notes.push(format!(
                "a loss scaler overflowed at {steps}, which has no gradients to compare"
            ));
        }
        notes
    }
}
