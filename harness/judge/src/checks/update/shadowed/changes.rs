//! What one step did to each weight, in the candidate and in the shadow.

use std::collections::BTreeSet;

use multiversion::multiversion;
use parity_schema::record::ArmRecord;
use parity_spec::{SpecError, TensorSet};

use super::NOISE_FACTOR;
use crate::case::Case;
use crate::format::Format;
use crate::noise::UpdateNoise;
use crate::tensors::{Distance, DistanceSums, for_each, gap_squares, is_bf16, square_sum};

/// The share of a change that it may be off by: kernels round an optimizer's constants.
const CHANGE_TOLERANCE: f64 = 1e-4;
/// A weight is rounded in its decay and in its change.
const WEIGHT_ROUNDINGS: f64 = 2.0;

/// The candidate's weights as its steps so far have left them.
pub(super) struct Weights {
    start: TensorSet,
    later: Vec<TensorSet>,
}

impl Weights {
    pub(super) fn at_start(candidate: &ArmRecord) -> Result<Self, SpecError> {
        let first = candidate.measured.probes.get(&1);
        let start = TensorSet::open(first.map_or(&[], |probe| &probe.weights))?;
        Ok(Self { start, later: Vec::new() })
    }

    pub(super) fn advance_to(&mut self, after: TensorSet) {
        self.later.push(after);
    }

    fn holding(&self, name: &str) -> &TensorSet {
        self.later.iter().rfind(|set| set.shape(name).is_some()).unwrap_or(&self.start)
    }
}

/// One tensor's change in the candidate, against its change in the shadow.
pub(super) struct Change {
    pub(super) name: String,
    pub(super) distance: Distance,
    /// In L2, as `allowed` is.
    pub(super) gap: f64,
    pub(super) allowed: f64,
    /// Whether every new weight is a bf16 value, in the candidate alone.
    pub(super) is_rounded: bool,
}

impl Change {
    /// A weight that is not finite never does.
    pub(super) fn holds(&self) -> bool {
        self.gap <= self.allowed
    }

    /// As a share of the change. `None` where the shadow made none, and the candidate did.
    pub(super) fn bound(&self) -> Option<f64> {
        match self.distance.baseline.norm {
            0.0 => (self.gap == 0.0).then_some(0.0),
            norm => Some(self.allowed / norm),
        }
    }
}

pub(super) fn compare(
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
        let mut sums = ChangeSums::default();
        TensorSet::read_pieces([before, due, seen], name, |pieces| sums.add(pieces))?;
        let distance = sums.changes.distance();
        // In a coarse format, one element that rounds the other way is all of a small tensor's gap.
        // Only one that the update moves by half of its last digit can.
        let one_flip = (last_digit * sums.largest_weight).min(sums.largest_change);
        let rounding = (f64::from(f32::EPSILON) * sums.weight_squares.sqrt()).max(one_flip);
        let allowed = NOISE_FACTOR * update.errors.get(name).copied().unwrap_or(0.0)
            + (CHANGE_TOLERANCE + 2.0 * clip_gap) * distance.baseline.norm
            + WEIGHT_ROUNDINGS * rounding;
        let is_rounded = sums.is_due_finer && !sums.is_seen_finer;
        let gap = sums.gap_squares.sqrt();
        Ok(Some(Change { name: name.to_owned(), distance, gap, allowed, is_rounded }))
    })?;
    Ok(changes.into_iter().filter_map(|(_, change)| change).collect())
}

/// Of one tensor, for the pieces so far.
#[derive(Default)]
struct ChangeSums {
    changes: DistanceSums,
    /// Between the two new weights.
    gap_squares: f64,
    /// Of the weights that the step started from.
    weight_squares: f64,
    largest_weight: f64,
    /// In the shadow.
    largest_change: f64,
    /// Whether the shadow, or the candidate, has a new weight that is no bf16 value.
    is_due_finer: bool,
    is_seen_finer: bool,
}

impl ChangeSums {
    fn add(&mut self, [before, due, seen]: [&[f32]; 3]) {
        let change = |after: &[f32]| -> Vec<f32> {
            after.iter().zip(before).map(|(after, before)| after - before).collect()
        };
        let due_change = change(due);
        self.changes.add(&due_change, &change(seen));
        self.gap_squares += gap_squares(due, seen);
        self.weight_squares += square_sum(before);
        self.largest_weight = self.largest_weight.max(largest(before));
        self.largest_change = self.largest_change.max(largest(&due_change));
        self.is_due_finer = self.is_due_finer || !is_bf16(due);
        self.is_seen_finer = self.is_seen_finer || !is_bf16(seen);
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn largest(values: &[f32]) -> f64 {
    // The bits of magnitudes sort as they do, and compare faster.
    let bits = values.iter().map(|value| value.abs().to_bits()).max();
    bits.map_or(0.0, f32::from_bits).into()
}
