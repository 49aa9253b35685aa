//! Llama, from burn's own layers. Its fields have the names that a checkpoint has.

use burn::nn::{
    Embedding, EmbeddingConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig, RotaryEncoding,
    RotaryEncodingConfig,
};
use burn::prelude::*;
use burn::tensor::activation::{silu, softmax};
use parity_burn::tap;

use crate::config::LlamaConfig;

#[derive(Module, Debug)]
pub(crate) struct Llama<B: Backend> {
    model: Decoder<B>,
    /// `None` where the embedding serves as the head.
    lm_head: Option<Linear<B>>,
}

#[derive(Module, Debug)]
struct Decoder<B: Backend> {
    embed_tokens: Embedding<B>,
    layers: Vec<Layer<B>>,
    norm: RmsNorm<B>,
    rotary: RotaryEncoding<B>,
}

#[derive(Module, Debug)]
struct Layer<B: Backend> {
    input_layernorm: RmsNorm<B>,
    self_attn: Attention<B>,
    post_attention_layernorm: RmsNorm<B>,
    mlp: Mlp<B>,
}

#[derive(Module, Debug)]
struct Attention<B: Backend> {
    q_proj: Linear<B>,
    k_proj: Linear<B>,
    v_proj: Linear<B>,
    o_proj: Linear<B>,
    head_dim: usize,
}

#[derive(Module, Debug)]
struct Mlp<B: Backend> {
    gate_proj: Linear<B>,
    up_proj: Linear<B>,
    down_proj: Linear<B>,
}

impl<B: Backend> Llama<B> {
    pub(crate) fn new(config: &LlamaConfig, seq_len: usize, device: &B::Device) -> Self {
        let hidden = config.hidden_size;
        let inner = config.intermediate_size;
        let head_dim = config.head_dim();
        let queries = config.num_attention_heads * head_dim;
        let keys = config.key_value_heads() * head_dim;
        let linear = |from, to| LinearConfig::new(from, to).with_bias(false).init(device);
        let norm = || RmsNormConfig::new(hidden).with_epsilon(config.rms_norm_eps).init(device);
        let layer = |_| Layer {
            input_layernorm: norm(),
            self_attn: Attention {
                q_proj: linear(hidden, queries),
                k_proj: linear(hidden, keys),
                v_proj: linear(hidden, keys),
                o_proj: linear(queries, hidden),
                head_dim,
            },
            post_attention_layernorm: norm(),
            mlp: Mlp {
                gate_proj: linear(hidden, inner),
                up_proj: linear(hidden, inner),
                down_proj: linear(inner, hidden),
            },
        };
        let model = Decoder {
            embed_tokens: EmbeddingConfig::new(config.vocab_size, hidden).init(device),
            layers: (0..config.num_hidden_layers).map(layer).collect(),
            norm: norm(),
            rotary: RotaryEncodingConfig::new(seq_len, head_dim)
                .with_theta(config.theta())
                .init(device),
        };
        let lm_head = (!config.tie_word_embeddings).then(|| linear(hidden, config.vocab_size));
        Self { model, lm_head }
    }

    /// From `[sequences, tokens]` to logits of `[sequences, tokens, vocabulary]`.
    pub(crate) fn forward(&self, inputs: Tensor<B, 2, Int>) -> Tensor<B, 3> {
        let Decoder { embed_tokens, layers, norm, rotary } = &self.model;
        let mut x = tap("model.embed_tokens", embed_tokens.forward(inputs));
        for (index, layer) in layers.iter().enumerate() {
            x = layer.forward(x, rotary, &format!("model.layers.{index}"));
        }
        let x = tap("model.norm", norm.forward(x));
        let logits = match &self.lm_head {
            Some(head) => head.forward(x),
            None => x.matmul(embed_tokens.weight.val().transpose().unsqueeze()),
        };
        tap("lm_head", logits)
    }
}

impl<B: Backend> Layer<B> {
    fn forward(&self, x: Tensor<B, 3>, rotary: &RotaryEncoding<B>, name: &str) -> Tensor<B, 3> {
        let tap = |module: &str, output| tap(&format!("{name}.{module}"), output);
        let normed = tap("input_layernorm", self.input_layernorm.forward(x.clone()));
        let x = x + tap("self_attn.o_proj", self.self_attn.forward(normed, rotary));
        let normed =
            tap("post_attention_layernorm", self.post_attention_layernorm.forward(x.clone()));
        x + tap("mlp.down_proj", self.mlp.forward(normed))
    }
}

impl<B: Backend> Attention<B> {
    fn forward(&self, x: Tensor<B, 3>, rotary: &RotaryEncoding<B>) -> Tensor<B, 3> {
        let [sequences, tokens, _] = x.dims();
        let heads_of = |projection: &Linear<B>| {
            let projected = projection.forward(x.clone());
            let heads = projected.dims()[2] / self.head_dim;
            projected.reshape([sequences, tokens, heads, self.head_dim]).swap_dims(1, 2)
        };
        let queries = rotary.forward(interleaved(heads_of(&self.q_proj)));
        let heads = queries.dims()[1];
        let keys = repeated(rotary.forward(interleaved(heads_of(&self.k_proj))), heads);
        let values = repeated(heads_of(&self.v_proj), heads);

        let scores = queries.matmul(keys.swap_dims(2, 3)) / (self.head_dim as f32).sqrt();
        let future = Tensor::<B, 2, Bool>::tril_mask([tokens, tokens], 0, &x.device());
        let future = future.unsqueeze::<4>().expand(scores.dims());
        let attended = softmax(scores.mask_fill(future, f32::NEG_INFINITY), 3).matmul(values);
        let joined = attended.swap_dims(1, 2).reshape([sequences, tokens, heads * self.head_dim]);
        self.o_proj.forward(joined)
    }
}

/// A checkpoint turns each column with the one half a head away, and burn turns neighbours.
fn interleaved<B: Backend>(x: Tensor<B, 4>) -> Tensor<B, 4> {
    let shape @ [sequences, heads, tokens, width] = x.dims();
    x.reshape([sequences * heads, tokens, 2, width / 2]).swap_dims(2, 3).reshape(shape)
}

/// Each key or value head, once for each of the query `heads` that share it.
fn repeated<B: Backend>(x: Tensor<B, 4>, heads: usize) -> Tensor<B, 4> {
    let [sequences, own, tokens, width] = x.dims();
    let grouped = x.unsqueeze_dim::<5>(2).expand([sequences, own, heads / own, tokens, width]);
    grouped.reshape([sequences, heads, tokens, width])
}

impl<B: Backend> Mlp<B> {
    fn forward(&self, x: Tensor<B, 3>) -> Tensor<B, 3> {
        self.down_proj.forward(silu(self.gate_proj.forward(x.clone())) * self.up_proj.forward(x))
    }
}
