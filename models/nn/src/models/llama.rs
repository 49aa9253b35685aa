//! Llama's grouped-query attention.

use parity_spec::Llama;

use crate::graph::{Graph, Var};
use crate::ops::Rotary;
use crate::{ActivationLabel, Failure};

pub(super) fn attention(
    graph: &mut Graph,
    config: &Llama,
    rotary: &Rotary,
    x: &Var,
) -> Result<Var, Failure> {
    let x = graph.share(x, ActivationLabel::Attention)?;
    let queries = graph.linear("self_attn.q_proj", &x)?; // [tokens, heads * head_dim]
    let keys = graph.linear("self_attn.k_proj", &x)?; // [tokens, kv_heads * head_dim]
    let values = graph.linear("self_attn.v_proj", &x)?;
    let queries = graph.rope(&queries, rotary, config.head_dim, false);
    let keys = graph.rope(&keys, rotary, config.head_dim, false);
    let scale = (config.head_dim as f64).sqrt().recip();
    let attended =
        graph.attention(&queries, &keys, &values, config.head_dim, scale, &rotary.positions)?;
    graph.rowwise("self_attn.o_proj", &attended)
}
