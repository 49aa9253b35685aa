//! Collectives, as traced and as counted.

use serde::{Deserialize, Serialize};

use crate::names::named_enum;

named_enum! {
    /// The part of a training step that a call belongs to.
    Phase {
        /// From the batch to its loss.
        Forward = "forward",
        /// From the loss to the reduced gradients, with any forward that is recomputed.
        Backward = "backward",
        /// Finding the global gradient norm.
        Clip = "clip",
        /// The update, ZeRO's gather of the new weights, and the balancing of experts' loads.
        Optimizer = "optimizer",
        /// Adding up the loss, and the targets that it is divided by.
        Metrics = "metrics",
        /// Another trainer's trace does not say.
        Unknown = "unknown",
    }
}

named_enum! {
    /// What a call does with its ranks' tensors.
    Kind {
        /// Every rank gets the reduction of all the inputs.
        AllReduce = "all_reduce",
        /// Every rank gets all the shards, joined.
        AllGather = "all_gather",
        /// Each rank gets its own shard of the reduction.
        ReduceScatter = "reduce_scatter",
        /// Each rank sends a different part of its input to each rank.
        AllToAll = "all_to_all",
        /// Every rank gets the root's tensor.
        Broadcast = "broadcast",
        /// The sender's half of a message between two ranks.
        Send = "send",
        /// The receiver's half of a message between two ranks.
        Recv = "recv",
    }
}

named_enum! {
    /// The group of ranks that a collective runs over.
    Axis {
        /// Replicas, which split the batch and hold the same weights.
        Ddp = "ddp",
        /// Ranks that split the batch, and shard the weights, the gradients and the optimizer.
        Fsdp = "fsdp",
        /// Ranks that split heads, feed-forward columns and the vocabulary.
        Tp = "tp",
        /// Ranks that split each sequence.
        Cp = "cp",
        /// Ranks that split the layers into pipeline stages.
        Pp = "pp",
        /// Ranks that hold different experts.
        Ep = "ep",
        /// Under `ep`, the ranks that shard the same experts.
        ExpertFsdp = "expert_fsdp",
        /// Every rank of the job: PyTorch's default process group.
        World = "world",
        /// Another trainer's trace does not say.
        Unknown = "unknown",
    }
}

named_enum! {
    /// The type that a call's elements travel in.
    Dtype {
        /// bfloat16: fp32's range, with 8 bits of precision.
        Bf16 = "bf16",
        /// IEEE half precision.
        Fp16 = "fp16",
        /// IEEE single precision.
        Fp32 = "fp32",
        /// IEEE double precision.
        Fp64 = "fp64",
        /// Bytes, as when FSDP gathers weights of mixed dtypes.
        Int8 = "int8",
        /// 32-bit integers, which only other trainers use.
        Int32 = "int32",
        /// Counts, and the sums that are made in integers so that their order cannot matter.
        Int64 = "int64",
        /// Another trainer's trace does not say, or names a type that is not listed here.
        Unknown = "unknown",
    }
}

named_enum! {
    /// What became of a collective's handle.
    Wait {
        /// The call was synchronous, or its wait came before its result was used.
        Waited = "waited",
        /// The step ended without a wait for it.
        Never = "never",
        /// Its result was used before its wait.
        ReadEarly = "read early",
        /// Another trainer's trace does not say.
        Unchecked = "unchecked",
    }
}

named_enum! {
    /// What a collective carries.
    Payload {
        /// Parameters, gathered from their shards.
        Weights = "weights",
        /// The gradients of parameters, and not of activations.
        Gradients = "gradients",
        /// What passes between layers in forward, and its gradient in backward.
        Activations = "activations",
        /// What expert parallelism routes to experts and back, and the counts of it.
        Tokens = "tokens",
        /// Bookkeeping, such as the loss, the gradient norm and experts' loads.
        Statistics = "statistics",
        /// Another trainer's trace does not say.
        Unknown = "unknown",
    }
}

/// One call, as one rank saw it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// When in the step it was issued.
    pub phase: Phase,
    /// Which collective it is.
    pub kind: Kind,
    /// The group that it ran over.
    pub axis: Axis,
    /// The type that it travelled in.
    pub dtype: Dtype,
    /// The unsharded size, or 0 if it is not known.
    pub elements: u64,
    /// The part of the model that issued it, such as `layer 2 experts`. Empty if not known.
    pub unit: String,
    /// What its tensor is to the model.
    pub payload: Payload,
    /// Whether its result was waited for before it was used.
    pub wait: Wait,
    /// When it was issued, in microseconds on its trace's own clock.
    pub start_us: f64,
    /// How long the trace shows it to last, in microseconds.
    pub duration_us: f64,
}

/// The calls of one step on one rank, in the order they were issued.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    /// The global rank, counted from 0.
    pub rank: usize,
    /// `None` if the trace does not number its steps.
    pub step: Option<i64>,
    /// One for each call. Those over a group of one are left out.
    pub events: Vec<Event>,
}

/// One row of a collectives table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Count {
    /// When in the step these calls were issued.
    pub phase: Phase,
    /// Which collective they all are.
    pub kind: Kind,
    /// The group that they ran over.
    pub axis: Axis,
    /// The type that they travelled in.
    pub dtype: Dtype,
    /// How many calls share this phase, kind, axis and dtype.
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
