//! The families of models. Each has one file, with its config, its block and its presets.
//! docs/adding-a-model.md shows how to add one.

mod deepseek;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod qwen3_moe;
mod windows;

use std::fmt::Debug;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use serde_json::Value;

pub use self::deepseek::DeepSeek;
pub use self::llama::Llama;
use crate::ModelConfig;
use crate::block::BlockBuilder;
use crate::config::{ConfigError, Fields};

const FAMILIES: &[Entry] =
    &[llama::ENTRY, deepseek::ENTRY, qwen2::ENTRY, qwen3::ENTRY, qwen3_moe::ENTRY, mistral::ENTRY];

/// How a family is found.
struct Entry {
    model_type: &'static str,
    /// Refuses every setting that changes the maths and is not implemented.
    read: fn(&Fields) -> Result<Architecture, ConfigError>,
    /// Each one's name and `config.json`.
    presets: &'static [(&'static str, &'static str)],
}

/// A family's own settings, and the block that they make.
pub(crate) trait Family: Debug + Send + Sync + RefUnwindSafe {
    /// How many columns of a head RoPE turns.
    fn rotary_width(&self) -> usize;

    fn block(&self, block: &mut BlockBuilder);
}

/// The model's family, with the settings that only it has.
#[derive(Clone, Debug, PartialEq)]
pub enum Architecture {
    /// Grouped-query attention and a dense MLP: `model_type` is `llama`.
    Llama(Llama),
    /// Latent attention and a mixture of experts: `model_type` is `deepseek_v3`.
    DeepSeek(DeepSeek),
    /// Any other. [`ModelConfig::table`] and [`ModelConfig::ops`] describe it.
    Other(OtherFamily),
}

/// The settings of a family that has no public type of its own.
#[derive(Clone, Debug)]
pub struct OtherFamily(Arc<dyn Family>);

impl PartialEq for OtherFamily {
    fn eq(&self, other: &Self) -> bool {
        format!("{self:?}") == format!("{other:?}")
    }
}

impl Architecture {
    fn other(family: impl Family + 'static) -> Self {
        Self::Other(OtherFamily(Arc::new(family)))
    }

    pub(crate) fn read(fields: &Fields) -> Result<Self, ConfigError> {
        let model_type = fields.text("model_type")?;
        if let Some(entry) = FAMILIES.iter().find(|entry| Some(entry.model_type) == model_type) {
            return (entry.read)(fields);
        }
        let found = match model_type {
            Some(model_type) => format!("`{model_type}`"),
            None => nested_model_type(fields).unwrap_or_else(|| "missing".into()),
        };
        let known = Vec::from_iter(FAMILIES.iter().map(|entry| format!("`{}`", entry.model_type)));
        Err(ConfigError::ModelType { found, known: known.join(", ") })
    }

    pub(crate) fn family(&self) -> &dyn Family {
        match self {
            Self::Llama(llama) => llama,
            Self::DeepSeek(deepseek) => deepseek,
            Self::Other(OtherFamily(family)) => &**family,
        }
    }
}

/// That of a part, such as the language model inside a multimodal one, in words.
fn nested_model_type(fields: &Fields) -> Option<String> {
    let inside = |key| {
        let model_type = fields.get(key)?.get("model_type").and_then(Value::as_str)?;
        Some(format!("`{model_type}` inside `{key}`"))
    };
    inside("text_config").or_else(|| fields.keys().find_map(inside))
}

fn presets() -> impl Iterator<Item = &'static (&'static str, &'static str)> {
    FAMILIES.iter().flat_map(|entry| entry.presets)
}

impl ModelConfig {
    /// The names that [`Self::preset`] knows.
    pub fn preset_names() -> impl Iterator<Item = &'static str> {
        presets().map(|(name, _)| *name)
    }

    /// A built-in model such as `llama-tiny`. The error for an unknown name lists them all.
    pub fn preset(name: &str) -> Result<Self, String> {
        let Some((_, json)) = presets().find(|(known, _)| *known == name) else {
            let names = Vec::from_iter(Self::preset_names()).join(", ");
            return Err(format!("there is no preset `{name}`; choose one of: {names}"));
        };
        Self::from_json(serde_json::from_str(json).map_err(|error| error.to_string())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn presets_have_their_documented_sizes() {
        let elements = |name| ModelConfig::preset(name).unwrap().table().elements();
        let llamas = ["llama-tiny", "llama-tiny-tied", "llama-debug"].map(elements);
        assert_eq!(llamas, [217_664, 201_280, 6_163_712]);
        assert!(elements("deepseek-tiny") < elements("deepseek-debug"));
    }

    #[test]
    fn every_family_has_a_tiny_preset_of_its_own_type() {
        for Entry { model_type, presets, .. } in FAMILIES {
            let (name, _) = presets.iter().find(|(name, _)| name.ends_with("-tiny")).unwrap();
            assert_eq!(ModelConfig::preset(name).unwrap().json["model_type"], *model_type);
        }
    }
}
