//! Gets an arm's record, whatever its kind. What several pairs share runs once.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, PoisonError};

use parity_engine::{Engine, Hardware, Job, Options, TransportKind};
use parity_judge::recorded::Recorded;
use parity_schema::arm::{Precision, Strategy};
use parity_schema::record::Record;
use parity_schema::result::Platform;

use super::memo::Memo;
use super::progress::Progress;
use crate::args::RunArgs;
use crate::exit::{Result, could_not_run};
use crate::out_folder::OutFolder;
use crate::outside::Host;
use crate::plan::{BuiltIn, Inputs, Machine, Study};
use crate::scenario::{Arm, Kind, Pair};

/// A repeat covers this many steps, or a quarter of the run if that is more.
const REPEATED_STEPS: usize = 10;

#[derive(Default)]
pub(super) struct Run {
    pub(super) record: Record,
    pub(super) source: Option<String>,
    pub(super) warnings: Vec<String>,
    pub(super) commit: Option<String>,
    pub(super) dirty: Option<bool>,
    /// Holds a built-in arm's tensors.
    pub(super) folder: Option<tempfile::TempDir>,
}

/// A scenario with its inputs at hand.
#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    pub(super) study: &'a Study,
    pub(super) inputs: &'a Inputs,
}

/// How one run of an arm differs from its plain one.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Variation {
    pub(super) attempt: usize,
    pub(super) steps: Option<usize>,
    /// For a trainer: the key and the relative size of a change to its starting weights.
    pub(super) perturbation: Option<(u64, f64)>,
}

pub(super) struct Arms<'a> {
    engine: &'a Engine,
    /// fp64 arms are a CPU reference on every machine.
    cpu: Engine,
    pub(super) machine: &'a Machine,
    pub(super) out: &'a OutFolder,
    host: Host<'a>,
    /// Outside commands run one at a time.
    turn: Mutex<()>,
    progress: &'a Progress,
    runs: Memo<Run>,
    needs: Memo<()>,
}

impl<'a> Setting<'a> {
    pub(super) fn built_in(self) -> Result<&'a BuiltIn, String> {
        self.inputs
            .built_in
            .as_ref()
            .ok_or_else(|| "the built-in engine cannot train this scenario".into())
    }

    /// An honest, unwatched run of all the steps.
    pub(super) fn job(self, strategy: Strategy) -> Result<Job, String> {
        Ok(self.built_in()?.job(strategy, self.study.steps))
    }

    /// A built-in arm, probed at its first and last steps.
    pub(super) fn arm_job(self, arm: &Arm) -> Result<Job, String> {
        let job = self.job(arm.strategy)?;
        Ok(Job {
            resume: arm.resume,
            fault: arm.fault(),
            watched: true,
            probes: vec![1, *job.steps.end()],
            ..job
        })
    }

    /// Equal for equal work, also across scenarios.
    fn key(self, job: &Job, transport: TransportKind) -> String {
        let seed = self.inputs.seed.as_ref().filter(|seed| seed.files == job.weights);
        let weights =
            seed.map_or_else(|| job.weights.clone(), |seed| vec![seed.digest.clone().into()]);
        let tokens = self
            .inputs
            .stream
            .as_ref()
            .map(|stream| stream.digest.clone())
            .unwrap_or_default()
            .into();
        format!("{transport:?} {}", serde_json::json!(Job { weights, tokens, ..job.clone() }))
    }
}

impl<'a> Arms<'a> {
    pub(super) fn new(
        engine: &'a Engine,
        machine: &'a Machine,
        args: &'a RunArgs,
        out: &'a OutFolder,
        stop: &'a Arc<AtomicBool>,
        progress: &'a Progress,
    ) -> Result<Self> {
        let options = Options { stop: stop.clone(), ..Options::new(Hardware::Cpu, PathBuf::new()) };
        let host = Host { args: &args.plan, folder: out.path.join("trainers"), stop };
        let cpu = Engine::open(options).map_err(could_not_run)?;
        Ok(Self {
            engine,
            cpu,
            machine,
            out,
            host,
            turn: Mutex::default(),
            progress,
            runs: Memo::new(),
            needs: Memo::new(),
        })
    }

    fn in_turn<T>(&self, command: impl FnOnce(&Host) -> T) -> T {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        command(&self.host)
    }

    pub(super) fn platform(&self, arm: &Arm) -> Platform {
        match self.machine.transport(arm) {
            _ if arm.is_built_in() && arm.strategy.precision == Precision::Fp64 => {
                self.cpu.platform()
            }
            Ok(TransportKind::Nccl) => self.engine.platform(),
            _ => self.machine.hardware.platform(),
        }
    }

    /// Why a pair cannot run on this machine, if it cannot.
    pub(super) fn missing(&self, study: &Study, pair: &Pair) -> Option<String> {
        if study.scenario.needs_gpu && self.machine.hardware.gpus() == 0 {
            return Some("the scenario needs a GPU, and this run has none".into());
        }
        pair.arms().find_map(|arm| {
            let key =
                format!("{:?} {:?}", study.scenario.folder, study.scenario.trainer_of(arm)?.needs);
            self.needs.get(key, || self.in_turn(|host| host.check_needs(study, arm))).err()
        })
    }

    pub(super) fn setting<'s>(&self, study: &'s Study) -> Result<Setting<'s>, String> {
        let inputs = study.inputs.get_or_init(|| self.in_turn(|host| host.seed(study)));
        inputs.as_ref().map(|inputs| Setting { study, inputs }).map_err(String::clone)
    }

    fn keys(&self, study: &Study, pair: &Pair) -> Vec<String> {
        let key = |arm: &Arm| {
            let setting = Setting { study, inputs: study.prepared()? };
            Some(setting.key(&setting.arm_job(arm).ok()?, self.machine.transport(arm).ok()?))
        };
        pair.arms().filter(|arm| arm.is_built_in()).filter_map(key).collect()
    }

    /// An arm's tensors stay on disk until the last pair that has reserved it is done.
    pub(super) fn reserve(&self, study: &Study, pair: &Pair) {
        self.keys(study, pair).into_iter().for_each(|key| self.runs.reserve(key));
    }

    pub(super) fn release(&self, study: &Study, pair: &Pair) {
        self.keys(study, pair).iter().for_each(|key| self.runs.release(key));
    }

    pub(super) fn run(
        &self,
        setting: Setting,
        arm: &Arm,
        variation: Variation,
    ) -> Result<Arc<Run>, String> {
        let (Setting { study, inputs }, steps) = (setting, variation.steps.or(setting.study.steps));
        let outside = |Recorded { mut record, source, warnings }| {
            record.restrict(0, &(i64::MIN..=steps.map_or(i64::MAX, |last| last as i64)));
            Run { record, source: Some(source), warnings, ..Run::default() }
        };
        let key = format!(
            "{} {:?} {:?} {:?} {variation:?}",
            study.scenario.name, arm.kind, arm.strategy, arm.resume
        );
        let run = match &arm.kind {
            Kind::BuiltIn { .. } => {
                let mut job = Job { attempt: variation.attempt, ..setting.arm_job(arm)? };
                if let Some(last) = variation.steps {
                    (job.steps, job.probes) = (1..=last, Vec::new());
                }
                let transport = self.machine.transport(arm)?;
                self.runs.get(setting.key(&job, transport), || self.train_arm(arm, &job))
            }
            Kind::Recorded { files, .. } => {
                self.runs.get(key, || files.read().map(outside).map_err(|it| it.to_string()))
            }
            Kind::Trainer { .. } => self.runs.get(key, || {
                self.progress.doing(|| arm.name.clone());
                let trained = self.in_turn(|host| {
                    host.train((study, inputs), arm, steps, variation.perturbation)
                })?;
                Ok(Run {
                    commit: trained.commit,
                    dirty: trained.dirty,
                    ..outside(trained.recorded)
                })
            }),
        };
        run.map_err(|problem| format!("{}: {problem}", arm.name))
    }

    /// A trainer's arm is run again only on request, and a recorded one cannot be.
    pub(super) fn repeat(
        &self,
        setting: Setting,
        arm: &Arm,
        is_required: bool,
    ) -> Result<Option<Arc<Run>>, String> {
        let steps = setting.study.steps.map(|steps| steps.min(REPEATED_STEPS.max(steps / 4)));
        match arm.kind {
            Kind::BuiltIn { .. } => self
                .run(setting, arm, Variation { attempt: 1, steps, perturbation: None })
                .map(Some),
            Kind::Trainer { .. } if is_required => {
                self.run(setting, arm, Variation { attempt: 1, ..Variation::default() }).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Trains a job on the arm's own device and transport.
    pub(super) fn train_arm(&self, arm: &Arm, job: &Job) -> Result<Run, String> {
        let engine =
            if arm.strategy.precision == Precision::Fp64 { &self.cpu } else { self.engine };
        self.train(engine, job, self.machine.transport(arm)?, &arm.name)
    }

    /// Trains a job that measures noise or replays a step. With `is_shared`, other pairs reuse it.
    pub(super) fn measure(
        &self,
        setting: Setting,
        job: &Job,
        is_shared: bool,
    ) -> Result<Arc<Run>, String> {
        let train = || self.train(self.engine, job, TransportKind::Local, "measuring noise");
        let run = if is_shared {
            self.runs.get(setting.key(job, TransportKind::Local), train)
        } else {
            train().map(Arc::new)
        };
        run.map_err(|problem| format!("measuring noise: {problem}"))
    }

    fn train(
        &self,
        engine: &Engine,
        job: &Job,
        transport: TransportKind,
        name: &str,
    ) -> Result<Run, String> {
        let scratch: &Path = self.out.scratch();
        let folder = tempfile::tempdir_in(scratch)
            .map_err(|error| format!("cannot write in {}: {error}", scratch.display()))?;
        let job = Job { folder: folder.path().to_owned(), ..job.clone() };
        let progress = |step| {
            self.progress.doing(|| {
                format!("{name}, {}, step {step}/{}", job.strategy.precision, job.steps.end())
            })
        };
        let record = engine.train(&job, transport, &progress).map_err(|error| error.to_string())?;
        Ok(Run { record, folder: Some(folder), ..Run::default() })
    }
}
