//! Replicas must all-reduce all of their gradients, and not just something.

use parity_schema::collective::{Axis, Event, Kind, Payload, Phase, Trace};
use parity_schema::layout::Layout;
use parity_schema::result::Finding;

use super::traffic::{Traffic, UNKNOWN_SIZE};
use crate::traces::finding;

/// The elements in the all-reduces that may be of gradients. `None` if the trace does not give
/// every size, or the layout leaves a rank's share of the model open, as a pipeline's uneven stages
/// do.
pub(crate) fn reduced_elements(trace: &Trace, layout: Layout) -> Option<u64> {
    let traffic = Traffic::new(trace, layout);
    let mut sizes = traffic.all_reduces.iter().map(|event| event.elements);
    if layout.ddp == 1 || layout.pp > 1 || sizes.any(|size| size == UNKNOWN_SIZE) {
        return None;
    }
    // A trainer that reduces each gradient alone has calls as small as its bookkeeping.
    let may_be_gradients = |event: &&Event| {
        event.kind == Kind::AllReduce
            && event.phase != Phase::Forward
            && !matches!(event.axis, Axis::Tp | Axis::Ep)
            && matches!(event.payload, Payload::Gradients | Payload::Unknown)
    };
    let calls = trace.events.iter().filter(may_be_gradients);
    Some(calls.map(|event| event.elements).fold(0, u64::saturating_add))
}

/// The finding, if a trace all-reduces some gradients and fewer than its rank holds of a model with
/// `elements` of them. One that reduces none is [`hold_to_layout`](super::hold_to_layout)'s to
/// find.
pub fn hold_to_gradient_size(trace: &Trace, layout: Layout, elements: u64) -> Option<Finding> {
    let reduced = reduced_elements(trace, layout)?;
    // The least that a rank can hold: every axis but `ddp` may shard every tensor.
    let due = elements / (layout.ranks() / layout.ddp) as u64;
    let message = format!(
        "the all-reduces of gradients carry {reduced} elements, and {layout} owes at least {due}: \
         some gradients are not reduced"
    );
    let reduces_some = !Traffic::new(trace, layout).all_reduces.is_empty();
    (reduces_some && reduced < due).then(|| finding(trace, message))
}
