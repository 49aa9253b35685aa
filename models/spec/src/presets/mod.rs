//! Small models that need no files.

use crate::ModelConfig;

/// Each preset's name and `config.json`.
const PRESETS: [(&str, &str); 5] = [
    ("llama-tiny", include_str!("llama-tiny.json")),
    ("llama-tiny-tied", include_str!("llama-tiny-tied.json")),
    ("llama-debug", include_str!("llama-debug.json")),
    ("deepseek-tiny", include_str!("deepseek-tiny.json")),
    ("deepseek-debug", include_str!("deepseek-debug.json")),
];

impl ModelConfig {
    /// The names that [`Self::preset`] knows.
    pub fn preset_names() -> impl Iterator<Item = &'static str> {
        PRESETS.iter().map(|(name, _)| *name)
    }

    /// A built-in model such as `llama-tiny`. The error for an unknown name lists them all.
    pub fn preset(name: &str) -> Result<Self, String> {
        let Some((_, json)) = PRESETS.iter().find(|(known, _)| *known == name) else {
            let names = PRESETS.map(|(name, _)| name).join(", ");
            return Err(format!("there is no preset `{name}`; choose one of: {names}"));
        };
        Self::from_json(serde_json::from_str(json).map_err(|error| error.to_string())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn presets_have_their_documented_sizes() {
        let elements =
            PRESETS.map(|(name, _)| ModelConfig::preset(name).unwrap().table().elements());
        assert_eq!(elements[..3], [217_664, 201_280, 6_163_712]);
        assert!(elements[3] < elements[4]);
    }
}
