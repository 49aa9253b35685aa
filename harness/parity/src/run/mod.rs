//! Runs a plan. A `pair` gets its arms' records through the `session`, has its `noise` measured, and
//! goes to the judge. Results are stored as they come.

mod cache;
mod fingerprint;
mod heading;
mod noise;
mod pace;
mod pair;
mod partial;
mod reference;
mod room;
mod session;
mod shadow;
mod skips;
mod sources;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parity_schema::judged::JudgedPair;

pub(crate) use self::cache::{Cache, NeedsKey, RunKey};
pub(crate) use self::heading::describe_record;
use self::pace::Pace;
use self::pair::PairRun;
use self::partial::PartialResult;
pub(crate) use self::session::Session;
use self::sources::Sources;
use crate::event::Listener;
use crate::outcome::has_failed;
use crate::plan::Machine;
use crate::records::{RecordStore, ResultKey};
use crate::{Error, Event, Options, Outcome, Plan, Result, Status};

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

        let (kept, to_run) = self.keep_judged_pairs(&pairs, &session);
        if self.options.records {
            let kept = kept.values().map(|pair| ResultKey::of(pair)).collect();
            session.records.get_or_init(|| RecordStore::new(&self.out.path, kept));
        }
        let so_far = PartialResult::begin(self, kept)?;
        for &index in &to_run {
            pairs[index].reserve();
        }
        session
            .pace
            .get_or_init(|| Pace::new(&Vec::from_iter(to_run.iter().map(|&it| &pairs[it]))));
        let queue = Queue { pairs: &pairs, to_run, next: 0.into(), is_halted: false.into() };
        std::thread::scope(|scope| {
            let work = || queue.work_through(&session, &so_far);
            let threads: Vec<_> = (0..self.side_by_side()).map(|_| scope.spawn(work)).collect();
            let written = so_far.keep_written(|| threads.iter().all(|thread| thread.is_finished()));
            queue.is_halted.store(true, Ordering::Relaxed);
            let join = |thread: std::thread::ScopedJoinHandle<_>| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            threads.into_iter().try_for_each(join).and(written)
        })?;

        let mut result = so_far.result();
        result.platform = self.engine.platform();
        self.scenarios.iter().for_each(|scenario| scenario.name_cublas(&mut result.platform));
        let status = if session.is_stopped() {
            Status::Interrupted
        } else {
            Status::of(&result.pairs, self.options.no_skip)
        };
        result.complete = so_far.reached() == pairs.len();
        result.passed = result.complete && status == Status::Passed;
        if self.scenarios.iter().any(|planned| !planned.scenario.trainers.is_empty()) {
            session.sources.note_made()?;
        }
        self.out.write_everything(&result)?;
        Ok(Outcome { result, status })
    }

    /// What the run that is resumed has judged and is still the same, and the pairs that are left.
    /// Both go by their place in `pairs`.
    fn keep_judged_pairs(
        &self,
        pairs: &[PairRun],
        session: &Session,
    ) -> (BTreeMap<usize, JudgedPair>, Vec<usize>) {
        if self.options.resume && !self.earlier.is_unfinished {
            session.tell(Event::NothingToResume);
        }
        let mut kept = BTreeMap::new();
        let mut to_run = Vec::new();
        for (index, run) in pairs.iter().enumerate() {
            let scenario = &run.scenario.scenario.name;
            let starts_afresh =
                !self.earlier.is_unfinished && self.options.selects(scenario, &run.pair.name);
            match self.earlier.judged(scenario, &run.pair.name) {
                Some(pair) if pair.fingerprint == run.fingerprint && !starts_afresh => {
                    session.tell(Event::PairFinished { pair, was_kept: true });
                    kept.insert(index, pair.clone());
                }
                _ => to_run.push(index),
            }
        }
        (kept, to_run)
    }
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
            session.tell_time_left(Pace::after_pair);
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

/// The whole life of a process that was started with [`WORKER_COMMAND`](crate::WORKER_COMMAND).
pub fn serve_as_worker() -> Result<()> {
    Ok(parity_engine::serve_as_worker()?)
}

/// The whole life of a process that was started with [`KEEPER_COMMAND`](crate::KEEPER_COMMAND).
pub fn serve_as_keeper() -> Result<()> {
    parity_process::serve_as_keeper().map_err(Error::machine)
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
