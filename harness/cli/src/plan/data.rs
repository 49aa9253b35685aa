//! Turns `[data]` into one checked token file, which every arm reads.

use std::path::{Path, PathBuf};

use parity_spec::{Tokens, digest, read_text};
use serde_json::Value;

use crate::exit::{Result, could_not_run};
use crate::scenario::{Data, DataSource};

/// The built-in stream wraps here.
const MAX_STREAM_TOKENS: usize = 1 << 26;
const MAX_TOKENS: usize = 1 << 30;
/// For a trainer that decides its own number of steps.
const UNSTATED_STEPS: usize = 1000;

pub(crate) struct Stream {
    pub(crate) path: PathBuf,
    pub(crate) description: String,
    /// Of all the tokens that the run uses.
    pub(crate) digest: String,
    /// Of step 1's, which does not change with the number of steps.
    pub(crate) first_batch_digest: String,
    /// Says so if the run goes through the data more than once.
    pub(crate) note: Option<String>,
}

/// A checkpoint's config, or null.
pub(super) fn config_json(folder: &Path) -> Value {
    let text = read_text(&folder.join("config.json"), 16 << 20).unwrap_or_default();
    serde_json::from_str(&text).unwrap_or_default()
}

impl Stream {
    /// `None` for the built-in stream of a model whose vocabulary is not known.
    pub(super) fn prepare(
        data: &Data,
        steps: Option<usize>,
        seed: Option<&Path>,
        scratch: &Path,
    ) -> Result<Option<Self>> {
        let &Data { seq_len, global_batch, .. } = data;
        let config = seed.map(config_json).unwrap_or_default();
        let stated = config["vocab_size"].as_u64().or(config["text_config"]["vocab_size"].as_u64());
        let vocab = stated.map(|size| size as usize).into_iter().chain(data.vocab).min();
        let steps = steps.unwrap_or(UNSTATED_STEPS);
        let needed = (steps * global_batch).saturating_mul(seq_len).saturating_add(1);
        let (limit, bound) = (needed.min(MAX_TOKENS + 1), vocab.unwrap_or(u32::MAX as usize));
        let (tokens, description) = match (&data.source, vocab) {
            (DataSource::Tokens(path), _) => {
                (Tokens::read_npy(path, bound, limit), path.display().to_string())
            }
            (DataSource::Text(path), _) => {
                let tokenizer =
                    seed.map(|folder| folder.join("tokenizer.json")).filter(|it| it.exists());
                let by = if tokenizer.is_some() { "the checkpoint's tokenizer" } else { "bytes" };
                (
                    Tokens::read_text(path, tokenizer.as_deref(), bound, limit),
                    format!("{}, by {by}", path.display()),
                )
            }
            (DataSource::Stream { seed }, Some(vocab @ 1..=MAX_STREAM_TOKENS)) => (
                Ok(Tokens::generate(vocab, *seed, needed.min(MAX_STREAM_TOKENS))),
                format!("the built-in stream, seed {seed}"),
            ),
            (DataSource::Stream { .. }, _) => return Ok(None),
        };
        let tokens = tokens.map_err(|error| data.place.refuse(error))?;
        let (count, sequences) = (tokens.0.len(), tokens.sequences(seq_len));
        if sequences == 0 {
            return Err(data.place.refuse(format!(
                "the data has {count} tokens, and one sequence needs seq_len + 1 = {}; give more, or lower seq_len",
                seq_len + 1
            )));
        }
        if count > MAX_TOKENS {
            return Err(data.place.refuse(format!(
                "the run takes {needed} tokens, and the limit is {MAX_TOKENS}; run fewer steps"
            )));
        }
        if let Some(ignored) = data.ignore_id {
            let counts = |index| {
                tokens.sequence(index, seq_len)[1..].iter().any(|&id| i64::from(id) != ignored)
            };
            let is_empty =
                |step: &usize| !((step - 1) * global_batch..step * global_batch).any(counts);
            if let Some(step) = (1..=steps.min(sequences)).find(is_empty) {
                return Err(data.place.refuse(format!(
                    "every target of step {step} is the ignore_id {ignored}, so it has no loss; change the data or the batch"
                )));
            }
        }
        let path = scratch.join("tokens.npy");
        tokens.write_npy(&path).map_err(could_not_run)?;
        let digest = |count: usize| digest::hex(digest::of_ids(0, &tokens.0[..count]));
        let wraps = format!(
            "the data has {sequences} sequences, so it wraps at step {}",
            sequences / global_batch + 1
        );
        Ok(Some(Self {
            path,
            description,
            digest: digest(count),
            first_batch_digest: digest(count.min(global_batch * seq_len + 1)),
            note: (count < needed).then_some(wraps),
        }))
    }
}
