//! The size of a model's gradients, from the shapes that autograd accumulated.

use std::collections::BTreeMap;

use serde_json::Value;

pub(super) const ACCUMULATE: &str = "torch::autograd::AccumulateGrad";
/// Checkpointed activations are accumulated too. They have more dimensions than most weights do.
const MOST_DIMENSIONS: usize = 2;

/// How often each shape was accumulated.
#[derive(Default)]
pub(super) struct Accumulated(BTreeMap<Vec<u64>, u64>);

impl Accumulated {
    pub(super) fn add(&mut self, args: &Value) {
        let Ok(shape) = serde_json::from_value::<Vec<u64>>(args["Input Dims"][0].clone()) else {
            return;
        };
        if (1..=MOST_DIMENSIONS).contains(&shape.len()) {
            *self.0.entry(shape).or_default() += 1;
        }
    }

    /// A lower bound for one backward pass. Every pass reaches the largest weight at least once, so
    /// there were no more passes than that has visits.
    pub(super) fn least_elements(&self) -> Option<u64> {
        let size = |shape: &[u64]| shape.iter().copied().fold(1, u64::saturating_mul);
        let (_, passes) = self.0.iter().max_by_key(|(shape, _)| size(shape))?;
        let sizes = self.0.iter().map(|(shape, count)| size(shape).saturating_mul(*count));
        Some(sizes.fold(0, u64::saturating_add) / passes)
    }
}
