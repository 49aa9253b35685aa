//! The types that a pass computes and sums in.

use parity_kernels::{DType, Tensor};

/// Holds sums up to 2^18 in steps of 2^-32.
const ACTIVATION_GRID: DType = DType::Grid { bits: 32 };
/// Holds sums up to 2^8 in steps of 2^-42.
const GRADIENT_GRID: DType = DType::Grid { bits: 42 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Numerics {
    pub activations: DType,
    /// Under exact arithmetic, the tokens in a piece of a sum over tokens.
    pub token_piece: Option<usize>,
}

impl Numerics {
    /// The type of one rank's share of an activation that is a sum.
    pub(crate) fn partial(self) -> DType {
        self.token_piece.map_or(self.activations, |_| ACTIVATION_GRID)
    }

    /// The type in which gradients are added up.
    pub fn accumulator(self) -> DType {
        self.token_piece.map_or(self.activations.compute(), |_| GRADIENT_GRID)
    }

    /// An accumulated gradient as backward hands it on. An exact one stays unrounded.
    pub fn rounded(self, sum: &Tensor) -> Tensor {
        self.token_piece.map_or_else(|| sum.cast(self.activations), |_| sum.clone())
    }

    /// What shards of tokens align to.
    pub(crate) fn granule(self) -> usize {
        self.token_piece.unwrap_or(1)
    }
}
