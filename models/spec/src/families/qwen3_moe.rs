//! Qwen3-MoE: Qwen3's attention, and in most layers experts that a softmax chooses.

use serde_json::Value;

use super::llama::Defaults;
use super::windows::Windows;
use super::{Architecture, Entry, Family, Llama, qwen3};
use crate::block::{Activation, BlockBuilder, Residual};
use crate::config::{ConfigError, Fields};
use crate::{Routing, Scoring};

pub(super) const ENTRY: Entry = Entry {
    model_type: "qwen3_moe",
    read,
    presets: &[("qwen3-moe-tiny", include_str!("../presets/qwen3-moe-tiny.json"))],
};

#[derive(Debug)]
struct Qwen3Moe {
    sizes: Llama,
    has_bias: bool,
    /// Of every layer.
    window: Option<usize>,
    /// `None` if there are no experts.
    routing: Option<Routing>,
    expert_intermediate: usize,
    /// The last of each run of this many layers has experts, unless it is one of `dense_layers`.
    sparse_step: usize,
    dense_layers: Vec<i64>,
}

fn read(fields: &Fields) -> Result<Architecture, ConfigError> {
    let defaults = Defaults { kv_heads: Some(4), intermediate: Some(6144), ..Defaults::default() };
    let dense_layers = fields.list("mlp_only_layers", "whole numbers", Value::as_i64)?;
    Ok(Architecture::other(Qwen3Moe {
        sizes: Llama::read(fields, defaults)?,
        has_bias: fields.flag("attention_bias", false)?,
        window: Windows::switched_size(fields)?,
        routing: read_routing(fields)?,
        expert_intermediate: fields.size("moe_intermediate_size", Some(768))?,
        sparse_step: fields.size("decoder_sparse_step", Some(1))?,
        dense_layers: dense_layers.unwrap_or_default(),
    }))
}

fn read_routing(fields: &Fields) -> Result<Option<Routing>, ConfigError> {
    // Transformers 5 saves it under the first name.
    let is_new = fields.get("num_local_experts").is_some();
    let key = if is_new { "num_local_experts" } else { "num_experts" };
    let routing = Routing {
        experts: fields.at_least(0, key, Some(128))?,
        per_token: fields.size("num_experts_per_tok", Some(8))?,
        groups: 1,
        groups_per_token: 1,
        normalise: fields.flag("norm_topk_prob", false)?,
        scale: 1.0,
    };
    if routing.experts == 0 { Ok(None) } else { routing.checked(key).map(Some) }
}

impl Family for Qwen3Moe {
    fn rotary_width(&self) -> usize {
        self.sizes.head_dim
    }

    fn block(&self, block: &mut BlockBuilder) {
        let extras = qwen3::extras(self.has_bias, self.window);
        block.decoder_layer(
            |block, x| self.sizes.attention(block, x, extras),
            |block, x| self.mlp(block, x),
        );
    }
}

impl Qwen3Moe {
    fn mlp(&self, block: &mut BlockBuilder, x: Activation<Residual>) -> Activation<Residual> {
        let is_sparse = (block.layer + 1).is_multiple_of(self.sparse_step)
            && !self.dense_layers.contains(&(block.layer as i64));
        match self.routing.filter(|_| is_sparse) {
            Some(routing) => {
                block.experts("mlp", x, self.expert_intermediate, routing, Scoring::Softmax)
            }
            None => block.feed_forward("mlp", x, self.sizes.intermediate),
        }
    }
}
