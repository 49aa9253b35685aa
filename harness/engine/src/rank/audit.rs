//! Holds a rank to its own state at a probe step, on the host and with none of its kernels.

use half::bf16;
use parity_kernels::{DType, Tensor};
use parity_nn::Failure;
use parity_schema::record::{Audit, UpdateResidual};

use super::Rank;
use crate::units::{Role, Unit};

/// The largest relative error of one fp32 operation.
const ROUNDING: f64 = f32::EPSILON as f64 / 2.0;
/// Below this a device may flush a result to zero.
const UNDERFLOW: f64 = 1e-37;

/// Looks at a unit's sum over microbatches. An expert may honestly have tokens in just one.
pub(super) fn audit_sum(unit: &Unit, sum: &Tensor, audit: &mut Audit) -> Result<(), Failure> {
    if matches!(unit.role, Role::Block(_)) {
        let values = sum.to_f32()?;
        let is_bf16 = |value: &f32| bf16::from_f32(*value).to_f32() == *value;
        if values.iter().all(is_bf16) && values.iter().any(|value| *value != 0.0) {
            audit.bf16_sums.push(unit.role.name());
        }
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
        let master = master.to_f32()?;
        let used = gathered.row_range(unit.shard.clone()).to_f32()?;
        let is_cast = |(&master, &used): (&f32, &f32)| match self.numerics.activations {
            _ if master.is_nan() => true,
            DType::Bf16 => bf16::from_f32(master).to_f32() == used,
            _ => master == used,
        };
        for shard in &unit.param_shards {
            if !master[shard.in_shard.clone()]
                .iter()
                .zip(&used[shard.in_shard.clone()])
                .all(is_cast)
            {
                audit.stale.push(self.inputs.table.params[shard.param].name.clone());
            }
        }
        Ok(())
    }

    /// Each tolerance counts the roundings of an fp32 AdamW, at their worst.
    pub(super) fn audit_update(
        &self,
        index: usize,
        [before, after]: [[Tensor; 3]; 2],
        gradient: &Tensor,
        (step, clip): (usize, f64),
        audit: &mut Audit,
    ) -> Result<(), Failure> {
        let rule = self.job.training.adamw(step);
        let tensors = before.iter().chain(&after).chain([gradient]);
        let columns = tensors.map(Tensor::to_f32).collect::<Result<Vec<_>, _>>()?;
        for shard in &self.units[index].param_shards {
            let tensor = self.inputs.table.params[shard.param].name.clone();
            let mut worst = UpdateResidual { tensor, ..UpdateResidual::default() };
            for at in shard.in_shard.clone() {
                let [weight, mean, square, new_weight, new_mean, new_square, grad] =
                    std::array::from_fn(|column| f64::from(columns[column][at]));
                let grad = grad * clip;
                let share = |gap: f64, size: f64| gap.abs() / (ROUNDING * size + UNDERFLOW);
                let [due_mean, due_square] = rule.moments([mean, square], grad);
                let change = rule.change([new_mean, new_square]);
                let size = 3.0 * weight.abs() * rule.decay.abs().max(1.0) + 12.0 * change.abs();
                let decayed = share(new_weight + change - weight * rule.decay, size);
                // `max` skips NaN: a run that is not finite is the loss check's to report.
                worst.weight = worst.weight.max(decayed);
                worst.weight_if_undecayed = worst
                    .weight_if_undecayed
                    .max(decayed.min(share(new_weight + change - weight, size)));
                worst.moments = (worst.moments)
                    .max(share(new_mean - due_mean, 6.0 * (mean.abs() + grad.abs())))
                    .max(share(new_square - due_square, 10.0 * due_square));
            }
            audit.updates.push(worst);
        }
        Ok(())
    }
}
