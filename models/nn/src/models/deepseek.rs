//! DeepSeek-V3's latent attention and mixture of experts.

use parity_spec::{DeepSeek, Rope};

use crate::graph::{Graph, Var};
use crate::ops::Rotary;
use crate::{ActivationLabel, Failure};

/// Transformers does not pass the config's epsilon to the two latent norms.
const LATENT_EPS: f64 = 1e-6;

pub(super) fn attention(
    graph: &mut Graph,
    config: &DeepSeek,
    rope: &Rope,
    rotary: &Rotary,
    x: &Var,
) -> Result<Var, Failure> {
    let DeepSeek { kv_rank, nope_dim, rope_dim, value_dim, rope_interleaved, .. } = *config;
    let key_dim = nope_dim + rope_dim;
    let queries = if config.query_rank.is_some() {
        let latent = graph.linear("self_attn.q_a_proj", x)?;
        let latent = graph.rms_norm("self_attn.q_a_layernorm", &latent, LATENT_EPS)?;
        let latent = graph.share(&latent, ActivationLabel::Query)?;
        graph.linear("self_attn.q_b_proj", &latent)?
    } else {
        let x = graph.share(x, ActivationLabel::Query)?;
        graph.linear("self_attn.q_proj", &x)?
    };
    let queries = graph.rope(&queries, rotary, key_dim, rope_interleaved); // [tokens, heads * key_dim]
    let tokens = queries.value.rows();
    let heads = queries.value.cols() / key_dim;

    let compressed = graph.linear("self_attn.kv_a_proj_with_mqa", x)?; // [tokens, kv_rank + rope_dim]
    let latent = graph.columns(&compressed, 0..kv_rank);
    let latent = graph.rms_norm("self_attn.kv_a_layernorm", &latent, LATENT_EPS)?;
    let latent = graph.share(&latent, ActivationLabel::Latent)?;
    let expanded = graph.linear("self_attn.kv_b_proj", &latent)?;
    let expanded = graph.reshape(&expanded, [tokens * heads, nope_dim + value_dim]);

    // One rotary key serves every head, so its gradient is a sum over tp too.
    let rotary_key = graph.columns(&compressed, kv_rank..kv_rank + rope_dim);
    let rotary_key = graph.rope(&rotary_key, rotary, rope_dim, rope_interleaved);
    let rotary_key = graph.share(&rotary_key, ActivationLabel::RotaryKey)?;
    let token_of_row = (0..tokens * heads).map(|row| (row / heads) as i64).collect();
    let rotary_keys = graph.gather_rows(&rotary_key, token_of_row);

    let plain_keys = graph.columns(&expanded, 0..nope_dim);
    let keys = graph.join_columns(&plain_keys, &rotary_keys);
    let keys = graph.reshape(&keys, [tokens, heads * key_dim]);
    let values = graph.columns(&expanded, nope_dim..nope_dim + value_dim);
    let values = graph.reshape(&values, [tokens, heads * value_dim]);

    let scale = rope.score_factor / (key_dim as f64).sqrt();
    let attended = graph.attention(&queries, &keys, &values, key_dim, scale, &rotary.positions)?;
    graph.rowwise("self_attn.o_proj", &attended)
}

pub(super) fn feed_forward(
    graph: &mut Graph,
    config: &DeepSeek,
    layer: usize,
    x: &Var,
) -> Result<Var, Failure> {
    if layer < config.dense_layers {
        return graph.feed_forward("mlp", x);
    }
    let routed = graph.routed_experts("mlp", x, config.routing, layer)?;
    if config.shared_experts == 0 {
        return Ok(routed);
    }
    let shared = graph.feed_forward("mlp.shared_experts", x)?;
    Ok(graph.add(&routed, &shared))
}
