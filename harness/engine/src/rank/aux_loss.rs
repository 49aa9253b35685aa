//! The load-balancing loss: the number of experts, times the sum over them of the share of choices
//! that each gets and its mean share of a token's affinity. As in transformers, all layers are
//! pooled. Both shares are over the global batch, and are added up as integers, so no layout
//! changes them.

use parity_kernels::Reduce;
use parity_nn::Failure;
use parity_schema::collective::{Axis, Phase};

use super::Rank;
use crate::label::Label;

/// Shares are added as whole numbers of this.
const SHARE_UNIT: f64 = 1.0 / (1u64 << 32) as f64;
const AXES: [Axis; 5] = [Axis::Tp, Axis::Cp, Axis::Fsdp, Axis::Ddp, Axis::Pp];

/// By expert, what one rank's tokens have put on it.
pub(super) struct Loads {
    choices: Vec<i64>,
    shares: Vec<i64>,
}

pub(super) struct AuxLoss {
    /// With its coefficient.
    pub(super) value: f64,
    /// By expert, its gradient by one token's share, times the loss scale.
    pub(super) share_grads: Vec<f64>,
}

impl Loads {
    /// `None` if the job has no such loss.
    pub(super) fn new(rank: &Rank) -> Option<Self> {
        let experts = rank.inputs.table.routing()?.experts;
        let has_loss = rank.job.recipe.aux_loss_coef > 0.0;
        has_loss.then(|| Self { choices: vec![0; experts], shares: vec![0; experts] })
    }

    /// `shares` is `[tokens, experts]`.
    pub(super) fn add(&mut self, shares: &[f64], choices: &[usize]) {
        for &expert in choices {
            self.choices[expert] += 1;
        }
        for token in shares.chunks(self.shares.len()) {
            for (sum, share) in self.shares.iter_mut().zip(token) {
                *sum += (share / SHARE_UNIT).round_ties_even() as i64;
            }
        }
    }

    /// Adds up every rank's.
    pub(super) fn into_loss(self, rank: &Rank, loss_scale: f64) -> Result<AuxLoss, Failure> {
        let experts = self.choices.len();
        let own = [self.choices, self.shares].concat();
        let all =
            rank.reduce_integers(Phase::Metrics, Label::ExpertLoads, &AXES, Reduce::Sum, &own)?;
        let (choices, shares) = all.split_at(experts);

        let layers = rank.inputs.table.blocks.iter().filter(|it| it.routing.is_some()).count();
        let rows = (layers * rank.job.training.global_batch * rank.job.training.seq_len) as f64;
        let coef = rank.seams.aux_loss_coef(rank.job.recipe.aux_loss_coef);
        let slope = |&count: &i64| coef * experts as f64 * count as f64 / (rows * rows);
        let slopes = Vec::from_iter(choices.iter().map(slope));
        let terms = slopes.iter().zip(shares).map(|(slope, &sum)| slope * sum as f64 * SHARE_UNIT);
        Ok(AuxLoss {
            value: terms.sum(),
            share_grads: slopes.iter().map(|slope| slope * loss_scale).collect(),
        })
    }
}
