//! Holds a rank to its own state at a probe step, with none of the kernels that made that state.

use parity_judge::adamw;
use parity_kernels::{AdamW, Residuals, Tensor, UpdateAudit};
use parity_nn::Failure;
use parity_schema::optimizer::AdamWState;
use parity_schema::record::{Audit, UpdateResidual};
use parity_schema::settings::AdamRule;

use super::Rank;
use crate::units::{Role, Unit};

/// An audited update takes so many elements at a time, since it keeps a copy of their state.
const AUDITED_ELEMENTS: usize = 1 << 24;

/// By the scenario's rule and the judge's allowances, whatever the rank's optimizer was told.
pub(super) fn update_audit(rule: AdamRule, clip: f64) -> UpdateAudit {
    UpdateAudit {
        clip,
        betas: rule.betas,
        corrections: rule.corrections,
        lr: rule.lr,
        eps: rule.eps,
        decay: rule.decay,
        weight_error: adamw::WEIGHT_ERROR,
        change_error: adamw::CHANGE_ERROR,
        mean_error: adamw::MEAN_ERROR,
        square_error: adamw::SQUARE_ERROR,
        least_error: adamw::LEAST_ERROR,
    }
}

/// Looks at a unit's sum over microbatches. An expert may honestly have tokens in just one.
pub(super) fn audit_sum(unit: &Unit, sum: &Tensor, audit: &mut Audit) -> Result<(), Failure> {
    if matches!(unit.role, Role::Block(_)) && sum.holds_only_bf16()? {
        audit.bf16_sums.push(unit.role.name());
    }
    Ok(())
}

impl Rank<'_> {
    /// This rank's shard of the gathered weights must be its master weights, cast.
    pub(super) fn audit_weights(
        &self,
        unit: &Unit,
        master: &Tensor,
        gathered: &Tensor,
        audit: &mut Audit,
    ) -> Result<(), Failure> {
        let used = unit.shard_of(&gathered.row_range(unit.fsdp_shard.clone()));
        if used.is_cast_of(master)? {
            return Ok(());
        }
        for shard in &unit.param_shards {
            let [used, master] = [&used, master].map(|it| it.row_range(shard.in_shard.clone()));
            if !used.is_cast_of(&master)? {
                audit.stale.push(self.inputs.table.params[shard.param].name.clone());
            }
        }
        Ok(())
    }

    /// Updates the shard of unit `index`, and returns how far each parameter's update is from `due`.
    pub(super) fn apply_audited(
        &self,
        optimizer: &AdamW,
        due: &UpdateAudit,
        shards: &mut AdamWState<Vec<Tensor>>,
        index: usize,
        gradient: &Tensor,
    ) -> Result<Vec<UpdateResidual>, Failure> {
        let params = &self.units[index].param_shards;
        let AdamWState { weight, exp_avg, exp_avg_sq } = shards;
        let mut state = [&mut weight[index], &mut exp_avg[index], &mut exp_avg_sq[index]];
        let mut worst = vec![Residuals::default(); params.len()];
        for start in (0..gradient.len()).step_by(AUDITED_ELEMENTS) {
            let piece = start..gradient.len().min(start + AUDITED_ELEMENTS);
            let gradient = gradient.row_range(piece.clone());
            let before = state.each_ref().map(|slot| slot.row_range(piece.clone()).copy());
            let outs = state.each_mut().map(|slot| slot.window_mut(start, gradient.shape()));
            optimizer.apply(outs, &gradient);
            let after = state.each_ref().map(|slot| slot.row_range(piece.clone()));
            for (shard, worst) in params.iter().zip(&mut worst) {
                let Some((elements, at)) = shard.within(piece.clone()) else { continue };
                let own = |tensor: &Tensor| tensor.row_range(at..at + elements.len());
                let [before, after] = [&before, &after].map(|state| state.each_ref().map(own));
                *worst = worst.max(due.residuals(
                    &own(&gradient),
                    before.each_ref(),
                    after.each_ref(),
                )?);
            }
        }
        let named = params.iter().zip(worst).map(|(shard, worst)| UpdateResidual {
            tensor: self.inputs.table.params[shard.param].name.clone(),
            weight: worst.weight,
            weight_if_undecayed: worst.weight_if_undecayed,
            moments: worst.moments,
        });
        Ok(named.collect())
    }
}

#[cfg(test)]
mod tests {
    use parity_kernels::Device;
    use parity_schema::settings::Training;

    use super::*;

    const WEIGHT: f32 = 0.8;
    const GRADIENT: f32 = 0.3;

    /// The weight and the moments after the first step of AdamW in fp32, as PyTorch writes it.
    fn first_step(weight_decay: f32) -> [f32; 3] {
        let mean = 0.1 * GRADIENT;
        let square = 0.05 * GRADIENT * GRADIENT;
        let change = 0.1 * (mean / 0.1) / ((square / 0.05).sqrt() + 1e-8);
        [WEIGHT * (1.0 - 0.1 * weight_decay) - change, mean, square]
    }

    /// Whether each residual is past rounding, where one element among honest ones ends as `after`.
    fn failures(after: [f32; 3], at: usize) -> [bool; 3] {
        const LEN: usize = 300_003;
        let column = |usual: f32, own: f32| {
            let mut values = vec![usual; LEN];
            values[at] = own;
            Device::cpu().from_f32(&values, [LEN, 1])
        };
        let before = [WEIGHT, 0.0, 0.0].map(|value| column(value, value));
        let after = [0, 1, 2].map(|slot| column(first_step(0.1)[slot], after[slot]));
        let due = update_audit(Training::new(8, 4, 1, 0.1).adamw(1), 1.0);
        let gradient = column(GRADIENT, GRADIENT);
        let worst = due.residuals(&gradient, before.each_ref(), after.each_ref()).unwrap();
        [worst.weight, worst.weight_if_undecayed, worst.moments].map(|residual| residual > 1.0)
    }

    #[test]
    fn one_wrong_element_shows_wherever_it_is() {
        let honest @ [weight, mean, square] = first_step(0.1);
        for at in [0, 13, 200_000, 300_002] {
            assert_eq!(failures(honest, at), [false; 3]);
            assert_eq!(failures(first_step(0.0), at), [true, false, false]);
            assert_eq!(failures([weight + 1e-5, mean, square], at), [true, true, false]);
            assert!(failures([weight, mean, square * 1.0001], at)[2]);
            assert!(failures([weight, mean * 1.0001, square], at)[2]);
        }
    }
}
