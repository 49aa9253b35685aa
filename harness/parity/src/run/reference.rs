//! The built-in engine in native arithmetic, as the honest reference that measures a pair's noise.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use parity_engine::{ArmJob, TransportKind};
use parity_judge::{Look, Perturbation, Reference, Replayer, RerunError};
use parity_schema::arm::Precision;
use parity_schema::gradient_norms::GradientNorms;
use parity_schema::record::{ArmRecord, Probe, Record};
use parity_spec::Table;

use super::RunKey;
use super::pair::PairRun;
use super::skips::Skips;
use crate::arms::{ArmRunner, Run, Variation};
use crate::plan::{EngineInputs, NoiseLayout};
use crate::{Error, Result};

/// What events and errors call these runs.
const PURPOSE: &str = "measuring noise";

pub(super) struct EngineReference<'a> {
    pair: &'a PairRun<'a>,
    inputs: &'a EngineInputs,
    baseline: &'a dyn ArmRunner,
    skips: Skips,
    /// Whether the baseline has been run again with the candidate's skips, which then stands for it.
    is_following: Cell<bool>,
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
        records: [&ArmRecord; 2],
        layout: NoiseLayout,
    ) -> Self {
        Self {
            pair,
            inputs,
            baseline,
            skips: Skips::new(records[0], records[1], &inputs.job_of(baseline.arm())),
            is_following: Cell::new(false),
            layout,
            runs: RefCell::default(),
            replays: RefCell::default(),
        }
    }

    pub(super) fn into_runs(self) -> Vec<Arc<Run>> {
        self.runs.into_inner()
    }

    fn job(&self, precision: Precision) -> ArmJob {
        let mut job = self.inputs.job(self.layout.strategy(precision));
        job.training.pieces = None;
        job
    }

    /// For a run of several steps.
    fn whole_job(&self, precision: Precision) -> ArmJob {
        self.skips.force_on(self.job(precision), 1.0)
    }

    /// `None` unless the engine trains the baseline.
    fn following_baseline(&self) -> Option<ArmJob> {
        let mut job = self.skips.force_on(self.baseline.replayable_job()?, 1.0);
        job.resume = self.baseline.arm().resume;
        Some(job)
    }

    fn train_alone(&self, job: &ArmJob, transport: TransportKind) -> Result<Run> {
        let PairRun { session, scenario, .. } = self.pair;
        let run = session.train(scenario, session.engine, job, transport, PURPOSE);
        run.map_err(|error| error.in_run(PURPOSE))
    }

    /// For a job that does not depend on the candidate, and so serves other pairs too.
    fn train_shared(&self, job: &ArmJob, transport: TransportKind) -> Result<Arc<Run>> {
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
        let mut job = self.whole_job(precision);
        job.perturbation = perturbation;
        job.probes.extend(keeps_first.then_some(1));
        self.train_shared(&job, self.layout.transport)
    }

    /// A whole run that is made anyway, and whose first step is that of `job`.
    fn run_beginning_with(&self, job: &ArmJob) -> Result<Option<Arc<Run>>> {
        let precision = self.layout.runs.precision;
        if *job != self.whole_job(precision) || self.inputs.table.routing().is_some() {
            return Ok(None);
        }
        let run = match self.is_baseline(precision) {
            true => self.pair.run_arm(self.baseline, Variation::default())?,
            false => self.train_whole(precision, None)?,
        };
        Ok(Some(run))
    }

    /// One step of `job`, from the weights and with the routing of `start`. In fp16 it takes the
    /// candidate's loss scale, or the largest below that at which it does not overflow.
    fn train_step(
        &self,
        mut job: ArmJob,
        transport: TransportKind,
        step: i64,
        start: &Probe,
    ) -> Result<Probe> {
        if job.strategy.precision == Precision::Fp16 {
            job.recipe.initial_loss_scale = self.skips.scale_at(step);
        }
        loop {
            let run = self.run_step(&job, transport, step, start)?;
            if !run.record.overflowed_at(step) {
                let probe = run.record.measured.probes[&step].clone();
                self.runs.borrow_mut().push(run);
                return Ok(probe);
            }
            if job.recipe.initial_loss_scale <= 1.0 {
                return Err(Error::BadInput(format!(
                    "step {step} overflows fp16 at any loss scale; compare in bf16"
                )));
            }
            job.recipe.initial_loss_scale /= 2.0;
        }
    }

    fn run_step(
        &self,
        job: &ArmJob,
        transport: TransportKind,
        step: i64,
        start: &Probe,
    ) -> Result<Arc<Run>> {
        let mut replay = job.clone();
        replay.steps = step as usize..=step as usize;
        replay.probes = vec![step as usize];
        replay.pinned_routing = start.routing.clone();
        if step > 1 {
            replay.weights = start.weights.clone();
        }
        if step > 1 || !start.routing.is_empty() {
            return self.replay_once(&replay, transport);
        }
        match self.run_beginning_with(job)? {
            Some(whole) => Ok(whole),
            None => self.train_shared(&replay, transport),
        }
    }

    fn replay_once(&self, job: &ArmJob, transport: TransportKind) -> Result<Arc<Run>> {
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
            && self.baseline.replayable_job() == Some(self.whole_job(precision))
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
            let mut job = self.whole_job(precision);
            job.perturbation = perturbation;
            job.probes = probes.iter().map(|&step| step as usize).collect();
            // Only a watched run keeps its weights.
            job.watched = true;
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
        let mut job = self.job(precision);
        job.perturbation = Some(perturbation);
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
            Look::Baseline if self.is_following.get() => {
                let mut job = self.following_baseline().ok_or("the baseline cannot follow")?;
                job.steps = 1..=last;
                job.probes = vec![last];
                Some(Arc::new(self.train_alone(&job, self.pair.planned.replay_transport)?))
            }
            Look::Baseline => of_arm(self.baseline)?,
            Look::Candidate => of_arm(&*self.pair.runner(&self.pair.pair.candidate))?,
            Look::Reference(precision, perturbation) => {
                let mut job = self.whole_job(precision);
                job.steps = 1..=last;
                job.probes = vec![last];
                job.perturbation = perturbation;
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

    fn overflows(&self, factor: f64) -> Result<Vec<i64>, RerunError> {
        let job = self.skips.force_on(self.job(Precision::Fp16), factor);
        let run = self.train_shared(&job, self.layout.transport)?;
        let tried = job.forced_skips.keys().map(|&step| step as i64);
        Ok(tried.filter(|&step| run.record.overflowed_at(step)).collect())
    }

    fn follow_skips(&self) -> Result<Option<ArmRecord>, RerunError> {
        let Some(job) = self.following_baseline() else { return Ok(None) };
        self.is_following.set(true);
        Ok(Some(self.train_shared(&job, self.pair.planned.replay_transport)?.record.clone()))
    }
}
