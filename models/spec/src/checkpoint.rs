//! Hugging Face checkpoint folders.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use crate::stored_weights::{HEAD, predictor_tensors};
use crate::{ModelConfig, SpecError, TensorSet, read_text};

const MAX_INDEX_BYTES: u64 = 100 << 20;

/// A config with weights that fit it.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// Holds `config.json` and the weights.
    pub folder: PathBuf,
    /// As read from the folder's `config.json`.
    pub config: ModelConfig,
    /// The safetensors files: one, or each shard that the index names.
    pub files: Vec<PathBuf>,
}

impl Checkpoint {
    /// Checks every tensor's name, shape and type, and reads none but a tied head's.
    pub fn open(folder: &Path) -> Result<Self, SpecError> {
        let files = checkpoint_files(folder)?;
        let config = ModelConfig::read(&folder.join("config.json"))?;
        let weights = TensorSet::open(&files)?;
        let refuse = |problem: String| Err(SpecError::new(folder, problem));

        let table = config.table();
        let mut used = BTreeSet::new();
        for param in &table.params {
            let (name, expected) = match table.stored_part(param, &weights) {
                Some(part) => (part.tensor, part.shape),
                None => (param.name.clone(), param.shape.clone()),
            };
            match weights.shape(&name) {
                None => {
                    return refuse(format!(
                        "config.json calls for `{name}`, and the weights lack it"
                    ));
                }
                Some(shape) if shape != expected => {
                    return refuse(format!(
                        "`{name}` has shape {shape:?}, and config.json calls for {expected:?}"
                    ));
                }
                Some(_) => weights.check_dtype(&name)?,
            }
            used.insert(name);
        }
        let predictors = predictor_tensors(&config, &weights);
        for name in weights.names().filter(|&it| !used.contains(it) && !predictors.contains(it)) {
            if name == HEAD {
                if weights.read(name)? != weights.read(&table.params[0].name)? {
                    return refuse("config.json ties the embeddings, but `lm_head.weight` differs from them; set `tie_word_embeddings` to false".into());
                }
            } else if !name.ends_with("rotary_emb.inv_freq")
                && weights.shape(name).is_none_or(|shape| !shape.contains(&0))
            {
                return refuse(format!(
                    "the weights hold `{name}`, which config.json has no use for; remove it or mend the config"
                ));
            }
        }
        Ok(Self { folder: folder.to_owned(), config, files })
    }
}

/// The weight files of a checkpoint folder of any architecture.
pub fn checkpoint_files(folder: &Path) -> Result<Vec<PathBuf>, SpecError> {
    files_holding(folder, |_| true)
}

/// Those of them that may hold a tensor whose name `is_wanted`.
pub(crate) fn files_holding(
    folder: &Path,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Vec<PathBuf>, SpecError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, PathBuf>,
    }
    if !folder.is_dir() {
        let problem =
            "there is no such folder; give the one that holds config.json and model.safetensors";
        return Err(SpecError::new(folder, problem));
    }
    let single = folder.join("model.safetensors");
    let index = folder.join("model.safetensors.index.json");
    if single.exists() {
        return Ok(vec![single]);
    }
    if !index.exists() {
        let problem = "it has neither model.safetensors nor model.safetensors.index.json; save the model with `save_pretrained`";
        return Err(SpecError::new(folder, problem));
    }
    let parsed: Index =
        serde_json::from_str(&read_text(&index, MAX_INDEX_BYTES)?).map_err(|error| {
            SpecError::new(&index, format!("this is not a checkpoint index: {error}"))
        })?;
    let wanted = parsed.weight_map.into_iter().filter(|(tensor, _)| is_wanted(tensor));
    let names: BTreeSet<PathBuf> = wanted.map(|(_, file)| file).collect();
    let resolve = |name: PathBuf| {
        if name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Ok(folder.join(name));
        }
        Err(SpecError::new(
            &index,
            format!("`{}` points outside the checkpoint's folder", name.display()),
        ))
    };
    names.into_iter().map(resolve).collect()
}
