//! A rank's shards of the weights and the optimizer, and their way in and out as whole tensors.

use parity_kernels::{DType, Tensor};
use parity_nn::Failure;
use parity_schema::collective::Axis;
use parity_schema::optimizer::{AdamWState, StateSlot};
use parity_spec::{TensorSet, digest, perturb};

use super::Rank;
use crate::report::{DigestTerm, ExportFile, Report};
use crate::units::{ParamShard, Unit};

pub(super) struct State {
    /// In each slot, a column for each unit.
    pub(super) shards: AdamWState<Vec<Tensor>>,
    /// In the order of [`Rank::buffers`]. They are small, and live on the host.
    pub(super) buffers: Vec<Vec<f32>>,
}

impl Rank<'_> {
    fn read_whole(
        &self,
        source: &TensorSet,
        row: usize,
        slot: StateSlot,
    ) -> Result<Vec<f32>, Failure> {
        let param = &self.inputs.table.params[row];
        let mut values = source.read(&param.name)?.values;
        if values.len() != param.elements() {
            return Err(Failure(format!("`{}` does not have shape {:?}", param.name, param.shape)));
        }
        if let Some(by) = self.job.perturbation {
            perturb(&param.name, &mut values, by.seed, by.relative);
        }
        self.seams.load(param, slot, &mut values);
        Ok(values)
    }

    /// What this rank's shard of a unit starts with in one slot.
    fn load_shard(&self, unit: &Unit, slot: StateSlot) -> Result<Tensor, Failure> {
        let shape = [unit.shard.len(), 1];
        let Some(source) = self.inputs.state.slot(slot) else {
            return Ok(self.device.zeros(shape, self.master_type()));
        };
        let mut values: Vec<f32> = Vec::with_capacity(unit.shard.len());
        for param_shard in unit.param_shards.iter().filter(|it| !it.runs.is_empty()) {
            let whole = self.read_whole(source, param_shard.param, slot)?;
            for run in &param_shard.runs {
                values.extend_from_slice(&whole[run.clone()]);
            }
        }
        values.resize(unit.shard.len(), 0.0);
        Ok(self.device.from_f32(&values, shape).cast(self.master_type()))
    }

    pub(super) fn master_type(&self) -> DType {
        self.numerics.activations.compute()
    }

    /// Visits each parameter's values, on the host. `shards` has a column for each unit.
    fn visit(
        &self,
        shards: &[Tensor],
        mut visit: impl FnMut(&ParamShard, &[f32]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        for (unit, shard) in self.units.iter().zip(shards) {
            let values = shard.to_f32()?;
            for param_shard in &unit.param_shards {
                visit(param_shard, &values[param_shard.in_shard.clone()])?;
            }
        }
        Ok(())
    }

    /// Sends this rank's part of the first copy of each tensor.
    pub(super) fn export(&self, shards: &[Tensor], file: ExportFile) -> Result<(), Failure> {
        if self.mesh.place(Axis::Ddp).index > 0 {
            return Ok(());
        }
        self.visit(shards, |param_shard, values| {
            if !param_shard.leads || values.is_empty() {
                return Ok(());
            }
            let tensor = self.inputs.table.params[param_shard.param].name.clone();
            let runs = param_shard.runs.clone();
            self.reporter.send(Report::Values { file, tensor, runs }, values)
        })
    }
}

impl State {
    pub(super) fn load(rank: &Rank) -> Result<Self, Failure> {
        let mut shards: AdamWState<Vec<Tensor>> = AdamWState::default();
        for &slot in StateSlot::ALL {
            for unit in &rank.units {
                let shard = rank.load_shard(unit, slot)?;
                shards.slot_mut(slot).push(shard);
            }
        }
        let mut buffers = Vec::new();
        for &row in &rank.buffers {
            buffers.push(rank.read_whole(rank.inputs.state.weights(), row, StateSlot::Weight)?);
        }
        Ok(Self { shards, buffers })
    }

    /// Buffers count as weights, and have no moments.
    fn buffers_in(&self, slot: StateSlot) -> &[Vec<f32>] {
        match slot {
            StateSlot::Weight => self.buffers.as_slice(),
            StateSlot::ExpAvg | StateSlot::ExpAvgSq => &[],
        }
    }

    pub(super) fn export(
        &self,
        rank: &Rank,
        slot: StateSlot,
        file: ExportFile,
    ) -> Result<(), Failure> {
        let axes = [Axis::Ddp, Axis::Fsdp, Axis::Cp, Axis::Tp];
        if axes.iter().all(|&axis| rank.mesh.place(axis).index == 0) {
            for (&row, values) in rank.buffers.iter().zip(self.buffers_in(slot)) {
                let tensor = rank.inputs.table.params[row].name.clone();
                let runs = std::iter::once(0..values.len()).collect();
                rank.reporter.send(Report::Values { file, tensor, runs }, values)?;
            }
        }
        rank.export(self.shards.slot(slot).as_slice(), file)
    }

    pub(super) fn digest_terms(
        &self,
        rank: &Rank,
        slot: StateSlot,
    ) -> Result<Vec<DigestTerm>, Failure> {
        let mut terms = Vec::new();
        for (&param, values) in rank.buffers.iter().zip(self.buffers_in(slot)) {
            let digest = digest::of_floats(0, values);
            terms.push(DigestTerm { param, copy: rank.mesh.rank, digest });
        }
        rank.visit(self.shards.slot(slot).as_slice(), |param_shard, mut values| {
            let mut digest = 0u64;
            for run in &param_shard.runs {
                digest = digest.wrapping_add(digest::of_floats(run.start, &values[..run.len()]));
                values = &values[run.len()..];
            }
            terms.push(DigestTerm { param: param_shard.param, copy: param_shard.copy, digest });
            Ok(())
        })?;
        Ok(terms)
    }
}
