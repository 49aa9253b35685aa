//! What watches a run, where its tensors are. None of it shares a kernel with what it checks.

use std::ops::Range;

use super::for_all;
use crate::backend::Fineness;
use crate::{DType, DeviceError, Positions, Tensor};

/// What one step of AdamW should do, and how much rounding may move its results.
#[derive(Clone, Copy, Debug)]
pub struct UpdateAudit {
    /// What clipping multiplies the gradient by.
    pub clip: f64,
    /// How much of the running mean, and of the running square, is kept.
    pub betas: [f64; 2],
    /// What each of those is divided by.
    pub corrections: [f64; 2],
    /// This step's learning rate.
    pub lr: f64,
    /// Added to the root of the corrected running square.
    pub eps: f64,
    /// What weight decay multiplies a weight by.
    pub decay: f64,
    /// The error that a weight may have, as a share of it.
    pub weight_error: f64,
    /// The same for its change.
    pub change_error: f64,
    /// For the running mean, as a share of its two terms.
    pub mean_error: f64,
    /// For the running square.
    pub square_error: f64,
    /// What any value may be off by, however small it is.
    pub least_error: f64,
}

/// The worst distances from AdamW's results, in units of what rounding explains. A NaN is skipped.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Residuals {
    /// Of a new weight, given the new moments.
    pub weight: f64,
    /// The same, if each weight may as well have had no decay.
    pub weight_if_undecayed: f64,
    /// Of either new moment.
    pub moments: f64,
}

impl Residuals {
    /// The worse of each.
    pub fn max(self, other: Self) -> Self {
        Self {
            weight: self.weight.max(other.weight),
            weight_if_undecayed: self.weight_if_undecayed.max(other.weight_if_undecayed),
            moments: self.moments.max(other.moments),
        }
    }
}

impl UpdateAudit {
    /// `before` and `after` are the weights and their two moments. They are read as fp32, and the
    /// step is worked out in f64.
    pub fn residuals(
        &self,
        gradient: &Tensor,
        before: [&Tensor; 3],
        after: [&Tensor; 3],
    ) -> Result<Residuals, DeviceError> {
        before.iter().chain(&after).for_each(|state| gradient.assert_like(state));
        if gradient.is_empty() {
            return Ok(Residuals::default());
        }
        let [before, after] = [before, after].map(|state| state.map(|it| it.cast(DType::F32)));
        gradient.device.0.residuals(self, &gradient.cast(DType::F32), [before, after])
    }
}

impl Tensor {
    /// For each shard, read as fp32, the wrapping sum of a hash of each element's position and bits.
    pub fn digests(shards: &[(Self, Positions)]) -> Result<Vec<u64>, DeviceError> {
        let filled = shards.iter().filter(|(shard, _)| !shard.is_empty());
        let filled = Vec::from_iter(filled.map(|(shard, at)| (shard.cast(DType::F32), *at)));
        let digests = match filled.first() {
            Some((first, _)) => first.device.0.digests(&filled)?,
            None => Vec::new(),
        };
        Ok(for_all(shards.iter().map(|(shard, _)| shard), digests))
    }

    /// Whether each element is that of `master`, rounded to this type. A NaN stands for anything.
    pub fn is_cast_of(&self, master: &Self) -> Result<bool, DeviceError> {
        assert_eq!((self.len(), self.dtype().compute()), (master.len(), master.dtype()));
        if self.is_empty() {
            return Ok(true);
        }
        self.device.0.is_cast(self, master)
    }

    /// Whether every element is a bf16 value, and not all are zero.
    pub fn holds_only_bf16(&self) -> Result<bool, DeviceError> {
        Ok(!self.is_empty() && self.device.0.fineness(&self.cast(DType::F32))? == Fineness::Bf16)
    }

    /// Moves each element of an fp32 shard up or down by `relative` of its size. A hash of `key` and
    /// its position decides which.
    pub fn perturb(&mut self, shard: Range<usize>, at: Positions, key: u64, relative: f64) {
        assert_eq!(self.dtype(), DType::F32);
        let device = self.device.clone();
        let out = self.window_mut(shard.start, [shard.len(), 1]);
        if !shard.is_empty() {
            device.0.perturb(out, at, key, relative);
        }
    }
}
