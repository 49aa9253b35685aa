//! Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values.

use super::llama::{Defaults, Extras};
use super::windows::Windows;
use super::{Architecture, Entry, Family, Llama};
use crate::block::BlockBuilder;
use crate::config::{ConfigError, Fields};

pub(super) const ENTRY: Entry = Entry {
    model_type: "qwen2",
    read,
    presets: &[("qwen2-tiny", include_str!("../presets/qwen2-tiny.json"))],
};

#[derive(Debug)]
struct Qwen2 {
    sizes: Llama,
    windows: Windows,
}

fn read(fields: &Fields) -> Result<Architecture, ConfigError> {
    let sizes = Llama::read(fields, Defaults { kv_heads: Some(32), ..Defaults::default() })?;
    Ok(Architecture::other(Qwen2 { sizes, windows: Windows::of_qwen(fields)? }))
}

impl Family for Qwen2 {
    fn rotary_width(&self) -> usize {
        self.sizes.head_dim
    }

    fn block(&self, block: &mut BlockBuilder) {
        let window = self.windows.at(block.layer);
        self.sizes.dense_block(block, Extras { has_qkv_bias: true, window, ..Extras::default() });
    }
}
