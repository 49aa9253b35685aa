//! Tells what a call carries from the PyTorch code that issued it.

use std::collections::BTreeMap;

use parity_schema::collective::{Axis, Dtype, Kind, Payload};

use super::Span;
use super::calls::Call;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ScopeRole {
    FsdpGather,
    FsdpReduce,
    /// Where DDP's hooks run.
    AccumulateGradient,
}

/// The role of a range, and the FSDP unit that it names.
pub(super) fn classify(name: &str) -> Option<(ScopeRole, &str)> {
    // FSDP2 appends the module's name to each range but the root's.
    let (stem, unit) = match name.split_once(" (") {
        Some((stem, unit)) => (stem, unit.trim_end_matches(')')),
        None => (name, "root"),
    };
    match stem {
        "FSDP::all_gather" => Some((ScopeRole::FsdpGather, unit)),
        "FSDP::post_backward_reduce" => Some((ScopeRole::FsdpReduce, unit)),
        "FullyShardedDataParallel._pre_forward"
        | "FullyShardedDataParallel._pre_backward_hook"
        | "FullyShardedDataParallel._post_backward_prefetch" => Some((ScopeRole::FsdpGather, "")),
        "FullyShardedDataParallel._post_backward_hook" => Some((ScopeRole::FsdpReduce, "")),
        "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad" => {
            Some((ScopeRole::AccumulateGradient, ""))
        }
        _ => None,
    }
}

struct Scope {
    span: Span,
    unit: String,
}

/// What a call carries, over which axis, and for which FSDP unit.
pub(super) struct Purpose {
    pub(super) payload: Payload,
    pub(super) axis: Option<Axis>,
    pub(super) unit: String,
}

impl Purpose {
    const UNKNOWN: Self = Self { payload: Payload::Unknown, axis: None, unit: String::new() };
}

/// What a call of one kind carries when it is issued inside a range of one role.
struct Rule {
    kind: Kind,
    role: ScopeRole,
    payload: Payload,
    axis: Option<Axis>,
}

/// The first that applies decides.
const RULES: [Rule; 4] = [
    Rule {
        kind: Kind::AllGather,
        role: ScopeRole::FsdpGather,
        payload: Payload::Weights,
        axis: Some(Axis::Fsdp),
    },
    Rule {
        kind: Kind::ReduceScatter,
        role: ScopeRole::FsdpReduce,
        payload: Payload::Gradients,
        axis: Some(Axis::Fsdp),
    },
    Rule {
        kind: Kind::AllReduce,
        role: ScopeRole::FsdpReduce,
        payload: Payload::Gradients,
        axis: Some(Axis::Ddp),
    },
    Rule {
        kind: Kind::AllReduce,
        role: ScopeRole::AccumulateGradient,
        payload: Payload::Gradients,
        axis: None,
    },
];

#[derive(Default)]
pub(super) struct Scopes {
    by_thread: BTreeMap<(String, ScopeRole), Vec<Scope>>,
}

impl Scopes {
    pub(super) fn add(&mut self, thread: String, role: ScopeRole, unit: &str, span: Span) {
        self.by_thread.entry((thread, role)).or_default().push(Scope { span, unit: unit.into() });
    }

    /// Must come between the last `add` and the first `purpose_of`.
    pub(super) fn sort(&mut self) {
        for scopes in self.by_thread.values_mut() {
            scopes.sort_by(|a, b| a.span.start.total_cmp(&b.span.start));
        }
    }

    pub(super) fn purpose_of(&self, call: &Call) -> Purpose {
        // DDP and FSDP do their bookkeeping in integers, and leave functional calls to DTensor.
        let is_bookkeeping = matches!(call.details.dtype, Some(Dtype::Int32 | Dtype::Int64));
        if is_bookkeeping || call.is_functional {
            return Purpose::UNKNOWN;
        }
        for rule in &RULES {
            if rule.kind == call.kind
                && let Some(scope) = self.around(call, rule.role)
            {
                return Purpose {
                    payload: rule.payload,
                    axis: rule.axis,
                    unit: scope.unit.clone(),
                };
            }
        }
        Purpose::UNKNOWN
    }

    fn around(&self, call: &Call, role: ScopeRole) -> Option<&Scope> {
        let scopes = self.by_thread.get(&(call.thread.clone(), role))?;
        let started = scopes.partition_point(|scope| scope.span.start <= call.span.start);
        scopes[..started].last().filter(|scope| scope.span.contains(call.span.start))
    }
}
