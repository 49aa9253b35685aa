//! Makes the honest runs that the judge asks for.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::Arc;

use parity_engine::{Job, TransportKind};
use parity_judge::{
    BaselineRerun, Criterion, Evidence, Look, Noise, NoiseError, NoiseSource, PairPlan,
    Perturbation, Reference, Replayer, RerunError, attached, decide, is_near_miss, measure_noise,
    needs_own_rounding,
};
use parity_schema::arm::{Precision, Strategy};
use parity_schema::gradient_norms::GradientNorms;
use parity_schema::layout::Layout;
use parity_schema::record::{Probe, Record};
use parity_spec::Table;

use super::RunKey;
use super::pair::{PairRun, TrainedArm};
use super::shadow::Shadow;
use crate::arms::{ArmRunner, Orders, Run, Variation};
use crate::plan::EngineInputs;
use crate::scenario::{Arm, Kind};
use crate::{Error, Result};

/// What events and errors call these runs.
const PURPOSE: &str = "measuring noise";

pub(super) struct MeasuredNoise {
    pub(super) noise: Noise,
    /// Their scratch files hold the tensors of its replays.
    _runs: Vec<Arc<Run>>,
}

impl PairRun<'_> {
    /// `None` unless the pair is held to noise.
    pub(super) fn measure_noise(
        &self,
        evidence: &Evidence,
        baseline: Option<&TrainedArm>,
        candidate: &TrainedArm,
        shadow: Option<Orders>,
    ) -> Result<Option<MeasuredNoise>> {
        let (Criterion::Noise, Some(plan), Some(baseline)) =
            (evidence.terms.criterion, &self.planned.facts, baseline)
        else {
            return Ok(None);
        };
        let mut runs = Vec::new();
        let noise = if let Some(stored) = &self.planned.stored {
            stored.noise().cloned()
        } else if attached::is_settled(evidence) {
            None
        } else if let Some(orders) = shadow {
            let shadow = Shadow::new(self, &*baseline.runner, orders);
            let noise = measure_noise(evidence, plan, NoiseSource::Shadow(&shadow))?;
            runs = shadow.runs.into_inner();
            Some(noise)
        } else if !self.pair.noise.is_empty() {
            for arm in &self.pair.noise {
                runs.push(self.run_arm(&*self.runner(arm), Variation::default())?);
            }
            let variants: Vec<&Record> = runs.iter().map(|run| &run.record.measured).collect();
            let noise = match measure_noise(evidence, plan, NoiseSource::Variants(&variants)) {
                Err(NoiseError::Unfit { variant: Some(index), flaw }) => {
                    return Err(Error::unfit_noise(&self.pair.noise[index].name, &flaw));
                }
                measured => measured?,
            };
            Some(noise.with_note("noise was measured from the pair's `noise` arms"))
        } else {
            Some(self.noise_without_shadow(evidence, plan, [baseline, candidate], &mut runs)?)
        };
        Ok(noise.map(|noise| MeasuredNoise { noise, _runs: runs }))
    }

    /// Two trainers need not train as the engine does, so their own reruns come first.
    fn noise_without_shadow(
        &self,
        evidence: &Evidence,
        plan: &PairPlan,
        arms: [&TrainedArm; 2],
        runs: &mut Vec<Arc<Run>>,
    ) -> Result<Noise> {
        let baseline = &*arms[0].runner;
        let by_rerunning = || {
            let rerun = RerunBaseline { pair: self, baseline: baseline.arm() };
            measure_noise(evidence, plan, NoiseSource::Baseline(&rerun))
        };
        let Some(inputs) = self.scenario.engine_inputs() else { return Ok(by_rerunning()?) };
        let is_trainer = |arm: &&TrainedArm| matches!(arm.runner.arm().kind, Kind::Trainer { .. });
        if arms.iter().all(is_trainer) {
            match by_rerunning() {
                // The baseline does not start from the seed that it is given.
                Err(NoiseError::NoneSeen { .. }) => {}
                measured => return Ok(measured?),
            }
        }
        let engine = EngineReference { pair: self, inputs, baseline, runs: RefCell::default() };
        let noise = measure_noise(evidence, plan, NoiseSource::Reference(&engine))?;
        runs.extend(engine.runs.into_inner());
        let is_fp32 = |arm: &&TrainedArm| arm.runner.arm().strategy.precision == Precision::Fp32;
        match arms.into_iter().find(is_trainer) {
            Some(trainer) if arms.iter().all(is_fp32) => {
                Ok(self.add_own_noise(evidence, noise, trainer))
            }
            _ => Ok(noise),
        }
    }

    /// Runs the trainer's first step in fp64, if its own rounding matters to the result.
    fn add_own_noise(&self, evidence: &Evidence, noise: Noise, trainer: &TrainedArm) -> Noise {
        let mut trial = *evidence;
        trial.noise = Some(&noise);
        trial.goldens = None;
        let result = decide(&trial, self.heading());
        if !needs_own_rounding(&result) {
            return noise;
        }
        let rerun = RerunBaseline { pair: self, baseline: trainer.runner.arm() };
        let fine = rerun.train_first_step(Precision::Fp64).ok();
        let widen = |fine| noise.clone().with_own(&trainer.record.measured, &fine).ok();
        match fine.and_then(widen) {
            Some(widened) => widened,
            None if is_near_miss(&result) => noise.with_note(
                "the pair fails narrowly, and the trainer may only round more than the built-in \
                 engine does; it has no fp64 to measure that by, so compare it with itself",
            ),
            None => noise,
        }
    }
}

/// The built-in engine on one rank, in native arithmetic.
struct EngineReference<'a> {
    pair: &'a PairRun<'a>,
    inputs: &'a EngineInputs,
    baseline: &'a dyn ArmRunner,
    /// All that it has handed out, whose tensors must last.
    runs: RefCell<Vec<Arc<Run>>>,
}

impl EngineReference<'_> {
    fn job(&self, precision: Precision) -> Job {
        let mut job = self.inputs.job(Strategy::new(Layout::SINGLE, precision));
        job.training.pieces = None;
        job
    }

    fn train_alone(&self, job: &Job) -> Result<Run> {
        let session = self.pair.session;
        let run = session.train(session.engine, job, TransportKind::Local, PURPOSE);
        run.map_err(|error| error.in_run(PURPOSE))
    }

    /// One step of `job`, from the weights and with the routing of `start`.
    fn train_step(&self, mut job: Job, step: i64, start: &Probe) -> Result<Probe> {
        job.steps = step as usize..=step as usize;
        job.probes = vec![step as usize];
        job.pinned_routing = start.routing.clone();
        if step > 1 {
            job.weights = start.weights.clone();
        }
        let run = if step == 1 && start.routing.is_empty() {
            self.train_shared(&job)?
        } else {
            Arc::new(self.train_alone(&job)?)
        };
        let probe = run.record.measured.probes[&step].clone();
        self.runs.borrow_mut().push(run);
        Ok(probe)
    }

    /// For a job that does not depend on the candidate, and so serves other pairs too.
    fn train_shared(&self, job: &Job) -> Result<Arc<Run>> {
        let key = RunKey::of_job(self.pair.scenario, job, TransportKind::Local);
        self.pair.session.runs.get(key, || self.train_alone(job))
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
        let mut job = self.job(precision);
        job.perturbation = perturbation;
        job.probes = probes.iter().map(|&step| step as usize).collect();
        // Only a watched run keeps its weights.
        job.watched = !probes.is_empty();
        let run = self.train_shared(&job)?;
        self.runs.borrow_mut().push(run.clone());
        Ok(run.record.measured.clone())
    }

    fn gradient_norms(
        &self,
        precision: Precision,
        perturbation: Option<Perturbation>,
    ) -> Result<GradientNorms, RerunError> {
        let run = self.train_shared(&Job { perturbation, ..self.job(precision) })?;
        Ok(run.record.gradient_norms.clone())
    }

    fn replay(&self, replayer: Replayer, step: i64, start: &Probe) -> Result<Probe, RerunError> {
        let job = match replayer {
            Replayer::Reference(precision) => self.job(precision),
            Replayer::Baseline => {
                self.baseline.replayable_job().ok_or("the baseline cannot run a step again")?
            }
        };
        Ok(self.train_step(job, step, start)?)
    }

    fn replay_perturbed(
        &self,
        precision: Precision,
        perturbation: Perturbation,
        step: i64,
        start: &Probe,
    ) -> Result<Option<Probe>, RerunError> {
        let job = Job { perturbation: Some(perturbation), ..self.job(precision) };
        Ok(Some(self.train_step(job, step, start)?))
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
                    self.train_shared(&job)?
                } else {
                    Arc::new(self.train_alone(&job)?)
                })
            }
        };
        let probe = run.as_ref().and_then(|run| run.record.measured.probes.get(&step).cloned());
        self.runs.borrow_mut().extend(run);
        Ok(probe)
    }
}

/// The baseline's own runner, in whatever precision is asked for.
struct RerunBaseline<'a> {
    pair: &'a PairRun<'a>,
    baseline: &'a Arm,
}

impl RerunBaseline<'_> {
    fn run(&self, precision: Precision, variation: Variation) -> Result<Record, RerunError> {
        let arm = self.baseline.in_precision(precision);
        let run = self.pair.run_arm(&*self.pair.runner(&arm), variation)?;
        Ok(run.record.measured.clone())
    }
}

impl BaselineRerun for RerunBaseline<'_> {
    fn can_perturb(&self) -> bool {
        self.pair.scenario.inputs().is_some_and(|inputs| inputs.seed.is_some())
    }

    fn train(
        &self,
        precision: Precision,
        perturbation: Option<Perturbation>,
    ) -> Result<Record, RerunError> {
        self.run(precision, Variation { perturbation, ..Variation::default() })
    }

    /// A trainer that decides its own number of steps is not told another.
    fn train_first_step(&self, precision: Precision) -> Result<Record, RerunError> {
        let steps = self.pair.scenario.steps.is_some().then_some(1);
        self.run(precision, Variation { steps, ..Variation::default() })
    }
}
