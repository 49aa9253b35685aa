//! A Hugging Face `config.json`, read as transformers reads it.

mod error;
mod fields;
mod rope;
mod routing;

use std::path::Path;

use serde_json::Value;

pub(crate) use self::error::ConfigError;
pub(crate) use self::fields::Fields;
pub use self::rope::Rope;
pub use self::routing::Routing;
use crate::block::BlockBuilder;
use crate::table::TableBuilder;
use crate::{Architecture, Block, Op, Param, Placement, Site, SpecError, Table, read_text};

const MAX_CONFIG_BYTES: u64 = 16 << 20;
const MAX_LAYERS: usize = 1024;

/// A `config.json` that the built-in engine implements in full.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    /// The number of token ids: `vocab_size`.
    pub vocab: usize,
    /// The width of the residual stream: `hidden_size`.
    pub hidden: usize,
    /// The number of transformer blocks: `num_hidden_layers`.
    pub layers: usize,
    /// What RMSNorm adds to the mean square: `rms_norm_eps`.
    pub norm_eps: f64,
    /// Whether the head uses the embedding's weight: `tie_word_embeddings`.
    pub tied: bool,
    /// As in `nn.Embedding`, looking this token up gives it no gradient.
    pub pad_token: Option<usize>,
    /// The standard deviation of drawn weights: `initializer_range`.
    pub init_std: f64,
    /// The rotary frequencies, with any scaling applied.
    pub rope: Rope,
    /// The settings of attention and the MLP, which differ by family.
    pub architecture: Architecture,
    /// The document as it was read.
    pub json: Value,
}

/// A `config.json` of any architecture.
pub(crate) fn read_config_json(path: &Path) -> Result<Value, SpecError> {
    serde_json::from_str(&read_text(path, MAX_CONFIG_BYTES)?)
        .map_err(|error| SpecError::new(path, format!("this is not valid JSON: {error}")))
}

impl ModelConfig {
    /// Reads a `config.json`, and checks it as [`Self::from_json`] does.
    pub fn read(path: &Path) -> Result<Self, SpecError> {
        Self::parse(read_config_json(path)?).map_err(|error| SpecError::new(path, error))
    }

    /// Refuses, by its key, any setting that is invalid or that changes the maths in a way that is
    /// not implemented.
    pub fn from_json(json: Value) -> Result<Self, String> {
        Self::parse(json).map_err(|error| error.to_string())
    }

    fn parse(json: Value) -> Result<Self, ConfigError> {
        let fields = Fields::of(&json, "the config")?;
        let architecture = Architecture::read(&fields)?;
        fields.require("hidden_act", &["silu".into(), "swish".into()])?;
        fields.require("attention_dropout", &[0.into()])?;
        fields.require("partial_rotary_factor", &[1.into()])?;
        fields.require("is_causal", &[true.into()])?;
        for unimplemented in ["quantization_config", "per_layer_config"] {
            fields.require(unimplemented, &[])?;
        }

        let vocab = fields.size("vocab_size", None)?;
        let layers = fields.size("num_hidden_layers", None)?;
        if layers > MAX_LAYERS {
            return Err(ConfigError::OverLimit {
                key: "num_hidden_layers",
                value: layers,
                limit: MAX_LAYERS,
            });
        }
        let pad_token = match fields.integer("pad_token_id")? {
            Some(id) if !(-(vocab as i64)..vocab as i64).contains(&id) => {
                return Err(ConfigError::PadToken { id, vocab });
            }
            id => id.map(|id| id.rem_euclid(vocab as i64) as usize),
        };
        Ok(Self {
            vocab,
            hidden: fields.size("hidden_size", None)?,
            layers,
            norm_eps: fields.positive("rms_norm_eps", Some(1e-6))?,
            tied: fields.flag("tie_word_embeddings", false)?,
            pad_token,
            init_std: fields.positive("initializer_range", Some(0.02))?,
            rope: Rope::read(&fields, architecture.family().rotary_width())?,
            architecture,
            json,
        })
    }

    /// Lists the model's parameters in forward order, with their placements.
    pub fn table(&self) -> Table {
        let by_vocabulary = Placement::Colwise { heads: None };
        let mut params = Vec::new();
        let site = if self.tied { Site::Tied } else { Site::Embedding };
        let mut builder = TableBuilder { params: &mut params, prefix: String::new(), site };
        builder.add("model.embed_tokens.weight", &[self.vocab, self.hidden], by_vocabulary);

        let blocks = (0..self.layers).map(|layer| self.build_block(layer, &mut params).0).collect();

        let mut builder =
            TableBuilder { params: &mut params, prefix: String::new(), site: Site::Head };
        builder.add("model.norm.weight", &[self.hidden], Placement::Replicated);
        if !self.tied {
            builder.add("lm_head.weight", &[self.vocab, self.hidden], by_vocabulary);
        }
        Table { params, blocks }
    }

    /// What the block with this index computes. The last op's output is the block's.
    pub fn ops(&self, layer: usize) -> Vec<Op> {
        self.build_block(layer, &mut Vec::new()).1
    }

    fn build_block(&self, layer: usize, params: &mut Vec<Param>) -> (Block, Vec<Op>) {
        let prefix = format!("model.layers.{layer}.");
        let table = TableBuilder { params, prefix, site: Site::Block(layer) };
        let mut builder = BlockBuilder::new(self, layer, table);
        self.architecture.family().block(&mut builder);
        builder.finish()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn changed(preset: &str, changes: Value) -> Result<ModelConfig, String> {
        let mut json = ModelConfig::preset(preset).unwrap().json;
        json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        ModelConfig::from_json(json)
    }

    #[test]
    fn settings_that_change_the_maths_are_refused_by_name() {
        for (preset, key, value) in [
            ("llama-tiny", "attention_bias", json!(true)),
            ("llama-tiny", "mlp_bias", json!(true)),
            ("llama-tiny", "attention_dropout", json!(0.1)),
            ("llama-tiny", "hidden_act", json!("gelu")),
            ("llama-tiny", "quantization_config", json!({"bits": 4})),
            ("llama-tiny", "rope_scaling", json!({"type": "dynamic", "factor": 2.0})),
            ("llama-tiny", "sliding_window", json!(8)),
            ("qwen2-tiny", "layer_types", json!(["full_attention"])),
            ("qwen3-tiny", "layer_types", json!(vec!["linear_attention"; 4])),
            ("qwen3-tiny", "layer_types", json!(vec!["sliding_attention"; 4])),
            ("qwen3-moe-tiny", "num_experts_per_tok", json!(9)),
            ("qwen3-moe-tiny", "mlp_only_layers", json!("0")),
            ("llama-tiny", "num_key_value_heads", json!(3)),
            ("llama-tiny", "head_dim", json!(7)),
            ("llama-tiny", "hidden_size", json!(0)),
            ("llama-tiny", "pad_token_id", json!(256)),
            ("deepseek-tiny", "scoring_func", json!("softmax")),
            ("deepseek-tiny", "n_group", json!(3)),
            ("deepseek-tiny", "num_experts_per_tok", json!(5)),
        ] {
            let problem = changed(preset, json!({ key: value })).unwrap_err();
            assert!(problem.contains(key), "{problem}");
        }
    }

    #[test]
    fn an_unknown_model_type_is_refused_as_that_whatever_else_is_missing() {
        for (config, words) in [
            (json!({"model_type": "gpt2", "n_embd": 8}), "is `gpt2`"),
            (json!({"model_type": "llava", "text_config": {"model_type": "llama"}}), "is `llava`"),
            (json!({"text_config": {"model_type": "gemma3_text"}}), "`gemma3_text` inside `text_"),
            (json!({"hidden_size": 8}), "is missing"),
        ] {
            let problem = ModelConfig::from_json(config).unwrap_err();
            assert!(problem.starts_with("`model_type` ") && problem.contains(words), "{problem}");
            assert!(problem.contains("`parity compare`"), "{problem}");
        }
    }

    #[test]
    fn a_fault_in_a_nested_setting_names_both_keys() {
        let scaling = json!({"rope_scaling": {"rope_theta": "high"}});
        assert_eq!(
            changed("llama-tiny", scaling).unwrap_err(),
            "in `rope_scaling`: `rope_theta` must be above 0, not \"high\""
        );
    }

    #[test]
    fn both_spellings_of_rope_scaling_agree() {
        let mut scaling = json!({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0,
            "high_freq_factor": 4.0, "original_max_position_embeddings": 64});
        let old = json!({"rope_parameters": null, "rope_theta": 500.0, "rope_scaling": scaling});
        scaling["rope_theta"] = json!(500.0);
        let new = changed("llama-tiny", json!({"rope_parameters": scaling})).unwrap().rope;
        assert_eq!(changed("llama-tiny", old).unwrap().rope, new);
        assert_eq!(new.frequencies[3], 500f64.powf(-0.75) / 8.0);
    }
}
