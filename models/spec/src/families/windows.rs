//! Which layers have a sliding window, in the terms that several families' configs share.

use serde_json::Value;

use crate::config::{ConfigError, Fields};

const DEFAULT_WINDOW: usize = 4096;
const DEFAULT_FULL_LAYERS: usize = 28;

#[derive(Debug)]
pub(super) struct Windows {
    size: Option<usize>,
    /// Whether each layer slides, if `layer_types` says.
    listed: Option<Vec<bool>>,
    /// Otherwise, so many of the first layers do not.
    full_layers: usize,
}

impl Windows {
    /// `None` if `sliding_window` is null.
    pub(super) fn size(fields: &Fields) -> Result<Option<usize>, ConfigError> {
        fields.nullable_size("sliding_window", Some(DEFAULT_WINDOW))
    }

    /// Qwen's configs give a size whether or not they use it.
    pub(super) fn switched_size(fields: &Fields) -> Result<Option<usize>, ConfigError> {
        if fields.flag("use_sliding_window", false)? { Self::size(fields) } else { Ok(None) }
    }

    pub(super) fn of_qwen(fields: &Fields) -> Result<Self, ConfigError> {
        let full_layers = fields.at_least(0, "max_window_layers", Some(DEFAULT_FULL_LAYERS))?;
        Self::read(fields, Self::switched_size(fields)?, full_layers)
    }

    pub(super) fn read(
        fields: &Fields,
        size: Option<usize>,
        full_layers: usize,
    ) -> Result<Self, ConfigError> {
        let slides = |kind: &Value| match kind.as_str()? {
            "full_attention" => Some(false),
            "sliding_attention" => Some(true),
            _ => None,
        };
        let kinds = r#""full_attention" and "sliding_attention""#;
        let listed = fields.list("layer_types", kinds, slides)?;
        if let Some(listed) = &listed {
            let layers = fields.size("num_hidden_layers", None)?;
            if listed.len() != layers {
                return Err(ConfigError::LayerTypes { found: listed.len(), layers });
            }
            if size.is_none() && listed.contains(&true) {
                return Err(ConfigError::NoWindow);
            }
        }
        Ok(Self { size, listed, full_layers })
    }

    pub(super) fn at(&self, layer: usize) -> Option<usize> {
        let slides = match &self.listed {
            Some(listed) => listed.get(layer) == Some(&true),
            None => layer >= self.full_layers,
        };
        self.size.filter(|_| slides)
    }
}
