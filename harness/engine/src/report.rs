//! What a rank tells the collector. None of it passes through a collective, so watching a run
//! changes neither its numbers nor its trace.

use std::ops::Range;

use parity_nn::Failure;
use parity_schema::collective::Trace;
use parity_schema::record::Audit;
use serde::{Deserialize, Serialize};

/// A file of whole tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum ExportFile {
    Gradients { step: usize },
    Weights { step: usize },
    Routing { step: usize },
    Saved { part: usize },
}

/// One rank's term of the digest of one copy of a parameter.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct DigestTerm {
    pub(crate) param: usize,
    pub(crate) copy: usize,
    pub(crate) digest: u64,
}

/// One rank's term of the digest of an op's output or gradient.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct OpDigestTerm {
    /// Sorts in the order of execution.
    pub(crate) order: (bool, isize, isize),
    pub(crate) name: String,
    pub(crate) digest: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct StepReport {
    pub(crate) step: usize,
    pub(crate) loss_bits: u64,
    pub(crate) grad_norm_bits: u64,
    /// The sum of this rank's finite token losses, and their number.
    pub(crate) token_losses: (f64, usize),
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
    /// One part of the state that a segment starts from, or that it saves.
    State {
        saved: bool,
        part: usize,
        terms: Vec<DigestTerm>,
    },
    /// Comes with the values that fill `runs`.
    Values {
        file: ExportFile,
        tensor: String,
        runs: Vec<Range<usize>>,
    },
    Step(Box<StepReport>),
}

pub(crate) trait Reporter {
    fn send(&self, report: Report, values: &[f32]) -> Result<(), Failure>;

    /// Fails once the run should end.
    fn check_running(&self) -> Result<(), Failure>;
}
