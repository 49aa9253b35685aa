//! What a model asks of the rank that runs it.

use std::ops::Range;

use parity_kernels::{DeviceError, Reduce, Tensor};

/// Why a pass could not go on.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Failure(
    /// The whole message, as a user reads it.
    pub String,
);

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
    /// The tp ranks, which split each layer's weights.
    Tensor,
    /// The cp ranks, which split each sequence's positions.
    Context,
    /// The ep ranks, which each hold some of the routed experts.
    Expert,
}

/// A rank's position along one axis of the mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Counted from 0.
    pub index: usize,
    /// How many ranks lie along the axis.
    pub size: usize,
}

/// Each acts on whole rows, in the order of the group's members.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Collective {
    /// Every member gets all the tensors, combined element by element.
    AllReduce(Reduce),
    /// Every member gets all the members' rows, joined.
    AllGather,
    /// The tensors are summed, and each member gets an equal run of the rows.
    ReduceScatter,
    /// Each member sends every other its own run of rows. Runs may be uneven or empty.
    AllToAll {
        /// How many rows go to each member.
        sent: Vec<usize>,
        /// How many rows come from each member.
        received: Vec<usize>,
    },
    /// Every member gets one member's tensor.
    Broadcast {
        /// The sender's index in the group.
        root: usize,
    },
}

/// The other ranks, as far as a model needs them.
pub trait Peers {
    /// Where this rank is in a group. An axis that the layout does not use has size 1.
    fn place(&self, across: Across) -> Place;

    /// Runs a collective and waits for it. `label` says what the tensor is: a model passes the name
    /// of an [`ActivationLabel`](crate::ActivationLabel), such as `rotary key`.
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
    /// Which of the rank's flat buffers holds it.
    pub unit: usize,
    /// How many elements of that buffer come before it.
    pub offset: usize,
    /// The slice's rows and columns. A vector is one row.
    pub shape: [usize; 2],
    /// Where the slice starts along the axis that is split.
    pub first: usize,
    /// The piece of exact sums along that axis, and so what slices align to.
    pub piece: usize,
}

/// Part of an op's output, or of that output's gradient.
pub struct Tap<'a> {
    /// The op's full module name, such as `model.layers.0.mlp.up_proj`.
    pub op: &'a str,
    /// Orders the ops of a whole forward pass: the part's depth in the model, then the op's number.
    pub order: (usize, usize),
    /// Whether `tensor` is the output's gradient, and not the output.
    pub gradient: bool,
    /// The microbatch's token that the first row belongs to.
    pub first_token: usize,
    /// Where the first column lies in the whole output.
    pub first_column: usize,
    /// This rank's part, with a row for each token.
    pub tensor: &'a Tensor,
}

/// Watches a pass, and supplies the state that is not a weight. Tokens count from the start of
/// the microbatch.
pub trait Observer {
    /// The current values of a tensor that is not trained, by its full name.
    fn buffer(&self, name: &str) -> Vec<f32>;

    /// Sees each token's biased scores and the experts that they choose, and may pin others.
    fn routed(&self, layer: usize, tokens: Range<usize>, scores: Vec<f32>, choices: &mut [usize]);

    /// Sees the load that those tokens put on the experts: each token's affinity for every expert, as
    /// a share of their sum, and the choices that hold.
    fn loaded(&self, _shares: &[f64], _choices: &[usize]) {}

    /// In backward: by expert, the loss's gradient by any one token's share. `None` if it has none.
    fn share_grads(&self) -> Option<&[f64]> {
        None
    }

    /// For each token, where in its sequence its document starts. `None` if a sequence is one.
    fn document_starts(&self) -> Option<&[usize]> {
        None
    }

    /// The same for the keys that it may see, where its position counts from the above.
    fn attention_starts(&self) -> Option<&[usize]> {
        self.document_starts()
    }

    /// Whether to call [`tap`](Self::tap) in this pass.
    fn wants_taps(&self) -> bool;

    /// Sees an op's output in forward, and its gradient in backward. An error ends the pass.
    fn tap(&self, tap: Tap) -> Result<(), Failure>;
}
