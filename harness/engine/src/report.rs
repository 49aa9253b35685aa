//! What a rank tells the collector. None of it passes through a collective, so watching a run
//! changes neither its numbers nor its trace.

use std::ops::Range;

use parity_nn::{Failure, Tap};
use parity_schema::collective::Trace;
use parity_schema::optimizer::StateSlot;
use parity_schema::record::Audit;
use serde::{Deserialize, Serialize};

use crate::losses::Targets;
use crate::samples::Excerpt;
use crate::scaler::Scaler;

/// A file of whole tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum ExportFile {
    Gradients { step: usize },
    Weights { step: usize },
    Routing { step: usize },
    Saved { slot: StateSlot },
}

/// One rank's term of the digest of one copy of a parameter.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct DigestTerm {
    pub(crate) param: usize,
    pub(crate) copy: usize,
    pub(crate) digest: u64,
}

/// Sorts in the order of execution: outputs from the first op on, then gradients from the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct OpOrder {
    is_gradient: bool,
    /// Negated for a gradient, as `op` is.
    depth: isize,
    op: isize,
}

impl OpOrder {
    pub(crate) fn of(tap: &Tap) -> Self {
        let (depth, op) = tap.order;
        let sign = if tap.gradient { -1 } else { 1 };
        Self { is_gradient: tap.gradient, depth: sign * depth as isize, op: sign * op as isize }
    }
}

/// One rank's term of the digest of an op's output or gradient.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct OpDigestTerm {
    pub(crate) order: OpOrder,
    pub(crate) name: String,
    pub(crate) digest: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct StepReport {
    pub(crate) step: usize,
    pub(crate) loss_bits: u64,
    /// Of the part of that which is the auxiliary loss, if there is one.
    pub(crate) aux_loss_bits: Option<u64>,
    pub(crate) grad_norm_bits: u64,
    /// Present in fp16.
    pub(crate) loss_scale: Option<f64>,
    pub(crate) overflowed: bool,
    /// Whether its whole gradients were exported.
    pub(crate) is_probe: bool,
    /// By parameter, the bits of the sum of squares of this rank's part of its gradient.
    pub(crate) square_bits: Vec<(usize, u64)>,
    /// The sum of this rank's finite token losses.
    pub(crate) token_loss_sum: f64,
    /// How many token losses it has, finite or not.
    pub(crate) token_count: usize,
    pub(crate) seconds: f64,
    /// The digest of each of this rank's sequences.
    pub(crate) sequences: Vec<u64>,
    pub(crate) updated: Vec<DigestTerm>,
    pub(crate) routing: u64,
    pub(crate) ops: Vec<OpDigestTerm>,
    /// Present if no earlier step had the same calls.
    pub(crate) trace: Option<Trace>,
    pub(crate) audit: Option<Audit>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    /// One slot of the state that a segment starts from, or that it saves.
    State {
        saved: bool,
        slot: StateSlot,
        terms: Vec<DigestTerm>,
    },
    /// Comes with the values that fill `runs`.
    Values {
        file: ExportFile,
        tensor: String,
        runs: Vec<Range<usize>>,
    },
    /// Comes with its values.
    Sample {
        step: usize,
        excerpt: Excerpt,
    },
    /// Comes with their losses.
    Losses {
        step: usize,
        targets: Targets,
    },
    Step(Box<StepReport>),
    /// The one that a segment saves.
    Scaler(Scaler),
}

/// A rank's connection to the collector. Every core sends some pieces of an export.
pub(crate) trait Reporter: Sync {
    fn send(&self, report: Report, values: &[f32]) -> Result<(), Failure>;

    /// Fails once the run should end.
    fn check_running(&self) -> Result<(), Failure>;
}
