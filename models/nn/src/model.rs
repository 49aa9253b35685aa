//! A decoder in three kinds of part, which a rank runs one at a time: embedding, block and head.

use parity_kernels::{Device, Tensor};
use parity_spec::{ModelConfig, Op};

use crate::graph::{Graph, Var};
use crate::ops::{Positions, Router};
use crate::{ActivationLabel, Failure, Numerics, Pass, Tape, TokenLosses};

const EMBEDDING: &str = "model.embed_tokens";

/// A decoder's maths for one rank. It holds no weights: each [`Pass`] brings them.
pub struct Model {
    config: ModelConfig,
    /// By layer.
    blocks: Vec<Vec<Op>>,
    positions: Positions,
}

impl Model {
    /// `positions` has one entry for each token of a microbatch.
    pub fn new(
        config: &ModelConfig,
        device: &Device,
        numerics: Numerics,
        positions: &[usize],
    ) -> Self {
        Self {
            config: config.clone(),
            blocks: (0..config.layers).map(|layer| config.ops(layer)).collect(),
            positions: Positions::new(&config.rope, device, numerics, positions),
        }
    }

    /// Starts the residual stream from the microbatch's inputs: `[tokens, hidden]`.
    pub fn embed(&self, pass: Pass) -> Result<(Tensor, Tape), Failure> {
        let mut graph = Graph::new(pass, String::new(), 0);
        let y = graph.embedding(EMBEDDING, self.config.pad_token)?;
        Ok((y.value.clone(), graph.finish(None, &y)))
    }

    /// Takes the residual stream through the attention and the feed-forward part of `layer`.
    pub fn block(&self, pass: Pass, layer: usize, x: Tensor) -> Result<(Tensor, Tape), Failure> {
        let mut graph = Graph::new(pass, format!("model.layers.{layer}."), 1 + layer);
        let mut values = vec![graph.leaf(x)];
        for op in &self.blocks[layer] {
            values.push(self.apply(&mut graph, op, layer, &values)?);
        }
        let y = &values[values.len() - 1];
        Ok((y.value.clone(), graph.finish(Some(&values[0]), y)))
    }

    fn apply(
        &self,
        graph: &mut Graph,
        op: &Op,
        layer: usize,
        values: &[Var],
    ) -> Result<Var, Failure> {
        let positions = &self.positions;
        match *op {
            Op::Add { left, right } => Ok(graph.add(&values[left], &values[right])),
            Op::Norm { ref module, input, eps } => graph.rms_norm(module, &values[input], eps),
            Op::HeadNorm { ref module, input, eps } => graph.head_norm(module, &values[input], eps),
            Op::Share { input, label } => graph.share(&values[input], label),
            Op::Linear { ref module, input } => graph.linear(module, &values[input]),
            Op::Rowwise { ref module, input } => graph.rowwise(module, &values[input]),
            Op::Rope { input, head_dim, interleaved } => {
                Ok(graph.rope(&values[input], positions, head_dim, interleaved))
            }
            Op::Columns { input, head_dim, ref columns } => {
                Ok(graph.head_columns(&values[input], head_dim, columns.clone()))
            }
            Op::JoinHeads { input, head_dim, common } => {
                Ok(graph.join_heads(&values[input], head_dim, &values[common]))
            }
            Op::Attention { qkv, key_dim, scale, window } => {
                graph.attention(qkv.map(|it| &values[it]), key_dim, scale, positions, window)
            }
            Op::Swiglu { ref module, gate, up } => {
                graph.tapped_swiglu(module, &values[gate], &values[up])
            }
            Op::Experts { ref module, input, routing, scoring } => {
                graph.routed_experts(module, &values[input], Router { routing, scoring, layer })
            }
            _ => Err(Failure(format!("no rank can run {op:?}"))),
        }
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
