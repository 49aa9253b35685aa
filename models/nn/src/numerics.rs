//! The types that a pass computes and sums in.

use parity_kernels::{DType, Tensor};

/// Holds sums up to 2^18 in steps of 2^-32.
const ACTIVATION_GRID: DType = DType::Grid { bits: 32 };
/// Holds sums up to 2^8 in steps of 2^-42.
const GRADIENT_GRID: DType = DType::Grid { bits: 42 };

/// A pass's precision, and whether its sums are native or exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Numerics {
    /// The type of gathered weights, and of the values between ops.
    pub activations: DType,
    /// Under exact arithmetic, the tokens in a piece of a sum over tokens.
    pub token_piece: Option<usize>,
}

impl Numerics {
    fn is_exact(self) -> bool {
        self.token_piece.is_some()
    }

    /// The type of one rank's term of an activation that is a sum.
    pub(crate) fn partial(self) -> DType {
        if self.is_exact() { ACTIVATION_GRID } else { self.activations }
    }

    /// The type in which gradients are added up.
    pub fn accumulator(self) -> DType {
        if self.is_exact() { GRADIENT_GRID } else { self.activations.compute() }
    }

    /// An accumulated gradient as backward hands it on. An exact one stays unrounded.
    pub fn rounded(self, sum: &Tensor) -> Tensor {
        if self.is_exact() { sum.clone() } else { sum.cast(self.activations) }
    }

    /// The same values, still in the accumulator's type.
    pub fn rounded_in_place(self, sum: Tensor) -> Tensor {
        if self.is_exact() { sum } else { sum.rounded_to(self.activations) }
    }

    /// What shards of tokens align to.
    pub(crate) fn granule(self) -> usize {
        self.token_piece.unwrap_or(1)
    }
}
