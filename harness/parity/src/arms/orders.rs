//! What the Python package is asked to do in one run. `orders.py` reads it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use parity_judge::ShadowPerturbation;
use serde::Serialize;

/// The default asks for a plain run, which keeps digests and its starting weights.
#[derive(Clone, Default, Serialize)]
pub(crate) struct Orders {
    /// What the run is for, in words that follow its arm's name.
    #[serde(skip)]
    pub(crate) purpose: Option<&'static str>,
    /// Ends an attached run after this step, in place of its last.
    #[serde(skip)]
    pub(crate) last_step: Option<usize>,
    /// How many steps, from the first, keep whole gradients and the weights that they lead to.
    pub(crate) kept_steps: usize,
    /// The baseline's checksums at step 1. A run that has them too keeps no tensors after all.
    pub(crate) equal_gradients: BTreeMap<String, u64>,
    /// A record folder, whose starting weights take the place of the run's own.
    pub(crate) leader: Option<PathBuf>,
    /// Whether to take the leader's weights and gradients at every kept step too.
    pub(crate) follows: bool,
    pub(crate) perturbation: Option<ShadowPerturbation>,
    /// A record folder. The run keeps its distances from the tensors there, in place of its own.
    pub(crate) reference: Option<PathBuf>,
    /// Whether gradients are read as the optimizer gets them.
    pub(crate) after_clipping: bool,
    /// By step: after how many backward passes the command clips gradients that are not yet final.
    pub(crate) early_clips: BTreeMap<i64, Vec<u64>>,
    /// Those that the leader's loss scaler skipped.
    pub(crate) skipped_steps: Vec<i64>,
    /// New names for some of its tensors.
    pub(crate) names: BTreeMap<String, String>,
}
