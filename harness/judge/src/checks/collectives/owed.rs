//! The calls that one step owes on one rank, worked out from the layout and the model's table of
//! placements alone. It shares no code with the engine, so neither can hide the other's mistake.

use parity_schema::arm::{Precision, Strategy};
use parity_schema::collective::Kind::{
    AllGather, AllReduce, AllToAll, Broadcast, Recv, ReduceScatter, Send,
};
use parity_schema::collective::Phase::{Backward, Clip, Forward, Metrics, Optimizer};
use parity_schema::collective::{Axis, Dtype, Kind, Payload, Phase};
use parity_schema::settings::Training;
use parity_spec::{Placement, Site, Table};

/// What a call is, but for its dtype.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub(super) unit: String,
    pub(super) phase: Phase,
    pub(super) kind: Kind,
    pub(super) axis: Axis,
    pub(super) payload: Payload,
}

/// One call for an activation in forward, and the one that answers it in backward.
struct Exchange {
    axis: Axis,
    forward: Option<(Kind, Dtype)>,
    backward: Option<(Kind, Dtype)>,
}

struct Ledger<'a> {
    table: &'a Table,
    strategy: Strategy,
    /// The types of an activation, of a share of a sum of them, and of a gradient that is reduced.
    plain: Dtype,
    partial: Dtype,
    reduced: Dtype,
    calls: Vec<(Key, Dtype)>,
}

fn dtype(precision: Precision) -> Dtype {
    match precision {
        Precision::Bf16 => Dtype::Bf16,
        Precision::Fp32 => Dtype::Fp32,
        Precision::Fp64 => Dtype::Fp64,
    }
}

/// Within a unit, the calls for weights and gradients are in the order that they are due.
pub(super) fn owed(
    table: &Table,
    training: &Training,
    strategy: Strategy,
    rank: usize,
) -> Vec<(Key, Dtype)> {
    let layout = strategy.layout;
    let plain = dtype(strategy.precision);
    let (partial, reduced) = match training.pieces {
        Some(_) => (Dtype::Int64, Dtype::Int64),
        None => (plain, dtype(strategy.reduce_precision)),
    };
    let mut ledger = Ledger { table, strategy, plain, partial, reduced, calls: Vec::new() };
    let place = rank / (layout.ranks() / layout.pp);
    ledger.root(place == 0, place + 1 == layout.pp);
    let mut has_experts = false;
    for stage in (place..strategy.stages()).step_by(layout.pp) {
        for layer in strategy.stage_layers(stage, table.blocks.len()) {
            ledger.block(layer);
            has_experts |= table.blocks[layer].routing.is_some();
        }
        let before = [(stage > 0, Recv, Send), (stage + 1 < strategy.stages(), Send, Recv)];
        let messages =
            before.into_iter().filter(|it| it.0).map(|(_, forward, backward)| Exchange {
                axis: Axis::Pp,
                forward: Some((forward, plain)),
                backward: Some((backward, plain)),
            });
        ledger.exchanges("", messages.collect(), false);
    }

    let mut statistics = |phase, kind, axes: &[Axis], times| {
        for &axis in axes {
            ledger.owe("", (phase, kind, axis), Payload::Statistics, Dtype::Int64, times);
        }
    };
    statistics(Clip, AllReduce, &[Axis::Tp, Axis::Cp, Axis::Fsdp, Axis::Pp], 2);
    statistics(
        Metrics,
        AllReduce,
        &[Axis::Fsdp, Axis::Ddp],
        1 + usize::from(training.ignore_id.is_some()),
    );
    statistics(Metrics, AllReduce, &[Axis::Cp], 1);
    statistics(Metrics, Broadcast, &[Axis::Pp], 1);
    let balances = has_experts && training.load_balance_rate as f32 != 0.0;
    statistics(Optimizer, AllReduce, &[Axis::Tp, Axis::Cp, Axis::Fsdp, Axis::Ddp], balances.into());
    ledger.calls
}

impl Ledger<'_> {
    fn owe(
        &mut self,
        unit: &str,
        (phase, kind, axis): (Phase, Kind, Axis),
        payload: Payload,
        dtype: Dtype,
        times: usize,
    ) {
        let layout = self.strategy.layout;
        let size = match axis {
            Axis::Ddp => layout.ddp,
            Axis::Fsdp => layout.fsdp,
            Axis::Tp => layout.tp,
            Axis::Cp => layout.cp,
            Axis::Pp => layout.pp,
            Axis::Ep => layout.ep,
            Axis::ExpertFsdp => layout.expert_fsdp(),
            Axis::World | Axis::Unknown => layout.ranks(),
        };
        let call = (Key { unit: unit.into(), phase, kind, axis, payload }, dtype);
        self.calls.extend(std::iter::repeat_n(call, if size > 1 { times } else { 0 }));
    }

    /// A unit's weights and gradients. `tp_sums` counts its kinds of parameter that tp ranks apply
    /// to different tokens.
    fn unit(&mut self, unit: &str, sharded_over: Axis, reshards: bool, tp_sums: usize) {
        let plain = self.plain;
        let reduced = self.reduced;
        let microbatches = self.strategy.microbatches;
        let gathers = if reshards { [microbatches; 2] } else { [1, 0] };
        self.owe(unit, (Forward, AllGather, sharded_over), Payload::Weights, plain, gathers[0]);
        self.owe(unit, (Backward, AllGather, sharded_over), Payload::Weights, plain, gathers[1]);
        for (kind, axis, times) in [
            (AllReduce, Axis::Tp, tp_sums),
            (ReduceScatter, sharded_over, 1),
            (AllReduce, Axis::Ddp, 1),
            (AllReduce, Axis::Cp, usize::from(sharded_over == Axis::Fsdp)),
        ] {
            self.owe(unit, (Backward, kind, axis), Payload::Gradients, reduced, times);
        }
    }

    fn exchanges(&mut self, unit: &str, exchanges: Vec<Exchange>, recomputed: bool) {
        for Exchange { axis, forward, backward } in exchanges {
            let payload = if axis == Axis::Ep { Payload::Tokens } else { Payload::Activations };
            for (phase, call) in [
                (Forward, forward),
                (Backward, forward.filter(|_| recomputed)),
                (Backward, backward),
            ] {
                if let Some((kind, dtype)) = call {
                    self.owe(unit, (phase, kind, axis), payload, dtype, self.strategy.microbatches);
                }
            }
        }
    }

    fn over_tp(forward: Option<(Kind, Dtype)>, backward: Option<(Kind, Dtype)>) -> Exchange {
        Exchange { axis: Axis::Tp, forward, backward }
    }

    /// Into colwise layers.
    fn share(&self) -> Exchange {
        match self.strategy.sequence_parallel {
            true => {
                Self::over_tp(Some((AllGather, self.plain)), Some((ReduceScatter, self.partial)))
            }
            false => Self::over_tp(None, Some((AllReduce, self.partial))),
        }
    }

    /// Out of a rowwise layer.
    fn sum(&self, dtype: Dtype) -> Exchange {
        match self.strategy.sequence_parallel {
            true => Self::over_tp(Some((ReduceScatter, dtype)), Some((AllGather, self.plain))),
            false => Self::over_tp(Some((AllReduce, dtype)), None),
        }
    }

    fn root(&mut self, embeds: bool, predicts: bool) {
        let is_tied_across = self.table.params[0].site == Site::Tied && embeds != predicts;
        if is_tied_across {
            self.unit("tied embedding", Axis::Fsdp, false, 0);
            for kind in [Send, Recv] {
                self.owe(
                    "tied embedding",
                    (Backward, kind, Axis::Pp),
                    Payload::Gradients,
                    self.reduced,
                    1,
                );
            }
        }
        if predicts || embeds && !is_tied_across {
            self.unit(
                "root",
                Axis::Fsdp,
                false,
                usize::from(predicts && self.strategy.sequence_parallel),
            );
        }
        let mut exchanges = Vec::new();
        if embeds {
            exchanges.push(self.sum(self.plain));
        }
        if predicts {
            let loss = match self.strategy.loss_parallel {
                true => vec![(AllReduce, Dtype::Int64); 2],
                false => vec![(AllGather, self.plain)],
            };
            exchanges.push(self.share());
            exchanges.extend(loss.into_iter().map(|call| Self::over_tp(Some(call), None)));
        }
        self.exchanges("root", exchanges, false);
    }

    fn block(&mut self, layer: usize) {
        let table = self.table;
        let strategy = self.strategy;
        let plain = self.plain;
        let partial = self.partial;
        let unit = format!("layer {layer}");
        let block = &table.blocks[layer];
        let under_ep = block.routing.is_some() && strategy.layout.ep > 1;
        let tp_sums = usize::from(strategy.sequence_parallel) + usize::from(under_ep);
        self.unit(&unit, Axis::Fsdp, strategy.reshard_after_forward, tp_sums);
        if under_ep {
            self.unit(
                &format!("{unit} experts"),
                Axis::ExpertFsdp,
                strategy.reshard_after_forward,
                0,
            );
        }

        let dense =
            table.params.iter().filter(|it| it.site == Site::Block(layer) && it.expert.is_none());
        let rowwise = dense.filter(|param| matches!(param.placement, Placement::Rowwise { .. }));
        let mut exchanges: Vec<Exchange> = rowwise.map(|_| self.sum(partial)).collect();
        exchanges.extend(block.colwise_inputs.iter().map(|_| self.share()));
        for _keys_then_values in 0..2 {
            let forward = Some((AllGather, plain));
            let backward = Some((ReduceScatter, partial));
            exchanges.push(Exchange { axis: Axis::Cp, forward, backward });
        }
        if block.routing.is_some() {
            // The router takes its own tokens under ep, and every token otherwise.
            if under_ep != strategy.sequence_parallel {
                exchanges.push(Self::over_tp(Some((AllGather, plain)), Some((AllGather, plain))));
            }
            let tokens = Some((AllToAll, plain));
            match under_ep {
                true => exchanges.extend(
                    [(Some((AllToAll, Dtype::Int64)), None), (tokens, tokens), (tokens, tokens)]
                        .map(|(forward, backward)| Exchange { axis: Axis::Ep, forward, backward }),
                ),
                false => exchanges
                    .push(Self::over_tp(Some((AllReduce, partial)), Some((AllReduce, partial)))),
            }
        }
        self.exchanges(&unit, exchanges, strategy.recompute);
    }
}
