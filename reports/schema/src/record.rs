//! What an arm leaves behind. The engine, a log file and another trainer all yield a [`Record`],
//! with the parts that they cannot give left empty.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::collective::Trace;
use crate::float;

/// Loss and gradient norm by step. `steps` rises strictly, and `loss` is as long.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Curve {
    pub steps: Vec<i64>,
    #[serde(with = "float")]
    pub loss: Vec<f64>,
    /// As long as `steps`, with `None` where a step has no norm; empty if none has.
    #[serde(with = "float")]
    pub grad_norm: Vec<Option<f64>>,
}

/// How finely a log printed each value: the size of one unit in its last digit, or 0 where the
/// value is exact. Each list is as long as the curve, or empty if all of it is exact.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resolution {
    pub loss: Vec<f64>,
    pub grad_norm: Vec<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub curve: Curve,
    pub resolution: Resolution,
    pub digests: Digests,
    pub probes: BTreeMap<i64, Probe>,
    /// The first step at which each weight's copies differed; `None` if they were not watched.
    pub replicas: Option<Vec<ReplicaMismatch>>,
    /// Each rank's first step, and any later step whose calls differ from it.
    pub traces: Vec<Trace>,
    /// For a resumed arm: the tensors whose loaded state was not the saved state.
    pub lost_in_resume: Option<Vec<String>>,
    #[serde(with = "float")]
    pub median_step_seconds: Option<f64>,
}

/// A record folder's `digests.json`. Digests do not depend on the layout.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Digests {
    /// Of each starting weight, by name.
    pub weights: BTreeMap<String, String>,
    /// Of the global batch, by step.
    pub batches: BTreeMap<i64, String>,
    /// Of all the weights after each step's update.
    pub updated: BTreeMap<i64, String>,
    /// Of all the choices of experts, by step.
    pub routing: BTreeMap<i64, String>,
    /// Of each op's output and gradient at one step, in the order of execution, when asked for.
    pub ops: Vec<(String, String)>,
}

/// A close look at one step. Tensors stay on disk, as safetensors files whose contents merge.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    /// Whole gradients, before clipping.
    pub gradients: Vec<PathBuf>,
    /// The whole weights that the step started from.
    pub weights: Vec<PathBuf>,
    /// For each layer with experts, `N.scores` and `N.choices`, a row for each token.
    pub routing: Vec<PathBuf>,
    pub audit: Option<Audit>,
}

/// How far an arm's step is from what its own state calls for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Audit {
    pub updates: Vec<UpdateResidual>,
    /// Weights that some rank computed with, and that were not its cast master weights.
    pub stale: Vec<String>,
}

/// The worst distances from AdamW in one tensor, in units of what fp32 rounding can explain.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UpdateResidual {
    pub tensor: String,
    #[serde(with = "float")]
    pub weight: f64,
    #[serde(with = "float")]
    pub moments: f64,
    /// As `weight`, letting each element leave out its weight decay.
    #[serde(with = "float")]
    pub weight_if_undecayed: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplicaMismatch {
    pub step: i64,
    pub tensor: String,
    /// The lowest rank of each of two copies that differ.
    pub ranks: [usize; 2],
}
