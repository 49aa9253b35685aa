//! `recording.json`: what the Python package says of how it read a run, so that a shadow run can be
//! planned and judged.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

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
    /// The distinct rates of dropout that its modules had, before they were set to 0.
    pub drop_rates: Vec<f64>,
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
}

impl Recording {
    /// `None` past its last step.
    pub fn at(&self, step: i64) -> Option<&RecordedStep> {
        let index = self.steps.binary_search_by_key(&step, |recorded| recorded.step).ok()?;
        self.steps.get(index)
    }
}
