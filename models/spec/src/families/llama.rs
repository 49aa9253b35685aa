//! Llama: grouped-query attention and a dense MLP. Most other families vary its block.

use super::{Architecture, Entry, Family};
use crate::ActivationLabel;
use crate::block::{Activation, BlockBuilder, Linear, Residual};
use crate::config::{ConfigError, Fields};

pub(super) const ENTRY: Entry = Entry {
    model_type: "llama",
    read,
    presets: &[
        ("llama-tiny", include_str!("../presets/llama-tiny.json")),
        ("llama-tiny-tied", include_str!("../presets/llama-tiny-tied.json")),
        ("llama-debug", include_str!("../presets/llama-debug.json")),
    ],
};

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

/// What a family takes for sizes that its config leaves out, where that is not as Llama does.
#[derive(Clone, Copy, Default)]
pub(super) struct Defaults {
    pub(super) kv_heads: Option<usize>,
    pub(super) head_dim: Option<usize>,
    pub(super) intermediate: Option<usize>,
}

/// What a family adds to Llama's attention.
#[derive(Clone, Copy, Default)]
pub(super) struct Extras {
    pub(super) has_qkv_bias: bool,
    pub(super) has_output_bias: bool,
    pub(super) has_head_norms: bool,
    pub(super) window: Option<usize>,
}

fn read(fields: &Fields) -> Result<Architecture, ConfigError> {
    fields.require("mlp_bias", &[false.into()])?;
    fields.require("attention_bias", &[false.into()])?;
    fields.require("sliding_window", &[])?;
    Llama::read(fields, Defaults::default()).map(Architecture::Llama)
}

impl Family for Llama {
    fn rotary_width(&self) -> usize {
        self.head_dim
    }

    fn block(&self, block: &mut BlockBuilder) {
        self.dense_block(block, Extras::default());
    }
}

impl Llama {
    pub(super) fn read(fields: &Fields, defaults: Defaults) -> Result<Self, ConfigError> {
        let hidden = fields.size("hidden_size", None)?;
        let heads = fields.size("num_attention_heads", None)?;
        let kv_heads = fields.nullable_size("num_key_value_heads", defaults.kv_heads)?;
        let kv_heads = kv_heads.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            return Err(ConfigError::KvHeads { kv_heads, heads });
        }
        let head_dim = fields.size("head_dim", defaults.head_dim.or(Some(hidden / heads)))?;
        if head_dim == 0 || !head_dim.is_multiple_of(2) {
            return Err(ConfigError::HeadDim { head_dim });
        }
        let intermediate = fields.size("intermediate_size", defaults.intermediate)?;
        Ok(Self { heads, kv_heads, head_dim, intermediate })
    }

    pub(super) fn dense_block(&self, block: &mut BlockBuilder, extras: Extras) {
        block.decoder_layer(
            |block, x| self.attention(block, x, extras),
            |block, x| block.feed_forward("mlp", x, self.intermediate),
        );
    }

    pub(super) fn attention(
        &self,
        block: &mut BlockBuilder,
        x: Activation<Residual>,
        extras: Extras,
    ) -> Activation<Residual> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        let x = block.share(x, ActivationLabel::Attention);
        let mut project = |module, count: usize| {
            let linear = Linear::new(module, count * head_dim).with_bias(extras.has_qkv_bias);
            block.colwise(linear, x, Some(kv_heads))
        };
        let mut queries = project("self_attn.q_proj", heads);
        let mut keys = project("self_attn.k_proj", kv_heads);
        let values = project("self_attn.v_proj", kv_heads);
        if extras.has_head_norms {
            queries = block.head_norm("self_attn.q_norm", queries, head_dim);
            keys = block.head_norm("self_attn.k_norm", keys, head_dim);
        }
        let queries = block.rope(queries, head_dim, false);
        let keys = block.rope(keys, head_dim, false);
        let scale = (head_dim as f64).sqrt().recip();
        let attended = block.attention([queries, keys, values], head_dim, scale, extras.window);
        let output = Linear::new("self_attn.o_proj", block.config.hidden);
        block.rowwise(output.with_bias(extras.has_output_bias), attended)
    }
}
