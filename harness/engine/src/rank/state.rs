//! A rank's shards of the weights and the optimizer, and their way in and out as whole tensors.

use parity_kernels::{DType, Tensor};
use parity_nn::Failure;
use parity_schema::collective::Axis;
use parity_spec::{digest, perturb};

use super::Rank;
use crate::report::{DigestTerm, ExportFile, Report};
use crate::units::ParamShard;

pub(super) struct State {
    /// The master weights and their two moments: a column for each unit.
    pub(super) parts: [Vec<Tensor>; 3],
    /// In the order of [`Rank::buffers`]. They are small, and live on the host.
    pub(super) buffers: Vec<Vec<f32>>,
}

impl Rank<'_> {
    fn read_whole(&self, row: usize, part: usize) -> Result<Vec<f32>, Failure> {
        let param = &self.inputs.table.params[row];
        let mut values = self.inputs.state[part].read(&param.name)?.values;
        if values.len() != param.elements() {
            return Err(Failure(format!("`{}` does not have shape {:?}", param.name, param.shape)));
        }
        if let Some(by) = self.job.perturbation {
            perturb(&param.name, &mut values, by.seed, by.relative);
        }
        self.seams.load(param, part, &mut values);
        Ok(values)
    }

    pub(super) fn master_type(&self) -> DType {
        self.numerics.activations.compute()
    }

    /// Visits each param_shard of a column for each unit, on the host.
    fn visit(
        &self,
        shards: &[Tensor],
        mut visit: impl FnMut(&ParamShard, &[f32]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        for (unit, shard) in self.units.iter().zip(shards) {
            let values = shard.to_f32()?;
            unit.param_shards.iter().try_for_each(|param_shard| {
                visit(param_shard, &values[param_shard.in_shard.clone()])
            })?;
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
            self.reporter
                .send(Report::Values { file, tensor, runs: param_shard.runs.clone() }, values)
        })
    }
}

impl State {
    pub(super) fn load(rank: &Rank) -> Result<Self, Failure> {
        let mut parts: [Vec<Tensor>; 3] = Default::default();
        for (part, shards) in parts.iter_mut().enumerate() {
            for unit in &rank.units {
                let shape = [unit.shard.len(), 1];
                if part >= rank.inputs.state.len() {
                    shards.push(rank.device.zeros(shape, rank.master_type()));
                    continue;
                }
                let mut shard = Vec::with_capacity(unit.shard.len());
                for param_shard in
                    unit.param_shards.iter().filter(|param_shard| !param_shard.runs.is_empty())
                {
                    let whole = rank.read_whole(param_shard.param, part)?;
                    param_shard
                        .runs
                        .iter()
                        .for_each(|run| shard.extend_from_slice(&whole[run.clone()]));
                }
                shard.resize(unit.shard.len(), 0.0);
                shards.push(rank.device.from_f32(&shard, shape).cast(rank.master_type()));
            }
        }
        let buffers = rank.buffers.iter().map(|&row| rank.read_whole(row, 0));
        Ok(Self { parts, buffers: buffers.collect::<Result<_, _>>()? })
    }

    /// Buffers count as weights.
    fn buffers_of<'a>(
        &'a self,
        rank: &'a Rank,
        part: usize,
    ) -> impl Iterator<Item = (usize, &'a Vec<f32>)> {
        rank.buffers.iter().copied().zip(&self.buffers).filter(move |_| part == 0)
    }

    pub(super) fn export(&self, rank: &Rank, part: usize, file: ExportFile) -> Result<(), Failure> {
        let axes = [Axis::Ddp, Axis::Fsdp, Axis::Cp, Axis::Tp];
        if axes.iter().all(|&axis| rank.mesh.place(axis).index == 0) {
            for (row, values) in self.buffers_of(rank, part) {
                let tensor = rank.inputs.table.params[row].name.clone();
                let runs = std::iter::once(0..values.len()).collect();
                rank.reporter.send(Report::Values { file, tensor, runs }, values)?;
            }
        }
        rank.export(&self.parts[part], file)
    }

    pub(super) fn digest_terms(
        &self,
        rank: &Rank,
        part: usize,
    ) -> Result<Vec<DigestTerm>, Failure> {
        let whole = |(param, values): (usize, &Vec<f32>)| DigestTerm {
            param,
            copy: rank.mesh.rank,
            digest: digest::of_floats(0, values),
        };
        let mut terms: Vec<DigestTerm> = self.buffers_of(rank, part).map(whole).collect();
        rank.visit(&self.parts[part], |param_shard, mut values| {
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
