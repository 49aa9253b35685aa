//! What the tensor in a collective is. Errors print it, and faults choose their calls by it.

use std::fmt;

use parity_nn::ActivationLabel;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Label {
    /// Something that the model's own ops move.
    Activation(ActivationLabel),
    /// What one pipeline stage hands to the next, or hands back.
    StageOutputs,
    Weights,
    Gradients,
    /// The gradients of replicated weights, which sequence parallelism sums over tp.
    ReplicatedGradients,
    /// The router's gradient, which is summed over tp under ep.
    RouterGradients,
    /// Those of weights that act on each head, which are summed over tp.
    PerHeadGradients,
    TiedGradients,
    TargetCounts,
    Loss,
    GradientNorm,
    ExpertLoads,
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Activation(label) => label.name(),
            Self::StageOutputs => "activations",
            Self::Weights => "weights",
            Self::Gradients => "gradients",
            Self::ReplicatedGradients => "replicated",
            Self::RouterGradients => "router",
            Self::PerHeadGradients => "head norms",
            Self::TiedGradients => "tied gradients",
            Self::TargetCounts => "target counts",
            Self::Loss => "the loss",
            Self::GradientNorm => "the gradient norm",
            Self::ExpertLoads => "expert loads",
        })
    }
}
