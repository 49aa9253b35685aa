//! Sorts a trace's calls by what they carry: as labelled, or else by kind, phase and size.

use std::collections::BTreeSet;

use parity_schema::collective::{Axis, Dtype, Event, Kind, Payload, Phase, Trace};
use parity_schema::layout::Layout;

/// What a trace gives as a call's size when it has none, as on gloo without `record_shapes`.
pub(super) const UNKNOWN_SIZE: u64 = 0;
/// An unlabelled call of up to this many elements is bookkeeping. It leaves room for a loss, a
/// norm or a handful of metrics, and no more, since a small weight must not pass for one.
const MOST_SCALARS: u64 = 16;
/// The same limit where statistics may come as a vector. Clipping sharded gradients reduces one
/// norm for each parameter, so it leaves room for a model of a few thousand tensors.
const MOST_NORMS: u64 = 4096;

pub(super) struct Traffic<'a> {
    pub(super) trace: &'a Trace,
    pub(super) layout: Layout,
    /// The all-gathers of weights, or those that may be.
    pub(super) gathers: Vec<&'a Event>,
    /// The data-parallel reductions of gradients, or those that may be.
    pub(super) reduce_scatters: Vec<&'a Event>,
    pub(super) all_reduces: Vec<&'a Event>,
}

impl<'a> Traffic<'a> {
    pub(super) fn new(trace: &'a Trace, layout: Layout) -> Self {
        let labelled = |kind: Kind, payload: Payload| -> Vec<&'a Event> {
            let fits = |event: &Event| event.kind == kind && event.payload == payload;
            trace.events.iter().filter(|event| fits(event) && may_be_data_parallel(event)).collect()
        };
        let mut gathers = labelled(Kind::AllGather, Payload::Weights);
        let mut reduce_scatters = labelled(Kind::ReduceScatter, Payload::Gradients);
        let mut all_reduces = labelled(Kind::AllReduce, Payload::Gradients);
        // FSDP labels all of its calls or none.
        if gathers.is_empty() && reduce_scatters.is_empty() {
            gathers = labelled(Kind::AllGather, Payload::Unknown);
            gathers.retain(|event| !is_incidental(event) && event.axis != Axis::Cp);
            reduce_scatters = labelled(Kind::ReduceScatter, Payload::Unknown);
            keep_likely_gradients(&mut reduce_scatters, layout);
        }
        if all_reduces.is_empty() {
            all_reduces = labelled(Kind::AllReduce, Payload::Unknown);
            keep_likely_gradients(&mut all_reduces, layout);
        }
        Self { trace, layout, gathers, reduce_scatters, all_reduces }
    }

    /// Whether a call in one of the lists cannot be activations instead.
    pub(super) fn is_certain(&self, event: &Event) -> bool {
        event.payload != Payload::Unknown || (self.layout.tp == 1 && self.layout.cp == 1)
    }
}

/// Bookkeeping that any layout may do: losses, norms, counts and flags.
pub(super) fn is_incidental(event: &Event) -> bool {
    match event.payload {
        Payload::Statistics => true,
        Payload::Weights | Payload::Gradients | Payload::Activations => false,
        Payload::Tokens | Payload::Unknown => {
            let is_small = event.elements != UNKNOWN_SIZE && event.elements <= MOST_SCALARS;
            matches!(event.dtype, Dtype::Int32 | Dtype::Int64)
                || matches!(event.phase, Phase::Clip | Phase::Metrics)
                || is_small
        }
    }
}

/// Whether the trace shows that a call is more than bookkeeping. Outside backward, an unlabelled
/// call of unknown size may be the loss.
pub(super) fn is_bulk(event: &Event, layout: Layout) -> bool {
    let may_be_statistics = layout.fsdp > 1 || layout.tp > 1 || event.phase == Phase::Forward;
    let most_incidental = if may_be_statistics { MOST_NORMS } else { MOST_SCALARS };
    !is_incidental(event)
        && (event.payload != Payload::Unknown
            || event.phase == Phase::Backward
            || event.elements > most_incidental)
}

fn may_be_data_parallel(event: &Event) -> bool {
    !matches!(event.axis, Axis::Tp | Axis::Pp | Axis::Ep)
}

/// Of unlabelled reductions of one kind. Tensor parallelism reduces activations of the same size
/// in both passes, and those must not stand in for a missing reduction of gradients.
fn keep_likely_gradients(reductions: &mut Vec<&Event>, layout: Layout) {
    let in_forward = reductions.iter().filter(|event| event.phase == Phase::Forward);
    let forward_sizes: BTreeSet<u64> = in_forward.map(|event| event.elements).collect();
    reductions.retain(|event| {
        let is_activations = layout.tp > 1 && forward_sizes.contains(&event.elements);
        // Nothing reduce-scatters its loss.
        let is_large =
            is_bulk(event, layout) || (event.kind == Kind::ReduceScatter && !is_incidental(event));
        event.phase != Phase::Forward && is_large && !is_activations
    });
}
