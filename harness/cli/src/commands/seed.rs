//! `parity seed`: a seed checkpoint as a Hugging Face folder.

use std::path::Path;

use parity_spec::ModelConfig;

use crate::console;
use crate::exit::{Result, bad_input};
use crate::plan::{draw_checkpoint, model_config};
use crate::scenario::{ModelSource, Scenario};

pub(super) fn seed(model: &str, seed: Option<u64>, out: &Path) -> Result<()> {
    let path = Path::new(model);
    let (config, stated) = match path.extension().and_then(|extension| extension.to_str()) {
        Some("json") => (ModelConfig::read(path).map_err(bad_input)?, 0),
        Some("toml") => {
            let scenario = Scenario::parse(&Scenario::read_text(path)?, path)?;
            let model = scenario
                .model
                .ok_or_else(|| bad_input(format!("{model}: it has no [model]; add one")))?;
            if let ModelSource::Checkpoint(folder) = &model.source {
                return Err(model
                    .place
                    .refuse(format!("the seed checkpoint is {} already", folder.display())));
            }
            (model_config(&model)?, model.seed)
        }
        _ => (ModelConfig::preset(model).map_err(bad_input)?, 0),
    };
    if let Some(taken) = ["config.json", "model.safetensors"]
        .map(|name| out.join(name))
        .iter()
        .find(|it| it.exists())
    {
        return Err(bad_input(format!("{} exists already; choose another --out", taken.display())));
    }
    draw_checkpoint(&config, seed.unwrap_or(stated), out)?;
    console::print(&format!(
        "wrote {} parameters to {}\n",
        config.table().elements(),
        out.display()
    ))?;
    Ok(())
}
