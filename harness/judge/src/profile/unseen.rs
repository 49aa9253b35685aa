//! Waits that went wrong, and what a trace cannot show.

use std::collections::BTreeMap;

use parity_schema::collective::{Dtype, Event, Kind, Payload, Phase, Trace, Wait};
use parity_schema::result::Finding;

use super::finding;
use crate::words::{call_name, counted, listed};

/// One finding for each phase and kind of call that was read before, or left without, its wait.
pub fn wait_findings(trace: &Trace) -> Vec<Finding> {
    let mut groups: BTreeMap<(Phase, Kind, Wait), Vec<&Event>> = BTreeMap::new();
    for event in trace.events.iter().filter(|it| matches!(it.wait, Wait::Never | Wait::ReadEarly)) {
        groups.entry((event.phase, event.kind, event.wait)).or_default().push(event);
    }
    let describe = |((phase, kind, wait), events): ((Phase, Kind, Wait), Vec<&Event>)| {
        let fault = if wait == Wait::Never { "never waited for" } else { "read before its wait" };
        let mut units: Vec<String> =
            events.iter().map(|event| event.unit.clone()).filter(|unit| !unit.is_empty()).collect();
        units.dedup();
        let place = if units.is_empty() { String::new() } else { format!(" ({})", listed(&units)) };
        let calls = counted(events.len(), "call");
        finding(trace, format!("{}: {fault} in {calls}{place}", call_name(phase, kind)))
    };
    groups.into_iter().map(describe).collect()
}

/// Sentences on what this trace cannot show, and so what a pass does not vouch for.
pub fn unchecked(trace: &Trace) -> Vec<String> {
    if trace.events.is_empty() {
        return vec!["The trace shows no collective at all.".to_string()];
    }
    let gap = |what: &str, applies: fn(&Event) -> bool, why: &str| {
        let count = trace.events.iter().filter(|event| applies(event)).count();
        let all = counted(trace.events.len(), "call");
        (count > 0).then(|| format!("The {what} is unchecked for {count} of {all}: {why}."))
    };
    let gaps = [
        gap(
            "phase",
            |event| event.phase == Phase::Unknown,
            "wrap the step's parts in `record_function` ranges named forward, backward, clip, \
             optimizer and metrics",
        ),
        gap("dtype", |event| event.dtype == Dtype::Unknown, "profile with `record_shapes=True`"),
        gap(
            "precision",
            |event| event.kind == Kind::AllGather && event.dtype == Dtype::Int8,
            "they gather raw bytes, as FSDP does for weights of mixed dtypes",
        ),
        gap(
            "payload",
            |event| event.payload == Payload::Unknown && event.phase == Phase::Backward,
            "only their sizes tell weights and gradients from activations",
        ),
        gap(
            "wait",
            |event| event.wait == Wait::Unchecked,
            "the profiler does not record every wait",
        ),
    ];
    gaps.into_iter().flatten().collect()
}
