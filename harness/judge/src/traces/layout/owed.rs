//! The calls that each axis but `fsdp` cannot train without.

use parity_schema::collective::{Axis, Event, Kind, Payload, Phase};

use super::traffic::{Traffic, UNKNOWN_SIZE, is_bulk, is_incidental};
use crate::traces::shows_phase;
use parity_schema::words::kind_name;

pub(super) fn missing_calls(traffic: &Traffic<'_>) -> Vec<String> {
    let layout = traffic.layout;
    let mut messages: Vec<String> = gradient_reduction(traffic).into_iter().collect();
    let mut owe_in_both_passes = |axis: Axis, kinds: &[Kind], what: &str| {
        for phase in [Phase::Forward, Phase::Backward] {
            if !exchanges(traffic, axis, kinds, phase) {
                messages
                    .push(format!("the {phase} {what} missing: {layout} owes them over {axis}"));
            }
        }
    };
    if layout.tp > 1 {
        let kinds = [Kind::AllReduce, Kind::ReduceScatter];
        owe_in_both_passes(Axis::Tp, &kinds, "all-reduces or reduce-scatters of activations are");
    }
    if layout.cp > 1 {
        let kinds = [Kind::AllGather, Kind::ReduceScatter, Kind::AllToAll, Kind::Send, Kind::Recv];
        owe_in_both_passes(Axis::Cp, &kinds, "exchanges of keys and values are");
    }
    // A pipeline stage may hold only dense layers.
    let routes = traffic.trace.events.iter().any(|event| event.kind == Kind::AllToAll);
    if layout.ep > 1 && (layout.pp == 1 || routes) {
        owe_in_both_passes(Axis::Ep, &[Kind::AllToAll], "all-to-alls of routed tokens are");
    }
    if layout.pp > 1 {
        for kind in [Kind::Send, Kind::Recv] {
            if !traffic.trace.events.iter().any(|event| event.kind == kind) {
                let name = kind_name(kind);
                messages.push(format!(
                    "the {name}s are missing: each stage of {layout} both sends and receives"
                ));
            }
        }
    }
    messages
}

fn gradient_reduction(traffic: &Traffic<'_>) -> Option<String> {
    let layout = traffic.layout;
    let is_reduced = if layout.ddp > 1 {
        traffic.all_reduces.iter().any(|event| event.axis != Axis::Cp)
    } else if layout.cp > 1 && layout.fsdp == 1 {
        // Context-parallel ranks either replicate their weights or shard them.
        !(traffic.all_reduces.is_empty() && traffic.reduce_scatters.is_empty())
    } else {
        true
    };
    let is_unsized =
        |event: &Event| event.kind == Kind::AllReduce && event.elements == UNKNOWN_SIZE;
    let advice = if traffic.trace.events.iter().any(is_unsized) {
        " (an all-reduce of unknown size may be something else: profile with `record_shapes=True`)"
    } else {
        ""
    };
    (!is_reduced).then(|| {
        format!(
            "the backward all-reduces of gradients are missing: the replicas of {layout} drift \
             apart without them{advice}"
        )
    })
}

/// Whether some call in the phase may carry activations over the axis.
fn exchanges(traffic: &Traffic<'_>, axis: Axis, kinds: &[Kind], phase: Phase) -> bool {
    // Autograd marks all of backward, so a trace that shows it has no unplaced backward call.
    let may_be_unplaced = phase != Phase::Backward || !shows_phase(traffic.trace, phase);
    let is_in_phase = |event: &Event| {
        let is_more_than_loss = event.kind != Kind::AllReduce || is_bulk(event, traffic.layout);
        event.phase == phase
            || (event.phase == Phase::Unknown && may_be_unplaced && is_more_than_loss)
    };
    let is_on_axis = |event: &Event| match event.payload {
        // A mesh may lend one dimension's group to another of the same ranks, name and all.
        Payload::Unknown => event.axis == axis || axis == Axis::Ep || is_unnamed(event.axis),
        Payload::Weights => false,
        _ => event.axis == axis,
    };
    let of_kind = traffic.trace.events.iter().filter(|event| kinds.contains(&event.kind));
    of_kind
        .filter(|event| !is_incidental(event))
        .any(|event| is_in_phase(event) && is_on_axis(event))
}

fn is_unnamed(axis: Axis) -> bool {
    matches!(axis, Axis::World | Axis::Unknown)
}
