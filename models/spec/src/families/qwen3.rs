//! Qwen3: Llama with a norm on each head's queries and keys.

use super::llama::{Defaults, Extras};
use super::windows::Windows;
use super::{Architecture, Entry, Family, Llama};
use crate::block::BlockBuilder;
use crate::config::{ConfigError, Fields};

pub(super) const ENTRY: Entry = Entry {
    model_type: "qwen3",
    read,
    presets: &[("qwen3-tiny", include_str!("../presets/qwen3-tiny.json"))],
};

#[derive(Debug)]
struct Qwen3 {
    sizes: Llama,
    has_bias: bool,
    windows: Windows,
}

fn read(fields: &Fields) -> Result<Architecture, ConfigError> {
    let defaults = Defaults { kv_heads: Some(32), head_dim: Some(128), ..Defaults::default() };
    Ok(Architecture::other(Qwen3 {
        sizes: Llama::read(fields, defaults)?,
        has_bias: fields.flag("attention_bias", false)?,
        windows: Windows::of_qwen(fields)?,
    }))
}

/// Qwen3-MoE has the same attention.
pub(super) fn extras(has_bias: bool, window: Option<usize>) -> Extras {
    Extras { has_qkv_bias: has_bias, has_output_bias: has_bias, has_head_norms: true, window }
}

impl Family for Qwen3 {
    fn rotary_width(&self) -> usize {
        self.sizes.head_dim
    }

    fn block(&self, block: &mut BlockBuilder) {
        self.sizes.dense_block(block, extras(self.has_bias, self.windows.at(block.layer)));
    }
}
