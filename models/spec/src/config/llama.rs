//! Llama's settings and placement table.

use super::error::ConfigError;
use super::fields::Fields;
use crate::Placement::{Colwise, Replicated, Rowwise};
use crate::table::{Block, TableBuilder};

/// The sizes of a Llama block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Llama {
    /// The number of query heads: `num_attention_heads`.
    pub heads: usize,
    /// The number of key and value heads, which divides `heads`: `num_key_value_heads`.
    pub kv_heads: usize,
    /// The width of each head. It is even, since RoPE turns pairs of columns.
    pub head_dim: usize,
    /// The inner width of the MLP: `intermediate_size`.
    pub intermediate: usize,
}

impl Llama {
    pub(super) fn read(fields: &Fields, hidden: usize) -> Result<Self, ConfigError> {
        fields.require("mlp_bias", &[false.into()])?;
        let heads = fields.size("num_attention_heads", None)?;
        let kv_heads = fields.size("num_key_value_heads", Some(heads))?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(ConfigError::KvHeads { kv_heads, heads });
        }
        let head_dim = fields.size("head_dim", Some(hidden / heads))?;
        if head_dim == 0 || !head_dim.is_multiple_of(2) {
            return Err(ConfigError::HeadDim { head_dim });
        }
        Ok(Self {
            heads,
            kv_heads,
            head_dim,
            intermediate: fields.size("intermediate_size", None)?,
        })
    }

    pub(super) fn block(&self, builder: &mut TableBuilder, hidden: usize) -> Block {
        let queries = self.heads * self.head_dim;
        let keys = self.kv_heads * self.head_dim;
        let heads = Some(self.kv_heads);
        builder.add("input_layernorm.weight", &[hidden], Replicated);
        builder.add("self_attn.q_proj.weight", &[queries, hidden], Colwise { heads });
        builder.add("self_attn.k_proj.weight", &[keys, hidden], Colwise { heads });
        builder.add("self_attn.v_proj.weight", &[keys, hidden], Colwise { heads });
        builder.add("self_attn.o_proj.weight", &[hidden, queries], Rowwise { heads });
        builder.add("post_attention_layernorm.weight", &[hidden], Replicated);
        builder.swiglu("mlp", hidden, self.intermediate, None);
        Block { colwise_inputs: vec!["attention", "mlp"], routing: None }
    }
}
