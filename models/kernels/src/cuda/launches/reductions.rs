//! Launches the kernels that make a few numbers of a tensor, and reads those.

use cubecl::prelude::ArrayArg;

use super::{BLOCK, block, blocks, input};
use crate::backend::Kernels;
use crate::cuda::layers::WARP;
use crate::cuda::raw::{self, launch};
use crate::cuda::{Cuda, Runtime, audit, window};
use crate::{DType, DeviceError, Residuals, Tensor, UpdateAudit};

/// Enough to keep a large GPU's memory busy.
const MOST_WARPS: usize = 8192;
/// A warp gets at least so many elements, so that there are few results to read.
const LEAST_SHARE: usize = 2048;

/// The warps that share a tensor. They fill whole blocks.
fn warps_for(tensor: &Tensor) -> usize {
    tensor.len().div_ceil(LEAST_SHARE).next_multiple_of(BLOCK / WARP).min(MOST_WARPS)
}

impl Cuda {
    /// Has `kernel(warps, out, index)` leave a `T` for each warp, and reads all of them at once. A
    /// `T` is some elements as wide as `dtype`.
    pub(super) fn reduce_each<'a, T: bytemuck::Pod>(
        &self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
        dtype: DType,
        kernel: impl Fn(usize, ArrayArg<Runtime>, usize),
    ) -> Result<Vec<Vec<T>>, DeviceError> {
        let warps: Vec<usize> = tensors.into_iter().map(warps_for).collect();
        let each = size_of::<T>() / dtype.size();
        let total = each * warps.iter().sum::<usize>();
        let results = self.allocate(total, dtype);
        let mut start = 0;
        for (index, &warps) in warps.iter().enumerate() {
            let len = each * warps;
            kernel(warps, raw::array(window(&results, start, len), len), index);
            start += len;
        }
        let mut results = self.read::<T>(window(&results, 0, total))?.into_iter();
        Ok(warps.iter().map(|&warps| results.by_ref().take(warps).collect()).collect())
    }

    pub(super) fn launch_residuals(
        &self,
        audit: &UpdateAudit,
        gradient: &Tensor,
        [before, after]: &[[Tensor; 3]; 2],
    ) -> Result<Residuals, DeviceError> {
        let results = self.reduce_each::<[f64; 3]>([gradient], DType::F64, |warps, out, _| {
            let rule = audit::RuleLaunch::new(
                audit.clip,
                audit.betas[0],
                audit.betas[1],
                audit.corrections[0],
                audit.corrections[1],
                audit.lr,
                audit.eps,
                audit.decay,
                audit.weight_error,
                audit.change_error,
                audit.mean_error,
                audit.square_error,
                audit.least_error,
            );
            let [weights, means, squares] = before.each_ref().map(input);
            let [new_weights, new_means, new_squares] = after.each_ref().map(input);
            over!(
                self,
                warps * WARP,
                audit::residuals(
                    out,
                    input(gradient),
                    weights,
                    means,
                    squares,
                    new_weights,
                    new_means,
                    new_squares,
                    rule,
                )
            );
        })?;
        let named = |&[weight, weight_if_undecayed, moments]: &[f64; 3]| Residuals {
            weight,
            weight_if_undecayed,
            moments,
        };
        Ok(results[0].iter().map(named).fold(Residuals::default(), Residuals::max))
    }
}
