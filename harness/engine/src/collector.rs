//! Makes one record of all the ranks' reports, a step at a time.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::PathBuf;

use parity_nn::Failure;
use parity_schema::record::{Audit, Record, ReplicaMismatch, UpdateResidual};
use parity_schema::writer::TensorWriter;
use parity_spec::digest::{self, hex};
use parity_spec::{Param, Table};

use crate::job::Job;
use crate::report::{DigestTerm, ExportFile, Report, StepReport};
use crate::saved_state;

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
    values.find(|other| other.1 != value).map(|other| [first, other.0])
}

fn unwritten(error: std::io::Error) -> Failure {
    Failure(error.to_string())
}

pub(crate) struct Collector<'a> {
    job: &'a Job,
    table: Table,
    progress: &'a (dyn Fn(usize) + Sync),
    record: Record,
    writers: BTreeMap<ExportFile, TensorWriter>,
    /// The current segment's ranks.
    ranks: usize,
    pending: BTreeMap<usize, BTreeMap<usize, StepReport>>,
    seconds: Vec<f64>,
    loaded: [Copies; 3],
    saved: [Copies; 3],
}

impl<'a> Collector<'a> {
    pub(crate) fn new(job: &'a Job, table: Table, progress: &'a (dyn Fn(usize) + Sync)) -> Self {
        Self {
            job,
            table,
            progress,
            record: Record { replicas: job.watched.then(Vec::new), ..Record::default() },
            writers: BTreeMap::new(),
            ranks: 0,
            pending: BTreeMap::new(),
            seconds: Vec::new(),
            loaded: Default::default(),
            saved: Default::default(),
        }
    }

    pub(crate) fn begin_segment(&mut self, ranks: usize) {
        self.ranks = ranks;
        self.loaded = Default::default();
    }

    pub(crate) fn accept(
        &mut self,
        rank: usize,
        report: Report,
        mut values: &[f32],
    ) -> Result<(), Failure> {
        match report {
            Report::State { saved: true, part, terms } => self.saved[part].add(&terms),
            Report::State { saved: false, part, terms } => self.loaded[part].add(&terms),
            Report::Values { file, tensor, runs } => {
                let writer = self.writer(file)?;
                for run in runs {
                    writer.write(&tensor, run.start, &values[..run.len()]).map_err(unwritten)?;
                    values = &values[run.len()..];
                }
            }
            Report::Step(report) => {
                let step = report.step;
                let reports = self.pending.entry(step).or_default();
                reports.insert(rank, *report);
                if reports.len() == self.ranks {
                    let reports = self.pending.remove(&step).unwrap_or_default();
                    self.merge_step(step as i64, reports.into_values().collect());
                    (self.progress)(step);
                }
            }
        }
        Ok(())
    }

    pub(crate) fn end_segment(&mut self, resumed: bool) {
        let name = |param: usize| self.table.params[param].name.clone();
        if !resumed {
            let digests = self.loaded[0].first_copies().map(|(param, it)| (name(param), hex(it)));
            self.record.digests.weights = digests.collect();
            return;
        }
        let mut lost = Vec::new();
        for (part, (_, words)) in saved_state::PARTS.iter().enumerate() {
            for (param, digest) in self.saved[part].first_copies() {
                let loaded = self.loaded[part].0.get(&param);
                if loaded.is_none_or(|copies| copies.values().any(|copy| *copy != digest)) {
                    lost.push(format!("the {words} of {}", name(param)));
                }
            }
        }
        self.record.lost_in_resume = self.job.watched.then_some(lost);
    }

    pub(crate) fn finish(mut self) -> Record {
        self.seconds.sort_by(f64::total_cmp);
        self.record.median_step_seconds = self.seconds.get(self.seconds.len() / 2).copied();
        self.record.traces.sort_by_key(|trace| (trace.step, trace.rank));
        self.record
    }

    fn writer(&mut self, file: ExportFile) -> Result<&TensorWriter, Failure> {
        let Self { job, table, record, writers, .. } = self;
        let vacant = match writers.entry(file) {
            Entry::Occupied(open) => return Ok(open.into_mut()),
            Entry::Vacant(vacant) => vacant,
        };
        let shape = |param: &Param| (param.name.clone(), param.shape.clone());
        let at = |kind: &str, step| job.folder.join(format!("{kind}/step-{step}.safetensors"));
        let (path, shapes): (PathBuf, Vec<_>) = match file {
            ExportFile::Gradients { step } => {
                (at("grads", step), table.trained().map(shape).collect())
            }
            ExportFile::Weights { step } => {
                (at("weights", step), table.params.iter().map(shape).collect())
            }
            ExportFile::Routing { step } => {
                let tokens = job.training.global_batch * job.training.seq_len;
                let layers = table.blocks.iter().enumerate();
                let routed = layers.filter_map(|(layer, block)| Some((layer, block.routing?)));
                let shapes = routed.flat_map(|(layer, routing)| {
                    [("scores", routing.experts), ("choices", routing.per_token)]
                        .map(|(name, width)| (format!("{layer}.{name}"), vec![tokens, width]))
                });
                (at("routing", step), shapes.collect())
            }
            ExportFile::Saved { part } => (
                saved_state::folder(&job.folder).join(saved_state::PARTS[part].0),
                match part {
                    0 => table.params.iter().map(shape).collect(),
                    _ => table.trained().map(shape).collect(),
                },
            ),
        };
        let paths = vec![path.clone()];
        let probes = &mut record.probes;
        match file {
            ExportFile::Gradients { step } => {
                probes.entry(step as i64).or_default().gradients = paths
            }
            ExportFile::Weights { step } => probes.entry(step as i64).or_default().weights = paths,
            ExportFile::Routing { step } => probes.entry(step as i64).or_default().routing = paths,
            ExportFile::Saved { .. } => {}
        }
        Ok(vacant.insert(TensorWriter::create(&path, shapes).map_err(unwritten)?))
    }

    /// `reports` is in rank order.
    fn merge_step(&mut self, step: i64, reports: Vec<StepReport>) {
        let Record { curve, token_means, digests, replicas, traces, probes, .. } = &mut self.record;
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
        let (sums, counts): (Vec<f64>, Vec<usize>) =
            reports.iter().map(|it| it.token_losses).unzip();
        token_means.push(sums.iter().sum::<f64>() / counts.iter().sum::<usize>() as f64);
        let sequences = reports.iter().flat_map(|report| report.sequences.iter().copied());
        digests.batches.insert(step, hex(digest::of_batch(sequences)));
        let mut updated = Copies::default();
        reports.iter().for_each(|report| updated.add(&report.updated));
        digests.updated.insert(step, hex(digest::of_list(updated.first_copies().map(|it| it.1))));

        let norms = reports.iter().map(|report| report.grad_norm_bits).enumerate();
        let weights = updated.0.iter().rev().map(|(&param, copies)| {
            let copies = copies.iter().map(|(&copy, &digest)| (copy, digest));
            (self.table.params[param].name.as_str(), disagreement(copies))
        });
        for (tensor, ranks) in weights.chain([("the gradient norm", disagreement(norms))]) {
            if let Some(ranks) = ranks.filter(|_| mismatches.iter().all(|it| it.tensor != tensor)) {
                mismatches.push(ReplicaMismatch { step, tensor: tensor.to_owned(), ranks });
            }
        }
        for report in reports {
            traces.extend(report.trace);
            if let Some(audit) = report.audit {
                merge_audit(probes.entry(step).or_default().audit.get_or_insert_default(), audit);
            }
        }
    }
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
    for (all, one) in [(&mut all.stale, one.stale), (&mut all.bf16_sums, one.bf16_sums)] {
        all.extend(one);
        all.sort();
        all.dedup();
    }
}
