//! The settings of `[data]` and `[train]` that [`Training`](crate::settings::Training) lacks. A program
//! may spell out every field of that type, so it cannot grow.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// Packing, the auxiliary loss and fp16's loss scale. Both arms of a pair share them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Recipe {
    /// Attention and positions start afresh after each token with this id.
    pub document_end: Option<u32>,
    /// The weight of the load-balancing loss, which is taken over the global batch.
    pub aux_loss_coef: f64,
    /// What fp16 multiplies the loss by at first.
    pub initial_loss_scale: f64,
    /// After so many steps in a row with no overflow, the loss scale doubles.
    pub loss_scale_window: usize,
}

/// The loss scale's are those of PyTorch's `GradScaler`.
impl Default for Recipe {
    fn default() -> Self {
        Self {
            document_end: None,
            aux_loss_coef: 0.0,
            initial_loss_scale: 65_536.0,
            loss_scale_window: 2000,
        }
    }
}

impl Recipe {
    /// Whether it changes nothing.
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// The settings that are not at their default, by their keys in a scenario.
    pub fn changed(&self) -> Map<String, Value> {
        let defaults = json!(Self::default());
        let mut settings = json!(self).as_object().cloned().unwrap_or_default();
        settings.retain(|key, value| defaults[key] != *value);
        settings
    }
}

/// One step of a run that scales its loss.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ScaledStep {
    /// What its loss was multiplied by.
    pub scale: f64,
    /// Whether a gradient left fp16's range, so that the step was to be skipped.
    pub overflowed: bool,
    /// After an overflow, the ranks whose weights changed all the same, by their digests.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub updated_ranks: Vec<usize>,
}
