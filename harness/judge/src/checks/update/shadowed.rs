//! The candidate's updates against those that the baseline makes of the same weights and gradients.
//!
//! No rule of any optimizer is known here. With equal gradients and an equal history, two honest
//! ones agree to fp32 rounding, whatever the model computes in.

use std::collections::{BTreeMap, BTreeSet};

use parity_schema::record::ArmRecord;
use parity_schema::result::Check;
use parity_schema::words::{counted, listed};
use parity_spec::{SpecError, TensorSet};

use super::norm_roundings;
use crate::adamw::FP32_ROUNDOFF;
use crate::attached;
use crate::case::Case;
use crate::coverage::{BLIND, Seen, widest};
use crate::findings::{Findings, Symptom};
use crate::format::Format;
use crate::noise::{Shadowed, UpdateNoise, norm_gap};
use crate::tensors::{Distance, absolute_gap, for_each, median, sort_backward, square_sum};

/// An update, or a gradient's norm, may be off by this many times what the perturbation does to it.
const NOISE_FACTOR: f64 = 8.0;
/// The share of a change that it may be off by besides: kernels round an optimizer's constants.
const CHANGE_TOLERANCE: f64 = 1e-4;
/// A weight is rounded in its decay and in its change.
const WEIGHT_ROUNDINGS: f64 = 2.0;
/// What one clipping function adds to the norm, and another may not.
const CLIP_EPSILON: f64 = 1e-6;
/// Rates that are further apart than this are not one rate, computed in two ways.
const RATE_TOLERANCE: f64 = 1e-5;
/// An update that is held to this has no room for another rate.
const SHARP_BOUND: f64 = 1e-3;

pub(in crate::checks) fn check(
    case: &Case,
    shadow: &Shadowed,
    findings: &mut Findings,
) -> Result<(), SpecError> {
    let has_failed = check_trained(case, findings) | check_master_weights(case, findings);
    let mut weights = Weights::at_start(case.candidate)?;
    let mut seen = Seen::default();
    let mut missing = Vec::new();
    let mut blind = BTreeSet::new();
    let mut sharp_steps = Vec::new();
    let skipped = attached::skipped_steps(case.candidate);
    // Two clipping factors honestly differ, and an optimizer remembers that.
    let mut clip_gap = 0.0_f64;
    for update in &shadow.updates {
        let step = update.step;
        let Some(files) = case.candidate.updated.get(&step) else {
            missing.push(format!("the candidate's weights after step {step}"));
            break;
        };
        let after = TensorSet::open(files)?;
        let used = UsedGradients::of(case, update, &after);
        clip_gap = clip_gap.max(used.honest_gap);
        let mut changes = compare(case, update, &weights, &after, clip_gap)?;
        findings.differs |= changes.iter().any(|change| change.gap != 0.0);
        let bound = widest(changes.iter().filter_map(Change::bound));
        if let Some(bound) = bound.filter(|_| !skipped.contains(&step)) {
            seen.add(bound);
        }
        if bound.is_some_and(|bound| bound <= SHARP_BOUND) {
            sharp_steps.push(step);
        }
        let is_blind = |change: &&Change| change.bound().is_some_and(|bound| bound >= BLIND);
        blind.extend(changes.iter().filter(is_blind).map(|change| change.name.clone()));

        changes.retain(|change| !change.holds());
        sort_backward(&mut changes, None, |change| &change.name);
        used.report(step, findings);
        if !has_failed && used.outliers.is_empty() {
            report(case, step, &changes, findings);
        }
        if findings.has_failed(Check::Update) {
            break;
        }
        weights.later.push(after);
    }
    check_rates(case, &sharp_steps, findings);

    let mut unseen = Vec::new();
    if !blind.is_empty() {
        let names = listed(&Vec::from_iter(blind));
        unseen.push(format!("{names}, whose change is no larger than its rounding"));
    }
    if !shadow.own_gradients.is_empty() {
        findings.note(format!(
            "the baseline could not take the candidate's gradients of {}, so their updates were \
             compared as changes from each arm's own; that sees only what is larger than the \
             optimizer makes of rounding",
            listed(&shadow.own_gradients)
        ));
    }
    let why_not = "the weights' bounds are as large as their change";
    findings.claim(Check::Update).saw(seen, why_not).missing(missing).unseen(unseen);
    Ok(())
}

/// Returns whether some weight is trained in one arm alone.
fn check_trained(case: &Case, findings: &mut Findings) -> bool {
    let states = |arm: &ArmRecord| -> BTreeMap<String, bool> {
        let tensors = arm.observed.recording.iter().flat_map(|recording| &recording.tensors);
        tensors.map(|tensor| (tensor.name.clone(), tensor.is_trained)).collect()
    };
    let mut has_failed = false;
    for ((side, own), (_, other)) in case.arms().into_iter().zip(case.arms().into_iter().rev()) {
        let theirs = states(other);
        let is_frozen =
            |(name, is_trained): &(String, bool)| !is_trained && theirs.get(name) == Some(&true);
        let frozen: Vec<String> =
            states(own).into_iter().filter(is_frozen).map(|it| it.0).collect();
        if let Some(first) = frozen.first() {
            let message =
                format!("the {side} has frozen {}, which the other arm trains", listed(&frozen));
            findings.fail(Symptom::State, Some(1), Some(first), message);
            has_failed = true;
        }
    }
    has_failed
}

/// Returns whether the arms keep them in different formats.
fn check_master_weights(case: &Case, findings: &mut Findings) -> bool {
    let [seen, due] = case.arms().map(|(_, arm)| Format::seen(arm, |dtypes| &dtypes.weights));
    if seen != due {
        let message = format!(
            "the candidate updates its weights in {}, and the baseline in {}; the coarser loses \
             every change that is below its last digit",
            seen.name(),
            due.name()
        );
        findings.fail(Symptom::State, Some(1), None, message);
    }
    seen != due
}

/// The candidate's weights as its steps so far have left them.
struct Weights {
    start: TensorSet,
    later: Vec<TensorSet>,
}

impl Weights {
    fn at_start(candidate: &ArmRecord) -> Result<Self, SpecError> {
        let first = candidate.measured.probes.get(&1);
        let start = TensorSet::open(first.map_or(&[], |probe| &probe.weights))?;
        Ok(Self { start, later: Vec::new() })
    }

    fn holding(&self, name: &str) -> &TensorSet {
        self.later.iter().rfind(|set| set.shape(name).is_some()).unwrap_or(&self.start)
    }
}

/// One tensor's change in the candidate, against its change in the shadow.
struct Change {
    name: String,
    distance: Distance,
    /// In L2, as `allowed` is.
    gap: f64,
    allowed: f64,
    /// Whether every new weight is a bf16 value, in the candidate alone.
    is_rounded: bool,
}

impl Change {
    /// A weight that is not finite never does.
    fn holds(&self) -> bool {
        self.gap <= self.allowed
    }

    /// As a share of the change. `None` where the shadow made none, and the candidate did.
    fn bound(&self) -> Option<f64> {
        match self.distance.baseline.norm {
            0.0 => (self.gap == 0.0).then_some(0.0),
            norm => Some(self.allowed / norm),
        }
    }
}

fn compare(
    case: &Case,
    update: &UpdateNoise,
    weights: &Weights,
    after: &TensorSet,
    clip_gap: f64,
) -> Result<Vec<Change>, SpecError> {
    let replayed = TensorSet::open(&update.replay.weights)?;
    let last_digit = Format::seen(case.baseline, |dtypes| &dtypes.weights).row().epsilon;
    let names: BTreeSet<&str> = replayed.names().chain(after.names()).collect();
    let in_baseline = &case.baseline.measured.digests.weights;
    let changes = for_each(names, |name| {
        let before = weights.holding(name);
        let or_before = |set| if TensorSet::shape(set, name).is_some() { set } else { before };
        let (due, seen) = (or_before(&replayed), or_before(after));
        // The gradients' check reports a tensor that one arm lacks, or has in another shape.
        let is_in_both = in_baseline.contains_key(name);
        let shape = before.shape(name);
        if !is_in_both || shape.is_none() || due.shape(name) != shape || seen.shape(name) != shape {
            return Ok(None);
        }
        let before = before.read(name)?.values;
        let due = due.read(name)?.values;
        let seen = seen.read(name)?.values;
        let change = |after: &[f32]| -> Vec<f32> {
            after.iter().zip(&before).map(|(after, before)| after - before).collect()
        };
        let due_change = change(&due);
        let distance = Distance::between(&due_change, &change(&seen));
        // In a coarse format, one element that rounds the other way is all of a small tensor's gap.
        // Only one that the update moves by half of its last digit can.
        let one_flip = (last_digit * largest(&before)).min(largest(&due_change));
        let rounding = (f64::from(f32::EPSILON) * square_sum(&before).sqrt()).max(one_flip);
        let allowed = NOISE_FACTOR * update.errors.get(name).copied().unwrap_or(0.0)
            + (CHANGE_TOLERANCE + 2.0 * clip_gap) * distance.baseline.norm
            + WEIGHT_ROUNDINGS * rounding;
        let is_bf16 = |values: &[f32]| values.iter().all(|&it| Format::Bf16.round(it) == it);
        let is_rounded = is_bf16(&seen) && !is_bf16(&due);
        let gap = absolute_gap(&due, &seen);
        Ok(Some(Change { name: name.to_owned(), distance, gap, allowed, is_rounded }))
    })?;
    Ok(changes.into_iter().filter_map(|(_, change)| change).collect())
}

fn largest(values: &[f32]) -> f64 {
    values.iter().fold(0.0_f32, |largest, value| largest.max(value.abs())).into()
}

fn rates(arm: &ArmRecord, step: i64) -> Vec<f64> {
    let mut steps = arm.observed.run.iter().flat_map(|run| &run.steps);
    let mut rates = steps.find(|it| it.step == step).map(|it| it.rates.clone()).unwrap_or_default();
    rates.sort_by(f64::total_cmp);
    rates
}

/// In words, if both arms have rates at this step and they are not the same.
fn other_rates(case: &Case, step: i64) -> Option<String> {
    let due = rates(case.baseline, step);
    let seen = rates(case.candidate, step);
    let covers = |one: &[f64], other: &[f64]| {
        one.iter().all(|&rate| other.iter().any(|&it| norm_gap(rate, it) <= RATE_TOLERANCE))
    };
    let spell = |rates: &[f64]| listed(&Vec::from_iter(rates.iter().map(|it| format!("{it:.3e}"))));
    let differ =
        !(due.is_empty() || seen.is_empty() || (covers(&due, &seen) && covers(&seen, &due)));
    differ.then(|| {
        format!("the learning rate is {} against the baseline's {}", spell(&seen), spell(&due))
    })
}

/// Other rates are a finding, unless a sharp step has shown that they come to the same update.
fn check_rates(case: &Case, sharp_steps: &[i64], findings: &mut Findings) {
    if findings.has_failed(Check::Update) {
        return;
    }
    let steps = case.candidate.measured.curve.steps.iter();
    let parted = steps.filter_map(|&step| Some((step, other_rates(case, step)?))).next();
    if let Some((step, words)) = parted.filter(|(step, _)| !sharp_steps.contains(step)) {
        findings.fail(Symptom::Update, Some(step), None, format!("at step {step} {words}"));
    }
}

/// `outliers` are in backward order.
fn report(case: &Case, step: i64, outliers: &[Change], findings: &mut Findings) {
    let Some(first) = outliers.first() else { return };
    let all = |is_so: fn(&Change) -> bool| outliers.iter().all(is_so);
    let Distance { gap, scale, residual, baseline, candidate, .. } = first.distance;
    let problem = if !candidate.norm.is_finite() {
        "is not finite".into()
    } else if all(|it| it.distance.candidate.norm == 0.0) {
        "is zero".into()
    } else if baseline.norm == 0.0 {
        "should be zero, and is not".into()
    } else {
        let explained = first.allowed / baseline.norm;
        let size = format!("(a gap of {gap:.1e}, where rounding explains {explained:.1e})");
        if all(|it| it.is_rounded) {
            format!("leaves weights that are rounded to bf16 {size}")
        } else if residual < gap / 10.0 {
            format!("is {scale:.4} times the baseline's {size}")
        } else {
            format!("is off {size}")
        }
    };
    let mut message =
        format!("at step {step}, from the same gradients, the update of {} {problem}", first.name);
    if let Some(rates) = other_rates(case, step) {
        message += &format!("; {rates}");
    }
    if outliers.len() > 1 {
        message += &format!("; {} are off in all", counted(outliers.len(), "tensor"));
    }
    findings.fail(Symptom::Update, Some(step), Some(&first.name), message);
}

/// What became of one step's gradients between where they were read and the optimizer.
struct UsedGradients {
    /// Each name, with its norm in the candidate over its norm in the shadow.
    outliers: Vec<(String, f64)>,
    compared: usize,
    /// The usual gap among those that hold.
    honest_gap: f64,
}

impl UsedGradients {
    fn of(case: &Case, update: &UpdateNoise, tensors: &TensorSet) -> Self {
        let recorded =
            |arm: &'_ ArmRecord| arm.observed.recording.as_ref()?.at(update.step).cloned();
        let own = recorded(case.candidate).unwrap_or_default();
        let [one, other] = case.arms().map(|(_, arm)| Format::seen(arm, |it| &it.gradients));
        let tolerance = norm_roundings(tensors) * FP32_ROUNDOFF
            + 2.0 * one.max(other).row().epsilon
            + own.clip_norm.map_or(0.0, |limit| 2.0 * CLIP_EPSILON / limit);
        let mut outliers = Vec::new();
        let mut honest = Vec::new();
        for (name, &seen) in &own.used_norms {
            let Some(&due) = update.used_norms.get(name) else { continue };
            let noise = update.used_errors.get(name).copied().unwrap_or(0.0);
            // The gradients' check reports those that are zero or not finite in one arm alone.
            match norm_gap(due, seen) {
                gap if gap <= tolerance + NOISE_FACTOR * noise => honest.push(gap),
                gap if gap.is_finite() => outliers.push((name.clone(), seen / due)),
                _ => {}
            }
        }
        sort_backward(&mut outliers, None, |(name, _)| name);
        Self { compared: outliers.len() + honest.len(), outliers, honest_gap: median(honest) }
    }

    fn report(&self, step: i64, findings: &mut Findings) {
        let Some((first, factor)) = self.outliers.first() else { return };
        let names: Vec<String> = self.outliers.iter().map(|(name, _)| name.clone()).collect();
        let which =
            if names.len() == self.compared { "every tensor".into() } else { listed(&names) };
        let message = format!(
            "at step {step}, from the same gradients, the candidate's optimizer gets {factor:.4} \
             times what the baseline's gets for {first}: clipping, or whatever follows it, differs \
             for {which}"
        );
        findings.fail(Symptom::Update, Some(step), Some(first), message);
    }
}
