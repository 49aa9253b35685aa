//! The calls that no axis of the layout would issue.

use std::collections::BTreeMap;

use parity_schema::collective::{Axis, Event, Kind, Phase};
use parity_schema::layout::Layout;

use super::traffic::{Traffic, is_bulk, is_incidental};
use parity_schema::words::{call_name, counted};

/// Calls that are alike in these share a message, and messages come in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct StrayCall {
    phase: Phase,
    kind: Kind,
    axis: Axis,
}

pub(super) fn unexplained(traffic: &Traffic<'_>) -> Vec<String> {
    let layout = traffic.layout;
    let mut counts: BTreeMap<StrayCall, usize> = BTreeMap::new();
    for event in traffic.trace.events.iter().filter(|event| !is_explained(event, layout)) {
        let &Event { phase, kind, axis, .. } = event;
        *counts.entry(StrayCall { phase, kind, axis }).or_default() += 1;
    }
    let mut messages = Vec::new();
    for (StrayCall { phase, kind, axis }, count) in counts {
        let name = call_name(phase, kind);
        let calls = counted(count, "call");
        let over = if axis == Axis::Unknown { String::new() } else { format!(" over {axis}") };
        messages.push(format!("{name}: {calls}{over} that {layout} cannot explain"));
    }
    messages
}

fn is_explained(event: &Event, layout: Layout) -> bool {
    if layout.ranks() == 1 {
        return false;
    }
    let [ddp, fsdp, tp, cp, pp, ep] = layout.degrees().map(|degree| degree > 1);
    let has_axis = match event.axis {
        // Context-parallel ranks replicate or shard their weights as data-parallel ranks do.
        Axis::Ddp => ddp || cp,
        Axis::Fsdp => fsdp || cp || ep,
        Axis::Tp => tp,
        Axis::Cp => cp,
        Axis::Pp => pp,
        Axis::Ep | Axis::ExpertFsdp => ep,
        Axis::World | Axis::Unknown => true,
    };
    match event.kind {
        // Buffers, batches and seeds.
        Kind::Broadcast => true,
        Kind::ReduceScatter => has_axis && (fsdp || tp || cp),
        // DTensor changes the sharded dimension with one.
        Kind::AllToAll => has_axis && (ep || cp || tp),
        _ if is_incidental(event) => true,
        Kind::AllGather => has_axis && (fsdp || tp || cp),
        Kind::Send | Kind::Recv => has_axis && (pp || cp),
        Kind::AllReduce if event.phase == Phase::Optimizer || !is_bulk(event, layout) => true,
        Kind::AllReduce if event.phase == Phase::Forward => has_axis && (tp || cp || ep),
        // Pipeline stages reduce the gradient of a tied embedding.
        Kind::AllReduce => has_axis && (ddp || tp || cp || pp || ep),
    }
}
