//! What a family writes its block with. An activation's type says how tp ranks hold it, and each
//! weight's placement follows from the activation that it meets.

use std::marker::PhantomData;
use std::ops::Range;

use crate::table::TableBuilder;
use crate::{ActivationLabel, Block, Init, ModelConfig, Op, Placement, Routing, Scoring, ValueId};

/// Every rank has all the columns, of all tokens or under sequence parallelism of its own.
#[derive(Clone, Copy)]
pub(crate) struct Residual;

/// Every rank has all of it, and will find only a part of its gradient.
#[derive(Clone, Copy)]
pub(crate) struct Shared;

/// Each rank has some columns of every token.
#[derive(Clone, Copy)]
pub(crate) struct Split;

#[derive(Clone, Copy)]
pub(crate) struct Activation<Held> {
    id: ValueId,
    /// Over all ranks.
    width: usize,
    /// If it is split by heads: how many of them, or of groups that share a key head, it has.
    heads: Option<usize>,
    held: PhantomData<Held>,
}

/// A linear layer, but for its input.
#[derive(Clone, Copy)]
pub(crate) struct Linear<'a> {
    module: &'a str,
    outputs: usize,
    has_bias: bool,
}

impl<'a> Linear<'a> {
    pub(crate) fn new(module: &'a str, outputs: usize) -> Self {
        Self { module, outputs, has_bias: false }
    }

    pub(crate) fn with_bias(self, has_bias: bool) -> Self {
        Self { has_bias, ..self }
    }
}

/// Records a block's ops, and adds their parameters to the table.
pub(crate) struct BlockBuilder<'a> {
    pub(crate) config: &'a ModelConfig,
    pub(crate) layer: usize,
    table: TableBuilder<'a>,
    block: Block,
    ops: Vec<Op>,
}

impl<'a> BlockBuilder<'a> {
    pub(crate) fn new(config: &'a ModelConfig, layer: usize, table: TableBuilder<'a>) -> Self {
        let block = Block { colwise_inputs: Vec::new(), routing: None };
        Self { config, layer, table, block, ops: Vec::new() }
    }

    /// The last op's output is the block's.
    pub(crate) fn finish(self) -> (Block, Vec<Op>) {
        (self.block, self.ops)
    }

    fn push<Held>(&mut self, op: Op, width: usize, heads: Option<usize>) -> Activation<Held> {
        self.ops.push(op);
        Activation { id: self.ops.len(), width, heads, held: PhantomData }
    }

    /// Two parts, each between a norm and a residual sum.
    pub(crate) fn decoder_layer(
        &mut self,
        attention: impl FnOnce(&mut Self, Activation<Residual>) -> Activation<Residual>,
        feed_forward: impl FnOnce(&mut Self, Activation<Residual>) -> Activation<Residual>,
    ) {
        let eps = self.config.norm_eps;
        let input = Activation { id: 0, width: self.config.hidden, heads: None, held: PhantomData };
        let x = self.norm("input_layernorm", input, eps);
        let attended = attention(self, x);
        let residual = self.add(input, attended);
        let x = self.norm("post_attention_layernorm", residual, eps);
        let fed = feed_forward(self, x);
        self.add(residual, fed);
    }

    pub(crate) fn add(
        &mut self,
        left: Activation<Residual>,
        right: Activation<Residual>,
    ) -> Activation<Residual> {
        self.push(Op::Add { left: left.id, right: right.id }, left.width, None)
    }

    pub(crate) fn norm(
        &mut self,
        module: &str,
        x: Activation<Residual>,
        eps: f64,
    ) -> Activation<Residual> {
        self.table.add(&format!("{module}.weight"), &[x.width], Placement::Replicated);
        self.push(Op::Norm { module: module.into(), input: x.id, eps }, x.width, None)
    }

    pub(crate) fn head_norm(
        &mut self,
        module: &str,
        x: Activation<Split>,
        head_dim: usize,
    ) -> Activation<Split> {
        let eps = self.config.norm_eps;
        self.table.add(&format!("{module}.weight"), &[head_dim], Placement::PerHead);
        self.push(Op::HeadNorm { module: module.into(), input: x.id, eps }, x.width, x.heads)
    }

    pub(crate) fn share(
        &mut self,
        x: Activation<Residual>,
        label: ActivationLabel,
    ) -> Activation<Shared> {
        self.block.colwise_inputs.push(label.name());
        self.push(Op::Share { input: x.id, label }, x.width, None)
    }

    /// A bias is split as the output is. A rowwise layer's is added after the sum.
    fn add_linear(&mut self, linear: Linear, inputs: usize, placement: Placement) {
        let Linear { module, outputs, has_bias } = linear;
        self.table.add(&format!("{module}.weight"), &[outputs, inputs], placement);
        if has_bias {
            let is_colwise = matches!(placement, Placement::Colwise { .. });
            let placement = if is_colwise { placement } else { Placement::Replicated };
            self.table.add(&format!("{module}.bias"), &[outputs], placement).init = Init::Bias;
        }
    }

    pub(crate) fn replicated(
        &mut self,
        linear: Linear,
        x: Activation<Residual>,
    ) -> Activation<Residual> {
        self.add_linear(linear, x.width, Placement::Replicated);
        self.push(Op::Linear { module: linear.module.into(), input: x.id }, linear.outputs, None)
    }

    pub(crate) fn colwise(
        &mut self,
        linear: Linear,
        x: Activation<Shared>,
        heads: Option<usize>,
    ) -> Activation<Split> {
        self.add_linear(linear, x.width, Placement::Colwise { heads });
        self.push(Op::Linear { module: linear.module.into(), input: x.id }, linear.outputs, heads)
    }

    pub(crate) fn rowwise(&mut self, linear: Linear, x: Activation<Split>) -> Activation<Residual> {
        self.add_linear(linear, x.width, Placement::Rowwise { heads: x.heads });
        self.push(Op::Rowwise { module: linear.module.into(), input: x.id }, linear.outputs, None)
    }

    pub(crate) fn rope<Held>(
        &mut self,
        x: Activation<Held>,
        head_dim: usize,
        interleaved: bool,
    ) -> Activation<Held> {
        self.push(Op::Rope { input: x.id, head_dim, interleaved }, x.width, x.heads)
    }

    pub(crate) fn columns<Held>(
        &mut self,
        x: Activation<Held>,
        head_dim: usize,
        columns: Range<usize>,
    ) -> Activation<Held> {
        let width = x.width / head_dim * columns.len();
        self.push(Op::Columns { input: x.id, head_dim, columns }, width, x.heads)
    }

    pub(crate) fn join_heads(
        &mut self,
        x: Activation<Split>,
        head_dim: usize,
        common: Activation<Shared>,
    ) -> Activation<Split> {
        let width = x.width / head_dim * (head_dim + common.width);
        self.push(Op::JoinHeads { input: x.id, head_dim, common: common.id }, width, x.heads)
    }

    pub(crate) fn attention(
        &mut self,
        qkv @ [queries, keys, values]: [Activation<Split>; 3],
        key_dim: usize,
        scale: f64,
        window: Option<usize>,
    ) -> Activation<Split> {
        let width = queries.width / keys.width * values.width;
        let op = Op::Attention { qkv: qkv.map(|it| it.id), key_dim, scale, window };
        self.push(op, width, keys.heads)
    }

    /// A SwiGLU layer, split by its `inner` columns.
    pub(crate) fn feed_forward(
        &mut self,
        module: &str,
        x: Activation<Residual>,
        inner: usize,
    ) -> Activation<Residual> {
        let shared = self.share(x, ActivationLabel::Mlp);
        let gate = self.colwise(Linear::new(&format!("{module}.gate_proj"), inner), shared, None);
        let up = self.colwise(Linear::new(&format!("{module}.up_proj"), inner), shared, None);
        let op = Op::Swiglu { module: module.into(), gate: gate.id, up: up.id };
        let gated = self.push(op, inner, None);
        self.rowwise(Linear::new(&format!("{module}.down_proj"), x.width), gated)
    }

    /// A router, and experts that are each a SwiGLU layer `inner` wide.
    pub(crate) fn experts(
        &mut self,
        module: &str,
        x: Activation<Residual>,
        inner: usize,
        routing: Routing,
        scoring: Scoring,
    ) -> Activation<Residual> {
        let hidden = x.width;
        let gate = format!("{module}.gate");
        self.table.add(&format!("{gate}.weight"), &[routing.experts, hidden], Placement::Router);
        if scoring == Scoring::Sigmoid {
            let bias = format!("{gate}.e_score_correction_bias");
            self.table.add(&bias, &[routing.experts], Placement::Buffer);
        }
        for expert in 0..routing.experts {
            for (projection, shape, placement) in [
                ("gate_proj", [inner, hidden], Placement::Colwise { heads: None }),
                ("up_proj", [inner, hidden], Placement::Colwise { heads: None }),
                ("down_proj", [hidden, inner], Placement::Rowwise { heads: None }),
            ] {
                let name = format!("{module}.experts.{expert}.{projection}.weight");
                self.table.add(&name, &shape, placement).expert = Some(expert);
            }
        }
        self.block.routing = Some(routing);
        let op = Op::Experts { module: module.into(), input: x.id, routing, scoring };
        self.push(op, hidden, None)
    }
}
