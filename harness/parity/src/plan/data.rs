//! Turns `[data]` into one checked token file, which every arm reads.

use std::path::{Path, PathBuf};

use parity_spec::{Corpus, SpecError, Tokens, digest, read_text};
use serde_json::Value;

use crate::scenario::{Data, DataSource};
use crate::{Error, Result};

/// The built-in stream wraps here.
const MAX_STREAM_TOKENS: usize = 1 << 26;
const MAX_TOKENS: usize = 1 << 30;
const MAX_CONFIG_BYTES: u64 = 16 << 20;
/// For a trainer that decides its own number of steps.
const UNSTATED_STEPS: usize = 1000;

pub(crate) struct Stream {
    pub(crate) path: PathBuf,
    pub(crate) description: String,
    /// Of all the tokens that the run uses.
    pub(crate) digest: String,
    /// Of step 1's, which does not change with the number of steps.
    pub(crate) first_batch_digest: String,
    /// Such as that the run goes through the data more than once.
    pub(crate) notes: Vec<String>,
}

/// Tokens as their source gave them.
struct Sourced {
    tokens: Tokens,
    description: String,
    note: Option<String>,
}

/// A checkpoint's config, or null.
pub(super) fn config_json(folder: &Path) -> Value {
    let text = read_text(&folder.join("config.json"), MAX_CONFIG_BYTES).unwrap_or_default();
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
        let Data { seq_len, global_batch, .. } = *data;
        let steps = steps.unwrap_or(UNSTATED_STEPS);
        let needed = (steps * global_batch).saturating_mul(seq_len).saturating_add(1);
        let sourced = read(data, seed, needed).map_err(|error| data.location.refuse(error))?;
        let Some(Sourced { tokens, description, note }) = sourced else { return Ok(None) };
        check_length(data, &tokens, needed)?;
        check_targets(data, &tokens, steps)?;
        check_document_end(data, seed)?;

        let path = scratch.join("tokens.npy");
        tokens.write_npy(&path).map_err(Error::machine)?;
        let count = tokens.0.len();
        let mut notes = Vec::from_iter(note);
        if count < needed {
            let sequences = tokens.sequences(seq_len);
            let step = sequences / global_batch + 1;
            notes.push(format!("the data has {sequences} sequences, so it wraps at step {step}"));
        }
        if let Some(end) = data.document_end.filter(|end| !tokens.0.contains(end)) {
            notes.push(format!("the data never has the document_end {end}, so nothing is packed"));
        }
        let digest_of_first = |count: usize| digest::hex(digest::of_ids(0, &tokens.0[..count]));
        Ok(Some(Self {
            path,
            description,
            digest: digest_of_first(count),
            first_batch_digest: digest_of_first(count.min(global_batch * seq_len + 1)),
            notes,
        }))
    }
}

/// The smaller of what the seed's config and `[data]` say.
fn vocabulary(data: &Data, seed: Option<&Path>) -> Option<usize> {
    let config = seed.map(config_json).unwrap_or_default();
    let stated = config["vocab_size"].as_u64().or(config["text_config"]["vocab_size"].as_u64());
    stated.map(|size| size as usize).into_iter().chain(data.vocab).min()
}

fn read(data: &Data, seed: Option<&Path>, needed: usize) -> Result<Option<Sourced>, SpecError> {
    let vocab = vocabulary(data, seed);
    let id_bound = vocab.unwrap_or(u32::MAX as usize);
    // One more than is allowed, so that too many can be told from just enough.
    let limit = needed.min(MAX_TOKENS + 1);
    Ok(Some(match (&data.source, vocab) {
        (DataSource::Tokens(path), _) => Sourced {
            tokens: Tokens::read_npy(path, id_bound, limit)?,
            description: path.display().to_string(),
            note: None,
        },
        (DataSource::Text(path), _) => {
            let tokenizer = seed.map(|folder| folder.join("tokenizer.json"));
            let tokenizer = tokenizer.filter(|path| path.exists());
            let by = if tokenizer.is_some() { "the checkpoint's tokenizer" } else { "bytes" };
            let corpus = Corpus::read(path, tokenizer.as_deref(), id_bound, limit)?;
            let note = corpus.other_encoding.map(|encoding| {
                format!(
                    "{} was read as {encoding}, and not as UTF-8; if that is wrong, save it as \
                     UTF-8",
                    path.display()
                )
            });
            let description = format!("{}, by {by}", path.display());
            Sourced { tokens: corpus.tokens, description, note }
        }
        (DataSource::Stream { seed }, Some(vocab @ 1..=MAX_STREAM_TOKENS)) => Sourced {
            tokens: Tokens::generate(vocab, *seed, needed.min(MAX_STREAM_TOKENS)),
            description: format!("the built-in stream, seed {seed}"),
            note: None,
        },
        (DataSource::Stream { .. }, _) => return Ok(None),
    }))
}

fn check_length(data: &Data, tokens: &Tokens, needed: usize) -> Result<()> {
    let count = tokens.0.len();
    if tokens.sequences(data.seq_len) == 0 {
        return Err(data.location.refuse(format!(
            "the data has {count} tokens, and one sequence needs seq_len + 1 = {}; give more, or \
             lower seq_len",
            data.seq_len + 1
        )));
    }
    if count > MAX_TOKENS {
        return Err(data.location.refuse(format!(
            "the run takes {needed} tokens, and the limit is {MAX_TOKENS}; run fewer steps"
        )));
    }
    Ok(())
}

fn check_document_end(data: &Data, seed: Option<&Path>) -> Result<()> {
    match data.document_end.zip(vocabulary(data, seed)) {
        Some((end, vocab)) if end as usize >= vocab => Err(data.location.refuse(format!(
            "document_end = {end} is not among the model's {vocab} tokens; give the id that ends \
             your documents"
        ))),
        _ => Ok(()),
    }
}

/// Every step must have a target that counts.
fn check_targets(data: &Data, tokens: &Tokens, steps: usize) -> Result<()> {
    let Data { seq_len, global_batch, ignore_id: Some(ignored), .. } = *data else { return Ok(()) };
    let has_target = |sequence| {
        tokens.sequence(sequence, seq_len)[1..].iter().any(|&id| i64::from(id) != ignored)
    };
    // After as many steps as there are sequences, the batches repeat.
    for step in 1..=steps.min(tokens.sequences(seq_len)) {
        if !((step - 1) * global_batch..step * global_batch).any(has_target) {
            return Err(data.location.refuse(format!(
                "every target of step {step} is the ignore_id {ignored}, so it has no loss; change \
                 the data or the batch"
            )));
        }
    }
    Ok(())
}
