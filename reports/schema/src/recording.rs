//! `recording.json`: what the Python package says of how it read a run, so that a shadow run can be
//! planned and judged.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::collective::Trace;
use crate::float;

/// How a run was recorded.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Recording {
    /// Whether the script knew nothing of it, so that its loss and its batches were inferred.
    pub is_attached: bool,
    /// Whether another run's weights and gradients can be written into it.
    pub can_follow: bool,
    /// In the model's order.
    pub tensors: Vec<RecordedTensor>,
    /// Weights that looked like copies, and differed between ranks before the first update.
    pub unequal_at_start: Vec<String>,
    /// The distinct rates of dropout that it trains with, or would but for the control.
    pub drop_rates: Vec<f64>,
    /// A digest of its starting weights in the trainer's own form, if it exports them in another.
    /// It can follow a run that has the same.
    pub own_form: Option<String>,
    /// Whether some of its passes ran in compiled code, where nothing was watched.
    pub is_partly_compiled: bool,
    /// Whether an autocast shows in its graph.
    pub autocasts: bool,
    /// Whether it computes with weights that are coarser than fp32.
    pub has_coarse_weights: bool,
    /// The ops of its first pass whose dtype no bound can show.
    pub ops: Vec<DelicateOp>,
    /// By the name of each norm, its epsilon.
    pub epsilons: BTreeMap<String, f64>,
    /// By the name of each module that has rotary frequencies, those.
    #[serde(with = "float")]
    pub frequencies: BTreeMap<String, Vec<f64>>,
    /// Whether the record's traces are the package's own, and not a profiler's.
    pub is_traced: bool,
    /// Each rank's first step. Importing moves them among the record's traces.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub collectives: Vec<Trace>,
    /// What could not be read.
    pub unread: Obstacles,
    /// What a shadow run could not write.
    pub unwritten: Obstacles,
    /// From the first step on.
    pub steps: Vec<RecordedStep>,
}

/// One weight of the model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RecordedTensor {
    /// Without the names of wrappers.
    pub name: String,
    /// Of the whole tensor.
    pub elements: u64,
    /// Whether it asked for a gradient at the first step.
    pub is_trained: bool,
}

/// An op that loses much in a coarse dtype.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DelicateOp {
    /// `softmax`, `log-softmax`, `norm`, `cosine`, `router's logits` or `router's sigmoid`.
    pub op: String,
    /// The innermost one that it ran in. Empty for the model itself, and outside it.
    pub module: String,
    /// PyTorch's name for that of its result.
    pub dtype: String,
}

/// One backward pass of one rank, without any loss scale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Microbatch {
    /// The global rank. The engine counts only those that have rows of their own.
    pub rank: usize,
    /// What backward was called on, times the gradient that it was given.
    #[serde(with = "float")]
    pub loss: f64,
    /// The tokens whose cross-entropy counts in it. 0 if none could be seen.
    pub targets: u64,
    /// What their cross-entropy is multiplied by, summed over them.
    #[serde(with = "float")]
    pub weights: f64,
    /// The squares of those weights, summed.
    #[serde(with = "float")]
    pub weight_squares: f64,
    /// The part of the loss that they make up.
    #[serde(with = "float")]
    pub cross_entropy: f64,
}

/// What pinning has changed at one router of a shadow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Flips {
    /// Those that were sent to other experts than its own scores chose.
    pub tokens: u64,
    /// By how much its own scores preferred its own choice, at most.
    #[serde(with = "float")]
    pub margin: f64,
}

/// By tensor, the reason that it was out of reach.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Obstacles {
    /// For its weight.
    pub weights: BTreeMap<String, String>,
    /// For its gradient.
    pub gradients: BTreeMap<String, String>,
}

/// One step of a [`Recording`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RecordedStep {
    /// Counted from 1.
    pub step: i64,
    /// How many distinct rows its batch had, and their total length.
    pub rows: [u64; 2],
    /// The norm that a known function clipped the gradients to.
    pub clip_norm: Option<f64>,
    /// After how many backward passes gradients were clipped that a later pass added to.
    pub early_clips: Vec<u64>,
    /// Whether the loss was scaled, so that an overflow only skips the step.
    pub has_scaler: bool,
    /// A digest of all the gradients, before clipping.
    pub gradients: Option<String>,
    /// At step 1, a checksum of each.
    pub checksums: BTreeMap<String, u64>,
    /// Whether every rank of an attached run kept its whole tensors.
    pub is_kept: bool,
    /// Whether they were read where they are clipped, and not at the optimizer.
    pub reads_early: bool,
    /// Their norm as the optimizer used them.
    #[serde(with = "float")]
    pub used_norm: Option<f64>,
    /// The norm of each gradient as the optimizer used it, where whole tensors were kept.
    #[serde(with = "float")]
    pub used_norms: BTreeMap<String, f64>,
    /// In a shadow after the first, each gradient's L2 distance from that of the first.
    #[serde(with = "float")]
    pub gradient_distances: BTreeMap<String, f64>,
    /// The same, for each weight as the step left it.
    #[serde(with = "float")]
    pub updated_distances: BTreeMap<String, f64>,
    /// Of each gradient's gap from that of the first shadow, the share that lies along it.
    #[serde(with = "float")]
    pub gradient_slopes: BTreeMap<String, f64>,
    /// And the largest gap of one row, relative to that row.
    #[serde(with = "float")]
    pub worst_rows: BTreeMap<String, f64>,
    /// Of ranks that saw the same rows, only the lowest has any.
    pub microbatches: Vec<Microbatch>,
    /// Whether the script itself changed a gradient after a backward pass, as to weight it.
    pub changes_gradients: bool,
    /// In a shadow, by the site of each router's scores.
    pub flips: BTreeMap<String, Flips>,
    /// At step 1, by gradient: each rank, and backward pass from 1, whose part is not in it.
    pub missing_parts: BTreeMap<String, Vec<(usize, usize)>>,
    /// The distinct values of its optimizers' settings, and of the `steps` that they had counted.
    pub optimizer: BTreeMap<String, Vec<f64>>,
}

impl Recording {
    /// `None` past its last step.
    pub fn at(&self, step: i64) -> Option<&RecordedStep> {
        let index = self.steps.binary_search_by_key(&step, |recorded| recorded.step).ok()?;
        self.steps.get(index)
    }
}
