//! An arm's recorded weights against AdamW on its own recorded gradients. The moments are rebuilt
//! from those, so this reaches as far as every step was recorded from the first.

use std::collections::{BTreeMap, BTreeSet};

use parity_schema::record::ArmRecord;
use parity_schema::settings::Training;
use parity_schema::words::{counted, listed};
use parity_spec::{SpecError, TensorSet};

use super::settings;
use crate::case::{Case, Side};
use crate::coverage::widest;
use crate::findings::{Findings, Symptom};
use crate::skips::is_skipped;
use crate::tensors::{global_norm, sort_backward, square_sum};

/// The share of a step's change that it may be off by. Rebuilt moments lack the arm's roundings and
/// its own clip factor, so a tensor is held as a whole, and more loosely than an audit holds it.
const CHANGE_TOLERANCE: f64 = 1e-3;
/// The share of a weight that it may be off by besides: it is rounded in its decay and its change.
const WEIGHT_TOLERANCE: f64 = 2.0 * f32::EPSILON as f64;

/// One recorded update.
struct Update {
    gradients: TensorSet,
    before: TensorSet,
    after: TensorSet,
    /// What clipping multiplies the gradients by.
    clip: f64,
}

/// An arm's updates, from its first.
struct History<'a> {
    training: &'a Training,
    updates: Vec<Update>,
}

/// Ways in which an update may have been made.
#[derive(Clone, Copy, PartialEq)]
enum Rule {
    AsDue,
    Unclipped,
    ClippedAlone,
    Undecayed,
    Uncorrected,
    Frozen,
}

/// A tensor, and the first of its updates that is not AdamW's.
struct Miss<'a> {
    tensor: &'a str,
    step: usize,
}

/// One tensor's updates, as far as they were recorded and a rule explains them.
struct Trail {
    /// Of each such update: what was allowed, as a share of the change.
    bounds: Vec<f64>,
    /// The update, counted from 1, that the rule does not explain.
    miss: Option<usize>,
}

/// What an arm's recorded weights let this see.
#[derive(Default)]
pub(super) struct Rebuilt {
    /// By step, the widest bound of any tensor, as a share of its change.
    pub(super) bounds: BTreeMap<i64, f64>,
    /// What was due and is not there, in words.
    pub(super) missing: Vec<String>,
}

impl Rebuilt {
    fn of(trails: &[(&str, Trail)], updates: usize) -> Self {
        let mut rebuilt = Self::default();
        for (step, index) in (1..).zip(0..updates) {
            let bound = |(_, trail): &(&str, Trail)| {
                trail.bounds.get(index).copied().unwrap_or(f64::INFINITY)
            };
            if let Some(widest) = widest(trails.iter().map(bound)) {
                rebuilt.bounds.insert(step, widest);
            }
        }
        let is_cut = |trail: &Trail| trail.miss.is_none() && trail.bounds.len() < updates;
        let cut = trails.iter().filter(|(_, trail)| is_cut(trail));
        let names: Vec<String> = cut.map(|(name, _)| name.to_string()).collect();
        if !names.is_empty() {
            rebuilt.missing.push(format!("some weights or gradients of {}", listed(&names)));
        }
        rebuilt
    }
}

pub(super) fn check(
    case: &Case,
    side: Side,
    arm: &ArmRecord,
    training: &Training,
    findings: &mut Findings,
) -> Result<Rebuilt, SpecError> {
    let history = History::open(arm, training)?;
    let names = history.updates.iter().flat_map(|update| update.gradients.names());
    let mut trails = Vec::new();
    let mut misses = Vec::new();
    for tensor in BTreeSet::from_iter(names) {
        let trail = history.follow(tensor, Rule::AsDue)?;
        misses.extend(trail.miss.map(|step| Miss { tensor, step }));
        trails.push((tensor, trail));
    }
    let rebuilt = Rebuilt::of(&trails, history.updates.len());
    sort_backward(&mut misses, case.table, |miss| miss.tensor);
    let Some(&Miss { tensor, step }) = misses.iter().min_by_key(|miss| miss.step) else {
        return Ok(rebuilt);
    };

    let mut settings = Vec::new();
    let cause = if history.is_explained(&misses, Rule::Frozen)? {
        "not at all".into()
    } else if history.is_explained(&misses, Rule::Unclipped)? {
        let clip = history.updates[step - 1].clip;
        format!("from unclipped gradients (clipping by {clip:.2} did not reach them)")
    } else if history.is_explained(&misses, Rule::ClippedAlone)? {
        "from gradients that were each clipped by their own norm".into()
    } else if history.is_explained(&misses, Rule::Undecayed)? {
        "without weight decay".into()
    } else if history.is_explained(&misses, Rule::Uncorrected)? {
        "with no bias correction".into()
    } else {
        settings = settings::unlike(training, arm, step as i64);
        "otherwise than by AdamW on its own gradients".into()
    };
    let names: Vec<String> = misses.iter().map(|miss| miss.tensor.to_owned()).collect();
    let tensors = counted(names.len(), "tensor");
    let seen = format!("by step {step} the {side} updated {tensors} {cause}: {}", listed(&names));
    let message = [vec![seen], settings].concat().join("; ");
    findings.fail(Symptom::Update, Some(step as i64), Some(tensor), message);
    Ok(rebuilt)
}

impl<'a> History<'a> {
    fn open(arm: &ArmRecord, training: &'a Training) -> Result<Self, SpecError> {
        let record = &arm.measured;
        let mut updates = Vec::new();
        for step in 1..training.steps as i64 {
            let Some(now) = record.probes.get(&step) else { break };
            let Some(next) = record.probes.get(&(step + 1)) else { break };
            if now.gradients.is_empty() || now.weights.is_empty() || next.weights.is_empty() {
                break;
            }
            let gradients = TensorSet::open(&now.gradients)?;
            let norm = global_norm(&gradients)?;
            if !norm.is_finite() && is_skipped(arm, step) {
                break;
            }
            updates.push(Update {
                gradients,
                before: TensorSet::open(&now.weights)?,
                after: TensorSet::open(&next.weights)?,
                clip: training.clip_factor(norm),
            });
        }
        Ok(Self { training, updates })
    }

    fn is_explained(&self, misses: &[Miss], rule: Rule) -> Result<bool, SpecError> {
        for miss in misses {
            if self.follow(miss.tensor, rule)?.miss.is_some() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn follow(&self, name: &str, rule: Rule) -> Result<Trail, SpecError> {
        let shape = self.updates[0].gradients.shape(name);
        let mut bounds = Vec::new();
        let mut moments = Vec::new();
        for (step, update) in (1..).zip(&self.updates) {
            let sets = [&update.gradients, &update.before, &update.after];
            if shape.is_none() || sets.iter().any(|set| set.shape(name) != shape) {
                break;
            }
            let gradient = update.gradients.read(name)?.values;
            let before = update.before.read(name)?.values;
            let after = update.after.read(name)?.values;
            let adamw = self.training.adamw(step);
            let clip = match rule {
                Rule::Unclipped => 1.0,
                Rule::ClippedAlone => self.training.clip_factor(square_sum(&gradient).sqrt()),
                _ => update.clip,
            };
            let decay =
                if matches!(rule, Rule::Undecayed | Rule::Frozen) { 1.0 } else { adamw.decay };
            let rate = self.training.learning_rate(step);

            moments.resize(gradient.len(), [0.0; 2]);
            let mut gap_squares = 0.0;
            let mut change_squares = 0.0;
            for (index, moments) in moments.iter_mut().enumerate() {
                *moments = adamw.moments(*moments, clip * f64::from(gradient[index]));
                let change = match rule {
                    Rule::Frozen => 0.0,
                    Rule::Uncorrected => {
                        rate * moments[0] / (moments[1].sqrt() + self.training.eps)
                    }
                    _ => adamw.change(*moments),
                };
                let gap = f64::from(after[index]) + change - decay * f64::from(before[index]);
                gap_squares += gap * gap;
                change_squares += change * change;
            }
            let allowed = CHANGE_TOLERANCE * change_squares.sqrt()
                + WEIGHT_TOLERANCE * square_sum(&before).sqrt();
            let became_nan = gap_squares.is_nan() && allowed.is_finite();
            if became_nan || gap_squares.sqrt() > allowed {
                return Ok(Trail { bounds, miss: Some(step) });
            }
            // A tensor with no gradient yet has no change to be relative to.
            bounds.push(if change_squares == 0.0 { 0.0 } else { allowed / change_squares.sqrt() });
        }
        Ok(Trail { bounds, miss: None })
    }
}
