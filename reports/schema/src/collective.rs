//! Collectives, as traced and as counted.

use serde::{Deserialize, Serialize};

use crate::names::named_enum;

named_enum! {
    Phase {
        Forward = "forward",
        Backward = "backward",
        Clip = "clip",
        Optimizer = "optimizer",
        Metrics = "metrics",
        /// Another trainer's trace does not say.
        Unknown = "unknown",
    }
}

named_enum! {
    Kind {
        AllReduce = "all_reduce",
        AllGather = "all_gather",
        ReduceScatter = "reduce_scatter",
        AllToAll = "all_to_all",
        Broadcast = "broadcast",
        Send = "send",
        Recv = "recv",
    }
}

named_enum! {
    /// The group of ranks that a collective runs over.
    Axis {
        Ddp = "ddp",
        Fsdp = "fsdp",
        Tp = "tp",
        Cp = "cp",
        Pp = "pp",
        Ep = "ep",
        ExpertFsdp = "expert_fsdp",
        World = "world",
        /// Another trainer's trace does not say.
        Unknown = "unknown",
    }
}

named_enum! {
    Dtype {
        Bf16 = "bf16",
        Fp16 = "fp16",
        Fp32 = "fp32",
        Fp64 = "fp64",
        Int8 = "int8",
        Int32 = "int32",
        Int64 = "int64",
        /// Another trainer's trace does not say, or names a type that is not listed here.
        Unknown = "unknown",
    }
}

named_enum! {
    /// What became of a collective's handle.
    Wait {
        Waited = "waited",
        Never = "never",
        ReadEarly = "read early",
        /// Another trainer's trace does not say.
        Unchecked = "unchecked",
    }
}

named_enum! {
    /// What a collective carries.
    Payload {
        Weights = "weights",
        Gradients = "gradients",
        Activations = "activations",
        Tokens = "tokens",
        Statistics = "statistics",
        /// Another trainer's trace does not say.
        Unknown = "unknown",
    }
}

/// One call, as one rank saw it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub phase: Phase,
    pub kind: Kind,
    pub axis: Axis,
    pub dtype: Dtype,
    /// The unsharded size, or 0 if it is not known.
    pub elements: u64,
    /// The part of the model that issued it, such as `layer 2 experts`. Empty if not known.
    pub unit: String,
    pub payload: Payload,
    pub wait: Wait,
    pub start_us: f64,
    pub duration_us: f64,
}

/// The calls of one step on one rank, in the order they were issued.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    pub rank: usize,
    pub step: Option<i64>,
    pub events: Vec<Event>,
}

/// One row of a collectives table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Count {
    pub phase: Phase,
    pub kind: Kind,
    pub axis: Axis,
    pub dtype: Dtype,
    pub count: u64,
    /// The unsharded size, summed over the calls.
    pub elements: u64,
}

impl Count {
    /// Adds up events, in order of phase, kind, axis and dtype.
    pub fn table<'a>(events: impl IntoIterator<Item = &'a Event>) -> Vec<Self> {
        let mut rows = std::collections::BTreeMap::new();
        for &Event { phase, kind, axis, dtype, elements, .. } in events {
            let empty = Self { phase, kind, axis, dtype, count: 0, elements: 0 };
            let row = rows.entry((phase, kind, axis, dtype)).or_insert(empty);
            row.count += 1;
            row.elements = row.elements.saturating_add(elements);
        }
        rows.into_values().collect()
    }
}
