//! Weights travel in the compute precision, and gradients in `reduce_precision`.

use std::collections::BTreeMap;

use parity_schema::arm::{Precision, Strategy};
use parity_schema::collective::{Axis, Dtype, Event, Kind, Phase};
use parity_schema::words::{call_name, counted};

use super::traffic::Traffic;
use crate::precision::dtype_of;

/// Calls that are alike in these share a message, and messages come in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct WrongDtype {
    phase: Phase,
    kind: Kind,
    dtype: Dtype,
}

pub(super) fn mismatches(traffic: &Traffic<'_>, strategy: &Strategy) -> Vec<String> {
    let mut reductions =
        [traffic.reduce_scatters.as_slice(), traffic.all_reduces.as_slice()].concat();
    // These are the gradients of keys and values.
    reductions.retain(|event| event.axis != Axis::Cp || event.kind != Kind::ReduceScatter);
    let mut messages = hold(traffic, &traffic.gathers, "weights", "precision", strategy.precision);
    let precision = strategy.reduce_precision;
    messages.extend(hold(traffic, &reductions, "gradients", "reduce_precision", precision));
    messages
}

fn hold(
    traffic: &Traffic<'_>,
    events: &[&Event],
    payload: &str,
    setting: &str,
    precision: Precision,
) -> Vec<String> {
    let due = dtype_of(precision);
    let mut counts: BTreeMap<WrongDtype, usize> = BTreeMap::new();
    for &event in events {
        // FSDP gathers weights of mixed dtypes as bytes, which say nothing of their precision.
        let is_float = matches!(event.dtype, Dtype::Bf16 | Dtype::Fp16 | Dtype::Fp32 | Dtype::Fp64);
        if is_float && event.dtype != due && traffic.is_certain(event) {
            let &Event { phase, kind, dtype, .. } = event;
            *counts.entry(WrongDtype { phase, kind, dtype }).or_default() += 1;
        }
    }
    let mut messages = Vec::new();
    for (WrongDtype { phase, kind, dtype }, count) in counts {
        let name = call_name(phase, kind);
        let calls = counted(count, "call");
        messages.push(format!("{name}: {calls} with {payload} in {dtype}, but {setting} is {due}"));
    }
    messages
}
