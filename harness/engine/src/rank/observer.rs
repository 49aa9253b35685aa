//! Watches one step's passes: the choices of experts, a probe's activations and, when asked, every
//! op's bits.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;

use parity_nn::{Failure, Observer, Tap};
use parity_schema::collective::Axis;
use parity_spec::digest;

use super::Rank;
use super::aux_loss::{AuxLoss, Loads};
use super::batches::Batches;
use super::state::State;
use crate::report::{ExportFile, OpDigestTerm, OpOrder, Report};
use crate::samples::Excerpt;

#[derive(Default)]
pub(super) struct Seen {
    /// By layer, how many of this rank's tokens chose each expert.
    pub(super) expert_tokens: BTreeMap<usize, Vec<i64>>,
    pub(super) aux_loss: Option<f64>,
    pub(super) routing: u64,
    pub(super) ops: Vec<OpDigestTerm>,
    /// Filled at a probe only.
    excerpts: Vec<RoutingExcerpt>,
}

/// Some tokens' values in one of the routing's tensors.
struct RoutingExcerpt {
    tensor: String,
    /// Where `values` lie in the whole tensor.
    runs: Vec<Range<usize>>,
    values: Vec<f32>,
}

impl RoutingExcerpt {
    /// Each of `tokens` has `width` values.
    fn new(tensor: String, tokens: &[usize], width: usize, values: Vec<f32>) -> Self {
        let neighbours = tokens.chunk_by(|a, b| a + 1 == *b);
        let runs = neighbours.map(|run| run[0] * width..(run[0] + run.len()) * width).collect();
        Self { tensor, runs, values }
    }
}

pub(super) struct StepObserver<'a> {
    rank: &'a Rank<'a>,
    state: &'a State,
    batches: &'a Batches,
    step: usize,
    is_probe: bool,
    /// By layer, the experts of each token of the global batch.
    pinned: BTreeMap<usize, Vec<f32>>,
    pub(super) microbatch: Cell<usize>,
    /// A forward that is recomputed, or that only counts the experts' loads, is seen at another time.
    pub(super) is_second_forward: Cell<bool>,
    /// Present while they are being counted for the auxiliary loss.
    loads: RefCell<Option<Loads>>,
    aux_loss: OnceCell<AuxLoss>,
    seen: RefCell<Seen>,
}

impl<'a> StepObserver<'a> {
    pub(super) fn new(
        rank: &'a Rank,
        state: &'a State,
        batches: &'a Batches,
        step: usize,
        is_probe: bool,
    ) -> Result<Self, Failure> {
        let mut pinned = BTreeMap::new();
        let routing = &rank.inputs.pinned_routing;
        if step == *rank.job.steps.start() {
            for layer in 0..rank.inputs.config.layers {
                let name = format!("{layer}.choices");
                if routing.shape(&name).is_some() {
                    pinned.insert(layer, routing.read(&name)?.values);
                }
            }
        }
        Ok(Self {
            rank,
            state,
            batches,
            step,
            is_probe,
            pinned,
            microbatch: Cell::new(0),
            is_second_forward: Cell::new(false),
            loads: RefCell::new(Loads::new(rank)),
            aux_loss: OnceCell::new(),
            seen: RefCell::default(),
        })
    }

    pub(super) fn is_counting_loads(&self) -> bool {
        self.loads.borrow().is_some()
    }

    /// Once every token has been routed, and before any backward. It does nothing a second time.
    pub(super) fn settle_aux_loss(&self) -> Result<(), Failure> {
        if let Some(loads) = self.loads.take() {
            let aux_loss = loads.into_loss(self.rank, self.batches.loss_scale)?;
            self.aux_loss.get_or_init(|| aux_loss);
        }
        Ok(())
    }

    /// Without ep, every tp rank routes the same tokens.
    fn routes_copies(&self) -> bool {
        self.rank.mesh.layout.ep == 1 && self.rank.mesh.place(Axis::Tp).index > 0
    }

    pub(super) fn finish(self) -> Result<Seen, Failure> {
        let mut seen = self.seen.into_inner();
        seen.aux_loss = self.aux_loss.get().map(|aux_loss| aux_loss.value);
        let file = ExportFile::Routing { step: self.step };
        for RoutingExcerpt { tensor, runs, values } in seen.excerpts.drain(..) {
            self.rank.reporter.send(Report::Values { file, tensor, runs }, &values)?;
        }
        Ok(seen)
    }

    fn global(&self, token: usize) -> usize {
        self.batches.global_token(self.rank, self.microbatch.get(), token)
    }

    fn note_routing(&self, layer: usize, tokens: &[usize], scores: Vec<f32>, choices: &[usize]) {
        let Some(routing) = self.rank.inputs.table.blocks[layer].routing else { return };
        let seen = &mut *self.seen.borrow_mut();
        let counts = seen.expert_tokens.entry(layer).or_insert_with(|| vec![0; routing.experts]);
        for (&token, experts) in tokens.iter().zip(choices.chunks(routing.per_token)) {
            for &expert in experts {
                counts[expert] += 1;
                let term = digest::element(token, (layer * routing.experts + expert) as u32);
                seen.routing = seen.routing.wrapping_add(term);
            }
        }
        if self.is_probe {
            let name = format!("{layer}.scores");
            seen.excerpts.push(RoutingExcerpt::new(name, tokens, routing.experts, scores));
            let name = format!("{layer}.choices");
            let choices = choices.iter().map(|&expert| expert as f32).collect();
            seen.excerpts.push(RoutingExcerpt::new(name, tokens, routing.per_token, choices));
        }
    }
}

impl Observer for StepObserver<'_> {
    fn buffer(&self, name: &str) -> Vec<f32> {
        let params = &self.rank.inputs.table.params;
        let index = self.rank.buffers.iter().position(|&row| params[row].name == name);
        let index = index.expect("a rank holds the buffers of its layers");
        self.rank.seams.routing_bias(self.state.buffers[index].clone())
    }

    fn routed(&self, layer: usize, tokens: Range<usize>, scores: Vec<f32>, choices: &mut [usize]) {
        let tokens: Vec<usize> = tokens.map(|token| self.global(token)).collect();
        if !self.routes_copies() && !self.is_second_forward.get() {
            self.note_routing(layer, &tokens, scores, choices);
        }
        if !tokens.is_empty()
            && let Some(pinned) = self.pinned.get(&layer)
        {
            let per_token = choices.len() / tokens.len();
            let experts = tokens.iter().flat_map(|token| &pinned[token * per_token..][..per_token]);
            for (choice, &expert) in choices.iter_mut().zip(experts) {
                *choice = expert as usize;
            }
        }
    }

    fn loaded(&self, shares: &[f64], choices: &[usize]) {
        if let Some(loads) = self.loads.borrow_mut().as_mut().filter(|_| !self.routes_copies()) {
            loads.add(shares, choices);
        }
    }

    fn share_grads(&self) -> Option<&[f64]> {
        Some(&self.aux_loss.get()?.share_grads)
    }

    fn document_starts(&self) -> Option<&[usize]> {
        self.batches.document_starts.get(self.microbatch.get()).map(Vec::as_slice)
    }

    fn attention_starts(&self) -> Option<&[usize]> {
        self.document_starts().filter(|_| self.rank.seams.masks_documents())
    }

    fn wants_taps(&self) -> bool {
        self.rank.job.tapped_step == Some(self.step) || self.is_probe
    }

    fn tap(&self, tap: Tap) -> Result<(), Failure> {
        if self.is_second_forward.get() {
            return Ok(());
        }
        if self.is_probe {
            let token = |place| self.batches.token(self.global(place));
            let (excerpt, values) = Excerpt::of(&tap, token)?;
            self.rank.reporter.send(Report::Sample { step: self.step, excerpt }, &values)?;
        }
        if self.rank.job.tapped_step != Some(self.step) {
            return Ok(());
        }
        let values = tap.tensor.to_f32()?;
        let mut sum = 0u64;
        for (token, row) in (tap.first_token..).zip(values.chunks(tap.tensor.cols().max(1))) {
            let start = (self.global(token) << 32) + tap.first_column;
            sum = sum.wrapping_add(digest::of_floats(start, row));
        }
        let what = if tap.gradient { "gradient" } else { "output" };
        self.seen.borrow_mut().ops.push(OpDigestTerm {
            order: OpOrder::of(&tap),
            name: format!("the {what} of {}", tap.op),
            digest: sum,
        });
        Ok(())
    }
}
