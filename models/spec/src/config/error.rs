//! Why a config is refused.

/// Each message names the setting, and leaves the file to the caller.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ConfigError {
    #[error("{name} must be a JSON object")]
    NotAnObject { name: String },
    #[error("`{key}` is missing; add it")]
    Missing { key: String },
    #[error("`{key}` must be {expected}, not {value}")]
    Invalid { key: String, expected: String, value: String },
    #[error("`{key}` is {value}, and the limit is {limit}")]
    OverLimit { key: &'static str, value: usize, limit: usize },
    #[error(
        "`{key}` = {value} changes the maths and is not implemented: {fix}, or check this model \
         with a [trainer] arm"
    )]
    NotImplemented { key: String, value: String, fix: String },
    #[error("in `{key}`: {problem}")]
    Nested { key: &'static str, problem: Box<ConfigError> },

    #[error(
        "`model_type` is {found}, and the built-in engine implements {known}; check another model \
         with `parity compare` on your own training script, or with a [trainer] arm"
    )]
    ModelType { found: String, known: String },
    #[error("`pad_token_id` is {id}, outside the vocabulary of {vocab}")]
    PadToken { id: i64, vocab: usize },
    #[error("`num_key_value_heads` ({kv_heads}) must divide `num_attention_heads` ({heads})")]
    KvHeads { kv_heads: usize, heads: usize },
    #[error("`head_dim` is {head_dim}, and RoPE needs an even number above 0")]
    HeadDim { head_dim: usize },

    #[error("`layer_types` has {found} entries, and `num_hidden_layers` is {layers}")]
    LayerTypes { found: usize, layers: usize },
    #[error("`layer_types` has `sliding_attention`, and no `sliding_window` is in use; give one")]
    NoWindow,

    #[error("`qk_rope_head_dim` is {rope_dim}, and RoPE needs an even number")]
    RopeDim { rope_dim: usize },
    #[error("the type `{found}` is not implemented; `default`, `llama3` and `yarn` are")]
    RopeType { found: String },
    #[error("`high_freq_factor` ({high}) must be above `low_freq_factor` ({low})")]
    FrequencyFactors { low: f64, high: f64 },

    #[error("`n_group` ({groups}) must divide {experts} experts into groups of 2 or more")]
    ExpertGroups { groups: usize, experts: usize },
    #[error("`topk_group` ({groups_per_token}) must be at most `n_group` ({groups})")]
    GroupsPerToken { groups_per_token: usize, groups: usize },
    #[error(
        "`num_experts_per_tok` is {per_token}, but a token has {reachable} experts to choose from"
    )]
    ExpertsPerToken { per_token: usize, reachable: usize },
}
