//! The names of the activations that move between ranks.

use std::fmt;

/// What the tensor in one of a model's collectives is.
///
/// A collective, and a block's [`colwise_inputs`](crate::Block::colwise_inputs), carry its
/// [`name`](Self::name).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ActivationLabel {
    /// The input of grouped-query attention's three projections.
    Attention,
    /// The input of latent attention's colwise query projection.
    Query,
    /// The compressed keys and values of latent attention.
    Latent,
    /// The one rotary key that all heads of latent attention use.
    RotaryKey,
    /// The input of a dense or shared feed-forward layer.
    Mlp,
    /// The input of the projection onto the vocabulary.
    Head,
    /// Attention's keys, which context-parallel ranks gather.
    Keys,
    /// Attention's values, gathered likewise.
    Values,
    /// One tp rank's term of the output of a rowwise layer or the embedding.
    PartialSum,
    /// The residual stream, on its way to the router and back from the experts.
    RoutedTokens,
    /// How many rows each expert is about to receive.
    TokenCounts,
    /// Tokens on their way to the ranks that hold their experts.
    Dispatch,
    /// The input and the output of experts that tp ranks split.
    Experts,
    /// Experts' outputs on their way back to their tokens' ranks.
    Combine,
    /// One tp rank's columns of the scores over the vocabulary.
    Logits,
    /// Each token's largest logit and sum of exponentials, under loss parallelism.
    Softmax,
}

impl ActivationLabel {
    const ALL: [Self; 16] = [
        Self::Attention,
        Self::Query,
        Self::Latent,
        Self::RotaryKey,
        Self::Mlp,
        Self::Head,
        Self::Keys,
        Self::Values,
        Self::PartialSum,
        Self::RoutedTokens,
        Self::TokenCounts,
        Self::Dispatch,
        Self::Experts,
        Self::Combine,
        Self::Logits,
        Self::Softmax,
    ];

    /// Its spelling in messages.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Attention => "attention",
            Self::Query => "query",
            Self::Latent => "latent",
            Self::RotaryKey => "rotary key",
            Self::Mlp => "mlp",
            Self::Head => "head",
            Self::Keys => "keys",
            Self::Values => "values",
            Self::PartialSum => "partial sum",
            Self::RoutedTokens => "routed tokens",
            Self::TokenCounts => "token counts",
            Self::Dispatch => "dispatch",
            Self::Experts => "experts",
            Self::Combine => "combine",
            Self::Logits => "logits",
            Self::Softmax => "softmax",
        }
    }

    /// The label that is spelt exactly so, if there is one.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|label| label.name() == name)
    }
}

impl fmt::Display for ActivationLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_labels_have_one_name() {
        for label in ActivationLabel::ALL {
            assert_eq!(ActivationLabel::from_name(label.name()), Some(label));
        }
    }
}
