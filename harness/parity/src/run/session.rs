//! What all the pairs of one run share: the engines, the output folder, and finished work.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use parity_engine::{ArmJob, Engine, Hardware, Means, TransportKind};
use parity_schema::arm::Precision;
use parity_spec::Room;

use super::pace::Pace;
use super::{Cache, NeedsKey, RunKey, Sources};
use crate::arms::Run;
use crate::event::Listener;
use crate::out_folder::OutFolder;
use crate::plan::{Machine, PlannedScenario, runs_on_cpu};
use crate::records::RecordStore;
use crate::scratch::Scratch;
use crate::timings::Timings;
use crate::{Event, Options, Phase, Plan, Result};

pub(crate) struct Session<'a> {
    pub(crate) options: &'a Options,
    pub(crate) machine: &'a Machine,
    pub(crate) out: &'a OutFolder,
    /// On this machine's device.
    pub(crate) engine: &'a Engine,
    pub(crate) runs: Cache<RunKey, Run>,
    pub(crate) needs: Cache<NeedsKey, ()>,
    pub(crate) sources: Sources<'a>,
    /// Set before any pair runs, if records are to be kept.
    pub(super) records: OnceLock<RecordStore>,
    /// As in [`crate::Suite`].
    pub(super) generated_by: Option<&'a [String]>,
    /// Set before any pair runs.
    pub(super) pace: OnceLock<Pace>,
    timings: &'a Timings,
    room: Room,
    cpu_engine: Engine,
    listener: &'a Listener<'a>,
    commands: Mutex<()>,
    /// By the first of a series of numbered paths: the last number that was taken.
    numbers: Mutex<BTreeMap<PathBuf, usize>>,
}

impl<'a> Session<'a> {
    pub(super) fn new(plan: &'a Plan, listener: &'a Listener) -> Result<Self> {
        let mut cpu_options = parity_engine::Options::new(Hardware::Cpu, PathBuf::new());
        cpu_options.stop = plan.options.stop.clone();
        Ok(Self {
            options: &plan.options,
            machine: &plan.machine,
            out: &plan.out,
            engine: &plan.engine,
            runs: Cache::new(),
            needs: Cache::new(),
            sources: Sources::new(plan),
            records: OnceLock::new(),
            generated_by: plan.generated_by.as_deref(),
            pace: OnceLock::new(),
            timings: &plan.timings,
            room: plan.probe_room(),
            cpu_engine: Engine::with_worker(cpu_options, None)?,
            listener,
            commands: Mutex::default(),
            numbers: Mutex::default(),
        })
    }

    pub(crate) fn tell(&self, event: Event) {
        (self.listener)(event);
    }

    /// Tells of the phase, and counts the time of `work` under it.
    pub(super) fn in_phase<T>(&self, phase: Phase, work: impl FnOnce() -> T) -> T {
        self.tell(Event::Phase { phase });
        let started = Instant::now();
        let outcome = work();
        self.timings.add(phase, started.elapsed());
        outcome
    }

    pub(super) fn tell_time_left(&self, guess: impl FnOnce(&Pace) -> Option<Option<Duration>>) {
        if let Some(time) = self.pace.get().and_then(guess) {
            self.tell(Event::TimeLeft { time });
        }
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.options.stop.load(Ordering::Relaxed)
    }

    /// Trainers' commands run one at a time, since each may take the whole machine.
    pub(crate) fn take_turn(&self) -> MutexGuard<'_, ()> {
        let turn = self.commands.lock().unwrap_or_else(PoisonError::into_inner);
        self.engine.release_spare_memory();
        turn
    }

    /// The first of some numbered paths that nothing is at.
    pub(crate) fn first_free(&self, numbered: impl Fn(usize) -> PathBuf) -> PathBuf {
        let mut numbers = self.numbers.lock().unwrap_or_else(PoisonError::into_inner);
        let number = numbers.entry(numbered(1)).or_insert(1);
        while numbered(*number).exists() {
            *number += 1;
        }
        numbered(*number)
    }

    /// The engine that trains an arm of this precision.
    pub(crate) fn engine_for(&self, precision: Precision) -> &Engine {
        if runs_on_cpu(precision) { &self.cpu_engine } else { self.engine }
    }

    /// Trains a job in a scratch folder of its own. `name` is what events call the run.
    pub(crate) fn train(
        &self,
        scenario: &PlannedScenario,
        engine: &Engine,
        job: &ArmJob,
        transport: TransportKind,
        name: &str,
    ) -> Result<Run> {
        let scratch = Scratch::new_in(self.out.scratch())?;
        let mut job = job.clone();
        job.folder = scratch.path().to_owned();
        let precision = job.strategy.precision;
        let last_step = *job.steps.end();
        let is_replay = !job.watched && *job.steps.start() == last_step;
        let on_step = |step| {
            self.tell(Event::Step { run: name, precision, step, last_step });
            let exports = is_replay || (job.watched && job.probes.contains(&step));
            self.tell_time_left(|pace| pace.after_step(scenario, exports));
        };
        let mut means = Means::default();
        means.uses_cublas = scenario.kernels.cublas.is_some();
        means.room = self.room.clone();
        let recorded = engine.record(&job, transport, &means, &on_step)?;
        let scratch = Some(scratch.holding(recorded.held));
        Ok(Run { record: recorded.record, scratch, ..Run::default() })
    }
}
