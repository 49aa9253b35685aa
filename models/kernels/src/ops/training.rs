//! The loss, the gradient norm and the update. Their sums are integers in every arithmetic, so
//! they do not depend on how the vocabulary or the gradients are split.

use super::for_all;
use crate::backend::LIMB;
use crate::{AdamW, DType, DeviceError, Out, Tensor};

/// [`Tensor::softmax_sums`] counts in units of `2^-LOSS_GRID_BITS`.
pub const LOSS_GRID_BITS: u32 = 40;
/// The shift of a row of logits that holds a NaN, an infinity or a value past 2^20.
pub(crate) const NOT_FINITE: i64 = i64::MAX;

impl Tensor {
    /// For each row of logits, the least integer that is not below any of them.
    pub fn logit_shifts(&self) -> Self {
        if self.is_empty() {
            return self.device.from_i64(&vec![i64::MIN; self.rows()]);
        }
        self.produce([self.rows(), 1], DType::I64, |kernels, out| kernels.logit_shifts(out, self))
    }

    /// For each row, the sum of `exp(logit - shift)`, and the target's `logit - shift` if it is
    /// among these columns. A target is a column, at or past the width if it is elsewhere, and
    /// negative if it does not count.
    pub fn softmax_sums(&self, shifts: &Self, targets: &Self) -> Self {
        assert_eq!([shifts.len(), targets.len()], [self.rows(); 2]);
        if self.is_empty() {
            return self.device.zeros([self.rows(), 2], DType::I64);
        }
        self.produce([self.rows(), 2], DType::I64, |kernels, out| {
            kernels.softmax_sums(out, self, shifts, targets)
        })
    }

    /// The gradient of `scale` times the summed cross-entropy, given the whole vocabulary's sums.
    pub fn cross_entropy_backward(
        &self,
        shifts: &Self,
        sums: &Self,
        targets: &Self,
        scale: f64,
    ) -> Self {
        assert_eq!([shifts.len(), sums.rows(), targets.len()], [self.rows(); 3]);
        self.produce(self.shape(), self.dtype(), |kernels, out| {
            kernels.cross_entropy_backward(out, self, [shifts, sums, targets], scale);
        })
    }

    /// The largest magnitude in any of the tensors, or infinity if one is not finite.
    pub fn max_abs(tensors: &[Self]) -> Result<f64, DeviceError> {
        let tensors = filled(tensors);
        tensors.first().map_or(Ok(0.0), |first| first.device.0.max_abs(&tensors))
    }
}

fn filled(tensors: &[Tensor]) -> Vec<Tensor> {
    tensors.iter().filter(|tensor| !tensor.is_empty()).cloned().collect()
}

/// Sums squares as two integer limbs, on a scale set by the largest magnitude of all.
#[derive(Clone, Copy, Debug)]
pub struct SquareSum {
    scale: f64,
}

impl SquareSum {
    /// `largest` must be finite, and the same on every rank.
    pub fn below(largest: f64) -> Self {
        let exponent = (largest.max(1e-100).to_bits() >> 52) as i32 - 1022;
        Self { scale: 2f64.powi(-exponent) }
    }

    /// The high and the low limb of these tensors' squares. Limbs add exactly across ranks.
    pub fn limbs(self, tensors: &[Tensor]) -> Result<[i64; 2], DeviceError> {
        let each = self.limbs_of_each(tensors)?;
        Ok([0, 1].map(|limb| each.iter().map(|limbs| limbs[limb]).sum()))
    }

    /// The same for each tensor alone, with one wait for the device.
    pub fn limbs_of_each(self, tensors: &[Tensor]) -> Result<Vec<[i64; 2]>, DeviceError> {
        let filled = filled(tensors);
        let limbs = match filled.first() {
            Some(first) => first.device.0.square_sums(&filled, self.scale)?,
            None => Vec::new(),
        };
        Ok(for_all(tensors, limbs))
    }

    /// The L2 norm, from the limbs of every part added up.
    pub fn norm(self, [high, low]: [i64; 2]) -> f64 {
        ((high as f64 + low as f64 / LIMB) / LIMB).sqrt() / self.scale
    }
}

impl AdamW {
    /// Updates the weights and their two moments in place.
    pub fn apply(&self, state: [Out; 3], grad: &Tensor) {
        assert!(state.iter().all(|part| (part.len(), part.dtype) == (grad.len(), grad.dtype())));
        if !grad.is_empty() {
            grad.device.0.adamw(state, grad, self);
        }
    }
}
