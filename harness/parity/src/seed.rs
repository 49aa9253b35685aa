//! A seed checkpoint as a Hugging Face folder.

use std::path::Path;

use parity_spec::{ModelConfig, TensorSet, checkpoint_files, write_first_layers};

use crate::plan::{draw_checkpoint, model_config};
use crate::scenario::ModelSource;
use crate::{Error, Result, Scenario};

/// Draws the weights of `model` into `out`, and returns how many there are. Of a scenario's
/// checkpoint, it writes the first `layers`.
///
/// `model` is a preset, a `config.json` or a scenario. By default `seed` is the scenario's, or 0.
pub fn seed(model: &str, seed: Option<u64>, out: &Path) -> Result<usize> {
    let path = Path::new(model);
    let config = match path.extension().and_then(|extension| extension.to_str()) {
        Some("json") => ModelConfig::read(path)?,
        Some("toml") => return of_scenario(path, seed, out),
        _ => ModelConfig::preset(model).map_err(Error::BadInput)?,
    };
    draw(&config, seed.unwrap_or(0), out)
}

fn of_scenario(path: &Path, seed: Option<u64>, out: &Path) -> Result<usize> {
    let Some(model) = Scenario::read(path)?.model else {
        return Err(Error::BadInput(format!("{}: it has no [model]; add one", path.display())));
    };
    match (&model.source, model.layers) {
        (ModelSource::Checkpoint(_), Some(_)) if seed.is_some() => {
            Err(model.location.refuse("a checkpoint's weights are not drawn; remove --seed"))
        }
        (ModelSource::Checkpoint(folder), Some(layers)) => cut(folder, layers, out),
        (ModelSource::Checkpoint(folder), None) => {
            let problem = format!("the seed checkpoint is {} already", folder.display());
            Err(model.location.refuse(problem))
        }
        _ => draw(&model_config(&model)?, seed.unwrap_or(model.seed), out),
    }
}

fn check_is_free(out: &Path) -> Result<()> {
    let files = ["config.json", "model.safetensors"].map(|name| out.join(name));
    let Some(taken) = files.iter().find(|file| file.exists()) else { return Ok(()) };
    Err(Error::BadInput(format!("{} exists already; choose another --out", taken.display())))
}

fn draw(config: &ModelConfig, seed: u64, out: &Path) -> Result<usize> {
    check_is_free(out)?;
    draw_checkpoint(config, seed, out)?;
    Ok(config.table().elements())
}

fn cut(folder: &Path, layers: usize, out: &Path) -> Result<usize> {
    check_is_free(out)?;
    write_first_layers(folder, layers, out)?;
    let weights = TensorSet::open(&checkpoint_files(out)?)?;
    let shapes = weights.names().filter_map(|name| weights.shape(name));
    Ok(shapes.map(|shape| shape.iter().product::<usize>()).sum())
}
