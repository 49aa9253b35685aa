//! Each token's loss at a probe, and the weight that backward gave it.

use std::collections::BTreeMap;

use parity_schema::recording::Microbatch;
use serde::{Deserialize, Serialize};

use crate::samples::Token;

/// Some of the targets of one backward pass. Their losses travel beside it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Targets {
    /// Among the ranks that have rows of their own.
    pub(crate) data_rank: usize,
    pub(crate) microbatch: usize,
    /// Of what each loss was multiplied by.
    pub(crate) weight_bits: u64,
    pub(crate) tokens: Vec<Token>,
}

#[derive(Default)]
struct Pass {
    weight: f64,
    losses: BTreeMap<Token, f32>,
}

/// Of one step, by data rank and microbatch.
#[derive(Default)]
pub(crate) struct Losses(BTreeMap<(usize, usize), Pass>);

impl Losses {
    pub(crate) fn add(&mut self, targets: Targets, losses: &[f32]) {
        let pass = self.0.entry((targets.data_rank, targets.microbatch)).or_default();
        pass.weight = f64::from_bits(targets.weight_bits);
        pass.losses.extend(targets.tokens.into_iter().zip(losses.iter().copied()));
    }

    pub(crate) fn by_token(&self) -> BTreeMap<Token, f32> {
        self.0.values().flat_map(|pass| pass.losses.clone()).collect()
    }

    /// Each gets an equal share of the `aux_loss`, which is taken over them all.
    pub(crate) fn microbatches(&self, aux_loss: f64) -> Vec<Microbatch> {
        let counted = self.0.values().filter(|pass| !pass.losses.is_empty()).count();
        let summed = |(&(rank, _), Pass { weight, losses }): (&(usize, usize), &Pass)| {
            let mut microbatch = Microbatch::default();
            microbatch.rank = rank;
            microbatch.targets = losses.len() as u64;
            microbatch.weights = weight * losses.len() as f64;
            microbatch.weight_squares = weight * microbatch.weights;
            microbatch.loss = weight * losses.values().copied().map(f64::from).sum::<f64>();
            microbatch.cross_entropy = microbatch.loss;
            if !losses.is_empty() {
                microbatch.loss += aux_loss / counted as f64;
            }
            microbatch
        };
        self.0.iter().map(summed).collect()
    }
}
