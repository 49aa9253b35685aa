//! What a scenario tells a trainer.

use std::path::PathBuf;

use parity_schema::arm::Strategy;
use parity_schema::recipe::Recipe;
use parity_schema::settings::Training;
use parity_spec::Tokens;
use serde::Deserialize;
use serde_json::Value;

use crate::error::{Error, Result, unrecordable};
use crate::plan::{SETTINGS, read_settings};

/// A scenario's `[model]`, `[data]` and `[train]`, and the layout of one arm.
#[non_exhaustive]
pub struct Settings {
    /// The steps to run, which may be fewer than the schedule has.
    pub steps: usize,
    /// The batch's shape, AdamW's settings and the schedule.
    pub training: Training,
    /// Packing, the auxiliary loss and the loss scale.
    pub recipe: Recipe,
    /// The arm's layout, precision and microbatches.
    pub strategy: Strategy,
    /// The folder of the seed, which has its `config.json`. [`record`](crate::record) loads the weights.
    pub checkpoint: Option<PathBuf>,
    tokens: Tokens,
}

impl Settings {
    /// Reads the file that `parity run` names in `PARITY_SETTINGS`.
    pub fn load() -> Result<Self> {
        let Some(mut all) = read_settings()? else {
            return unrecordable(format!("{SETTINGS} is not set; start this from `parity run`"));
        };
        let (Some(steps), Some(tokens), true) =
            (all["steps"].as_u64(), path(&all["tokens"]), all["lr"].is_number())
        else {
            return unrecordable("the scenario needs [data], and [train] with `steps` and `lr`");
        };
        all["steps"] = all["schedule_steps"].take();
        let malformed = |error| Error::Unrecordable(format!("{SETTINGS}: {error}"));
        let training = Training::deserialize(&all).map_err(malformed)?;
        let needed = steps as usize * training.global_batch * training.seq_len + 1;
        Ok(Self {
            steps: steps as usize,
            training,
            recipe: Recipe::deserialize(&all).map_err(malformed)?,
            strategy: Strategy::deserialize(&all).map_err(malformed)?,
            checkpoint: path(&all["checkpoint"]),
            tokens: Tokens::read_npy(&tokens, u32::MAX as usize, needed)?,
        })
    }

    /// The sequences of a step, counted from 1. Each has `seq_len + 1` ids: all but the last are
    /// inputs, and all but the first are targets.
    pub fn batch(&self, step: usize) -> Vec<&[u32]> {
        let Training { seq_len, global_batch, .. } = self.training;
        let first = step.saturating_sub(1) * global_batch;
        (first..first + global_batch).map(|index| self.tokens.sequence(index, seq_len)).collect()
    }
}

fn path(value: &Value) -> Option<PathBuf> {
    value.as_str().map(PathBuf::from)
}
