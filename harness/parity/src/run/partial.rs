//! The result so far, kept on disk at a cost that grows no faster than the run does.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use parity_schema::judged::{JudgedPair, JudgedRun};
use parity_schema::recipe::Recipe;
use parity_schema::result::{Expected, PairResult, ScenarioInfo, Verdict};

use crate::out_folder::Journal;
use crate::outcome::begin_result;
use crate::plan::PlannedScenario;
use crate::scenario::Unsearched;
use crate::{Plan, Result};

/// A result of no more pairs than this is rewritten before the next pair starts.
const FEW_PAIRS: usize = 16;
/// A larger one is rewritten after this many times as long as that last took.
const PAUSE_FACTOR: u32 = 20;
const POLL: Duration = Duration::from_millis(5);

pub(super) struct PartialResult<'a> {
    plan: &'a Plan,
    head: JudgedRun,
    journal: Journal,
    /// By place in the plan.
    pairs: Mutex<BTreeMap<usize, JudgedPair>>,
    /// Held while the file is written, so that an older result never follows a newer.
    written: Mutex<Written>,
}

struct Written {
    pairs: usize,
    next_due: Instant,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<'a> PartialResult<'a> {
    /// From here on, no report of an earlier run can be taken for this one's.
    pub(super) fn begin(plan: &'a Plan, kept: BTreeMap<usize, JudgedPair>) -> Result<Self> {
        let mut head = begin_result(&plan.options.command_line, plan.engine.platform());
        head.left_out = plan.left_out.clone();
        plan.out.write_everything(&result_of(plan, &head, &kept))?;
        let journal = Journal::create(&plan.out, &head)?;
        let written = Mutex::new(Written { pairs: kept.len(), next_due: Instant::now() });
        Ok(Self { plan, head, journal, pairs: Mutex::new(kept), written })
    }

    /// How many of the plan's pairs it has.
    pub(super) fn reached(&self) -> usize {
        lock(&self.pairs).len()
    }

    pub(super) fn result(&self) -> JudgedRun {
        result_of(self.plan, &self.head, &lock(&self.pairs))
    }

    pub(super) fn add(&self, index: usize, pair: JudgedPair) -> Result<()> {
        let mut pairs = lock(&self.pairs);
        self.journal.add(&pair)?;
        pairs.insert(index, pair);
        let are_few = pairs.len() <= FEW_PAIRS;
        drop(pairs);
        if are_few { self.write(&mut lock(&self.written)) } else { Ok(()) }
    }

    /// Rewrites `result.json` as pairs are added, until the run `is_over`.
    pub(super) fn keep_written(&self, is_over: impl Fn() -> bool) -> Result<()> {
        while !is_over() {
            std::thread::sleep(POLL);
            let mut written = lock(&self.written);
            if written.pairs < self.reached() && written.next_due <= Instant::now() {
                self.write(&mut written)?;
            }
        }
        Ok(())
    }

    fn write(&self, written: &mut Written) -> Result<()> {
        let started = Instant::now();
        written.pairs = self.reached();
        self.plan.out.write_result(&self.result())?;
        written.next_due = Instant::now() + PAUSE_FACTOR * started.elapsed();
        Ok(())
    }
}

fn result_of(plan: &Plan, head: &JudgedRun, pairs: &BTreeMap<usize, JudgedPair>) -> JudgedRun {
    let mut result = head.clone();
    result.seconds = plan.started.elapsed().as_secs_f64();
    result.timings = plan.timings.seconds();
    result.scenarios = plan.scenarios.iter().map(PlannedScenario::info).collect();
    result.scenarios.extend_from_slice(&plan.earlier.carried_scenarios);
    result.recipes = recipes(plan);
    result.pairs = pairs.values().cloned().collect();
    result.pairs.extend_from_slice(&plan.earlier.carried);
    result.pairs.extend(plan.unsearched.iter().map(skipped));
    result
}

fn recipes(plan: &Plan) -> BTreeMap<String, Recipe> {
    let carried = |info: &ScenarioInfo| plan.earlier.recipes.get_key_value(&info.name);
    let carried = plan.earlier.carried_scenarios.iter().filter_map(carried);
    let mut recipes = BTreeMap::from_iter(carried.map(|(name, recipe)| (name.clone(), *recipe)));
    for PlannedScenario { scenario, .. } in &plan.scenarios {
        recipes.insert(scenario.name.clone(), scenario.recipe());
    }
    recipes.retain(|_, recipe| !recipe.is_default());
    recipes
}

/// Stands for the pairs of a folder that was not searched.
fn skipped(unsearched: &Unsearched) -> JudgedPair {
    let folder = unsearched.folder.display().to_string();
    let heading = PairResult::unjudged(folder, "its scenarios".into(), Expected::Noise);
    PairResult { verdict: Verdict::Skipped, reason: Some(unsearched.to_string()), ..heading }.into()
}
