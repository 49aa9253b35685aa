//! A gradient's way from backward to the update: accumulated over microbatches, then reduced once.

use parity_kernels::{Reduce, Tensor};
use parity_nn::{Collective, Failure};
use parity_schema::arm::Zero;
use parity_schema::collective::{Axis, Kind, Payload, Phase};
use parity_schema::record::Audit;

use super::audit::audit_sum;
use super::{Rank, dtype};
use crate::call::Call;
use crate::label::Label;
use crate::units::{Role, Unit};

pub(super) struct Gradients {
    /// Each unit's flat gradient from the microbatch that is in backward.
    pub(super) fresh: Vec<Option<Tensor>>,
    /// The sum over microbatches so far, and after the last one this rank's reduced shard.
    sums: Vec<Option<Tensor>>,
}

impl Gradients {
    pub(super) fn new(rank: &Rank) -> Self {
        Self { fresh: vec![None; rank.units.len()], sums: vec![None; rank.units.len()] }
    }

    pub(super) fn open(&mut self, rank: &Rank, index: usize) {
        let unit = &rank.units[index];
        let shape = [unit.fsdp_shard.len() * rank.mesh.place(unit.shard_axis).size, 1];
        self.fresh[index]
            .get_or_insert_with(|| rank.device.zeros(shape, rank.numerics.accumulator()));
    }

    /// Ends a microbatch's backward for one part of the model.
    pub(super) fn close(
        &mut self,
        rank: &Rank,
        part: Role,
        microbatch: usize,
        mut audit: Option<&mut Audit>,
    ) -> Result<(), Failure> {
        for index in rank.units_of(part) {
            let Some(fresh) = self.fresh[index].take() else { continue };
            let unit = &rank.units[index];
            let fresh = rank.numerics.rounded_in_place(fresh);
            let mut sum = match self.sums[index].take() {
                Some(sum) => rank.seams.accumulate(unit, microbatch, sum, fresh),
                None => fresh,
            };
            if microbatch + 1 == rank.job.strategy.microbatches {
                if let Some(audit) = &mut audit {
                    audit_sum(unit, &sum, audit)?;
                }
                sum = rank.reduce(unit, sum)?;
            }
            self.sums[index] = Some(sum);
        }
        Ok(())
    }

    /// Each unit's shard, in the type of the master weights.
    pub(super) fn finish(self, rank: &Rank) -> Result<Vec<Tensor>, Failure> {
        let mut shards: Vec<Tensor> = self.sums.into_iter().flatten().collect();
        if rank.mesh.layout.pp > 1 && rank.inputs.config.tied {
            rank.add_tied_copies(&mut shards)?;
        }
        let mut reduced = Vec::new();
        for (unit, shard) in rank.units.iter().zip(shards) {
            reduced.push(rank.seams.reduced(unit, shard.cast(rank.master_type()))?);
        }
        Ok(reduced)
    }
}

impl Rank<'_> {
    /// Sums over tp where tp ranks saw different tokens or heads, reduce-scatters over the ranks that
    /// shard the unit, and sums that shard over the ranks that compute with copies of it.
    fn reduce(&self, unit: &Unit, sum: Tensor) -> Result<Tensor, Failure> {
        self.endpoint.enter(Phase::Backward, Some(unit.role));
        let mut sum = match self.numerics.token_piece {
            Some(_) => sum,
            None => sum.cast(dtype(self.job.strategy.reduce_precision)),
        };
        let all_reduce = |axis, label| {
            Call::new(axis, Collective::AllReduce(Reduce::Sum), Payload::Gradients, label)
        };
        for (label, part) in &unit.partial_over_tp {
            let partial = sum.row_range(part.clone()).copy();
            let whole = self.call(&all_reduce(Axis::Tp, *label), partial)?;
            whole.cast(sum.dtype()).copy_to(sum.window_mut(part.start, whole.shape()));
        }
        let elements = Some(unit.elements);
        let scatter = Call::new(
            unit.shard_axis,
            Collective::ReduceScatter,
            Payload::Gradients,
            Label::Gradients,
        );
        let mut shard = self.call(&Call { elements, ..scatter }, sum)?;
        shard = self.reduce_over_ddp(unit, shard)?;
        // Under ep, the cp ranks are among those that split or shard the experts.
        if !matches!(unit.role, Role::Experts(_)) {
            shard =
                self.call(&Call { elements, ..all_reduce(Axis::Cp, Label::Gradients) }, shard)?;
        }
        Ok(if self.job.zero == Zero::Optimizer { unit.shard_of(&shard) } else { shard })
    }

    /// The first and the last stage swap their shards of a tied embedding's gradient, and add.
    fn add_tied_copies(&self, shards: &mut [Tensor]) -> Result<(), Failure> {
        let place = self.mesh.place(Axis::Pp);
        let tied = self.units.iter().position(|unit| unit.role == Role::Tied);
        let own = tied.map_or_else(|| shards[0].row_range(0..0), |index| shards[index].clone());
        let mut rows = vec![0; place.size];
        rows[place.size - 1 - place.index] = own.rows();
        let collective = Collective::AllToAll { sent: rows.clone(), received: rows };
        let messages = if tied.is_some() {
            vec![(Phase::Backward, Kind::Send), (Phase::Backward, Kind::Recv)]
        } else {
            Vec::new()
        };
        let call = Call {
            elements: tied.map(|index| self.units[index].elements),
            messages: Some(messages),
            ..Call::new(Axis::Pp, collective, Payload::Gradients, Label::TiedGradients)
        };
        self.endpoint.enter(Phase::Backward, Some(Role::Tied));
        let other = self.call(&call, own.clone())?;
        if let Some(index) = tied {
            shards[index] = own.plus(&other);
        }
        Ok(())
    }
}
