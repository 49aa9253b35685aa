//! A rank's share of a step's batch, and the loss over all of it.

use std::collections::BTreeMap;

use parity_kernels::Reduce;
use parity_nn::{Collective, Failure, Microbatch};
use parity_schema::collective::{Axis, Payload, Phase};
use parity_schema::settings::Training;
use parity_spec::digest;

use super::Rank;
use crate::call::Call;
use crate::label::Label;
use crate::losses::Targets;
use crate::samples::Token;

/// Losses are added as whole numbers of this, so their sum does not depend on the layout.
const LOSS_UNIT: f64 = 1.0 / (1u64 << 40) as f64;

pub(super) struct Batches {
    pub(super) microbatches: Vec<Microbatch>,
    /// For each microbatch's tokens, where their documents start. Empty if none are packed.
    pub(super) document_starts: Vec<Vec<usize>>,
    /// What fp16 multiplies the loss by, and 1 in any other precision.
    pub(super) loss_scale: f64,
    /// By the index of each one's first token in the global batch, the digests of the documents'
    /// inputs. A sequence that is not packed is one document.
    pub(super) digests: BTreeMap<usize, u64>,
    /// The index of this rank's first sequence in the global batch.
    first_sequence: usize,
    /// The targets that count, in the global batch.
    counted: usize,
    /// What each microbatch's losses are multiplied by, beside the mean's divisor.
    loss_factors: Vec<f64>,
}

/// For each token of a sequence, the position at which its document starts.
fn document_starts(ids: &[u32], end: u32) -> Vec<usize> {
    let mut starts = Vec::with_capacity(ids.len());
    for document in ids.split_inclusive(|&id| id == end) {
        starts.extend(std::iter::repeat_n(starts.len(), document.len()));
    }
    starts
}

impl Batches {
    pub(super) fn take(rank: &Rank, step: usize, loss_scale: f64) -> Result<Self, Failure> {
        let Training { seq_len, global_batch, ignore_id, .. } = rank.job.training;
        let held = global_batch / rank.mesh.data_place().size;
        let first_sequence = rank.mesh.data_place().index * held;
        let sequences: Vec<&[u32]> = (first_sequence..first_sequence + held)
            .map(|index| rank.inputs.tokens.sequence((step - 1) * global_batch + index, seq_len))
            .collect();

        let target = |id: u32| if Some(i64::from(id)) == ignore_id { None } else { Some(id) };
        let count = |sequences: &[&[u32]]| {
            sequences.iter().flat_map(|ids| &ids[1..]).filter_map(|&id| target(id)).count()
        };
        let own = count(&sequences);
        let counted = match ignore_id {
            None => global_batch * seq_len,
            Some(_) => {
                let axes = [Axis::Fsdp, Axis::Ddp];
                let all = rank.reduce_integers(
                    Phase::Metrics,
                    Label::TargetCounts,
                    &axes,
                    Reduce::Sum,
                    &[own as i64],
                )?;
                all[0] as usize
            }
        };
        let loss_factor = rank.seams.loss_factor(own, counted);
        let parts = sequences.chunks(held / rank.job.strategy.microbatches);
        let factor = |part| loss_factor * rank.seams.microbatch_factor(count(part), own);
        let loss_factors = Vec::from_iter(parts.clone().map(factor));

        let microbatch = |(sequences, factor): (&[&[u32]], &f64)| {
            let mut inputs = Vec::new();
            let mut targets = Vec::new();
            for ids in sequences {
                for &position in &rank.positions {
                    inputs.push(ids[position]);
                    targets.push(target(ids[position + 1]));
                }
            }
            let loss_scale = loss_scale * factor / counted as f64;
            Microbatch { sequences: sequences.len(), inputs, targets, loss_scale }
        };
        let held_starts = |ids: &[u32], end| {
            let starts = document_starts(ids, end);
            rank.positions.iter().map(move |&position| starts[position])
        };
        let starts = |sequences: &[&[u32]]| {
            let end = rank.job.recipe.document_end?;
            Some(sequences.iter().flat_map(|ids| held_starts(ids, end)).collect())
        };
        let mut digests = BTreeMap::new();
        let mut first_token = first_sequence * seq_len;
        let is_end = |id: &u32| Some(*id) == rank.job.recipe.document_end;
        for document in sequences.iter().flat_map(|ids| ids[..seq_len].split_inclusive(is_end)) {
            digests.insert(first_token, digest::of_ids(0, document));
            first_token += document.len();
        }
        Ok(Self {
            microbatches: parts.clone().zip(&loss_factors).map(microbatch).collect(),
            document_starts: parts.filter_map(starts).collect(),
            loss_scale,
            digests,
            first_sequence,
            counted,
            loss_factors,
        })
    }

    /// Whether two of the microbatches have gradients, and not the same ones.
    pub(super) fn differ(&self) -> bool {
        let mut counted =
            self.microbatches.iter().filter(|it| it.targets.iter().any(Option::is_some));
        counted.next().is_some_and(|first| counted.any(|other| other.targets != first.targets))
    }

    /// The index in the global batch of one of a microbatch's tokens.
    pub(super) fn global_token(&self, rank: &Rank, microbatch: usize, token: usize) -> usize {
        let before = self.first_sequence + microbatch * self.microbatches[microbatch].sequences;
        let held = rank.positions.len();
        (before + token / held) * rank.job.training.seq_len + rank.positions[token % held]
    }

    /// The token with this index in the global batch, which must be one of this rank's.
    pub(super) fn token(&self, index: usize) -> Token {
        let (start, digest) = self.digests.range(..=index).next_back().unwrap_or((&0, &0));
        Token::new(index, *digest, index - start)
    }

    /// Those of one microbatch that count, in the order of their losses.
    pub(super) fn targets(&self, rank: &Rank, microbatch: usize) -> Targets {
        let Microbatch { targets, loss_scale, .. } = &self.microbatches[microbatch];
        let counted = (0..targets.len()).filter(|&place| targets[place].is_some());
        let token = |place| self.token(self.global_token(rank, microbatch, place));
        Targets {
            data_rank: rank.mesh.data_place().index,
            microbatch,
            weight_bits: (loss_scale / self.loss_scale).to_bits(),
            tokens: counted.map(token).collect(),
        }
    }

    /// `losses` has those of each microbatch, or none before the last stage.
    pub(super) fn mean_loss(&self, rank: &Rank, losses: &[Vec<f64>]) -> Result<f64, Failure> {
        let mut units = 0i128;
        let mut not_finite = 0;
        for (losses, factor) in losses.iter().zip(&self.loss_factors) {
            for loss in losses {
                units += (loss * factor / LOSS_UNIT).round_ties_even() as i64 as i128;
                not_finite += i64::from(!loss.is_finite());
            }
        }
        let limbs = [(units >> 32) as i64, (units & 0xffff_ffff) as i64, not_finite];
        let axes = [Axis::Fsdp, Axis::Ddp, Axis::Cp];
        let mut limbs =
            rank.reduce_integers(Phase::Metrics, Label::Loss, &axes, Reduce::Sum, &limbs)?;
        if rank.mesh.layout.pp > 1 {
            // Only the last stage has seen the losses.
            let root = rank.mesh.layout.pp - 1;
            rank.endpoint.enter(Phase::Metrics, None);
            let call = Call::new(
                Axis::Pp,
                Collective::Broadcast { root },
                Payload::Statistics,
                Label::Loss,
            );
            limbs = rank.call(&call, rank.device.from_i64(&limbs))?.to_i64()?;
        }
        let units = (i128::from(limbs[0]) << 32) + i128::from(limbs[1]);
        Ok(if limbs[2] > 0 { f64::NAN } else { units as f64 * LOSS_UNIT / self.counted as f64 })
    }
}
