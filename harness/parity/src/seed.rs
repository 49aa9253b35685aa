//! A seed checkpoint as a Hugging Face folder.

use std::path::Path;

use parity_spec::ModelConfig;

use crate::plan::{draw_checkpoint, model_config};
use crate::scenario::ModelSource;
use crate::{Error, Result, Scenario};

/// Draws the weights of `model` into `out`, and returns how many there are.
///
/// `model` is a preset, a `config.json` or a scenario. By default `seed` is the scenario's, or 0.
pub fn seed(model: &str, seed: Option<u64>, out: &Path) -> Result<usize> {
    let path = Path::new(model);
    let (config, stated_seed) = match path.extension().and_then(|extension| extension.to_str()) {
        Some("json") => (ModelConfig::read(path)?, 0),
        Some("toml") => of_scenario(path)?,
        _ => (ModelConfig::preset(model).map_err(Error::BadInput)?, 0),
    };
    let files = ["config.json", "model.safetensors"].map(|name| out.join(name));
    if let Some(taken) = files.iter().find(|file| file.exists()) {
        let taken = taken.display();
        return Err(Error::BadInput(format!("{taken} exists already; choose another --out")));
    }
    draw_checkpoint(&config, seed.unwrap_or(stated_seed), out)?;
    Ok(config.table().elements())
}

fn of_scenario(path: &Path) -> Result<(ModelConfig, u64)> {
    let Some(model) = Scenario::read(path)?.model else {
        return Err(Error::BadInput(format!("{}: it has no [model]; add one", path.display())));
    };
    if let ModelSource::Checkpoint(folder) = &model.source {
        let problem = format!("the seed checkpoint is {} already", folder.display());
        return Err(model.location.refuse(problem));
    }
    Ok((model_config(&model)?, model.seed))
}
