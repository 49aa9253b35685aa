//! The calls that one step owes on one rank, worked out from the layout and the model's table of
//! placements alone. It shares no code with the engine, so neither can hide the other's mistake.

use parity_schema::arm::{Strategy, Zero};
use parity_schema::collective::Kind::{
    AllGather, AllReduce, AllToAll, Broadcast, Recv, ReduceScatter, Send,
};
use parity_schema::collective::Phase::{Backward, Clip, Forward, Metrics, Optimizer};
use parity_schema::collective::{Axis, Dtype, Kind, Payload, Phase};
use parity_schema::layout::Layout;
use parity_schema::recipe::Recipe;
use parity_schema::settings::Training;
use parity_spec::{Param, Placement, Site, Table};

use crate::precision::dtype_of;

/// The gradient norm reduces the largest magnitude, and then the squares on the scale that it sets.
const NORM_ALL_REDUCES: usize = 2;
/// A softmax over a split vocabulary reduces each token's largest logit, and then its sum.
const SOFTMAX_ALL_REDUCES: usize = 2;
/// Context parallelism gathers a block's keys in one call, and its values in another.
const KEY_AND_VALUE_GATHERS: usize = 2;

/// The unit of a call that no part of the model issues.
const NO_UNIT: &str = "";
/// The embedding, the final norm and the head, as a trace names them.
const ROOT: &str = "root";
/// A tied embedding is a unit of its own where the first and the last stage each hold a copy.
const TIED_EMBEDDING: &str = "tied embedding";

/// What a call is, but for its dtype.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub(super) unit: String,
    pub(super) phase: Phase,
    pub(super) kind: Kind,
    pub(super) axis: Axis,
    pub(super) payload: Payload,
}

/// All that decides what a step owes.
pub(super) struct Contract<'a> {
    pub(super) table: &'a Table,
    pub(super) training: &'a Training,
    pub(super) recipe: Recipe,
    pub(super) strategy: Strategy,
    pub(super) zero: Zero,
}

impl Contract<'_> {
    /// Within a unit, the calls for weights and gradients are in the order that they are due.
    pub(super) fn owed(&self, rank: usize) -> Vec<(Key, Dtype)> {
        let Self { table, training, recipe, strategy, zero } = *self;
        let layout = strategy.layout;
        // pp is the outermost axis of the mesh.
        let pipeline_rank = rank / (layout.ranks() / layout.pp);
        let has_embedding = pipeline_rank == 0;
        let has_head = pipeline_rank + 1 == layout.pp;
        let has_aux_loss = recipe.aux_loss_coef > 0.0 && table.routing().is_some();
        // Its gradient needs the loads of every microbatch, so a forward first counts them.
        let body_forwards = if has_aux_loss && strategy.microbatches > 1 { 2 } else { 1 };

        let dtypes = Dtypes::new(training, strategy);
        let mut due = OwedCalls { table, strategy, zero, body_forwards, dtypes, calls: Vec::new() };
        due.root(has_embedding, has_head);
        let mut has_routing_bias = false;
        for stage in (pipeline_rank..strategy.stages()).step_by(layout.pp) {
            for layer in strategy.stage_layers(stage, table.blocks.len()) {
                due.block(layer);
                has_routing_bias |= due.is_placed(Site::Block(layer), Placement::Buffer);
            }
            due.stage_boundaries(stage);
        }
        due.gradient_norm();
        due.loss(training);
        if has_aux_loss {
            due.aux_loss();
        }
        // Routing biases are fp32, so a rate that rounds to 0 there moves none.
        if has_routing_bias && training.load_balance_rate as f32 != 0.0 {
            due.expert_loads();
        }
        due.calls
    }
}

/// The types that tensors travel in.
#[derive(Clone, Copy)]
struct Dtypes {
    /// Of a gathered weight, and of a whole activation.
    compute: Dtype,
    /// Of one rank's partial sum of an activation, or of an activation's gradient.
    partial: Dtype,
    /// Of a weight's gradient, as it is reduced.
    reduce: Dtype,
}

impl Dtypes {
    fn new(training: &Training, strategy: Strategy) -> Self {
        let compute = dtype_of(strategy.precision);
        let is_exact = training.pieces.is_some();
        if is_exact {
            Self { compute, partial: Dtype::Int64, reduce: Dtype::Int64 }
        } else {
            Self { compute, partial: compute, reduce: dtype_of(strategy.reduce_precision) }
        }
    }
}

fn group_size(layout: Layout, axis: Axis) -> usize {
    match axis {
        Axis::Ddp => layout.ddp,
        Axis::Fsdp => layout.fsdp,
        Axis::Tp => layout.tp,
        Axis::Cp => layout.cp,
        Axis::Pp => layout.pp,
        Axis::Ep => layout.ep,
        Axis::ExpertFsdp => layout.expert_fsdp(),
        Axis::World | Axis::Unknown => layout.ranks(),
    }
}

/// One call for an activation in forward, and the one that answers it in backward.
#[derive(Clone, Copy)]
struct Exchange {
    axis: Axis,
    forward: Option<(Kind, Dtype)>,
    backward: Option<(Kind, Dtype)>,
}

impl Exchange {
    /// With no call yet in either pass.
    fn over(axis: Axis) -> Self {
        Self { axis, forward: None, backward: None }
    }

    fn forward(self, kind: Kind, dtype: Dtype) -> Self {
        Self { forward: Some((kind, dtype)), ..self }
    }

    fn backward(self, kind: Kind, dtype: Dtype) -> Self {
        Self { backward: Some((kind, dtype)), ..self }
    }
}

/// Weights that are gathered together, and whose gradients are reduced together.
struct FsdpUnit<'a> {
    name: &'a str,
    sharded_over: Axis,
    reshard_after_forward: bool,
    /// One for each kind of whole parameter that tp ranks apply to different tokens or heads.
    tp_all_reduces: usize,
}

/// The calls that are owed so far, and what decides the rest.
struct OwedCalls<'a> {
    table: &'a Table,
    strategy: Strategy,
    zero: Zero,
    /// How often a microbatch goes forward through all but the head.
    body_forwards: usize,
    dtypes: Dtypes,
    calls: Vec<(Key, Dtype)>,
}

impl OwedCalls<'_> {
    /// A group of one rank makes no call.
    fn owe(&mut self, key: Key, dtype: Dtype, times: usize) {
        if group_size(self.strategy.layout, key.axis) > 1 {
            self.calls.extend(std::iter::repeat_n((key, dtype), times));
        }
    }

    fn is_placed(&self, site: Site, placement: Placement) -> bool {
        self.table.params.iter().any(|param| param.site == site && param.placement == placement)
    }

    /// The kinds of parameter at a site whose gradient each tp rank has only a part of.
    fn tp_all_reduces(&self, site: Site) -> usize {
        let Strategy { layout, sequence_parallel, .. } = self.strategy;
        let is_partial = [
            // Norms see only this rank's tokens under sequence parallelism, as a router does under ep.
            (Placement::Replicated, sequence_parallel),
            (Placement::Router, layout.ep > 1),
            (Placement::PerHead, true),
        ];
        is_partial.iter().filter(|&&(placement, is)| is && self.is_placed(site, placement)).count()
    }

    fn root(&mut self, has_embedding: bool, has_head: bool) {
        let is_tied = self.table.params[0].site == Site::Tied;
        let is_tied_across_stages = is_tied && has_embedding != has_head;
        if is_tied_across_stages {
            self.tied_embedding();
        }
        if has_head || (has_embedding && !is_tied_across_stages) {
            let tp_all_reduces = if has_head { self.tp_all_reduces(Site::Head) } else { 0 };
            self.fsdp_unit(FsdpUnit {
                name: ROOT,
                sharded_over: Axis::Fsdp,
                reshard_after_forward: false,
                tp_all_reduces,
            });
        }

        if has_embedding {
            // Only one rank holds each token's row, so this sum is exact in any type.
            let lookup = self.rowwise_output(self.dtypes.compute);
            self.activations(ROOT, &[lookup], self.body_forwards, false);
        }
        if has_head {
            let exchanges = [vec![self.colwise_input()], self.logits()].concat();
            self.activations(ROOT, &exchanges, 1, false);
        }
    }

    /// The two stages that hold a copy swap their gradients of it.
    fn tied_embedding(&mut self) {
        self.fsdp_unit(FsdpUnit {
            name: TIED_EMBEDDING,
            sharded_over: Axis::Fsdp,
            reshard_after_forward: false,
            tp_all_reduces: 0,
        });
        for kind in [Send, Recv] {
            self.gradients(TIED_EMBEDDING, kind, Axis::Pp, 1);
        }
    }

    fn block(&mut self, layer: usize) {
        let table = self.table;
        let Strategy { layout, reshard_after_forward, recompute, .. } = self.strategy;
        let Dtypes { compute, partial, .. } = self.dtypes;
        let name = format!("layer {layer}");
        let block = &table.blocks[layer];
        let under_ep = block.routing.is_some() && layout.ep > 1;

        let tp_all_reduces = self.tp_all_reduces(Site::Block(layer));
        self.fsdp_unit(FsdpUnit {
            name: &name,
            sharded_over: Axis::Fsdp,
            reshard_after_forward,
            tp_all_reduces,
        });
        if under_ep {
            self.fsdp_unit(FsdpUnit {
                name: &format!("{name} experts"),
                sharded_over: Axis::ExpertFsdp,
                reshard_after_forward,
                tp_all_reduces: 0,
            });
        }

        let is_dense_rowwise = |param: &&Param| {
            let is_dense = param.site == Site::Block(layer) && param.expert.is_none();
            is_dense && matches!(param.placement, Placement::Rowwise { .. })
        };
        let rowwise = table.params.iter().filter(is_dense_rowwise).count();
        let mut exchanges = vec![self.rowwise_output(partial); rowwise];
        exchanges.extend(std::iter::repeat_n(self.colwise_input(), block.colwise_inputs.len()));
        let whole_sequence =
            Exchange::over(Axis::Cp).forward(AllGather, compute).backward(ReduceScatter, partial);
        exchanges.extend([whole_sequence; KEY_AND_VALUE_GATHERS]);
        if block.routing.is_some() {
            exchanges.extend(self.routed_experts(under_ep));
        }
        self.activations(&name, &exchanges, self.body_forwards, recompute);
    }

    /// Megatron's `f`: the identity in forward, and an all-reduce in backward. Sequence
    /// parallelism makes those an all-gather and a reduce-scatter.
    fn colwise_input(&self) -> Exchange {
        let Dtypes { compute, partial, .. } = self.dtypes;
        let over_tp = Exchange::over(Axis::Tp);
        if self.strategy.sequence_parallel {
            over_tp.forward(AllGather, compute).backward(ReduceScatter, partial)
        } else {
            over_tp.backward(AllReduce, partial)
        }
    }

    /// Megatron's `g`: an all-reduce in forward, and the identity in backward. Sequence
    /// parallelism makes those a reduce-scatter and an all-gather.
    fn rowwise_output(&self, summed_in: Dtype) -> Exchange {
        let over_tp = Exchange::over(Axis::Tp);
        if self.strategy.sequence_parallel {
            over_tp.forward(ReduceScatter, summed_in).backward(AllGather, self.dtypes.compute)
        } else {
            over_tp.forward(AllReduce, summed_in)
        }
    }

    /// What the loss needs of logits that are split by vocabulary. Its backward needs no call.
    fn logits(&self) -> Vec<Exchange> {
        let over_tp = Exchange::over(Axis::Tp);
        if self.strategy.loss_parallel {
            vec![over_tp.forward(AllReduce, Dtype::Int64); SOFTMAX_ALL_REDUCES]
        } else {
            vec![over_tp.forward(AllGather, self.dtypes.compute)]
        }
    }

    fn routed_experts(&self, under_ep: bool) -> Vec<Exchange> {
        let Dtypes { compute, partial, .. } = self.dtypes;
        let over_tp = Exchange::over(Axis::Tp);
        let over_ep = Exchange::over(Axis::Ep);
        let mut exchanges = Vec::new();
        // The router takes its own tokens under ep, and every token otherwise. Where the block
        // holds them the other way, they are gathered on one side of it and sliced on the other.
        if under_ep != self.strategy.sequence_parallel {
            exchanges.push(over_tp.forward(AllGather, compute).backward(AllGather, compute));
        }
        if under_ep {
            let counts = over_ep.forward(AllToAll, Dtype::Int64);
            let dispatch = over_ep.forward(AllToAll, compute).backward(AllToAll, compute);
            let combine = dispatch;
            exchanges.extend([counts, dispatch, combine]);
        } else {
            // tp splits every expert: one `f` before them all, and one `g` after.
            exchanges.push(over_tp.forward(AllReduce, partial).backward(AllReduce, partial));
        }
        exchanges
    }

    /// Activations come from the stage before and go to the stage after, and gradients go back.
    fn stage_boundaries(&mut self, stage: usize) {
        let compute = self.dtypes.compute;
        let over_pp = Exchange::over(Axis::Pp);
        let mut exchanges = Vec::new();
        if stage > 0 {
            exchanges.push(over_pp.forward(Recv, compute).backward(Send, compute));
        }
        if stage + 1 < self.strategy.stages() {
            exchanges.push(over_pp.forward(Send, compute).backward(Recv, compute));
        }
        self.activations(NO_UNIT, &exchanges, self.body_forwards, false);
    }

    /// Each exchange, for each microbatch's `forwards` and its one backward.
    fn activations(
        &mut self,
        unit: &str,
        exchanges: &[Exchange],
        forwards: usize,
        recompute: bool,
    ) {
        let microbatches = self.strategy.microbatches;
        for &Exchange { axis, forward, backward } in exchanges {
            let payload = if axis == Axis::Ep { Payload::Tokens } else { Payload::Activations };
            let recomputed = if recompute { forward } else { None };
            let passes =
                [(Forward, forward, forwards), (Backward, recomputed, 1), (Backward, backward, 1)];
            for (phase, call, times) in passes {
                let Some((kind, dtype)) = call else { continue };
                let key = Key { unit: unit.into(), phase, kind, axis, payload };
                self.owe(key, dtype, times * microbatches);
            }
        }
    }

    /// A unit's weights are gathered for each pass that finds them sharded. Its gradients add up
    /// over the microbatches, and are reduced once.
    fn fsdp_unit(&mut self, unit: FsdpUnit<'_>) {
        let FsdpUnit { name, sharded_over, reshard_after_forward, tp_all_reduces } = unit;
        let microbatches = self.strategy.microbatches;
        if reshard_after_forward {
            self.weights(name, Forward, sharded_over, self.body_forwards * microbatches);
            self.weights(name, Backward, sharded_over, microbatches);
        } else {
            self.weights(name, Forward, sharded_over, 1);
        }

        self.gradients(name, AllReduce, Axis::Tp, tp_all_reduces);
        self.gradients(name, ReduceScatter, sharded_over, 1);
        let over_ddp = if self.zero == Zero::Gradients { ReduceScatter } else { AllReduce };
        self.gradients(name, over_ddp, Axis::Ddp, 1);
        // Under ep, the cp ranks are among those that split or shard the experts.
        if sharded_over == Axis::Fsdp {
            self.gradients(name, AllReduce, Axis::Cp, 1);
        }
        // Under ZeRO, each ddp rank has updated only its own part.
        if !self.zero.is_off() {
            self.weights(name, Optimizer, Axis::Ddp, 1);
        }
    }

    fn weights(&mut self, unit: &str, phase: Phase, axis: Axis, times: usize) {
        let payload = Payload::Weights;
        let key = Key { unit: unit.into(), phase, kind: AllGather, axis, payload };
        self.owe(key, self.dtypes.compute, times);
    }

    fn gradients(&mut self, unit: &str, kind: Kind, axis: Axis, times: usize) {
        let payload = Payload::Gradients;
        let key = Key { unit: unit.into(), phase: Backward, kind, axis, payload };
        self.owe(key, self.dtypes.reduce, times);
    }

    fn gradient_norm(&mut self) {
        let under_zero = (!self.zero.is_off()).then_some(Axis::Ddp);
        for axis in [Axis::Tp, Axis::Cp, Axis::Fsdp, Axis::Pp].into_iter().chain(under_zero) {
            self.statistics(Clip, AllReduce, axis, NORM_ALL_REDUCES);
        }
    }

    /// The loss is summed over the batch and the sequence, and the last stage tells the others.
    fn loss(&mut self, training: &Training) {
        // Where some targets are ignored, the number that count must be summed too.
        let sums = 1 + usize::from(training.ignore_id.is_some());
        self.statistics(Metrics, AllReduce, Axis::Fsdp, sums);
        self.statistics(Metrics, AllReduce, Axis::Ddp, sums);
        self.statistics(Metrics, AllReduce, Axis::Cp, 1);
        self.statistics(Metrics, Broadcast, Axis::Pp, 1);
    }

    /// It pools the tokens of the global batch and the layers of every stage.
    fn aux_loss(&mut self) {
        for axis in [Axis::Tp, Axis::Cp, Axis::Fsdp, Axis::Ddp, Axis::Pp] {
            self.statistics(Metrics, AllReduce, axis, 1);
        }
    }

    /// Load balancing needs each expert's count of tokens over the global batch.
    fn expert_loads(&mut self) {
        for axis in [Axis::Tp, Axis::Cp, Axis::Fsdp, Axis::Ddp] {
            self.statistics(Optimizer, AllReduce, axis, 1);
        }
    }

    /// These travel as integers, so that their sums do not depend on sharding.
    fn statistics(&mut self, phase: Phase, kind: Kind, axis: Axis, times: usize) {
        let key = Key { unit: NO_UNIT.into(), phase, kind, axis, payload: Payload::Statistics };
        self.owe(key, Dtype::Int64, times);
    }
}
