//! DeepSeek-V3's settings and placement table.

use super::error::ConfigError;
use super::fields::Fields;
use super::routing::Routing;
use crate::Placement::{Buffer, Colwise, Replicated, Router, Rowwise};
use crate::table::{Block, TableBuilder};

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

impl DeepSeek {
    pub(super) fn read(fields: &Fields) -> Result<Self, ConfigError> {
        let heads = fields.size("num_attention_heads", None)?;
        fields.require("num_key_value_heads", &[heads.into()])?;
        fields.require("moe_layer_freq", &[1.into()])?;
        let rope_dim = fields.size("qk_rope_head_dim", Some(64))?;
        if !rope_dim.is_multiple_of(2) {
            return Err(ConfigError::RopeDim { rope_dim });
        }
        let query_rank = fields.size("q_lora_rank", Some(1536))?;
        Ok(Self {
            heads,
            query_rank: if fields.is_null("q_lora_rank") { None } else { Some(query_rank) },
            kv_rank: fields.size("kv_lora_rank", Some(512))?,
            nope_dim: fields.size("qk_nope_head_dim", Some(128))?,
            rope_dim,
            value_dim: fields.size("v_head_dim", Some(128))?,
            rope_interleaved: fields.flag("rope_interleave", true)?,
            dense_layers: fields.at_least(0, "first_k_dense_replace", Some(3))?,
            intermediate: fields.size("intermediate_size", None)?,
            expert_intermediate: fields.size("moe_intermediate_size", None)?,
            shared_experts: fields.at_least(0, "n_shared_experts", Some(1))?,
            routing: Routing::read(fields)?,
        })
    }

    pub(super) fn block(&self, builder: &mut TableBuilder, hidden: usize, layer: usize) -> Block {
        let heads = Some(self.heads);
        let queries = self.heads * (self.nope_dim + self.rope_dim);
        builder.add("input_layernorm.weight", &[hidden], Replicated);
        if let Some(rank) = self.query_rank {
            builder.add("self_attn.q_a_proj.weight", &[rank, hidden], Replicated);
            builder.add("self_attn.q_a_layernorm.weight", &[rank], Replicated);
            builder.add("self_attn.q_b_proj.weight", &[queries, rank], Colwise { heads });
        } else {
            builder.add("self_attn.q_proj.weight", &[queries, hidden], Colwise { heads });
        }
        let compressed = self.kv_rank + self.rope_dim;
        let expanded = self.heads * (self.nope_dim + self.value_dim);
        builder.add("self_attn.kv_a_proj_with_mqa.weight", &[compressed, hidden], Replicated);
        builder.add("self_attn.kv_a_layernorm.weight", &[self.kv_rank], Replicated);
        builder.add("self_attn.kv_b_proj.weight", &[expanded, self.kv_rank], Colwise { heads });
        builder.add(
            "self_attn.o_proj.weight",
            &[hidden, self.heads * self.value_dim],
            Rowwise { heads },
        );
        builder.add("post_attention_layernorm.weight", &[hidden], Replicated);

        let mut colwise_inputs = vec!["query", "latent", "rotary key", "mlp"];
        if layer < self.dense_layers {
            builder.swiglu("mlp", hidden, self.intermediate, None);
            return Block { colwise_inputs, routing: None };
        }
        builder.add("mlp.gate.weight", &[self.routing.experts, hidden], Router);
        builder.add("mlp.gate.e_score_correction_bias", &[self.routing.experts], Buffer);
        for expert in 0..self.routing.experts {
            builder.swiglu(
                &format!("mlp.experts.{expert}"),
                hidden,
                self.expert_intermediate,
                Some(expert),
            );
        }
        if self.shared_experts == 0 {
            colwise_inputs.retain(|input| *input != "mlp");
        } else {
            let inner = self.shared_experts * self.expert_intermediate;
            builder.swiglu("mlp.shared_experts", hidden, inner, None);
        }
        Block { colwise_inputs, routing: Some(self.routing) }
    }
}
