//! DeepSeek-V3: latent attention, and experts that are chosen by sigmoids within groups.

use super::{Architecture, Entry, Family};
use crate::block::{Activation, BlockBuilder, Linear, Residual, Split};
use crate::config::{ConfigError, Fields};
use crate::{ActivationLabel, Routing, Scoring};

pub(super) const ENTRY: Entry = Entry {
    model_type: "deepseek_v3",
    read,
    presets: &[
        ("deepseek-tiny", include_str!("../presets/deepseek-tiny.json")),
        ("deepseek-debug", include_str!("../presets/deepseek-debug.json")),
    ],
};

/// Transformers does not pass the config's epsilon to the two latent norms.
const LATENT_EPS: f64 = 1e-6;

/// The sizes of a DeepSeek-V3 block: multi-head latent attention, then experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeepSeek {
    /// The number of heads, the same for queries, keys and values: `num_attention_heads`.
    pub heads: usize,
    /// The width of the queries' latent, `q_lora_rank`; `None` if they are projected directly.
    pub query_rank: Option<usize>,
    /// The width of the latent that keys and values are expanded from: `kv_lora_rank`.
    pub kv_rank: usize,
    /// The width of each query and key head that carries no position.
    pub nope_dim: usize,
    /// The width of each query and key head that RoPE turns: `qk_rope_head_dim`.
    pub rope_dim: usize,
    /// The width of each value head: `v_head_dim`.
    pub value_dim: usize,
    /// Whether RoPE pairs neighbouring columns, and not the two halves: `rope_interleave`.
    pub rope_interleaved: bool,
    /// How many of the first blocks have an MLP in place of experts: `first_k_dense_replace`.
    pub dense_layers: usize,
    /// The inner width of a dense block's MLP: `intermediate_size`.
    pub intermediate: usize,
    /// The inner width of one expert: `moe_intermediate_size`.
    pub expert_intermediate: usize,
    /// How many experts every token passes through, fused into one MLP: `n_shared_experts`.
    pub shared_experts: usize,
    /// How each token chooses among the other experts.
    pub routing: Routing,
}

fn read(fields: &Fields) -> Result<Architecture, ConfigError> {
    let heads = fields.size("num_attention_heads", None)?;
    fields.require("num_key_value_heads", &[heads.into()])?;
    fields.require("moe_layer_freq", &[1.into()])?;
    fields.require("attention_bias", &[false.into()])?;
    fields.require("sliding_window", &[])?;
    let rope_dim = fields.size("qk_rope_head_dim", Some(64))?;
    if !rope_dim.is_multiple_of(2) {
        return Err(ConfigError::RopeDim { rope_dim });
    }
    Ok(Architecture::DeepSeek(DeepSeek {
        heads,
        query_rank: fields.nullable_size("q_lora_rank", Some(1536))?,
        kv_rank: fields.size("kv_lora_rank", Some(512))?,
        nope_dim: fields.size("qk_nope_head_dim", Some(128))?,
        rope_dim,
        value_dim: fields.size("v_head_dim", Some(128))?,
        rope_interleaved: fields.flag("rope_interleave", true)?,
        dense_layers: fields.at_least(0, "first_k_dense_replace", Some(3))?,
        intermediate: fields.size("intermediate_size", None)?,
        expert_intermediate: fields.size("moe_intermediate_size", None)?,
        shared_experts: fields.at_least(0, "n_shared_experts", Some(1))?,
        routing: read_routing(fields)?,
    }))
}

fn read_routing(fields: &Fields) -> Result<Routing, ConfigError> {
    fields.require("scoring_func", &["sigmoid".into()])?;
    fields.require("topk_method", &["noaux_tc".into()])?;
    let experts = fields.size("n_routed_experts", None)?;
    let groups = fields.size("n_group", Some(8))?;
    if !experts.is_multiple_of(groups) || experts / groups < 2 {
        return Err(ConfigError::ExpertGroups { groups, experts });
    }
    let routing = Routing {
        experts,
        per_token: fields.size("num_experts_per_tok", Some(8))?,
        groups,
        groups_per_token: fields.size("topk_group", Some(4))?,
        normalise: fields.flag("norm_topk_prob", true)?,
        scale: fields.positive("routed_scaling_factor", Some(2.5))?,
    };
    routing.checked("n_routed_experts")
}

impl Family for DeepSeek {
    fn rotary_width(&self) -> usize {
        self.rope_dim
    }

    fn block(&self, block: &mut BlockBuilder) {
        block.decoder_layer(|block, x| self.attention(block, x), |block, x| self.mlp(block, x));
    }
}

impl DeepSeek {
    fn queries(&self, block: &mut BlockBuilder, x: Activation<Residual>) -> Activation<Split> {
        let key_dim = self.nope_dim + self.rope_dim;
        let (module, input) = match self.query_rank {
            Some(rank) => {
                let latent = block.replicated(Linear::new("self_attn.q_a_proj", rank), x);
                ("self_attn.q_b_proj", block.norm("self_attn.q_a_layernorm", latent, LATENT_EPS))
            }
            None => ("self_attn.q_proj", x),
        };
        let input = block.share(input, ActivationLabel::Query);
        let linear = Linear::new(module, self.heads * key_dim);
        let queries = block.colwise(linear, input, Some(self.heads));
        block.rope(queries, key_dim, self.rope_interleaved)
    }

    fn attention(&self, block: &mut BlockBuilder, x: Activation<Residual>) -> Activation<Residual> {
        let Self { heads, kv_rank, nope_dim, rope_dim, value_dim, .. } = *self;
        let queries = self.queries(block, x);

        let width = kv_rank + rope_dim;
        let compressed = block.replicated(Linear::new("self_attn.kv_a_proj_with_mqa", width), x);
        let latent = block.columns(compressed, width, 0..kv_rank);
        let latent = block.norm("self_attn.kv_a_layernorm", latent, LATENT_EPS);
        let latent = block.share(latent, ActivationLabel::Latent);
        let head_dim = nope_dim + value_dim;
        let expansion = Linear::new("self_attn.kv_b_proj", heads * head_dim);
        let expanded = block.colwise(expansion, latent, Some(heads));

        // One rotary key serves every head, so its gradient is a sum over tp too.
        let rotary_key = block.columns(compressed, width, kv_rank..width);
        let rotary_key = block.rope(rotary_key, rope_dim, self.rope_interleaved);
        let rotary_key = block.share(rotary_key, ActivationLabel::RotaryKey);
        let plain_keys = block.columns(expanded, head_dim, 0..nope_dim);
        let keys = block.join_heads(plain_keys, nope_dim, rotary_key);
        let values = block.columns(expanded, head_dim, nope_dim..head_dim);

        let key_dim = nope_dim + rope_dim;
        let scale = block.config.rope.score_factor / (key_dim as f64).sqrt();
        let attended = block.attention([queries, keys, values], key_dim, scale, None);
        block.rowwise(Linear::new("self_attn.o_proj", block.config.hidden), attended)
    }

    fn mlp(&self, block: &mut BlockBuilder, x: Activation<Residual>) -> Activation<Residual> {
        if block.layer < self.dense_layers {
            return block.feed_forward("mlp", x, self.intermediate);
        }
        let inner = self.expert_intermediate;
        let routed = block.experts("mlp", x, inner, self.routing, Scoring::Sigmoid);
        if self.shared_experts == 0 {
            return routed;
        }
        let shared = block.feed_forward("mlp.shared_experts", x, self.shared_experts * inner);
        block.add(routed, shared)
    }
}
