//! Rotary frequencies, plain or scaled as in Llama 3 or YaRN.

use std::f64::consts::TAU;

use serde_json::{Map, Value};

use super::error::ConfigError;
use super::fields::Fields;

const COMMON_KEYS: [&str; 4] = ["rope_type", "type", "rope_theta", "partial_rotary_factor"];
const LLAMA3_KEYS: &[&str] = &["factor", "low_freq_factor", "high_freq_factor", ORIGINAL_LENGTH];
const YARN_KEYS: &[&str] = &[
    "factor",
    "attention_factor",
    "mscale",
    "mscale_all_dim",
    "beta_fast",
    "beta_slow",
    "truncate",
    ORIGINAL_LENGTH,
];
const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";

/// Rotary position embedding, reduced to the numbers that attention needs.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians a position, for each pair of columns.
    pub frequencies: Vec<f64>,
    /// Multiplies the cosines and sines.
    pub magnitude: f64,
    /// Multiplies the attention scores of DeepSeek, and of no other model.
    pub score_factor: f64,
}

impl Rope {
    pub(super) fn read(config: &Fields, width: usize) -> Result<Self, ConfigError> {
        // Transformers 4 wrote `rope_scaling` beside `rope_theta`, and it wins over the new key.
        let key =
            if config.get("rope_scaling").is_some() { "rope_scaling" } else { "rope_parameters" };
        let empty = Value::Object(Map::new());
        let fields = Fields::of(config.get(key).unwrap_or(&empty), key)?;
        Self::from_parameters(config, &fields, width)
            .map_err(|problem| ConfigError::Nested { key, problem: Box::new(problem) })
    }

    fn from_parameters(
        config: &Fields,
        fields: &Fields,
        width: usize,
    ) -> Result<Self, ConfigError> {
        fields.require("partial_rotary_factor", &[1.into()])?;
        let theta =
            fields.positive("rope_theta", Some(config.positive("rope_theta", Some(10_000.0))?))?;
        let frequencies = (0..width / 2).map(|pair| theta.powf(-2.0 * pair as f64 / width as f64));
        let mut rope =
            Self { frequencies: frequencies.collect(), magnitude: 1.0, score_factor: 1.0 };

        let original_length = || {
            let longest = config.positive("max_position_embeddings", None).ok();
            config
                .positive(ORIGINAL_LENGTH, None)
                .or_else(|_| fields.positive(ORIGINAL_LENGTH, longest))
        };
        let kind = fields.text("rope_type")?.or(fields.text("type")?).unwrap_or("default");
        let known = match kind {
            "default" => &[],
            "llama3" => {
                rope.scale_as_llama3(fields, original_length()?)?;
                LLAMA3_KEYS
            }
            "yarn" => {
                rope.scale_as_yarn(fields, original_length()?, theta)?;
                YARN_KEYS
            }
            _ => {
                return Err(ConfigError::RopeType { found: kind.to_owned() });
            }
        };
        for key in fields.keys().filter(|key| !COMMON_KEYS.contains(key) && !known.contains(key)) {
            fields.require(key, &[])?;
        }
        Ok(rope)
    }

    fn scale_as_llama3(
        &mut self,
        fields: &Fields,
        original_length: f64,
    ) -> Result<(), ConfigError> {
        let factor = fields.positive("factor", None)?;
        let low = fields.positive("low_freq_factor", None)?;
        let high = fields.positive("high_freq_factor", None)?;
        if high <= low {
            return Err(ConfigError::FrequencyFactors { low, high });
        }
        for frequency in &mut self.frequencies {
            let turns = original_length * *frequency / TAU;
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            *frequency *= kept + (1.0 - kept) / factor;
        }
        Ok(())
    }

    fn scale_as_yarn(
        &mut self,
        fields: &Fields,
        original_length: f64,
        theta: f64,
    ) -> Result<(), ConfigError> {
        let factor = fields.positive("factor", None)?;
        let non_zero = |key| fields.number(key).map(|value| value.filter(|&value| value != 0.0));
        let growth = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let all_dimensions = non_zero("mscale_all_dim")?;
        self.score_factor = all_dimensions.map_or(1.0, |weight| growth(weight).powi(2));
        self.magnitude =
            match (fields.number("attention_factor")?, non_zero("mscale")?, all_dimensions) {
                (Some(given), ..) => given,
                (None, Some(rotary), Some(all)) => growth(rotary) / growth(all),
                _ => growth(1.0),
            };

        // The pair that makes this many turns over the original length.
        let pairs = self.frequencies.len() as f64;
        let pair_with = |turns: f64| pairs * (original_length / (turns * TAU)).ln() / theta.ln();
        let mut first = pair_with(non_zero("beta_fast")?.unwrap_or(32.0));
        let mut last = pair_with(non_zero("beta_slow")?.unwrap_or(1.0));
        if fields.flag("truncate", true)? {
            first = first.floor();
            last = last.ceil();
        }
        first = first.max(0.0);
        last = last.min(2.0 * pairs - 1.0);
        let span = if first == last { 0.001 } else { last - first };
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let stretched = ((pair as f64 - first) / span).clamp(0.0, 1.0);
            *frequency *= 1.0 - stretched + stretched / factor;
        }
        Ok(())
    }
}
