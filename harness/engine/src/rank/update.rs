//! The gradient norm, AdamW and the routing bias.

use std::collections::BTreeMap;

use parity_kernels::{AdamW, Reduce, SquareSum, Tensor};
use parity_nn::Failure;
use parity_schema::collective::{Axis, Phase};
use parity_schema::optimizer::AdamWState;
use parity_schema::record::Audit;
use parity_schema::settings::Training;
use parity_spec::Site;

use super::Rank;
use super::audit::update_audit;
use super::state::State;
use crate::label::Label;
use crate::units::ParamShard;

/// Without ZeRO, each ddp replica has the whole gradient, and finds the norm for itself.
const NORM_AXES: [Axis; 4] = [Axis::Tp, Axis::Cp, Axis::Fsdp, Axis::Pp];

pub(super) struct Norms {
    pub(super) global: f64,
    /// The size of the largest element on any rank. Infinite if one is not finite.
    pub(super) largest: f64,
    /// By parameter, that of this rank's part of its gradient.
    parts: Vec<(usize, f64)>,
}

impl Norms {
    pub(super) fn scale_by(&mut self, factor: f64) {
        self.global *= factor;
        self.largest *= factor;
        self.parts.iter_mut().for_each(|(_, norm)| *norm *= factor);
    }

    /// By parameter, the bits of this rank's term of its gradient's squared norm.
    pub(super) fn square_bits(&self) -> Vec<(usize, u64)> {
        self.parts.iter().map(|&(param, norm)| (param, norm.powi(2).to_bits())).collect()
    }
}

/// Updates the shard of unit `index` in place.
fn apply(optimizer: &AdamW, shards: &mut AdamWState<Vec<Tensor>>, index: usize, gradient: &Tensor) {
    let AdamWState { weight, exp_avg, exp_avg_sq } = shards;
    optimizer.apply([weight[index].out(), exp_avg[index].out(), exp_avg_sq[index].out()], gradient);
}

impl Rank<'_> {
    /// Squares are added as integers, so the norm has the same bits however it is sharded.
    pub(super) fn gradient_norm(&self, gradients: &[Tensor]) -> Result<Norms, Failure> {
        let mut shards = Vec::new();
        let mut counted = Vec::new();
        for (unit, gradient) in self.units.iter().zip(gradients) {
            for shard in unit.param_shards.iter().filter(|it| self.seams.counts_in_norm(it)) {
                shards.push(shard);
                counted.push(gradient.row_range(shard.in_shard.clone()));
            }
        }
        // The bits of floats that are not negative sort as integers do.
        let own = Tensor::max_abs(&counted)?;
        let mut axes = NORM_AXES.to_vec();
        axes.extend((!self.job.zero.is_off()).then_some(Axis::Ddp));
        let over_ranks = |reduce: Reduce, values: &[i64]| {
            self.reduce_integers(Phase::Clip, Label::GradientNorm, &axes, reduce, values)
        };
        let largest = over_ranks(Reduce::Max, &[own.to_bits() as i64])?;
        let largest = f64::from_bits(largest[0] as u64);
        let squares = SquareSum::below(if largest.is_finite() { largest } else { 1.0 });
        let each = if largest.is_finite() { squares.limbs_of_each(&counted)? } else { Vec::new() };
        let limbs = [0, 1].map(|limb| each.iter().map(|limbs| limbs[limb]).sum());
        let limbs = over_ranks(Reduce::Sum, &limbs)?;
        let global =
            if largest.is_finite() { squares.norm([limbs[0], limbs[1]]) } else { f64::NAN };

        // A routed expert's norm moves with its tokens, and is left out.
        let is_reported = |shard: &ParamShard| {
            let is_expert = self.inputs.table.params[shard.param].expert.is_some();
            shard.leads && !is_expert && self.is_in_first_replica()
        };
        let reported = shards.into_iter().zip(each).filter(|(shard, _)| is_reported(shard));
        let parts = reported.map(|(shard, limbs)| (shard.param, squares.norm(limbs))).collect();
        Ok(Norms { global, largest, parts })
    }

    pub(super) fn update(
        &self,
        state: &mut State,
        gradients: &[Tensor],
        step: usize,
        grad_norm: f64,
        mut audit: Option<&mut Audit>,
    ) -> Result<(), Failure> {
        let training @ Training { betas, eps, weight_decay, .. } = &self.job.training;
        let lr = training.learning_rate(step);
        let clip = training.clip_factor(grad_norm);
        // The schedule goes by the step, and the bias corrections by the updates that were made.
        let overflows = state.scaler.map_or(0, |scaler| scaler.skipped_steps);
        let updates = step - overflows - self.job.forced_skips.range(..step).count();
        let settings = AdamW {
            step: updates,
            lr,
            betas: *betas,
            eps: *eps,
            weight_decay: *weight_decay,
            clip,
        };
        let optimizer = self.seams.optimizer(settings);
        for (index, gradient) in gradients.iter().enumerate() {
            let Some(audit) = audit.as_deref_mut() else {
                apply(&optimizer, &mut state.shards, index, gradient);
                continue;
            };
            let due = update_audit(training.adamw_after_skips(step, updates), clip);
            let shards = &mut state.shards;
            audit.updates.extend(self.apply_audited(&optimizer, &due, shards, index, gradient)?);
        }
        Ok(())
    }

    /// Moves each routing bias towards an even load, by counts over the whole batch.
    pub(super) fn balance_load(
        &self,
        state: &mut State,
        expert_tokens: &BTreeMap<usize, Vec<i64>>,
        is_skipped: bool,
    ) -> Result<(), Failure> {
        let rate = self.job.training.load_balance_rate as f32;
        if rate == 0.0 || self.buffers.is_empty() {
            return Ok(());
        }
        let mut own = Vec::new();
        for (&row, bias) in self.buffers.iter().zip(&state.buffers) {
            let Site::Block(layer) = self.inputs.table.params[row].site else { continue };
            own.extend(expert_tokens.get(&layer).cloned().unwrap_or_else(|| vec![0; bias.len()]));
        }
        let axes = [Axis::Tp, Axis::Cp, Axis::Fsdp, Axis::Ddp];
        let all =
            self.reduce_integers(Phase::Optimizer, Label::ExpertLoads, &axes, Reduce::Sum, &own)?;
        if is_skipped {
            return Ok(());
        }
        let experts = state.buffers[0].len();
        for (bias, counts) in state.buffers.iter_mut().zip(all.chunks(experts)) {
            let total: i64 = counts.iter().sum();
            for (bias, count) in bias.iter_mut().zip(counts) {
                *bias += rate * (total - count * experts as i64).signum() as f32;
            }
        }
        Ok(())
    }
}
