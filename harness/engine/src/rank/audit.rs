//! Holds a rank to its own state at a probe step, on the host and with none of its kernels.

use half::bf16;
use parity_judge::adamw::AdamWStep;
use parity_kernels::{DType, Tensor};
use parity_nn::Failure;
use parity_schema::optimizer::AdamWState;
use parity_schema::record::Audit;

use super::Rank;
use crate::units::{Role, Unit};

/// One step of the optimizer on this rank's shard of a unit.
pub(super) struct ShardUpdate<'a> {
    pub(super) step: usize,
    /// What clipping multiplies the gradient by.
    pub(super) clip: f64,
    pub(super) gradient: &'a Tensor,
    pub(super) before: AdamWState<Tensor>,
    pub(super) after: AdamWState<Tensor>,
}

fn to_host(state: &AdamWState<Tensor>) -> Result<AdamWState<Vec<f32>>, Failure> {
    Ok(AdamWState {
        weight: state.weight.to_f32()?,
        exp_avg: state.exp_avg.to_f32()?,
        exp_avg_sq: state.exp_avg_sq.to_f32()?,
    })
}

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
            let master = &master[shard.in_shard.clone()];
            let used = &used[shard.in_shard.clone()];
            if !master.iter().zip(used).all(is_cast) {
                audit.stale.push(self.inputs.table.params[shard.param].name.clone());
            }
        }
        Ok(())
    }

    /// Records how far each parameter's update is from AdamW's, by the judge's measure.
    pub(super) fn audit_update(
        &self,
        unit: &Unit,
        update: &ShardUpdate<'_>,
        audit: &mut Audit,
    ) -> Result<(), Failure> {
        let rule = self.job.training.adamw(update.step);
        let before = to_host(&update.before)?;
        let after = to_host(&update.after)?;
        let gradient = update.gradient.to_f32()?;
        for shard in &unit.param_shards {
            let elements = &shard.in_shard;
            let step = AdamWStep {
                rule,
                clip: update.clip,
                gradient: &gradient[elements.clone()],
                before: before.map(|values| &values[elements.clone()]),
                after: after.map(|values| &values[elements.clone()]),
            };
            let name = &self.inputs.table.params[shard.param].name;
            audit.updates.push(step.residual(name));
        }
        Ok(())
    }
}
