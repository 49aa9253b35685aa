//! Mistral: Llama whose attention looks back only through a sliding window.

use super::llama::{Defaults, Extras};
use super::windows::Windows;
use super::{Architecture, Entry, Family, Llama};
use crate::block::BlockBuilder;
use crate::config::{ConfigError, Fields};

pub(super) const ENTRY: Entry = Entry {
    model_type: "mistral",
    read,
    presets: &[("mistral-tiny", include_str!("../presets/mistral-tiny.json"))],
};

#[derive(Debug)]
struct Mistral {
    sizes: Llama,
    windows: Windows,
}

fn read(fields: &Fields) -> Result<Architecture, ConfigError> {
    let sizes = Llama::read(fields, Defaults { kv_heads: Some(8), ..Defaults::default() })?;
    let windows = Windows::read(fields, Windows::size(fields)?, 0)?;
    Ok(Architecture::other(Mistral { sizes, windows }))
}

impl Family for Mistral {
    fn rotary_width(&self) -> usize {
        self.sizes.head_dim
    }

    fn block(&self, block: &mut BlockBuilder) {
        let window = self.windows.at(block.layer);
        self.sizes.dense_block(block, Extras { window, ..Extras::default() });
    }
}
