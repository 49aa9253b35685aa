//! The one executor: runs a rank's forwards and backwards in its schedule's order, gathering each
//! unit's weights just before they are needed.

use std::collections::BTreeMap;

use parity_kernels::Tensor;
use parity_nn::{Collective, Failure, Pass, Tape, TokenLosses};
use parity_schema::collective::{Axis, Kind, Payload, Phase};
use parity_schema::record::Audit;

use super::Rank;
use super::batches::Batches;
use super::observer::StepObserver;
use super::reduce::Gradients;
use super::state::State;
use crate::call::Call;
use crate::label::Label;
use crate::schedule::Action;
use crate::units::Role;

/// What a forward leaves for its backward.
enum Kept {
    Tape(Tape),
    /// A block's input, from which its tape is recomputed.
    Input(Tensor),
}

pub(super) struct Passes<'a> {
    rank: &'a Rank<'a>,
    state: &'a State,
    batches: &'a Batches,
    observer: &'a StepObserver<'a>,
    audit: Option<&'a mut Audit>,
    /// Each unit's flat weights, while they are gathered.
    weights: Vec<Option<Tensor>>,
    gradients: Gradients,
    /// By stage and microbatch, in forward order.
    kept: BTreeMap<(usize, usize), Vec<(Role, Kept)>>,
    /// What other stages have sent, by the action that takes it.
    inbox: BTreeMap<Action, Tensor>,
    losses: Vec<TokenLosses>,
}

/// A [`Pass`] that borrows the weights alone, so that gradients can be written meanwhile.
macro_rules! pass {
    ($self:ident) => {
        Pass {
            peers: $self.rank,
            observer: $self.observer,
            slots: &$self.rank.slots,
            weights: &$self.weights,
            batch: &$self.batches.microbatches[$self.observer.microbatch.get()],
            numerics: $self.rank.numerics,
            sequence_parallel: $self.rank.job.strategy.sequence_parallel,
            loss_parallel: $self.rank.job.strategy.loss_parallel,
        }
    };
}

impl<'a> Passes<'a> {
    /// Returns this rank's shard of each unit's reduced gradient, and its tokens' losses.
    pub(super) fn run(
        rank: &'a Rank,
        state: &'a State,
        batches: &'a Batches,
        observer: &'a StepObserver,
        audit: Option<&'a mut Audit>,
    ) -> Result<(Vec<Tensor>, Vec<TokenLosses>), Failure> {
        let mut passes = Self {
            rank,
            state,
            batches,
            observer,
            audit,
            weights: vec![None; rank.units.len()],
            gradients: Gradients::new(rank),
            kept: BTreeMap::new(),
            inbox: BTreeMap::new(),
            losses: Vec::new(),
        };
        if observer.is_counting_loads() && rank.job.strategy.microbatches > 1 {
            passes.count_loads()?;
        }
        for tick in &rank.ticks {
            if tick.iter().flatten().any(|action| action.phase == Phase::Backward) {
                observer.settle_aux_loss()?;
            }
            let output = match tick[rank.mesh.place(Axis::Pp).index] {
                Some(action) if action.phase == Phase::Forward => passes.forward(action)?,
                Some(action) => passes.backward(action)?,
                None => None,
            };
            passes.hand_over(tick, output)?;
        }
        Ok((passes.gradients.finish(rank)?, passes.losses))
    }

    /// The auxiliary loss's gradient needs the whole batch's loads. With microbatches, a backward may
    /// come before the last forward, so each first goes through the blocks to be counted.
    fn count_loads(&mut self) -> Result<(), Failure> {
        let rank = self.rank;
        self.observer.is_second_forward.set(true);
        for tick in &rank.ticks {
            let forward = |action: &Option<Action>| action.filter(|it| it.phase == Phase::Forward);
            let tick = Vec::from_iter(tick.iter().map(forward));
            let mut output = None;
            if let Some(action) = tick[rank.mesh.place(Axis::Pp).index] {
                let x = self.forward_blocks(action, |_, _| {})?;
                output = action.receiver(rank.job.strategy.stages()).map(|_| x);
            }
            self.hand_over(&tick, output)?;
        }
        self.observer.is_second_forward.set(false);
        self.observer.settle_aux_loss()
    }

    /// Through a stage, but for the head. `keep` is given what each part leaves for its backward.
    fn forward_blocks(
        &mut self,
        action: Action,
        mut keep: impl FnMut(Role, Kept),
    ) -> Result<Tensor, Failure> {
        let rank = self.rank;
        let strategy = self.rank.job.strategy;
        self.observer.microbatch.set(action.microbatch);
        let mut x = match self.inbox.remove(&action) {
            Some(x) => x,
            None => {
                self.gather(Phase::Forward, Role::Root)?;
                let (x, tape) = rank.model.embed(pass!(self))?;
                keep(Role::Root, Kept::Tape(tape));
                x
            }
        };
        for layer in strategy.stage_layers(action.stage, rank.inputs.config.layers) {
            let role = Role::Block(layer);
            self.gather(Phase::Forward, role)?;
            let (y, tape) = rank.model.block(pass!(self), layer, x.clone())?;
            keep(role, if strategy.recompute { Kept::Input(x) } else { Kept::Tape(tape) });
            if rank.seams.frees_after_forward() {
                self.reshard(role);
            }
            x = y;
        }
        Ok(x)
    }

    fn forward(&mut self, action: Action) -> Result<Option<Tensor>, Failure> {
        let rank = self.rank;
        let mut kept = Vec::new();
        let x = self.forward_blocks(action, |role, part| kept.push((role, part)))?;
        let is_last_stage = action.stage + 1 == rank.job.strategy.stages();
        let output = if is_last_stage {
            self.gather(Phase::Forward, Role::Root)?;
            let (losses, tape) = rank.model.head(pass!(self), x)?;
            self.losses.push(losses);
            kept.push((Role::Root, Kept::Tape(tape)));
            None
        } else {
            Some(x)
        };
        self.kept.insert((action.stage, action.microbatch), kept);
        Ok(output)
    }

    fn backward(&mut self, action: Action) -> Result<Option<Tensor>, Failure> {
        let rank = self.rank;
        let microbatch = action.microbatch;
        self.observer.microbatch.set(microbatch);
        let parts = self.kept.remove(&(action.stage, microbatch)).unwrap_or_default();
        let has_root = parts.iter().any(|(role, _)| *role == Role::Root);
        let mut grad = self.inbox.remove(&action);
        for (role, kept) in parts.into_iter().rev() {
            self.gather(Phase::Backward, role)?;
            let tape = match kept {
                Kept::Tape(tape) => tape,
                Kept::Input(x) => {
                    let layer = role.layer().unwrap_or_default();
                    self.observer.is_second_forward.set(true);
                    let (_, tape) = rank.model.block(pass!(self), layer, x)?;
                    self.observer.is_second_forward.set(false);
                    tape
                }
            };
            for unit in rank.units_of(role) {
                self.gradients.open(rank, unit);
            }
            // The head's backward starts from the loss.
            let incoming = grad.unwrap_or_else(|| rank.device.zeros([0, 0], rank.master_type()));
            grad = tape.backward(pass!(self), &mut self.gradients.fresh, incoming)?;
            if role != Role::Root {
                self.reshard(role);
                let audit = if self.audit.is_some() && self.batches.differ() {
                    self.audit.as_deref_mut()
                } else {
                    None
                };
                self.gradients.close(rank, role, microbatch, audit)?;
            }
        }
        if has_root {
            self.gradients.close(rank, Role::Root, microbatch, None)?;
        }
        Ok(grad)
    }

    /// All-gathers whichever units of a part are not gathered, and enters that part's scope.
    fn gather(&mut self, phase: Phase, role: Role) -> Result<(), Failure> {
        let rank = self.rank;
        for index in rank.units_of(role) {
            if self.weights[index].is_some() {
                continue;
            }
            let unit = &rank.units[index];
            let master = &self.state.shards.weight[index];
            rank.endpoint.enter(phase, Some(unit.role));
            let call =
                Call::new(unit.shard_axis, Collective::AllGather, Payload::Weights, Label::Weights);
            let own = self.state.cast_weights.get(index).unwrap_or(master);
            let shard = rank.seams.cast_weights(unit, own, rank.numerics.activations);
            let gathered = rank.call(&Call { elements: Some(unit.elements), ..call }, shard)?;
            if let Some(audit) = &mut self.audit {
                rank.audit_weights(unit, master, &gathered, audit)?;
            }
            self.weights[index] = Some(gathered);
        }
        rank.endpoint.enter(phase, Some(role));
        Ok(())
    }

    /// Frees a block's gathered weights. The root's stay for the whole step.
    fn reshard(&mut self, role: Role) {
        for index in self.rank.units_of(role) {
            let is_sharded = self.rank.mesh.place(self.rank.units[index].shard_axis).size > 1;
            if is_sharded && self.rank.job.strategy.reshard_after_forward {
                self.weights[index] = None;
            }
        }
    }

    /// Between two ticks, every stage sends its output and receives its inputs in one exchange.
    fn hand_over(
        &mut self,
        tick: &[Option<Action>],
        output: Option<Tensor>,
    ) -> Result<(), Failure> {
        let rank = self.rank;
        let place = self.rank.mesh.place(Axis::Pp);
        let receiver = |from: usize| tick[from]?.receiver(rank.job.strategy.stages());
        if (0..place.size).all(|from| receiver(from).is_none()) {
            return Ok(());
        }
        let shape = [pass!(self).residual_tokens().len(), rank.inputs.config.hidden];
        let message =
            |from: usize, to: usize| receiver(from).filter(|it| it.stage % place.size == to);
        let sent: Vec<_> = (0..place.size).map(|to| message(place.index, to)).collect();
        let received: Vec<_> = (0..place.size).map(|from| message(from, place.index)).collect();
        let rows = |messages: &[Option<Action>]| {
            messages.iter().map(|message| message.map_or(0, |_| shape[0])).collect()
        };
        let sends = sent.iter().flatten().map(|action| (action.phase, Kind::Send));
        let receives = received.iter().flatten().map(|action| (action.phase, Kind::Recv));
        let collective = Collective::AllToAll { sent: rows(&sent), received: rows(&received) };
        let call = Call {
            elements: Some(shape[0] * shape[1]),
            messages: Some(sends.chain(receives).collect()),
            ..Call::new(Axis::Pp, collective, Payload::Activations, Label::StageOutputs)
        };
        rank.endpoint.enter(Phase::Forward, None);
        let nothing = || rank.device.zeros([0, shape[1]], rank.numerics.activations);
        let arrived = rank.call(&call, output.unwrap_or_else(nothing))?;
        for (index, action) in received.into_iter().flatten().enumerate() {
            self.inbox.insert(action, arrived.row_range(index * shape[0]..(index + 1) * shape[0]));
        }
        Ok(())
    }
}

impl Rank<'_> {
    /// The units that the root, or one block, computes with.
    pub(super) fn units_of(&self, part: Role) -> impl Iterator<Item = usize> {
        (0..self.units.len()).filter(move |&unit| self.units[unit].role.layer() == part.layer())
    }
}
