//! A decoder in three kinds of part, which a rank runs one at a time: embedding, block and head.

mod deepseek;
mod llama;

use parity_kernels::{Device, Tensor};
use parity_spec::{Architecture, ModelConfig};

use crate::graph::Graph;
use crate::ops::Rotary;
use crate::{ActivationLabel, Failure, Numerics, Pass, Tape, TokenLosses};

const EMBEDDING: &str = "model.embed_tokens";

/// A decoder's maths for one rank. It holds no weights: each [`Pass`] brings them.
pub struct Model {
    config: ModelConfig,
    rotary: Rotary,
}

impl Model {
    /// `positions` has one entry for each token of a microbatch.
    pub fn new(
        config: &ModelConfig,
        device: &Device,
        numerics: Numerics,
        positions: &[usize],
    ) -> Self {
        let rope = &config.rope;
        let length = positions.iter().max().map_or(0, |last| last + 1);
        let mut table = Vec::new();
        for position in 0..length {
            for wave in [f64::cos, f64::sin] {
                for frequency in &rope.frequencies {
                    table.push(rope.magnitude * wave(position as f64 * frequency));
                }
            }
        }
        let shape = [length, 2 * rope.frequencies.len()];
        let table = device.from_f64(&table, shape, numerics.activations.compute());
        let positions: Vec<i64> = positions.iter().map(|&position| position as i64).collect();
        let rotary = Rotary { table, positions: device.from_i64(&positions) };
        Self { config: config.clone(), rotary }
    }

    /// Starts the residual stream from the microbatch's inputs: `[tokens, hidden]`.
    pub fn embed(&self, pass: Pass) -> Result<(Tensor, Tape), Failure> {
        let mut graph = Graph::new(pass, String::new(), 0);
        let y = graph.embedding(EMBEDDING, self.config.pad_token)?;
        Ok((y.value.clone(), graph.finish(None, &y)))
    }

    /// Takes the residual stream through the attention and the feed-forward part of `layer`.
    pub fn block(&self, pass: Pass, layer: usize, x: Tensor) -> Result<(Tensor, Tape), Failure> {
        let config = &self.config;
        let mut graph = Graph::new(pass, format!("model.layers.{layer}."), 1 + layer);
        let input = graph.leaf(x);

        let x = graph.rms_norm("input_layernorm", &input, config.norm_eps)?;
        let attended = match &config.architecture {
            Architecture::Llama(llama) => llama::attention(&mut graph, llama, &self.rotary, &x)?,
            Architecture::DeepSeek(deepseek) => {
                deepseek::attention(&mut graph, deepseek, &config.rope, &self.rotary, &x)?
            }
        };
        let residual = graph.add(&input, &attended);

        let x = graph.rms_norm("post_attention_layernorm", &residual, config.norm_eps)?;
        let fed = match &config.architecture {
            Architecture::Llama(_) => graph.feed_forward("mlp", &x)?,
            Architecture::DeepSeek(deepseek) => {
                deepseek::feed_forward(&mut graph, deepseek, layer, &x)?
            }
        };
        let y = graph.add(&residual, &fed);
        Ok((y.value.clone(), graph.finish(Some(&input), &y)))
    }

    /// The tape's backward starts from the loss, whatever gradient it is given.
    pub fn head(&self, pass: Pass, x: Tensor) -> Result<(TokenLosses, Tape), Failure> {
        let config = &self.config;
        let mut graph = Graph::new(pass, String::new(), 1 + self.config.layers);
        let head = if config.tied { EMBEDDING } else { "lm_head" };
        let input = graph.leaf(x);
        let x = graph.rms_norm("model.norm", &input, config.norm_eps)?;
        let x = graph.share(&x, ActivationLabel::Head)?;
        let logits = graph.linear(head, &x)?;
        let (end, losses) = graph.cross_entropy(&logits, graph.slot(head), config.vocab)?;
        Ok((losses, graph.finish(Some(&input), &end)))
    }
}
