//! Runs a suite: `arms` trains, `evidence` measures noise and replays steps, and `pair` has each
//! pair judged. Results are stored as they come.

mod arms;
mod evidence;
mod memo;
mod pair;
mod progress;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use parity_engine::{Engine, Options, estimate_bytes};
use parity_schema::result::{LeftOut, PairResult, RunResult, Verdict};

use self::arms::Arms;
pub(crate) use self::evidence::bound_by_variants;
use self::progress::Progress;
use crate::args::RunArgs;
use crate::exit::{Exit, Problem, Result, could_not_run};
use crate::out_folder::{OutFolder, add_step_summary, read_result};
use crate::plan::{self, Machine, Planned, Study};
use crate::scenario::Scenario;
use crate::{console, provenance};

/// What to run.
pub(crate) struct Suite {
    pub(crate) scenarios: Vec<Scenario>,
    pub(crate) left_out: Vec<LeftOut>,
    /// The arguments that select these scenarios, where they are not files.
    pub(crate) generated_by: Option<Vec<String>>,
}

pub(crate) struct Finished {
    pub(crate) result: RunResult,
    pub(crate) exit: Exit,
    pub(crate) out: OutFolder,
}

/// The result so far, kept on disk.
struct Ledger<'a> {
    result: RunResult,
    /// By place in the plan.
    pairs: BTreeMap<usize, PairResult>,
    out: &'a OutFolder,
    started: Instant,
    unwritten: Option<Problem>,
}

impl Ledger<'_> {
    fn snapshot(&self, studies: &[Study]) -> RunResult {
        RunResult {
            seconds: self.started.elapsed().as_secs_f64(),
            scenarios: studies.iter().map(Study::info).collect(),
            pairs: self.pairs.values().cloned().collect(),
            ..self.result.clone()
        }
    }
}

/// `None` in a launcher's processes other than rank 0, which only lend their GPUs.
pub(crate) fn run(suite: Suite, args: &RunArgs) -> Result<Option<Finished>> {
    let (started, machine) = (Instant::now(), Machine::find(&args.plan)?);
    let timeout = Duration::from_secs(args.timeout as u64);
    if let Some(launcher) = machine.launcher.as_ref().filter(|launcher| launcher.rank > 0) {
        return launcher
            .serve_as_agent(&args.out.join("logs"), timeout)
            .map(|()| None)
            .map_err(could_not_run);
    }
    let (out, stop) = (OutFolder::open(&args.out)?, on_interrupt()?);
    let (launcher, address) = (machine.launcher.clone(), args.address.clone());
    let options = Options::new(machine.hardware.clone(), out.path.join("logs"));
    let engine =
        Engine::open(Options { timeout, launcher, address, stop: stop.clone(), ..options })
            .map_err(could_not_run)?;
    let studies = plan::plan(suite.scenarios, &args.plan, &machine, out.scratch())?;
    let work: Vec<(&Study, &Planned)> =
        studies.iter().flat_map(|it| it.pairs.iter().map(move |pair| (it, pair))).collect();

    let progress = Progress::new(work.len(), &machine.describe());
    let arms = Arms::new(&engine, &machine, args, &out, &stop, &progress)?;
    let judge = pair::Judge { arms: &arms, args, generated_by: suite.generated_by.as_deref() };
    let result = RunResult { left_out: suite.left_out, ..provenance::begin(engine.platform()) };
    let mut ledger = Ledger { result, pairs: BTreeMap::new(), out: &out, started, unwritten: None };
    let earlier = read_result(&out.path).ok().filter(|earlier| args.resume && !earlier.complete);
    if args.resume && earlier.is_none() {
        console::tell("there is no unfinished run to resume, so every pair runs");
    }
    let mut to_run = Vec::new();
    for (index, &(study, planned)) in work.iter().enumerate() {
        let fingerprint = judge.fingerprint(study, planned);
        let mut judged = earlier
            .iter()
            .flat_map(|it| &it.pairs)
            .filter(|it| !matches!(it.verdict, Verdict::Error | Verdict::Skipped));
        if let Some(pair) = judged.find(|pair| pair.fingerprint == fingerprint) {
            progress.finish_pair(pair, " (kept)");
            ledger.pairs.insert(index, pair.clone());
        } else {
            arms.reserve(study, study.pair(planned));
            to_run.push(index);
        }
    }
    // From here on, no report of an earlier run can be taken for this one's.
    out.write_everything(&ledger.snapshot(&studies))?;

    let (ledger, next, halted) = (Mutex::new(ledger), AtomicUsize::new(0), AtomicBool::new(false));
    let work_through = || {
        while let Some(&index) = to_run
            .get(next.fetch_add(1, Ordering::Relaxed))
            .filter(|_| !halted.load(Ordering::Relaxed))
        {
            let pair = judge.run(work[index].0, work[index].1);
            if stop.load(Ordering::Relaxed) {
                return;
            }
            progress.finish_pair(&pair, "");
            let has_failed = !pair.passed && pair.verdict != Verdict::Skipped;
            let mut ledger = ledger.lock().unwrap_or_else(PoisonError::into_inner);
            ledger.pairs.insert(index, pair);
            ledger.unwritten = ledger.out.write_result(&ledger.snapshot(&studies)).err();
            halted.fetch_or(
                ledger.unwritten.is_some() || args.fail_fast && has_failed,
                Ordering::Relaxed,
            );
        }
    };
    std::thread::scope(|scope| {
        (0..side_by_side(args, &machine, &studies)).for_each(|_| drop(scope.spawn(work_through)))
    });
    progress.clear();

    let ledger = ledger.into_inner().unwrap_or_else(PoisonError::into_inner);
    let mut result = RunResult { platform: engine.platform(), ..ledger.snapshot(&studies) };
    ledger.unwritten.map_or(Ok(()), Err)?;
    result.complete = result.pairs.len() == work.len();
    let exit = if stop.load(Ordering::Relaxed) {
        Exit::Interrupted
    } else {
        Exit::of(&result, args.no_skip)
    };
    result.passed = result.complete && exit == Exit::Passed;
    out.write_everything(&result)?;
    add_step_summary(&result);
    console::tell(&format!("report: {}", args.out.join("report.html").display()));
    drop(arms);
    Ok(Some(Finished { result, exit, out }))
}

/// The first signal asks the run to end in order, and the second ends it at once.
fn on_interrupt() -> Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    let (seen, mut first) = (stop.clone(), None);
    let handler = move || {
        seen.store(true, Ordering::Relaxed);
        // A trainer needs a moment to be stopped, and some senders signal twice.
        if first.get_or_insert_with(Instant::now).elapsed() > Duration::from_secs(4) {
            std::process::exit(Exit::Interrupted as i32);
        }
    };
    ctrlc::set_handler(handler).map_err(could_not_run)?;
    Ok(stop)
}

fn side_by_side(args: &RunArgs, machine: &Machine, studies: &[Study]) -> usize {
    // One GPU runs one stream of work, and a first failure is the first only in order.
    if machine.hardware.gpus() > 0 || args.fail_fast {
        return args.jobs.unwrap_or(1);
    }
    let needs = studies.iter().filter_map(|study| {
        let built_in = study.prepared()?.built_in.as_ref()?;
        let bytes = |arm: &crate::scenario::Arm| {
            estimate_bytes(&built_in.checkpoint.config, &built_in.training, &arm.strategy)
        };
        study.arms().map(bytes).reduce(f64::max)
    });
    // A step in the next finer precision takes twice as much, and the estimate is rough.
    let fitting = plan::available_memory().unwrap_or(0.0) / (4.0 * needs.fold(1.0, f64::max));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    args.jobs.unwrap_or((fitting as usize).clamp(1, cores))
}
