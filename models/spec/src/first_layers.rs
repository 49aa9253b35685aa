//! A model cut to its first layers, so that one too large for a machine is checked at its true width.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;

use crate::checkpoint::files_holding;
use crate::config::read_config_json;
use crate::{SpecError, TensorSet};

const DEPTH: &str = "num_hidden_layers";
/// Files that hold weights, or say where they are.
const WEIGHT_ENDINGS: [&str; 6] = [".safetensors", ".index.json", ".bin", ".pt", ".pth", ".gguf"];

/// A `config.json` of any architecture, with only its first `layers`.
pub fn first_layers(mut config: Value, layers: usize) -> Result<Value, String> {
    let Some(all) = config[DEPTH].as_u64().map(|all| all as usize) else {
        return Err(format!("`layers` needs a config with `{DEPTH}`; remove it"));
    };
    if layers > all {
        return Err(format!("`layers` is {layers}, and the model has only {all}; lower it"));
    }
    config[DEPTH] = layers.into();
    for (key, value) in config.as_object_mut().into_iter().flatten() {
        // `mlp_only_layers` names layers by their numbers, in any order.
        let is_by_layer = key.contains("layer") && key != "mlp_only_layers";
        let has_one_for_each = |list: &&mut Vec<Value>| is_by_layer && list.len() == all;
        if let Some(list) = value.as_array_mut().filter(has_one_for_each) {
            list.truncate(layers);
        }
    }
    Ok(config)
}

/// Writes the config at `from`, with only its first `layers`, to `to`.
pub fn write_first_layers_config(from: &Path, layers: usize, to: &Path) -> Result<(), SpecError> {
    let config = read_config_json(from)?;
    let config = first_layers(config, layers).map_err(|problem| SpecError::new(from, problem))?;
    std::fs::write(to, format!("{config:#}\n")).map_err(SpecError::writing(to))
}

/// What comes before `layers.N.` in a tensor's name, and N.
pub(crate) fn layer_of(name: &str) -> Option<(&str, usize)> {
    let (stack, rest) = name.split_once("layers.")?;
    Some((stack, rest.split_once('.')?.0.parse().ok()?))
}

/// Makes `to` a checkpoint folder with the first `layers` of the one in `folder`, and links to its
/// other files, such as the tokenizer. A shard that holds only later layers need not be there.
pub fn write_first_layers(folder: &Path, layers: usize, to: &Path) -> Result<(), SpecError> {
    let is_kept = |name: &str| layer_of(name).is_none_or(|(_, layer)| layer < layers);
    let weights = TensorSet::open(&files_holding(folder, is_kept)?)?;
    let stacks: BTreeSet<&str> =
        weights.names().filter_map(|name| Some(layer_of(name)?.0)).collect();
    if stacks.len() != 1 {
        let problem = "`layers` needs one stack of tensors with names like `model.layers.0.`; \
                       remove it";
        return Err(SpecError::new(folder, problem));
    }
    std::fs::create_dir_all(to).map_err(SpecError::writing(to))?;
    write_first_layers_config(&folder.join("config.json"), layers, &to.join("config.json"))?;
    weights.copy_to(&to.join("model.safetensors"), is_kept)?;
    link_other_files(folder, to)
}

/// Links all but weights, and leaves alone whatever `to` has already.
fn link_other_files(folder: &Path, to: &Path) -> Result<(), SpecError> {
    let folder = folder.canonicalize().map_err(SpecError::reading(folder))?;
    let to = to.canonicalize().map_err(SpecError::reading(to))?;
    for entry in folder.read_dir().map_err(SpecError::reading(&folder))? {
        let name = entry.map_err(SpecError::reading(&folder))?.file_name();
        let original = folder.join(&name);
        let link = to.join(&name);
        let is_weights = WEIGHT_ENDINGS.iter().any(|it| name.to_string_lossy().ends_with(it));
        let is_taken = link.symlink_metadata().is_ok();
        let would_loop = to.starts_with(&original);
        if !(is_weights || is_taken || would_loop) {
            std::os::unix::fs::symlink(original, &link).map_err(SpecError::writing(&link))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Checkpoint, HostTensor, ModelConfig, write_tensors};

    #[test]
    fn a_list_with_an_entry_for_each_layer_is_cut_too() {
        let whole = json!({DEPTH: 3, "layer_types": ["a", "b", "c"], "eos_token_id": [1, 2, 3]});
        let cut = json!({DEPTH: 2, "layer_types": ["a", "b"], "eos_token_id": [1, 2, 3]});
        assert_eq!(first_layers(whole.clone(), 2), Ok(cut));
        assert!(first_layers(whole, 4).unwrap_err().contains("has only 3"));
        assert!(first_layers(json!({"n_layer": 3}), 2).unwrap_err().contains(DEPTH));
    }

    #[test]
    fn a_cut_checkpoint_has_the_weights_that_the_cut_config_draws() {
        let folder = tempfile::tempdir().unwrap();
        let [whole, cut, drawn] = ["whole", "cut", "drawn"].map(|name| folder.path().join(name));
        let config = ModelConfig::preset("deepseek-tiny").unwrap();
        Checkpoint::draw(&config, 3, &whole).unwrap();
        std::fs::write(whole.join("tokenizer.json"), "{}").unwrap();
        write_first_layers(&whole, 2, &cut).unwrap();

        let config = ModelConfig::from_json(first_layers(config.json, 2).unwrap()).unwrap();
        let due = Checkpoint::draw(&config, 3, &drawn).unwrap();
        let seen = Checkpoint::open(&cut).unwrap();
        let digests = |it: &Checkpoint| TensorSet::open(&it.files).unwrap().digests().unwrap();
        assert_eq!((seen.config.layers, digests(&seen)), (2, digests(&due)));
        assert!(cut.join("tokenizer.json").exists());
    }

    #[test]
    fn shards_of_later_layers_need_not_be_there_and_two_stacks_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        let whole = folder.path().join("whole");
        let store = |names: &[&str]| {
            let tensor = HostTensor { shape: vec![1], values: vec![1.0] };
            let tensors = Vec::from_iter(names.iter().map(|&it| (it.to_owned(), tensor.clone())));
            write_tensors(&whole.join("1.safetensors"), &tensors).unwrap();
        };
        store(&["model.layers.0.w", "model.layers.1.w", "model.norm.w"]);
        let index = json!({"weight_map": {
            "model.layers.0.w": "1.safetensors",
            "model.layers.10.w": "absent.safetensors",
        }});
        std::fs::write(whole.join("model.safetensors.index.json"), index.to_string()).unwrap();
        std::fs::write(whole.join("config.json"), json!({DEPTH: 11}).to_string()).unwrap();

        let cut = folder.path().join("cut");
        write_first_layers(&whole, 1, &cut).unwrap();
        let kept = TensorSet::open(&crate::checkpoint_files(&cut).unwrap()).unwrap();
        assert!(kept.names().eq(["model.layers.0.w", "model.norm.w"]));

        store(&["model.layers.0.w", "vision.layers.0.w"]);
        let error = write_first_layers(&whole, 1, &folder.path().join("other")).unwrap_err();
        assert!(error.to_string().contains("one stack"));
    }
}
