//! What a model asks of the rank that runs it.

use std::ops::Range;

use parity_kernels::{DeviceError, Reduce, Tensor};

/// Why a pass could not go on.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Failure(pub String);

impl From<DeviceError> for Failure {
    fn from(error: DeviceError) -> Self {
        Self(error.to_string())
    }
}

impl From<parity_spec::SpecError> for Failure {
    fn from(error: parity_spec::SpecError) -> Self {
        Self(error.to_string())
    }
}

/// The groups of ranks that activations move between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Across {
    Tensor,
    Context,
    Expert,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub index: usize,
    pub size: usize,
}

/// Each acts on whole rows, in the order of the group's members.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Collective {
    AllReduce(Reduce),
    AllGather,
    ReduceScatter,
    /// The rows that go to, and come from, each member.
    AllToAll {
        sent: Vec<usize>,
        received: Vec<usize>,
    },
    Broadcast {
        root: usize,
    },
}

pub trait Peers {
    fn place(&self, across: Across) -> Place;

    /// `label` says what the tensor is, such as `rotary key`.
    fn run(
        &self,
        across: Across,
        collective: Collective,
        label: &'static str,
        x: Tensor,
    ) -> Result<Tensor, Failure>;
}

/// Where a rank's slice of one parameter lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    /// Which of the rank's flat buffers holds it, and where.
    pub unit: usize,
    pub offset: usize,
    pub shape: [usize; 2],
    /// Where the slice starts along the axis that is split.
    pub first: usize,
    /// The piece of exact sums along that axis, and so what slices align to.
    pub piece: usize,
}

/// Part of an op's output, or of that output's gradient.
pub struct Tap<'a> {
    pub op: &'a str,
    /// Orders the ops of a whole forward pass.
    pub order: (usize, usize),
    pub gradient: bool,
    pub first_token: usize,
    pub first_column: usize,
    pub tensor: &'a Tensor,
}

/// Watches a pass, and supplies the state that is not a weight. Tokens count from the start of
/// the microbatch.
pub trait Observer {
    fn buffer(&self, name: &str) -> Vec<f32>;

    /// Sees each token's biased scores and the experts that they choose, and may pin others.
    fn routed(&self, layer: usize, tokens: Range<usize>, scores: Vec<f32>, choices: &mut [usize]);

    fn wants_taps(&self) -> bool;

    fn tap(&self, tap: Tap) -> Result<(), Failure>;
}
