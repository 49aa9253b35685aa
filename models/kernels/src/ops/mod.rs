//! The public face of the kernels: each op checks shapes, allocates, and skips empty work.

mod audit;
mod layers;
mod movement;
mod training;
mod transfer;

pub use self::audit::{Residuals, UpdateAudit};
pub use self::layers::Operand;
pub use self::movement::NO_ROW;
pub(crate) use self::training::NOT_FINITE;
pub use self::training::{LOSS_GRID_BITS, SquareSum};
use crate::backend::Kernels;
use crate::{DType, Out, Tensor};

impl Tensor {
    /// A new tensor on this one's device, filled by `kernel`.
    fn produce(
        &self,
        shape: [usize; 2],
        dtype: DType,
        kernel: impl FnOnce(&dyn Kernels, Out),
    ) -> Self {
        let [out] = self.produce_all([(shape, dtype)], |kernels, [out]| kernel(kernels, out));
        out
    }

    fn produce_all<const N: usize>(
        &self,
        outs: [([usize; 2], DType); N],
        kernel: impl FnOnce(&dyn Kernels, [Out; N]),
    ) -> [Self; N] {
        let mut outs = outs.map(|(shape, dtype)| self.device.empty(shape, dtype));
        if !outs[0].is_empty() {
            kernel(&*self.device.0, outs.each_mut().map(Self::out));
        }
        outs
    }

    fn assert_like(&self, other: &Self) {
        assert_eq!((self.shape(), self.dtype()), (other.shape(), other.dtype()));
    }
}

/// A result for each tensor, from the `results` of those that are not empty.
fn for_all<'a, T: Default>(
    tensors: impl IntoIterator<Item = &'a Tensor>,
    results: Vec<T>,
) -> Vec<T> {
    let mut results = results.into_iter();
    let result = |tensor: &Tensor| if tensor.is_empty() { None } else { results.next() };
    tensors.into_iter().map(result).map(Option::unwrap_or_default).collect()
}
