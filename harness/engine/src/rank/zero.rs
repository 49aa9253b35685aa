//! ZeRO: each ddp rank updates only a part of its fsdp shard, and computes with a cast copy of all of it.

use parity_kernels::{Reduce, Tensor};
use parity_nn::{Collective, Failure};
use parity_schema::arm::Zero;
use parity_schema::collective::{Axis, Payload, Phase};
use parity_schema::optimizer::StateSlot;

use super::Rank;
use super::state::State;
use crate::call::Call;
use crate::label::Label;
use crate::units::{Placer, Unit, padded};

impl Rank<'_> {
    /// For each unit, the weights of its fsdp shard as the first step computes with them. Empty
    /// without ZeRO.
    pub(super) fn load_cast_weights(&self) -> Result<Vec<Tensor>, Failure> {
        if self.job.zero.is_off() {
            return Ok(Vec::new());
        }
        let placer = Placer {
            table: &self.inputs.table,
            strategy: self.job.strategy,
            zero: Zero::Off,
            pieces: self.job.training.pieces,
            mesh: self.mesh,
        };
        let load = |unit: &Unit| {
            Ok(self.load_shard(unit, StateSlot::Weight)?.cast(self.numerics.activations))
        };
        placer.units().iter().map(load).collect()
    }

    /// Sums an fsdp shard's gradient over ddp. Only stage 2 leaves a rank with less than all of it.
    pub(super) fn reduce_over_ddp(&self, unit: &Unit, gradient: Tensor) -> Result<Tensor, Failure> {
        let (collective, gradient) = if self.job.zero == Zero::Gradients {
            let rows = unit.shard.len() * self.mesh.layout.ddp;
            (Collective::ReduceScatter, padded(&gradient, rows))
        } else {
            (Collective::AllReduce(Reduce::Sum), gradient)
        };
        let call = Call::new(Axis::Ddp, collective, Payload::Gradients, Label::Gradients);
        self.call(&Call { elements: Some(unit.elements), ..call }, gradient)
    }

    /// After an update, all-gathers each unit's cast weights over ddp.
    pub(super) fn share_new_weights(&self, state: &mut State) -> Result<(), Failure> {
        let masters = self.units.iter().zip(&state.shards.weight);
        for ((unit, master), cast) in masters.zip(&mut state.cast_weights) {
            self.endpoint.enter(Phase::Optimizer, Some(unit.role));
            let call =
                Call::new(Axis::Ddp, Collective::AllGather, Payload::Weights, Label::Weights);
            let call = Call { elements: Some(unit.elements), ..call };
            let gathered = self.call(&call, master.cast(self.numerics.activations))?;
            *cast = gathered.row_range(0..unit.fsdp_shard.len());
        }
        Ok(())
    }
}
