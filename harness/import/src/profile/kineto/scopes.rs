//! Tells what a call carries from the PyTorch code that issued it.

use std::collections::BTreeMap;

use parity_schema::collective::{Axis, Dtype, Kind, Payload};

use super::Span;
use super::calls::Call;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    FsdpGather,
    FsdpReduce,
    /// Where DDP's hooks run.
    AccumulateGradient,
}

/// The role of a range, and the FSDP unit that it names.
pub(super) fn classify(name: &str) -> Option<(Role, &str)> {
    // FSDP2 appends the module's name to each range but the root's.
    let (stem, unit) = match name.split_once(" (") {
        Some((stem, unit)) => (stem, unit.trim_end_matches(')')),
        None => (name, "root"),
    };
    match stem {
        "FSDP::all_gather" => Some((Role::FsdpGather, unit)),
        "FSDP::post_backward_reduce" => Some((Role::FsdpReduce, unit)),
        "FullyShardedDataParallel._pre_forward"
        | "FullyShardedDataParallel._pre_backward_hook"
        | "FullyShardedDataParallel._post_backward_prefetch" => Some((Role::FsdpGather, "")),
        "FullyShardedDataParallel._post_backward_hook" => Some((Role::FsdpReduce, "")),
        "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad" => {
            Some((Role::AccumulateGradient, ""))
        }
        _ => None,
    }
}

struct Scope {
    span: Span,
    unit: String,
}

#[derive(Default)]
pub(super) struct Scopes {
    by_thread: BTreeMap<(String, Role), Vec<Scope>>,
}

impl Scopes {
    pub(super) fn add(&mut self, thread: String, role: Role, unit: &str, span: Span) {
        self.by_thread.entry((thread, role)).or_default().push(Scope { span, unit: unit.into() });
    }

    /// Must come between the last `add` and the first `describe`.
    pub(super) fn sort(&mut self) {
        for scopes in self.by_thread.values_mut() {
            scopes.sort_by(|a, b| a.span.start.total_cmp(&b.span.start));
        }
    }

    /// The call's payload, axis and unit.
    pub(super) fn describe(&self, call: &Call) -> (Payload, Option<Axis>, String) {
        let meanings = [
            (Kind::AllGather, Role::FsdpGather, Payload::Weights, Some(Axis::Fsdp)),
            (Kind::ReduceScatter, Role::FsdpReduce, Payload::Gradients, Some(Axis::Fsdp)),
            (Kind::AllReduce, Role::FsdpReduce, Payload::Gradients, Some(Axis::Ddp)),
            (Kind::AllReduce, Role::AccumulateGradient, Payload::Gradients, None),
        ];
        // DDP and FSDP do their bookkeeping in integers, and leave functional calls to DTensor.
        let is_bookkeeping = matches!(call.details.dtype, Some(Dtype::Int32 | Dtype::Int64));
        meanings
            .into_iter()
            .filter(|meaning| meaning.0 == call.kind && !is_bookkeeping && !call.is_functional)
            .find_map(|(_, role, payload, axis)| {
                Some((payload, axis, self.around(call, role)?.unit.clone()))
            })
            .unwrap_or((Payload::Unknown, None, String::new()))
    }

    fn around(&self, call: &Call, role: Role) -> Option<&Scope> {
        let scopes = self.by_thread.get(&(call.thread.clone(), role))?;
        let started = scopes.partition_point(|scope| scope.span.start <= call.span.start);
        scopes[..started].last().filter(|scope| scope.span.contains(call.span.start))
    }
}
