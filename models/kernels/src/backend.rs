//! What a device must implement. Callers have checked the shapes, and no tensor is empty.

use crate::tensor::Storage;
use crate::{DType, DeviceError, Operand, Out, Positions, Residuals, Tensor, UpdateAudit};

/// A grid sum is trusted below this many units. Adding 2^11 such sums cannot wrap.
pub(crate) const GRID_LIMIT: i64 = 1 << 50;
/// A logit of this size or more makes its token's loss NaN.
pub(crate) const LOGIT_LIMIT: f32 = (1 << 20) as f32;
/// Each of the two limbs of a sum of squares holds this many bits of one square.
pub(crate) const LIMB: f64 = (1 << 26) as f64;
/// The multipliers of SplitMix64's finaliser, which is the hash of digests and perturbations.
pub(crate) const MIX: [u64; 2] = [0xbf58_476d_1ce4_e5b9, 0x94d0_49bb_1331_11eb];
/// The elements that a core moves at a time.
pub(crate) const PIECE: usize = 1 << 20;

/// The finest kind of value in an fp32 tensor. A NaN counts as [`Self::Finer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fineness {
    Zero,
    Bf16,
    Finer,
}

impl Fineness {
    /// `rank` is 0, 1 or 2, in the order above.
    pub(crate) fn ranked(rank: u32) -> Self {
        [Self::Zero, Self::Bf16, Self::Finer][rank as usize]
    }
}

pub(crate) type Fill<'a> = dyn Fn(usize, &mut [f32]) + Sync + 'a;
pub(crate) type Visit<'a> = dyn Fn(usize, &[f32]) + Sync + 'a;

/// How elements are combined, between two tensors or across ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduce {
    /// Rounded for floats, and exact for integers and on a grid.
    Sum,
    /// For integers only.
    Max,
}

/// Which columns of each head RoPE turns, and how it pairs them.
#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    /// The last columns of a head turn: as many as the table is wide.
    pub head_dim: usize,
    /// Pairs neighbours, and not the two halves.
    pub interleaved: bool,
    /// Turns the other way, which is RoPE's backward.
    pub inverse: bool,
}

/// Causal attention over a batch of sequences.
#[derive(Clone)]
pub struct Attention {
    /// How many are stacked in the rows of each operand, all of one length.
    pub sequences: usize,
    /// Query heads, side by side in a row.
    pub heads: usize,
    /// Key and value heads. Each serves `heads / kv_heads` neighbouring query heads.
    pub kv_heads: usize,
    /// Multiplies each score before the softmax.
    pub scale: f64,
    /// Where each of a sequence's queries stands among its keys. They must rise.
    pub positions: Tensor,
}

/// [`Attention`] in which a query need not see the start of its sequence.
#[derive(Clone)]
pub struct MaskedAttention {
    pub(crate) causal: Attention,
    /// For each query of each sequence, the first key that it sees. `None` stands for zeros.
    pub(crate) first_keys: Option<Tensor>,
}

impl std::ops::Deref for MaskedAttention {
    type Target = Attention;

    fn deref(&self) -> &Attention {
        &self.causal
    }
}

/// The sizes that [`Attention`] and its operands imply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Heads {
    pub(crate) queries: usize,
    pub(crate) keys: usize,
    pub(crate) key_dim: usize,
    pub(crate) value_dim: usize,
}

impl Attention {
    pub(crate) fn sizes(&self, [queries, keys, values]: [&Tensor; 3]) -> Heads {
        Heads {
            queries: queries.rows() / self.sequences,
            keys: keys.rows() / self.sequences,
            key_dim: keys.cols() / self.kv_heads,
            value_dim: values.cols() / self.kv_heads,
        }
    }
}

/// One step of PyTorch's AdamW.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    /// Counted from 1, for the bias corrections.
    pub step: usize,
    /// This step's learning rate, with the schedule applied.
    pub lr: f64,
    /// How much of the running mean, and of the running square, is kept.
    pub betas: [f64; 2],
    /// Added to the root of the corrected running square before the division.
    pub eps: f64,
    /// Decoupled: a weight is first multiplied by `1 - lr * weight_decay`.
    pub weight_decay: f64,
    /// Multiplies the gradient first.
    pub clip: f64,
}

impl AdamW {
    /// Clip, 1 - beta1, beta2, 1 - beta2, decay, step size, 1 / sqrt(bias correction), eps.
    pub(crate) fn coefficients(&self) -> [f64; 8] {
        let [beta1, beta2] = self.betas;
        let correction = |beta: f64| 1.0 - beta.powi(self.step as i32);
        let decay = 1.0 - self.lr * self.weight_decay;
        let step_size = self.lr / correction(beta1);
        let unbias = correction(beta2).sqrt().recip();
        [self.clip, 1.0 - beta1, beta2, 1.0 - beta2, decay, step_size, unbias, self.eps]
    }
}

/// Rows to add up: `targets[i]` receives `sources[starts[i]..starts[i + 1]]`, in that order.
pub(crate) struct RowGroups {
    pub(crate) targets: Vec<i64>,
    pub(crate) starts: Vec<i64>,
    pub(crate) sources: Vec<i64>,
}

/// Each method is described at its public caller in `ops`.
pub(crate) trait Kernels: Send + Sync {
    fn allocate(&self, len: usize, dtype: DType) -> Storage;
    fn zeros(&self, len: usize, dtype: DType) -> Storage;
    fn upload(&self, bytes: &[u8], dtype: DType) -> Storage;
    fn download(&self, from: &Tensor, to: &mut [u8]) -> Result<(), DeviceError>;
    fn fill(&self, out: Out, fill: &Fill) -> Result<(), DeviceError>;
    fn visit(&self, x: &Tensor, visit: &Visit) -> Result<(), DeviceError>;
    fn overflowed(&self) -> Result<bool, DeviceError>;

    fn convert(&self, out: Out, x: &Tensor, scale: f64);
    fn round_to_bf16(&self, out: Out);
    fn combine(&self, out: Out, a: &Tensor, b: &Tensor, reduce: Reduce);
    fn copy_columns(&self, out: Out, to: usize, x: &Tensor, from: usize, width: usize);
    fn gather_rows(&self, out: Out, x: &Tensor, rows: &[i64]);
    fn sum_rows(&self, out: Out, x: &Tensor, groups: &RowGroups);
    fn scale_rows(&self, out: Out, x: &Tensor, factors: &Tensor);
    fn row_dots(&self, out: Out, a: &Tensor, b: &Tensor);

    /// Without `add`, `out` is freshly allocated and is not a grid.
    fn matmul(&self, out: Out, a: Operand, b: Operand, piece: usize, add: bool);
    fn rms_norm(&self, out: Out, x: &Tensor, weight: &Tensor, eps: f64);
    fn rms_norm_backward(
        &self,
        outs: [Out; 2],
        grad: &Tensor,
        x: &Tensor,
        weight: &Tensor,
        eps: f64,
    );
    fn rope(&self, out: Out, x: &Tensor, table: &Tensor, positions: &Tensor, rotation: Rotation);
    fn swiglu(&self, out: Out, gate: &Tensor, up: &Tensor);
    fn swiglu_backward(&self, outs: [Out; 2], grad: &Tensor, gate: &Tensor, up: &Tensor);
    fn attention(&self, outs: [Out; 2], qkv: [&Tensor; 3], spec: &MaskedAttention);
    /// `saved` is the output, its log-sum-exp and its gradient. The last two outs start as zeros.
    fn attention_backward(
        &self,
        outs: [Out; 3],
        qkv: [&Tensor; 3],
        saved: [&Tensor; 3],
        spec: &MaskedAttention,
        piece: usize,
    );

    fn logit_shifts(&self, out: Out, logits: &Tensor);
    fn softmax_sums(&self, out: Out, logits: &Tensor, shifts: &Tensor, targets: &Tensor);
    /// `stats` is the shifts, the sums and the targets.
    fn cross_entropy_backward(&self, out: Out, logits: &Tensor, stats: [&Tensor; 3], scale: f64);

    fn max_abs(&self, tensors: &[Tensor]) -> Result<f64, DeviceError>;
    fn square_sums(&self, tensors: &[Tensor], scale: f64) -> Result<Vec<[i64; 2]>, DeviceError>;
    fn adamw(&self, state: [Out; 3], grad: &Tensor, step: &AdamW);

    /// `states` is that before the step, and that after it.
    fn residuals(
        &self,
        audit: &UpdateAudit,
        gradient: &Tensor,
        states: [[Tensor; 3]; 2],
    ) -> Result<Residuals, DeviceError>;
    fn digests(&self, shards: &[(Tensor, Positions)]) -> Result<Vec<u64>, DeviceError>;
    fn is_cast(&self, cast: &Tensor, master: &Tensor) -> Result<bool, DeviceError>;
    fn fineness(&self, x: &Tensor) -> Result<Fineness, DeviceError>;
    fn perturb(&self, out: Out, at: Positions, key: u64, relative: f64);
}
