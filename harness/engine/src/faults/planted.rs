//! How each fault makes a rank misbehave.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use parity_kernels::{AdamW, DType, Reduce, Tensor};
use parity_nn::{ActivationLabel, Collective, Failure};
use parity_schema::arm::Precision;
use parity_schema::collective::{Axis, Kind, Payload, Phase};
use parity_schema::optimizer::StateSlot;
use parity_spec::{Param, Placement, Site, digest};

use super::Fault::{self, *};
use crate::call::{Call, Scope};
use crate::job::{ArmJob, SegmentFiles};
use crate::label::Label;
use crate::mesh::Mesh;
use crate::seams::{Alteration, Honest, Seams};
use crate::transport::{Endpoint, any_order};
use crate::units::{ParamShard, Role, Unit};

struct Planted<'a> {
    fault: Fault,
    job: &'a ArmJob,
    inputs: &'a SegmentFiles,
    mesh: Mesh,
    /// The block that a fault of one block acts on.
    layer: usize,
    /// Whether a fault that fires once a step has done so.
    has_fired: Cell<bool>,
    /// What the fault holds back, by unit.
    held: RefCell<BTreeMap<Role, Vec<Tensor>>>,
}

impl Fault {
    pub(crate) fn plant<'a>(
        self,
        job: &'a ArmJob,
        inputs: &'a SegmentFiles,
        mesh: Mesh,
    ) -> Box<dyn Seams + 'a> {
        if self.is_inert(&job.strategy) {
            return Box::new(Honest);
        }
        let layer = inputs.config.layers / 2;
        let has_fired = Cell::default();
        let held = RefCell::default();
        Box::new(Planted { fault: self, job, inputs, mesh, layer, has_fired, held })
    }
}

/// A gradient as a float, even where it was summed on a grid.
fn float(x: &Tensor) -> Tensor {
    x.cast(x.dtype().compute())
}

fn is_float(x: &Tensor) -> bool {
    x.dtype() != DType::I64
}

impl Planted<'_> {
    fn param(&self, shard: &ParamShard) -> &Param {
        &self.inputs.table.params[shard.param]
    }

    /// What a rank is left with when it leaves a collective out.
    fn alone(&self, call: &Call, x: Tensor) -> Tensor {
        let place = self.mesh.place(call.axis);
        match &call.collective {
            Collective::ReduceScatter => {
                let rows = x.rows() / place.size;
                x.row_range(place.index * rows..(place.index + 1) * rows)
            }
            Collective::AllToAll { received, .. } => {
                x.device().zeros([received.iter().sum(), x.cols()], x.dtype())
            }
            _ => x,
        }
    }

    fn leaves_out(&self, call: &Call, Scope { phase, unit }: Scope) -> bool {
        let moves = |activation: ActivationLabel| call.label == Label::Activation(activation);
        let in_block = unit == Some(Role::Block(self.layer));
        let sums_gradients = call.payload == Payload::Gradients;
        let sums_backward = phase == Phase::Backward && call.kind() != Kind::AllGather;
        match self.fault {
            SkipGradSync => sums_gradients && call.axis == Axis::Ddp && in_block,
            PartialInputGrad => {
                let feeds_attention =
                    moves(ActivationLabel::Attention) || moves(ActivationLabel::Query);
                sums_backward && in_block && feeds_attention
            }
            RopeKeyUnsummed => sums_backward && moves(ActivationLabel::RotaryKey),
            MissingAllToAll => sums_backward && moves(ActivationLabel::Dispatch),
            ExpertGradUnscattered => sums_gradients && call.axis == Axis::ExpertFsdp,
            RouterGradUnsummed => call.label == Label::RouterGradients,
            SpNormUnsummed => call.label == Label::ReplicatedGradients && unit == Some(Role::Root),
            HeadNormUnsummed => call.label == Label::PerHeadGradients,
            CpNoGradSync => sums_gradients && call.axis == Axis::Cp,
            PpTiedUnsynced => sums_gradients && call.axis == Axis::Pp,
            _ => false,
        }
    }

    /// Reduce-scatters a gradient that is still all zeros, and then gathers.
    fn scatter_first(
        &self,
        endpoint: &Endpoint,
        call: &Call,
        x: Tensor,
    ) -> Result<Tensor, Failure> {
        let role = endpoint.scope().unit.unwrap_or(Role::Root);
        let mut held = self.held.borrow_mut();
        if call.kind() == Kind::ReduceScatter {
            let early = held.remove(&role).and_then(|mut shards| shards.pop());
            return match early {
                Some(shard) => Ok(shard),
                None => endpoint.issue_and_wait(call, x),
            };
        }
        if held.get(&role).is_none() {
            let dtype = match self.job.training.pieces {
                Some(_) => DType::I64,
                None => x.dtype().compute(),
            };
            let zeros = x.device().zeros([x.rows() * self.mesh.place(call.axis).size, 1], dtype);
            let collective = Collective::ReduceScatter;
            let payload = Payload::Gradients;
            let scatter = Call { collective, payload, ..call.clone() };
            held.insert(role, vec![endpoint.issue_and_wait(&scatter, zeros)?]);
        }
        endpoint.issue_and_wait(call, x)
    }
}

impl Seams for Planted<'_> {
    fn begin_step(&self, _: usize) {
        self.has_fired.set(false);
    }

    fn load<'a>(&'a self, param: &'a Param, slot: StateSlot) -> Option<Alteration<'a>> {
        let config = &self.inputs.config;
        let in_block = param.site == Site::Block(self.layer);
        match (self.fault, slot) {
            (OwnInit, StateSlot::Weight) => Some(Box::new(|values| {
                values.copy_from_slice(&param.draw(config, digest::of_text("own")).values)
            })),
            (FusedSplit, StateSlot::Weight)
                if in_block && matches!(param.placement, Placement::Colwise { heads: Some(_) }) =>
            {
                Some(Box::new(|values| values.rotate_left(param.matrix()[1])))
            }
            (ResumeDropsState, StateSlot::ExpAvgSq) if in_block => {
                Some(Box::new(|values| values.fill(0.0)))
            }
            _ => None,
        }
    }

    fn collective(&self, endpoint: &Endpoint, call: &Call, x: Tensor) -> Result<Tensor, Failure> {
        let phase = endpoint.scope().phase;
        let is_backward = match &call.messages {
            Some(messages) => messages.iter().any(|(phase, _)| *phase == Phase::Backward),
            None => phase == Phase::Backward,
        };
        let first_in_backward = || is_backward && is_float(&x) && !self.has_fired.replace(true);
        let is_sum = matches!(call.kind(), Kind::AllReduce | Kind::ReduceScatter);
        match self.fault {
            _ if self.leaves_out(call, endpoint.scope()) => Ok(self.alone(call, x)),
            UncastCollective
                if call.payload == Payload::Gradients
                    && matches!(call.axis, Axis::Ddp | Axis::Fsdp | Axis::ExpertFsdp) =>
            {
                let is_fp16 = self.job.strategy.precision == Precision::Fp16;
                let uncast = x.cast(if is_fp16 { DType::F16 } else { DType::Bf16 });
                Ok(float(&endpoint.issue_and_wait(call, uncast)?))
            }
            UnwaitedCollective if first_in_backward() => Ok(endpoint.issue(call, x)?.result()),
            ReadBeforeWait if first_in_backward() => {
                let mut work = endpoint.issue(call, x)?;
                let copy = work.result();
                work.wait();
                Ok(copy)
            }
            LocalClipNorm
                if phase == Phase::Clip
                    && call.collective == Collective::AllReduce(Reduce::Sum)
                    && matches!(call.axis, Axis::Fsdp | Axis::Tp) =>
            {
                endpoint.issue_and_wait(call, x.clone())?;
                Ok(x)
            }
            UnorderedSum if is_sum && is_float(&x) && self.mesh.place(call.axis).size > 2 => {
                endpoint.issue_and_wait(&Call { is_ordered: false, ..call.clone() }, x)
            }
            ExtraAllToAll if call.label == Label::Activation(ActivationLabel::Dispatch) => {
                endpoint.issue_and_wait(call, x.clone())?;
                endpoint.issue_and_wait(call, x)
            }
            ExpertScatterFirst if is_backward && call.axis == Axis::ExpertFsdp => {
                self.scatter_first(endpoint, call, x)
            }
            _ => endpoint.issue_and_wait(call, x),
        }
    }

    fn cast_weights(&self, unit: &Unit, master: &Tensor, dtype: DType) -> Tensor {
        let current = master.cast(dtype);
        if self.fault != StaleGather || unit.role != Role::Block(self.layer) {
            return current;
        }
        let mut held = self.held.borrow_mut();
        let versions = held.entry(unit.role).or_insert_with(|| vec![current.clone(); 2]);
        let [before, latest] = versions.as_mut_slice() else { return current };
        if !self.has_fired.replace(true) {
            *before = std::mem::replace(latest, current);
        }
        before.clone()
    }

    fn frees_after_forward(&self) -> bool {
        self.fault != NoBackwardGather
    }

    fn routing_bias(&self, bias: Vec<f32>) -> Vec<f32> {
        if self.fault == WrongRouting { vec![0.0; bias.len()] } else { bias }
    }

    fn loss_factor(&self, own: usize, all: usize) -> f64 {
        match self.fault {
            MeanOfMeans => all as f64 / (own.max(1) * self.mesh.data_place().size) as f64,
            CpLossScale => self.mesh.layout.cp as f64,
            _ => 1.0,
        }
    }

    fn microbatch_factor(&self, own: usize, of_rank: usize) -> f64 {
        let count = self.job.strategy.microbatches;
        match self.fault {
            MicrobatchMeanOfMeans => of_rank as f64 / (own.max(1) * count) as f64,
            _ => 1.0,
        }
    }

    fn aux_loss_coef(&self, coef: f64) -> f64 {
        if self.fault == AuxLossTimesRanks {
            coef * self.mesh.data_place().size as f64
        } else {
            coef
        }
    }

    fn masks_documents(&self) -> bool {
        self.fault != AttentionCrossesDocuments
    }

    fn accumulate(&self, unit: &Unit, microbatch: usize, sum: Tensor, fresh: Tensor) -> Tensor {
        let count = self.job.strategy.microbatches;
        let is_last = microbatch + 1 == count;
        let mut held = self.held.borrow_mut();
        match self.fault {
            ClearedAccumulation | Zero2LastMicrobatch => fresh,
            Bf16Accumulation => {
                let sum = sum.cast(DType::Bf16);
                let fresh = fresh.cast(DType::Bf16);
                sum.plus(&fresh).cast(DType::F32)
            }
            PpRescale => float(&sum).scaled(1.0 / count as f64).plus(&float(&fresh)),
            LastMicrobatchUnsynced if is_last => {
                held.insert(unit.role, vec![fresh]);
                sum
            }
            UnorderedSum => {
                held.entry(unit.role).or_insert_with(|| vec![sum.clone()]).push(fresh);
                if is_last {
                    any_order::add(&held.remove(&unit.role).unwrap_or_default())
                } else {
                    sum
                }
            }
            _ => sum.plus(&fresh),
        }
    }

    fn reduced(&self, unit: &Unit, mut gradient: Tensor) -> Result<Tensor, Failure> {
        let layout = self.mesh.layout;
        for shard in unit.param_shards.iter().filter(|shard| !shard.in_shard.is_empty()) {
            let param = self.param(shard);
            let own = gradient.row_range(shard.in_shard.clone());
            let changed = match self.fault {
                GradScale => own.scaled(layout.data_parallel() as f64),
                ExpertGradScale if param.expert.is_some() => own.scaled(layout.ep as f64),
                TiedGradTwice if param.site == Site::Tied => own.scaled(2.0),
                OneUlpGradient
                    if shard.positions.of(0) == 0 && param.name == "model.norm.weight" =>
                {
                    let first = own.row_range(0..1).to_f32()?[0];
                    own.device().from_f32(&[first.next_up()], [1, 1])
                }
                _ => continue,
            };
            drop(own);
            changed.copy_to(gradient.window_mut(shard.in_shard.start, changed.shape()));
        }
        if self.fault == LastMicrobatchUnsynced {
            for late in self.held.borrow_mut().remove(&unit.role).unwrap_or_default() {
                let late = float(&late.row_range(unit.fsdp_shard.clone()));
                gradient = gradient.plus(&unit.shard_of(&late));
            }
        }
        Ok(gradient)
    }

    fn counts_in_norm(&self, shard: &ParamShard) -> bool {
        let param = self.param(shard);
        let index = |axis| self.mesh.place(axis).index;
        match self.fault {
            ReplicatedNormTwice if param.split_axis().is_none() => index(Axis::Cp) == 0,
            ExpertsLeftOutOfNorm if param.expert.is_some() => index(Axis::Ep) == 0,
            _ => shard.leads,
        }
    }

    fn unscaling(&self, loss_scale: f64) -> f64 {
        if self.fault == GradsLeftScaled { 1.0 } else { loss_scale.recip() }
    }

    fn skips_overflow(&self) -> bool {
        self.fault != OverflowNotSkipped || self.mesh.rank + 1 < self.mesh.layout.ranks()
    }

    fn optimizer(&self, settings: AdamW) -> AdamW {
        let is_last_shard = self.mesh.place(Axis::Fsdp).index + 1 == self.mesh.layout.fsdp;
        match self.fault {
            NoWeightDecay if is_last_shard => AdamW { weight_decay: 0.0, ..settings },
            _ => settings,
        }
    }
}
