//! The built-in engine in native arithmetic, as the honest reference that measures a pair's noise.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use parity_engine::{Job, TransportKind};
use parity_judge::{Look, Perturbation, Reference, Replayer, RerunError};
use parity_schema::arm::Precision;
use parity_schema::gradient_norms::GradientNorms;
use parity_schema::record::{Probe, Record};
use parity_spec::Table;

use super::RunKey;
use super::pair::PairRun;
use crate::Result;
use crate::arms::{ArmRunner, Run, Variation};
use crate::plan::{EngineInputs, NoiseLayout};

/// What events and errors call these runs.
const PURPOSE: &str = "measuring noise";

pub(super) struct EngineReference<'a> {
    pair: &'a PairRun<'a>,
    inputs: &'a EngineInputs,
    baseline: &'a dyn ArmRunner,
    layout: NoiseLayout,
    /// All that it has handed out, whose tensors must last.
    runs: RefCell<Vec<Arc<Run>>>,
    /// The replays that serve this pair alone. The baseline's may be the reference's too.
    replays: RefCell<BTreeMap<RunKey, Arc<Run>>>,
}

impl<'a> EngineReference<'a> {
    pub(super) fn new(
        pair: &'a PairRun<'a>,
        inputs: &'a EngineInputs,
        baseline: &'a dyn ArmRunner,
        layout: NoiseLayout,
    ) -> Self {
        Self {
            pair,
            inputs,
            baseline,
            layout,
            runs: RefCell::default(),
            replays: RefCell::default(),
        }
    }

    pub(super) fn into_runs(self) -> Vec<Arc<Run>> {
        self.runs.into_inner()
    }

    fn job(&self, precision: Precision) -> Job {
        let mut job = self.inputs.job(self.layout.strategy(precision));
        job.training.pieces = None;
        job
    }

    fn train_alone(&self, job: &Job, transport: TransportKind) -> Result<Run> {
        let PairRun { session, scenario, .. } = self.pair;
        let run = session.train(scenario, session.engine, job, transport, PURPOSE);
        run.map_err(|error| error.in_run(PURPOSE))
    }

    /// For a job that does not depend on the candidate, and so serves other pairs too.
    fn train_shared(&self, job: &Job, transport: TransportKind) -> Result<Arc<Run>> {
        let key = RunKey::of_job(self.pair.scenario, job, transport);
        self.pair.session.runs.get(key, || self.train_alone(job, transport))
    }

    /// A whole run that keeps no weights. Where no routing need be pinned, the first step of the
    /// unperturbed one serves as a replay too.
    fn train_whole(
        &self,
        precision: Precision,
        perturbation: Option<Perturbation>,
    ) -> Result<Arc<Run>> {
        let keeps_first = perturbation.is_none() && self.inputs.table.routing().is_none();
        let probes = if keeps_first { vec![1] } else { Vec::new() };
        self.train_shared(
            &Job { perturbation, probes, ..self.job(precision) },
            self.layout.transport,
        )
    }

    /// A whole run that is made anyway, and whose first step is that of `job`.
    fn run_beginning_with(&self, job: &Job) -> Result<Option<Arc<Run>>> {
        let precision = self.layout.runs.precision;
        if *job != self.job(precision) || self.inputs.table.routing().is_some() {
            return Ok(None);
        }
        let run = match self.is_baseline(precision) {
            true => self.pair.run_arm(self.baseline, Variation::default())?,
            false => self.train_whole(precision, None)?,
        };
        Ok(Some(run))
    }

    /// One step of `job`, from the weights and with the routing of `start`.
    fn train_step(
        &self,
        job: Job,
        transport: TransportKind,
        step: i64,
        start: &Probe,
    ) -> Result<Probe> {
        let replay = Job {
            steps: step as usize..=step as usize,
            probes: vec![step as usize],
            pinned_routing: start.routing.clone(),
            weights: if step > 1 { start.weights.clone() } else { job.weights.clone() },
            ..job.clone()
        };
        let run = if step > 1 || !start.routing.is_empty() {
            self.replay_once(&replay, transport)?
        } else if let Some(whole) = self.run_beginning_with(&job)? {
            whole
        } else {
            self.train_shared(&replay, transport)?
        };
        let probe = run.record.measured.probes[&step].clone();
        self.runs.borrow_mut().push(run);
        Ok(probe)
    }

    fn replay_once(&self, job: &Job, transport: TransportKind) -> Result<Arc<Run>> {
        let key = RunKey::of_job(self.pair.scenario, job, transport);
        if let Some(run) = self.replays.borrow().get(&key) {
            return Ok(run.clone());
        }
        let run = Arc::new(self.train_alone(job, transport)?);
        self.replays.borrow_mut().insert(key, run.clone());
        Ok(run)
    }
}

impl Reference for EngineReference<'_> {
    fn table(&self) -> &Table {
        &self.inputs.table
    }

    fn tokens_per_step(&self) -> usize {
        self.inputs.training.global_batch * self.inputs.training.seq_len
    }

    fn is_baseline(&self, precision: Precision) -> bool {
        self.baseline.arm().resume.is_none()
            && self.baseline.replayable_job() == Some(self.job(precision))
    }

    fn can_replay_baseline(&self) -> bool {
        self.baseline.replayable_job().is_some()
    }

    fn train(
        &self,
        precision: Precision,
        perturbation: Option<Perturbation>,
        probes: &[i64],
    ) -> Result<Record, RerunError> {
        let run = if probes.is_empty() {
            self.train_whole(precision, perturbation)?
        } else {
            let probes = probes.iter().map(|&step| step as usize).collect();
            // Only a watched run keeps its weights.
            let job = Job { perturbation, probes, watched: true, ..self.job(precision) };
            self.train_shared(&job, self.layout.transport)?
        };
        self.runs.borrow_mut().push(run.clone());
        Ok(run.record.measured.clone())
    }

    fn gradient_norms(
        &self,
        precision: Precision,
        perturbation: Option<Perturbation>,
    ) -> Result<GradientNorms, RerunError> {
        let run = self.train_whole(precision, perturbation)?;
        Ok(run.record.gradient_norms.clone())
    }

    fn replay(&self, replayer: Replayer, step: i64, start: &Probe) -> Result<Probe, RerunError> {
        let (job, transport) = match replayer {
            Replayer::Reference(precision) => (self.job(precision), self.layout.transport),
            Replayer::Baseline => {
                let job =
                    self.baseline.replayable_job().ok_or("the baseline cannot run a step again")?;
                (job, self.pair.planned.replay_transport)
            }
        };
        Ok(self.train_step(job, transport, step, start)?)
    }

    fn replay_perturbed(
        &self,
        precision: Precision,
        perturbation: Perturbation,
        step: i64,
        start: &Probe,
    ) -> Result<Option<Probe>, RerunError> {
        let job = Job { perturbation: Some(perturbation), ..self.job(precision) };
        Ok(Some(self.train_step(job, self.layout.transport, step, start)?))
    }

    fn samples(&self, step: i64, replay: &Probe) -> Vec<PathBuf> {
        let runs = self.runs.borrow();
        let own = runs.iter().find(|run| run.record.measured.probes.get(&step) == Some(replay));
        own.and_then(|run| run.record.samples.get(&step).cloned()).unwrap_or_default()
    }

    fn look(&self, run: Look, step: i64) -> Result<Option<Probe>, RerunError> {
        let last = step as usize;
        let of_arm = |runner: &dyn ArmRunner| {
            runner.probe_at(last).map(|variation| self.pair.run_arm(runner, variation)).transpose()
        };
        let run = match run {
            Look::Baseline => of_arm(self.baseline)?,
            Look::Candidate => of_arm(&*self.pair.runner(&self.pair.pair.candidate))?,
            Look::Reference(precision, perturbation) => {
                let job = Job {
                    steps: 1..=last,
                    probes: vec![last],
                    perturbation,
                    ..self.job(precision)
                };
                // Most pairs in bf16 flip at step 1. Other steps seldom serve twice.
                Some(if step == 1 {
                    self.train_shared(&job, self.layout.transport)?
                } else {
                    Arc::new(self.train_alone(&job, self.layout.transport)?)
                })
            }
        };
        let probe = run.as_ref().and_then(|run| run.record.measured.probes.get(&step).cloned());
        self.runs.borrow_mut().extend(run);
        Ok(probe)
    }
}
