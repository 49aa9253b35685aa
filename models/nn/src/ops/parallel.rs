//! Exchanges, on the tape.

use crate::graph::{Graph, Partial, Var};
use crate::{Across, ActivationLabel, Exchange, Failure};

impl Graph<'_> {
    pub(super) fn exchange(
        &mut self,
        x: &Var,
        exchange: Exchange,
        across: Across,
        label: ActivationLabel,
    ) -> Result<Var, Failure> {
        let node = x.node;
        let activations = self.pass.numerics.activations;
        let moved = exchange.apply(self.pass.peers, across, label.name(), x.value.clone())?;
        let y = moved.cast(activations);
        Ok(self.record(y, move |back, grad| {
            let grad = back.pass.numerics.rounded(&grad);
            let grad = exchange.backward().apply(back.pass.peers, across, label.name(), grad)?;
            back.add(node, grad.cast(activations));
            Ok(())
        }))
    }

    /// As `exchange`, where each rank then finds only its own terms of the gradient.
    pub(super) fn share_by(
        &mut self,
        x: &Var,
        exchange: Exchange,
        across: Across,
        label: ActivationLabel,
    ) -> Result<Var, Failure> {
        let mut y = self.exchange(x, exchange, across, label)?;
        y.node.shared = true;
        Ok(y)
    }

    /// Hands the residual stream to colwise layers. Backward all-reduces over tp. With sequence
    /// parallelism, forward all-gathers and backward reduce-scatters.
    pub(crate) fn share(&mut self, x: &Var, label: ActivationLabel) -> Result<Var, Failure> {
        let exchange = if self.pass.sequence_parallel {
            Exchange::GatherToShare(self.pass.token_split())
        } else {
            Exchange::Share
        };
        self.share_by(x, exchange, Across::Tensor, label)
    }

    /// Returns partial sums to the residual stream. Forward all-reduces over tp. With sequence
    /// parallelism, forward reduce-scatters and backward all-gathers.
    pub(super) fn sum(&mut self, Partial(x): Partial) -> Result<Var, Failure> {
        let exchange = if self.pass.sequence_parallel {
            Exchange::SumToRows(self.pass.token_split())
        } else {
            Exchange::Sum
        };
        self.exchange(&x, exchange, Across::Tensor, ActivationLabel::PartialSum)
    }
}
