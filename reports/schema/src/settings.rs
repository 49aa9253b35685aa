//! The training settings that both arms of a pair share.

use serde::{Deserialize, Serialize};

use crate::float;
use crate::names::named_enum;

named_enum! {
    /// How the learning rate falls after warm-up.
    Decay {
        /// It stays at its peak.
        None = "none",
        /// In a straight line towards 0 at the end of the schedule.
        Linear = "linear",
        /// Along half a cosine towards 0 at the end of the schedule.
        Cosine = "cosine",
    }
}

named_enum! {
    /// How the sums that a layout may split are added up.
    Arithmetic {
        /// In floats, so that their bits depend on where a layout cuts them.
        Native = "native",
        /// As integers, piece by piece, so that every layout of one precision has the same bits.
        Exact = "exact",
    }
}

named_enum! {
    /// What makes the built-in engine's large matrix products on a GPU, in native arithmetic.
    Kernels {
        /// cuBLAS where it is present, unless goldens were made without it.
        Auto = "auto",
        /// parity's own kernels, which have the bits of the first release.
        Own = "own",
        /// NVIDIA's cuBLAS.
        Cublas = "cublas",
    }
}

/// What a scenario's `[data]` and `[train]` say about the maths of a step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Training {
    /// Tokens in a sequence.
    pub seq_len: usize,
    /// Sequences in a step, over all ranks.
    pub global_batch: usize,
    /// Targets with this id do not count towards the loss.
    pub ignore_id: Option<i64>,
    /// The length of the learning-rate schedule. A run may be cut shorter.
    pub steps: usize,
    /// The peak learning rate, which warm-up ends at.
    pub lr: f64,
    /// For this many steps, the rate rises in a straight line.
    pub warmup_steps: usize,
    /// What the rate does after warm-up.
    pub decay: Decay,
    /// How much of its running mean, and of its running square, AdamW keeps in a step.
    pub betas: [f64; 2],
    /// What AdamW adds to the root of the running square before it divides by it.
    pub eps: f64,
    /// Decoupled from the gradient, and applied to every parameter.
    pub weight_decay: f64,
    /// Gradients are scaled down to this global L2 norm. Infinity turns clipping off.
    #[serde(with = "float")]
    pub clip_norm: f64,
    /// How far a routing bias moves in a step.
    pub load_balance_rate: f64,
    /// Present under exact arithmetic.
    pub pieces: Option<Pieces>,
}

/// What fixes the pieces of exact arithmetic's sums, so that every arm's shards align to them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pieces {
    /// Consecutive tokens in a piece of a sum over tokens.
    pub tokens: usize,
    /// A multiple of every arm's tp degree. Sums over columns have at least this many pieces.
    pub tp: usize,
}

impl Training {
    /// The contract's defaults around the settings that have none.
    pub fn new(seq_len: usize, global_batch: usize, steps: usize, lr: f64) -> Self {
        Self {
            seq_len,
            global_batch,
            ignore_id: None,
            steps,
            lr,
            warmup_steps: 0,
            decay: Decay::None,
            betas: [0.9, 0.95],
            eps: 1e-8,
            weight_decay: 0.1,
            clip_norm: 1.0,
            load_balance_rate: 0.0,
            pieces: None,
        }
    }

    /// The learning rate of `step`, counted from 1.
    pub fn learning_rate(&self, step: usize) -> f64 {
        if step <= self.warmup_steps {
            return self.lr * step as f64 / self.warmup_steps as f64;
        }
        let progress =
            (step - self.warmup_steps - 1) as f64 / (self.steps - self.warmup_steps) as f64;
        match self.decay {
            Decay::None => self.lr,
            Decay::Linear => self.lr * (1.0 - progress),
            Decay::Cosine => self.lr * (1.0 + (std::f64::consts::PI * progress).cos()) / 2.0,
        }
    }

    /// What the gradients are multiplied by before the update.
    pub fn clip_factor(&self, grad_norm: f64) -> f64 {
        (self.clip_norm / (grad_norm + 1e-6)).clamp(0.0, 1.0)
    }

    /// The update of `step`, counted from 1, with its learning rate and bias corrections.
    pub fn adamw(&self, step: usize) -> AdamRule {
        self.adamw_after_skips(step, step)
    }

    /// The same where steps were skipped, so that this one makes only so many `updates` in all.
    pub fn adamw_after_skips(&self, step: usize, updates: usize) -> AdamRule {
        let lr = self.learning_rate(step);
        let &Self { betas, eps, .. } = self;
        let corrections = betas.map(|beta| 1.0 - beta.powf(updates as f64));
        AdamRule { betas, eps, lr, corrections, decay: 1.0 - lr * self.weight_decay }
    }
}

/// One step of AdamW for one element, in f64: what an arm's own update is held to.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AdamRule {
    /// How much of the running mean, and of the running square, is kept.
    pub betas: [f64; 2],
    /// Added to the root of the corrected running square.
    pub eps: f64,
    /// This step's learning rate.
    pub lr: f64,
    /// What the running mean, and the running square, are divided by.
    pub corrections: [f64; 2],
    /// What weight decay multiplies a weight by.
    pub decay: f64,
}

impl AdamRule {
    /// The new running mean and running square, from a clipped gradient.
    pub fn moments(&self, [mean, square]: [f64; 2], grad: f64) -> [f64; 2] {
        let [beta1, beta2] = self.betas;
        [beta1 * mean + (1.0 - beta1) * grad, beta2 * square + (1.0 - beta2) * grad * grad]
    }

    /// What the new moments take away from the decayed weight.
    pub fn change(&self, [mean, square]: [f64; 2]) -> f64 {
        self.lr * mean / self.corrections[0] / ((square / self.corrections[1]).sqrt() + self.eps)
    }
}
