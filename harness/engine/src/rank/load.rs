//! A rank's shards on their way in. It reads only its own elements, on every core.

use parity_kernels::Tensor;
use parity_nn::Failure;
use parity_schema::optimizer::StateSlot;
use parity_spec::{Param, TensorReader, TensorSet, perturb, perturbation_key};

use super::Rank;
use crate::units::Unit;

/// Where a parameter's values come from.
enum Source<'a> {
    Stored(TensorReader<'a>),
    /// The whole tensor, as a fault has left it.
    Altered(Vec<f32>),
}

impl Source<'_> {
    fn read_into(&self, start: usize, to: &mut [f32]) -> Result<(), Failure> {
        match self {
            Self::Stored(reader) => reader.read_into(start, to)?,
            Self::Altered(values) => to.copy_from_slice(&values[start..][..to.len()]),
        }
        Ok(())
    }
}

impl Rank<'_> {
    fn source<'a>(
        &self,
        tensors: &'a TensorSet,
        param: &Param,
        slot: StateSlot,
    ) -> Result<Source<'a>, Failure> {
        let reader = tensors.reader(&param.name)?;
        if reader.elements() != param.elements() {
            return Err(Failure(format!("`{}` does not have shape {:?}", param.name, param.shape)));
        }
        let Some(alter) = self.seams.load(param, slot) else { return Ok(Source::Stored(reader)) };
        let mut values = tensors.read(&param.name)?.values;
        alter(&mut values);
        Ok(Source::Altered(values))
    }

    pub(super) fn load_buffer(&self, row: usize) -> Result<Vec<f32>, Failure> {
        let param = &self.inputs.table.params[row];
        let mut values = vec![0.0; param.elements()];
        let source = self.source(self.inputs.state.weights(), param, StateSlot::Weight)?;
        source.read_into(0, &mut values)?;
        if let Some(by) = self.job.perturbation {
            perturb(&param.name, &mut values, by.seed, by.relative);
        }
        Ok(values)
    }

    /// What this rank's shard of a unit starts with in one slot.
    pub(super) fn load_shard(&self, unit: &Unit, slot: StateSlot) -> Result<Tensor, Failure> {
        let Some(tensors) = self.inputs.state.slot(slot) else {
            return Ok(self.device.zeros([unit.shard.len(), 1], self.master_type()));
        };
        let params = &self.inputs.table.params;
        let held = Vec::from_iter(unit.param_shards.iter().filter(|it| !it.in_shard.is_empty()));
        let sources = held.iter().map(|shard| self.source(tensors, &params[shard.param], slot));
        let sources: Vec<Source> = sources.collect::<Result<_, _>>()?;
        let padding = held.last().map_or(0, |shard| shard.in_shard.end);

        let mut loaded = self.device.from_pieces(unit.shard.len(), |start, piece| {
            let length = piece.len();
            for (shard, source) in held.iter().zip(&sources) {
                let Some((elements, mut at)) = shard.within(start..start + length) else {
                    continue;
                };
                for run in shard.positions.runs(elements) {
                    source.read_into(run.start, &mut piece[at..at + run.len()])?;
                    at += run.len();
                }
            }
            piece[padding.saturating_sub(start).min(length)..].fill(0.0);
            Ok::<_, Failure>(())
        })?;
        if let Some(by) = self.job.perturbation {
            for shard in held {
                let key = perturbation_key(&params[shard.param].name, by.seed);
                loaded.perturb(shard.in_shard.clone(), shard.positions, key, by.relative);
            }
        }
        Ok(loaded.cast(self.master_type()))
    }
}
