//! Makes one record of all the ranks' reports, a step at a time.

use std::collections::BTreeMap;

use parity_nn::Failure;
use parity_schema::arm::Declared;
use parity_schema::optimizer::{AdamWState, Optimizer, StateSlot};
use parity_schema::recipe::ScaledStep;
use parity_schema::record::{ArmRecord, Audit, Record, ReplicaMismatch, Setup, UpdateResidual};
use parity_schema::record_folder::SAMPLES;
use parity_spec::Table;
use parity_spec::digest::{self, hex};

use crate::job::ArmJob;
use crate::losses::Losses;
use crate::report::{DigestTerm, Report, StepReport};
use crate::samples::Samples;
use crate::saved_state;
use crate::scaler::Scaler;

/// Each copy's digest, by parameter and then by the copy's lowest rank.
#[derive(Default, PartialEq)]
struct Copies(BTreeMap<usize, BTreeMap<usize, u64>>);

impl Copies {
    fn add(&mut self, terms: &[DigestTerm]) {
        for term in terms {
            let sum = self.0.entry(term.param).or_default().entry(term.copy).or_default();
            *sum = sum.wrapping_add(term.digest);
        }
    }

    fn first_copies(&self) -> impl Iterator<Item = (usize, u64)> {
        self.0.iter().filter_map(|(&param, copies)| Some((param, *copies.values().next()?)))
    }
}

/// The first holder, and the first whose value is not the same.
fn disagreement(mut values: impl Iterator<Item = (usize, u64)>) -> Option<[usize; 2]> {
    let (first, value) = values.next()?;
    let (other, _) = values.find(|&(_, other_value)| other_value != value)?;
    Some([first, other])
}

pub(crate) struct Collector<'a> {
    job: &'a ArmJob,
    table: &'a Table,
    progress: &'a (dyn Fn(usize) + Sync),
    arm: ArmRecord,
    /// The current segment's ranks.
    ranks: usize,
    pending: BTreeMap<usize, BTreeMap<usize, StepReport>>,
    samples: BTreeMap<usize, Samples>,
    losses: BTreeMap<usize, Losses>,
    seconds: Vec<f64>,
    loaded: AdamWState<Copies>,
    saved: AdamWState<Copies>,
    pub(crate) saved_scaler: Option<Scaler>,
    /// By rank, the digests of its weights as they last were.
    weights: BTreeMap<usize, Vec<u64>>,
}

impl<'a> Collector<'a> {
    pub(crate) fn new(
        job: &'a ArmJob,
        table: &'a Table,
        progress: &'a (dyn Fn(usize) + Sync),
    ) -> Self {
        Self {
            job,
            table,
            progress,
            arm: empty_record(job),
            ranks: 0,
            pending: BTreeMap::new(),
            samples: BTreeMap::new(),
            losses: BTreeMap::new(),
            seconds: Vec::new(),
            loaded: AdamWState::default(),
            saved: AdamWState::default(),
            saved_scaler: None,
            weights: BTreeMap::new(),
        }
    }

    pub(crate) fn begin_segment(&mut self, ranks: usize) {
        self.ranks = ranks;
        self.loaded = AdamWState::default();
    }

    pub(crate) fn accept(
        &mut self,
        rank: usize,
        report: Report,
        values: &[f32],
    ) -> Result<(), Failure> {
        match report {
            Report::State { saved, slot, terms } => {
                let state = if saved { &mut self.saved } else { &mut self.loaded };
                state.slot_mut(slot).add(&terms);
                if !saved && slot == StateSlot::Weight {
                    self.note_weights(rank, &terms);
                }
            }
            Report::Scaler(scaler) => self.saved_scaler = Some(scaler),
            Report::Values { .. } => unreachable!("whole tensors go to the exports"),
            Report::Sample { step, excerpt } => {
                self.samples.entry(step).or_default().add(excerpt, values);
            }
            Report::Losses { step, targets } => {
                self.losses.entry(step).or_default().add(targets, values);
            }
            Report::Step(report) => {
                let step = report.step;
                let reports = self.pending.entry(step).or_default();
                reports.insert(rank, *report);
                if reports.len() == self.ranks {
                    let reports = self.pending.remove(&step).unwrap_or_default();
                    let reports = Vec::from_iter(reports.into_values());
                    self.merge_norms(step as i64, &reports);
                    self.merge_scaling(step as i64, &reports);
                    self.keep_samples(&reports[0])?;
                    self.merge_step(step as i64, reports);
                    (self.progress)(step);
                }
            }
        }
        Ok(())
    }

    pub(crate) fn end_segment(&mut self, resumed: bool) {
        let name = |param: usize| self.table.params[param].name.clone();
        if !resumed {
            let weights = self.loaded.weight.first_copies();
            let digests = weights.map(|(param, digest)| (name(param), hex(digest)));
            self.arm.measured.digests.weights = digests.collect();
            return;
        }
        let mut lost = Vec::new();
        for &slot in StateSlot::ALL {
            let words = saved_state::words(slot);
            for (param, digest) in self.saved.slot(slot).first_copies() {
                let loaded = self.loaded.slot(slot).0.get(&param);
                if loaded.is_none_or(|copies| copies.values().any(|copy| *copy != digest)) {
                    lost.push(format!("the {words} of {}", name(param)));
                }
            }
        }
        self.arm.measured.lost_in_resume = self.job.watched.then_some(lost);
    }

    pub(crate) fn finish(mut self) -> ArmRecord {
        self.seconds.sort_by(f64::total_cmp);
        self.arm.measured.median_step_seconds = self.seconds.get(self.seconds.len() / 2).copied();
        self.arm.measured.traces.sort_by_key(|trace| (trace.step, trace.rank));
        self.arm
    }

    /// Returns whether they have changed.
    fn note_weights(&mut self, rank: usize, terms: &[DigestTerm]) -> bool {
        let digests = Vec::from_iter(terms.iter().map(|term| term.digest));
        self.weights.insert(rank, digests.clone()).is_some_and(|before| before != digests)
    }

    fn merge_scaling(&mut self, step: i64, reports: &[StepReport]) {
        let Some(scale) = reports[0].loss_scale else { return };
        let mut scaled = ScaledStep::default();
        scaled.scale = scale;
        scaled.overflowed = reports.iter().any(|report| report.overflowed);
        for (rank, report) in reports.iter().enumerate() {
            if self.note_weights(rank, &report.updated) && scaled.overflowed {
                scaled.updated_ranks.push(rank);
            }
        }
        self.arm.observed.scaled_steps.insert(step, scaled);
    }

    fn keep_samples(&mut self, report: &StepReport) -> Result<(), Failure> {
        let step = report.step;
        let losses = self.losses.remove(&step).unwrap_or_default();
        let Some(samples) = self.samples.remove(&step).filter(|_| report.is_probe) else {
            return Ok(());
        };
        let aux_loss = report.aux_loss_bits.map_or(0.0, f64::from_bits);
        let path = self.job.folder.join(format!("{SAMPLES}/step-{step}.safetensors"));
        samples.write(&losses, &path)?;
        self.arm.samples.insert(step as i64, vec![path]);
        self.arm.observed.microbatches.insert(step as i64, losses.microbatches(aux_loss));
        Ok(())
    }

    /// A step whose gradients are not all finite has none.
    fn merge_norms(&mut self, step: i64, reports: &[StepReport]) {
        if reports.iter().any(|report| !f64::from_bits(report.grad_norm_bits).is_finite()) {
            return;
        }
        let mut squares: BTreeMap<usize, f64> = BTreeMap::new();
        for &(param, bits) in reports.iter().flat_map(|report| &report.square_bits) {
            *squares.entry(param).or_default() += f64::from_bits(bits);
        }
        for (param, sum) in squares {
            let name = self.table.params[param].name.clone();
            self.arm.gradient_norms.entry(name).or_default().insert(step, sum.sqrt());
        }
    }

    /// `reports` is in rank order.
    fn merge_step(&mut self, step: i64, reports: Vec<StepReport>) {
        let observed = &mut self.arm.observed;
        observed.aux_losses.extend(reports[0].aux_loss_bits.map(|it| (step, f64::from_bits(it))));
        observed.probe_steps.get_or_insert_default().extend(reports[0].is_probe.then_some(step));
        let Record { curve, token_means, digests, replicas, traces, probes, .. } =
            &mut self.arm.measured;
        curve.steps.push(step);
        curve.loss.push(f64::from_bits(reports[0].loss_bits));
        curve.grad_norm.push(Some(f64::from_bits(reports[0].grad_norm_bits)));
        self.seconds.push(reports.iter().map(|report| report.seconds).fold(0.0, f64::max));
        if self.table.routing().is_some() {
            let sum = reports.iter().map(|report| report.routing).fold(0, u64::wrapping_add);
            digests.routing.insert(step, hex(sum));
        }

        let mut ops = BTreeMap::new();
        for term in reports.iter().flat_map(|report| &report.ops) {
            let (_, sum) = ops.entry(term.order).or_insert((term.name.clone(), 0u64));
            *sum = sum.wrapping_add(term.digest);
        }
        digests.ops.extend(ops.into_values().map(|(name, sum)| (name, hex(sum))));

        let Some(mismatches) = replicas else { return };
        let loss_sum: f64 = reports.iter().map(|report| report.token_loss_sum).sum();
        let token_count: usize = reports.iter().map(|report| report.token_count).sum();
        token_means.push(loss_sum / token_count as f64);
        let sequences = reports.iter().flat_map(|report| report.sequences.iter().copied());
        digests.batches.insert(step, hex(digest::of_batch(sequences)));
        let mut updated = Copies::default();
        for report in &reports {
            updated.add(&report.updated);
        }
        let first_copies = updated.first_copies().map(|(_, digest)| digest);
        digests.updated.insert(step, hex(digest::of_list(first_copies)));

        let norms = reports.iter().map(|report| report.grad_norm_bits).enumerate();
        let weights = updated.0.iter().rev().map(|(&param, copies)| {
            let copies = copies.iter().map(|(&copy, &digest)| (copy, digest));
            (self.table.params[param].name.as_str(), disagreement(copies))
        });
        for (tensor, ranks) in weights.chain([("the gradient norm", disagreement(norms))]) {
            let Some(ranks) = ranks else { continue };
            let is_new = mismatches.iter().all(|known| known.tensor != tensor);
            if is_new {
                mismatches.push(ReplicaMismatch { step, tensor: tensor.to_owned(), ranks });
            }
        }
        for report in reports {
            traces.extend(report.trace);
            if let Some(audit) = report.audit {
                let probe = probes.entry(step).or_default();
                merge_audit(probe.audit.get_or_insert_default(), audit);
            }
        }
    }
}

/// With what is true of every run of the engine.
fn empty_record(job: &ArmJob) -> ArmRecord {
    let mut arm =
        ArmRecord::new(Record { replicas: job.watched.then(Vec::new), ..Record::default() });
    arm.declared =
        Some(Declared { strategy: job.strategy, resume: job.resume, states_precision: true });
    arm.observed.zero = job.zero;
    arm.observed.setup = Some(Setup {
        model: job.config.clone(),
        training: job.training.clone(),
        recipe: job.recipe,
    });
    arm.observed.optimizer = Some(Optimizer::AdamW);
    // A step is in the record only once every rank has reported it.
    arm.observed.ranks = Some(job.strategy.layout.ranks());
    arm.observed.exact_norm = true;
    arm.observed.follows_contract = true;
    arm.observed.itemised_traces = true;
    arm
}

/// Keeps the worst that any rank saw of each tensor.
fn merge_audit(all: &mut Audit, one: Audit) {
    let mut worst: BTreeMap<String, UpdateResidual> = BTreeMap::new();
    for residual in all.updates.drain(..).chain(one.updates) {
        let kept = worst.entry(residual.tensor.clone()).or_insert_with(|| residual.clone());
        kept.weight = kept.weight.max(residual.weight);
        kept.moments = kept.moments.max(residual.moments);
        kept.weight_if_undecayed = kept.weight_if_undecayed.max(residual.weight_if_undecayed);
    }
    all.updates = worst.into_values().collect();
    merge_names(&mut all.stale, one.stale);
    merge_names(&mut all.bf16_sums, one.bf16_sums);
}

fn merge_names(all: &mut Vec<String>, more: Vec<String>) {
    all.extend(more);
    all.sort();
    all.dedup();
}
