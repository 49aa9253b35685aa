//! What a rank holds. Tensor parallelism slices each parameter, a unit joins slices into one flat
//! buffer, and FSDP shards that buffer. DDP is the same with a single shard. ZeRO cuts each
//! shard again among the ddp ranks.

use std::collections::BTreeMap;
use std::ops::Range;

use parity_kernels::{Positions, Tensor};
use parity_nn::Slot;
use parity_schema::arm::{Strategy, Zero};
use parity_schema::collective::Axis;
use parity_schema::settings::Pieces;
use parity_spec::{Param, Placement, Site, Table, split};

use crate::label::Label;
use crate::mesh::Mesh;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    /// The embedding, the final norm and the head.
    Root,
    /// A tied embedding that two pipeline stages both hold.
    Tied,
    Block(usize),
    /// Under ep, a block's routed experts.
    Experts(usize),
}

impl Role {
    pub(crate) fn name(self) -> String {
        match self {
            Self::Root => "root".into(),
            Self::Tied => "tied embedding".into(),
            Self::Block(layer) => format!("layer {layer}"),
            Self::Experts(layer) => format!("layer {layer} experts"),
        }
    }

    pub(crate) fn layer(self) -> Option<usize> {
        match self {
            Self::Block(layer) | Self::Experts(layer) => Some(layer),
            Self::Root | Self::Tied => None,
        }
    }
}

/// One parameter's part of a rank's shard. It may be empty.
pub(crate) struct ParamShard {
    /// Its row in the table.
    pub(crate) param: usize,
    pub(crate) slot: Slot,
    pub(crate) in_shard: Range<usize>,
    /// Where those elements lie in the whole parameter.
    pub(crate) positions: Positions,
    /// The lowest of the ranks whose shards together make this copy of the parameter.
    pub(crate) copy: usize,
    /// Whether this is the first copy among ranks that have one whole model between them.
    pub(crate) leads: bool,
}

impl ParamShard {
    /// Those of its elements that are in a `piece` of the rank's shard, counted from its own first,
    /// and where in that piece they start. `None` if there are none.
    pub(crate) fn within(&self, piece: Range<usize>) -> Option<(Range<usize>, usize)> {
        let start = self.in_shard.start.max(piece.start);
        let end = self.in_shard.end.min(piece.end);
        let first = self.in_shard.start;
        (start < end).then(|| (start - first..end - first, start - piece.start))
    }
}

pub(crate) struct Unit {
    pub(crate) role: Role,
    pub(crate) param_shards: Vec<ParamShard>,
    /// The flat buffer's size before it is padded.
    pub(crate) elements: usize,
    /// The part of the padded buffer that this rank gives to a gather.
    pub(crate) fsdp_shard: Range<usize>,
    /// The part of that which it updates. Under ZeRO, it may end in padding of its own.
    pub(crate) shard: Range<usize>,
    pub(crate) shard_axis: Axis,
    /// The parts whose gradient tp ranks find for different tokens or heads, and so must add up.
    pub(crate) partial_over_tp: Vec<(Label, Range<usize>)>,
}

impl Unit {
    /// This rank's shard of a column that has the elements of its fsdp shard.
    pub(crate) fn shard_of(&self, fsdp_shard: &Tensor) -> Tensor {
        if self.shard == self.fsdp_shard {
            return fsdp_shard.clone();
        }
        let clamp = |at: usize| (at - self.fsdp_shard.start).min(fsdp_shard.rows());
        let filled = fsdp_shard.row_range(clamp(self.shard.start)..clamp(self.shard.end));
        padded(&filled, self.shard.len())
    }
}

/// A copy of a column, with zeros up to so many rows.
pub(crate) fn padded(column: &Tensor, rows: usize) -> Tensor {
    let zeros = column.device().zeros([rows - column.rows(), 1], column.dtype());
    Tensor::join_rows(&[column.clone(), zeros])
}

/// Decides what one rank holds.
pub(crate) struct Placer<'a> {
    pub(crate) table: &'a Table,
    pub(crate) strategy: Strategy,
    pub(crate) zero: Zero,
    pub(crate) pieces: Option<Pieces>,
    pub(crate) mesh: Mesh,
}

impl Placer<'_> {
    /// The unit that holds `param` on this rank, if any does.
    pub(crate) fn role(&self, param: &Param) -> Option<Role> {
        let stage = self.mesh.place(Axis::Pp);
        let ep = self.mesh.place(Axis::Ep);
        let is_first = stage.index == 0;
        let is_last = stage.index + 1 == stage.size;
        match param.site {
            Site::Tied if stage.size > 1 => (is_first || is_last).then_some(Role::Tied),
            Site::Tied | Site::Embedding => is_first.then_some(Role::Root),
            Site::Head => is_last.then_some(Role::Root),
            Site::Block(layer) => {
                let mut stages = (stage.index..self.strategy.stages()).step_by(stage.size);
                let layers = |stage| self.strategy.stage_layers(stage, self.table.blocks.len());
                if !stages.any(|stage| layers(stage).contains(&layer)) {
                    return None;
                }
                match (param.expert, self.table.blocks[layer].routing) {
                    (Some(expert), Some(routing)) if ep.size > 1 => {
                        let owner = expert / (routing.experts / ep.size);
                        (owner == ep.index).then_some(Role::Experts(layer))
                    }
                    _ => Some(Role::Block(layer)),
                }
            }
        }
    }

    pub(crate) fn units(&self) -> Vec<Unit> {
        let params = &self.table.params;
        let mut rows_by_role: BTreeMap<Role, Vec<usize>> = BTreeMap::new();
        for (row, param) in params.iter().enumerate() {
            if param.placement == Placement::Buffer {
                continue;
            }
            if let Some(role) = self.role(param) {
                rows_by_role.entry(role).or_default().push(row);
            }
        }
        let mut units = Vec::new();
        for (index, (role, mut rows)) in rows_by_role.into_iter().enumerate() {
            // Whole parameters come first, so that they lie alike on every tp rank.
            rows.sort_by_key(|&row| match params[row].placement {
                Placement::Replicated => 0,
                Placement::Router => 1,
                Placement::PerHead => 2,
                _ => 3,
            });
            units.push(self.unit(index, role, rows));
        }
        units
    }

    /// The slice of `param` that tp rank `index` holds.
    fn slot(&self, param: &Param, role: Role, index: usize) -> Slot {
        let piece = self.pieces.map_or(1, |pieces| param.piece(pieces.tp));
        let mut slot = Slot { unit: 0, offset: 0, shape: param.matrix(), first: 0, piece };
        let is_experts = matches!(role, Role::Experts(_));
        if !is_experts && let Some(axis) = param.split_axis() {
            let slice = split(slot.shape[axis], self.mesh.layout.tp, index, piece);
            slot.first = slice.start;
            slot.shape[axis] = slice.len();
        }
        slot
    }

    fn unit(&self, index: usize, role: Role, rows: Vec<usize>) -> Unit {
        let mesh = self.mesh;
        let params = &self.table.params;
        let is_experts = matches!(role, Role::Experts(_));
        let shard_axis = if is_experts { Axis::ExpertFsdp } else { Axis::Fsdp };
        // Every tp rank pads to the first's size, the largest. Copies are then summed alike.
        let widest: usize = rows.iter().map(|&row| area(self.slot(&params[row], role, 0))).sum();
        let place = mesh.place(shard_axis);
        let length = widest.div_ceil(place.size);
        let fsdp_shard = place.index * length..(place.index + 1) * length;
        let mut shard = fsdp_shard.clone();
        let mut first_holder = mesh.first(shard_axis);
        if !self.zero.is_off() {
            let ddp = mesh.place(Axis::Ddp);
            let length = length.div_ceil(ddp.size);
            shard = shard.start + ddp.index * length..shard.start + (ddp.index + 1) * length;
            first_holder = first_holder.first(Axis::Ddp);
        }
        let filled_end = fsdp_shard.end.clamp(shard.start, shard.end);

        let mut param_shards = Vec::new();
        let mut elements = 0;
        for row in rows {
            let param = &params[row];
            let slice = self.slot(param, role, mesh.place(Axis::Tp).index);
            let slot = Slot { unit: index, offset: elements, ..slice };
            elements += area(slot);
            let clamp = |at: usize| at.clamp(shard.start, filled_end);
            let held = clamp(slot.offset)..clamp(elements);
            let is_split = param.split_axis().is_some() && !is_experts;
            let is_first = |axis| mesh.place(axis).index == 0;
            let leads_over_tp = is_split || is_first(Axis::Tp);
            let leads_in_stage = is_experts || (is_first(Axis::Cp) && leads_over_tp);
            let leads_over_pp = role != Role::Tied || is_first(Axis::Pp);
            param_shards.push(ParamShard {
                param: row,
                slot,
                positions: positions(param, slot, held.start.saturating_sub(slot.offset)),
                in_shard: held.start - shard.start..held.end - shard.start,
                copy: if is_split { first_holder.first(Axis::Tp).rank } else { first_holder.rank },
                leads: leads_in_stage && leads_over_pp,
            });
        }

        let partial_over_tp = self.partial_over_tp(&param_shards);
        Unit { role, param_shards, elements, fsdp_shard, shard, shard_axis, partial_over_tp }
    }

    fn partial_over_tp(&self, param_shards: &[ParamShard]) -> Vec<(Label, Range<usize>)> {
        let layout = self.mesh.layout;
        let mut partial = Vec::new();
        if layout.tp == 1 {
            return partial;
        }
        if self.strategy.sequence_parallel
            && let Some(span) = self.span(param_shards, Placement::Replicated)
        {
            partial.push((Label::ReplicatedGradients, span));
        }
        if layout.ep > 1
            && let Some(span) = self.span(param_shards, Placement::Router)
        {
            partial.push((Label::RouterGradients, span));
        }
        if let Some(span) = self.span(param_shards, Placement::PerHead) {
            partial.push((Label::PerHeadGradients, span));
        }
        partial
    }

    /// Where a unit's parameters of one placement lie in its flat buffer. They are neighbours.
    fn span(&self, param_shards: &[ParamShard], placement: Placement) -> Option<Range<usize>> {
        let is_placed = |shard: &&ParamShard| self.table.params[shard.param].placement == placement;
        let first = param_shards.iter().find(is_placed)?.slot;
        let last = param_shards.iter().rfind(is_placed)?.slot;
        Some(first.offset..last.offset + area(last))
    }
}

fn area(slot: Slot) -> usize {
    slot.shape[0] * slot.shape[1]
}

/// Where the elements of a slice, from its element `skip`, lie in the whole parameter.
fn positions(param: &Param, slot: Slot, skip: usize) -> Positions {
    let stride = param.matrix()[1];
    let width = slot.shape[1];
    let first = if width == stride { slot.first * stride } else { slot.first };
    Positions { first, skip, width: width.max(1), stride }
}

#[cfg(test)]
mod tests {
    use parity_schema::arm::Precision;
    use parity_spec::ModelConfig;

    use super::*;

    #[test]
    fn the_leading_shards_of_a_replica_tile_every_parameter_once() {
        for (preset, layout, zero) in [
            ("llama-tiny-tied", "fsdp3+tp2+pp2", Zero::Off),
            ("llama-tiny", "fsdp7+cp2", Zero::Off),
            ("deepseek-tiny", "fsdp3+tp2+cp2+ep4", Zero::Off),
            ("qwen2-tiny", "ddp7+fsdp3+tp2", Zero::Optimizer),
            ("qwen3-moe-tiny", "ddp3+fsdp2+tp2+ep2", Zero::Gradients),
        ] {
            let table = ModelConfig::preset(preset).unwrap().table();
            let layout = layout.parse();
            let strategy = Strategy::new(layout.unwrap(), Precision::Fp32);
            let mut holders: Vec<_> =
                table.params.iter().map(|it| vec![0; it.elements()]).collect();
            for rank in 0..strategy.layout.ranks() {
                let mesh = Mesh { layout: strategy.layout, rank };
                let units = Placer { table: &table, strategy, zero, pieces: None, mesh }.units();
                for shard in units.iter().flat_map(|unit| &unit.param_shards).filter(|it| it.leads)
                {
                    for at in shard.positions.runs(0..shard.in_shard.len()).flatten() {
                        holders[shard.param][at] += 1;
                    }
                }
            }
            for (param, holders) in table.params.iter().zip(holders) {
                let due = u8::from(param.placement != Placement::Buffer);
                assert!(holders.iter().all(|&count| count == due), "{}", param.name);
            }
        }
    }
}
