//! The steps of a block, as a rank runs them.

use std::ops::Range;

use crate::{ActivationLabel, Routing};

/// Names a value in a block: 0 is its input, and `n` is the output of op `n - 1`.
pub type ValueId = usize;

/// What turns a router's logits into each expert's affinity for a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scoring {
    /// Each logit alone. A bias, which is not trained, is added for the choice.
    Sigmoid,
    /// All of a token's logits together.
    Softmax,
}

/// One step of a block. Each value is `[tokens, columns]`, and modules are named within the block.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Op {
    /// `left + right`.
    Add { left: ValueId, right: ValueId },
    /// RMSNorm of each token.
    Norm { module: String, input: ValueId, eps: f64 },
    /// RMSNorm of each head of each token, with one weight for all heads.
    HeadNorm { module: String, input: ValueId, eps: f64 },
    /// Hands `input` to colwise layers.
    Share { input: ValueId, label: ActivationLabel },
    /// A replicated layer, or a colwise one if `input` has been shared.
    Linear { module: String, input: ValueId },
    /// A rowwise layer, and the sum of its output over tp.
    Rowwise { module: String, input: ValueId },
    /// Turns the last columns of each head by its token's position.
    Rope { input: ValueId, head_dim: usize, interleaved: bool },
    /// These `columns` of each head.
    Columns { input: ValueId, head_dim: usize, columns: Range<usize> },
    /// Each head of `input`, followed by `common`, which is the same for all heads.
    JoinHeads { input: ValueId, head_dim: usize, common: ValueId },
    /// Causal attention. With a `window`, a query sees so many keys at most, its own among them.
    Attention { qkv: [ValueId; 3], key_dim: usize, scale: f64, window: Option<usize> },
    /// `silu(gate) * up`, inside the feed-forward layer `module`.
    Swiglu { module: String, gate: ValueId, up: ValueId },
    /// The weighted sum of each token's experts. `module` holds a `gate` and numbered `experts`.
    Experts { module: String, input: ValueId, routing: Routing, scoring: Scoring },
}
