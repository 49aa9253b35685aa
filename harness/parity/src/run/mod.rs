//! Runs a plan. A `pair` gets its arms' records through the `session`, has its `noise` measured, and
//! goes to the judge. Results are stored as they come.

mod cache;
mod fingerprint;
mod heading;
mod noise;
mod pair;
mod session;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use parity_engine::estimate_bytes;
use parity_schema::result::{PairResult, RunResult, Verdict};

pub(crate) use self::cache::{Cache, NeedsKey, RunKey};
pub(crate) use self::heading::describe_record;
use self::pair::PairRun;
pub(crate) use self::session::Session;
use crate::event::Listener;
use crate::outcome::{begin_result, has_failed};
use crate::plan::{Machine, PlannedScenario, available_memory};
use crate::records::{RecordStore, ResultKey};
use crate::{Error, Event, Options, Outcome, Plan, Result, Status, read_result};

/// A step in the next finer precision takes twice an arm's memory, and the estimate is rough.
const MEMORY_MARGIN: f64 = 4.0;

impl Plan {
    /// Trains and judges every pair, and writes the result and its reports to the output folder.
    ///
    /// What goes wrong in one pair is that pair's result, and stops no other. An error here means
    /// that the result could not be written.
    pub fn run(self, listener: &(dyn Fn(Event) + Sync)) -> Result<Outcome> {
        self.run_holding_folder(listener)
    }

    /// For a caller that has more to write before the folder is unlocked.
    pub(crate) fn run_holding_folder(&self, listener: &Listener) -> Result<Outcome> {
        let session = Session::new(self, listener)?;
        let mut pairs = Vec::new();
        for scenario in &self.scenarios {
            pairs.extend(scenario.pairs.iter().map(|it| PairRun::new(&session, scenario, it)));
        }
        session.tell(Event::Started { pairs: pairs.len(), device: &self.machine.describe() });

        let so_far = PartialResult::new(self);
        let to_run = keep_judged_pairs(&pairs, &session, &so_far);
        // From here on, no report of an earlier run can be taken for this one's.
        self.out.write_everything(&so_far.result())?;
        if self.options.records {
            let kept = so_far.pairs().values().map(ResultKey::of).collect();
            session.records.get_or_init(|| RecordStore::new(&self.out.path, kept));
        }
        for &index in &to_run {
            pairs[index].reserve();
        }
        let queue = Queue { pairs: &pairs, to_run, next: 0.into(), is_halted: false.into() };
        std::thread::scope(|scope| {
            let work = || queue.work_through(&session, &so_far);
            let threads: Vec<_> = (0..self.side_by_side()).map(|_| scope.spawn(work)).collect();
            let join = |thread: std::thread::ScopedJoinHandle<_>| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            threads.into_iter().try_for_each(join)
        })?;

        let mut result = RunResult { platform: self.engine.platform(), ..so_far.result() };
        let status = if session.is_stopped() {
            Status::Interrupted
        } else {
            Status::of(&result.pairs, self.options.no_skip)
        };
        result.complete = result.pairs.len() == pairs.len();
        result.passed = result.complete && status == Status::Passed;
        self.out.write_everything(&result)?;
        Ok(Outcome { result, status })
    }

    fn side_by_side(&self) -> usize {
        if let Some(jobs) = self.options.jobs {
            return jobs;
        }
        // One GPU runs one stream of work, and a first failure is the first only in order.
        if self.machine.hardware.gpus() > 0 || self.options.fail_fast {
            return 1;
        }
        let largest = self.scenarios.iter().map(largest_arm_bytes).fold(1.0, f64::max);
        let fitting = available_memory().unwrap_or(0.0) / (MEMORY_MARGIN * largest);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        (fitting as usize).clamp(1, cores)
    }
}

fn largest_arm_bytes(scenario: &PlannedScenario) -> f64 {
    let Some(inputs) = scenario.engine_inputs() else { return 0.0 };
    let strategies = scenario.arms().map(|arm| &arm.strategy);
    let bytes =
        strategies.map(|it| estimate_bytes(&inputs.checkpoint.config, &inputs.training, it));
    bytes.fold(0.0, f64::max)
}

/// Takes over what an unfinished run has judged, if that is asked for. Returns the pairs that are
/// left, by their place in `pairs`.
fn keep_judged_pairs(pairs: &[PairRun], session: &Session, so_far: &PartialResult) -> Vec<usize> {
    let mut judged = BTreeMap::new();
    if session.options.resume {
        match read_result(&session.out.path) {
            Ok(earlier) if !earlier.complete => {
                let has_verdict =
                    |pair: &PairResult| !matches!(pair.verdict, Verdict::Error | Verdict::Skipped);
                let earlier = earlier.pairs.into_iter().filter(has_verdict);
                judged.extend(earlier.map(|pair| (pair.fingerprint.clone(), pair)));
            }
            _ => session.tell(Event::NothingToResume),
        }
    }
    let mut to_run = Vec::new();
    for (index, pair) in pairs.iter().enumerate() {
        let kept = if judged.is_empty() { None } else { judged.remove(&pair.fingerprint()) };
        match kept {
            Some(pair) => {
                session.tell(Event::PairFinished { pair: &pair, was_kept: true });
                so_far.pairs().insert(index, pair);
            }
            None => to_run.push(index),
        }
    }
    to_run
}

/// The pairs that are yet to run, which several threads take in order.
struct Queue<'a> {
    pairs: &'a [PairRun<'a>],
    to_run: Vec<usize>,
    next: AtomicUsize,
    is_halted: AtomicBool,
}

impl Queue<'_> {
    fn take(&self) -> Option<usize> {
        if self.is_halted.load(Ordering::Relaxed) {
            return None;
        }
        self.to_run.get(self.next.fetch_add(1, Ordering::Relaxed)).copied()
    }

    fn work_through(&self, session: &Session, so_far: &PartialResult) -> Result<()> {
        while let Some(index) = self.take() {
            let pair = self.pairs[index].run();
            // A pair that was interrupted has failed for no fault of its own.
            if session.is_stopped() {
                break;
            }
            session.tell(Event::PairFinished { pair: &pair, was_kept: false });
            let must_halt = session.options.fail_fast && has_failed(&pair);
            let stored = so_far.add(index, pair);
            if must_halt || stored.is_err() {
                self.is_halted.store(true, Ordering::Relaxed);
            }
            stored?;
        }
        Ok(())
    }
}

/// The result so far, kept on disk.
struct PartialResult<'a> {
    plan: &'a Plan,
    head: RunResult,
    /// By place in the plan.
    pairs: Mutex<BTreeMap<usize, PairResult>>,
}

impl<'a> PartialResult<'a> {
    fn new(plan: &'a Plan) -> Self {
        let mut head = begin_result(&plan.options.command_line, plan.engine.platform());
        head.left_out = plan.left_out.clone();
        Self { plan, head, pairs: Mutex::default() }
    }

    fn pairs(&self) -> MutexGuard<'_, BTreeMap<usize, PairResult>> {
        self.pairs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn result(&self) -> RunResult {
        self.result_of(&self.pairs())
    }

    fn result_of(&self, pairs: &BTreeMap<usize, PairResult>) -> RunResult {
        RunResult {
            seconds: self.plan.started.elapsed().as_secs_f64(),
            scenarios: self.plan.scenarios.iter().map(PlannedScenario::info).collect(),
            pairs: pairs.values().cloned().collect(),
            ..self.head.clone()
        }
    }

    /// The lock is held while the file is written, so that an older result never follows a newer.
    fn add(&self, index: usize, pair: PairResult) -> Result<()> {
        let mut pairs = self.pairs();
        pairs.insert(index, pair);
        self.plan.out.write_result(&self.result_of(&pairs))
    }
}

/// The whole life of a process that was started with [`WORKER_COMMAND`](crate::WORKER_COMMAND).
pub fn serve_as_worker() -> Result<()> {
    Ok(parity_engine::serve_as_worker()?)
}

/// Under a launcher, every process but rank 0 calls this in place of [`plan`](crate::plan()). It
/// lends its GPU to rank 0's run, and returns when that ends.
pub fn serve_as_agent(options: &Options) -> Result<()> {
    // What rank 0 would refuse is refused here too, or this process would wait for it in vain.
    Machine::find(options)?;
    let (Some(launcher), Some(worker)) = (&options.launcher, &options.worker) else {
        return Err(Error::bad_input("an agent needs a `launcher` and a `worker` in its options"));
    };
    Ok(launcher.serve_as_agent_with(worker, &options.out.join("logs"), options.timeout)?)
}
