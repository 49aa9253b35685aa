//! The part of a checkpoint's `config.json` that this Llama implements.

use std::error::Error;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
pub(crate) struct LlamaConfig {
    model_type: String,
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) num_hidden_layers: usize,
    pub(crate) num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub(crate) rms_norm_eps: f64,
    #[serde(default)]
    pub(crate) tie_word_embeddings: bool,
    pad_token_id: Option<i64>,
    rope_theta: Option<f64>,
    #[serde(default, alias = "rope_scaling")]
    rope_parameters: Value,
}

impl LlamaConfig {
    pub(crate) fn read(checkpoint: &Path) -> Result<Self, Box<dyn Error>> {
        let text = std::fs::read_to_string(checkpoint.join("config.json"))?;
        let config: Self = serde_json::from_str(&text)?;
        let rope = &config.rope_parameters;
        let is_scaled = !rope.is_null() && rope["rope_type"] != "default";
        if config.model_type != "llama" || is_scaled || config.pad_token_id.is_some() {
            return Err(
                "this trainer implements a Llama with no RoPE scaling and no pad token".into()
            );
        }
        Ok(config)
    }

    pub(crate) fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub(crate) fn key_value_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(crate) fn theta(&self) -> f32 {
        self.rope_parameters["rope_theta"].as_f64().or(self.rope_theta).unwrap_or(10_000.0) as f32
    }
}
