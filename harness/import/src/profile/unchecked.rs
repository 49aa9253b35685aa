//! What a trace cannot show.

use parity_schema::collective::{Dtype, Event, Kind, Payload, Phase, Trace, Wait};
use parity_schema::words::counted;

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
