//! Guesses how long a run will still take.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::pair::PairRun;
use crate::plan::{PlannedScenario, noise_preview};

/// A step that exports whole tensors, as an arm's probe or a replay does, counts as so many.
const STEPS_IN_AN_EXPORT: usize = 4;

/// The work that was planned, and how much of it is done.
#[derive(Clone, Copy)]
struct Count {
    planned: f64,
    done: f64,
}

impl Count {
    fn time_left(self, elapsed: Duration) -> Option<Duration> {
        let factor = (self.planned - self.done) / self.done;
        Duration::try_from_secs_f64(factor * elapsed.as_secs_f64()).ok()
    }
}

/// Counts the engine's steps, each by its size. A trainer's speed is not known, so a run with one
/// counts its pairs.
pub(super) struct Pace {
    started: Instant,
    counts_steps: bool,
    count: Mutex<Count>,
}

fn step_size(scenario: &PlannedScenario) -> f64 {
    scenario.engine_inputs().map_or(0.0, |inputs| {
        let tokens = inputs.training.global_batch * inputs.training.seq_len;
        tokens as f64 * inputs.table.elements() as f64
    })
}

/// `None` if a trainer has a part in them. What several pairs share counts once.
fn planned_steps(pairs: &[&PairRun]) -> Option<f64> {
    let mut arms = BTreeSet::new();
    let mut references = BTreeSet::new();
    let mut planned = 0.0;
    for run in pairs {
        let whole = run.scenario.steps.unwrap_or(0);
        let probes = run.scenario.engine_inputs().map_or(0, |inputs| inputs.probes().len());
        let mut steps = 0;
        for arm in run.pair.arms() {
            if run.scenario.scenario.trainer_of(arm).is_some() {
                return None;
            }
            let runner = run.runner(arm);
            if runner.scratch_key().is_some_and(|key| arms.insert(key)) {
                let repeat = runner.repetition(false).and_then(|repeat| repeat.steps);
                steps += whole + probes * (STEPS_IN_AN_EXPORT - 1) + repeat.unwrap_or(0);
            }
        }
        if let Some(noise) = noise_preview(run.scenario, run.planned) {
            let precision = run.planned.noise_layout.map(|it| it.runs.precision);
            if references.insert((&run.scenario.scenario.name, precision)) {
                steps += noise.whole_runs * whole;
            }
            steps += noise.single_steps * STEPS_IN_AN_EXPORT;
        }
        planned += steps as f64 * step_size(run.scenario);
    }
    Some(planned)
}

impl Pace {
    pub(super) fn new(pairs: &[&PairRun]) -> Self {
        let steps = planned_steps(pairs);
        let count = Count { planned: steps.unwrap_or(pairs.len() as f64), done: 0.0 };
        Self { started: Instant::now(), counts_steps: steps.is_some(), count: Mutex::new(count) }
    }

    fn advance(&self, work: f64) -> Option<Duration> {
        let mut count = self.count.lock().unwrap_or_else(PoisonError::into_inner);
        count.done += work;
        count.time_left(self.started.elapsed())
    }

    /// A new guess, if steps are what it counts.
    pub(super) fn after_step(
        &self,
        scenario: &PlannedScenario,
        exports: bool,
    ) -> Option<Option<Duration>> {
        let steps = if exports { STEPS_IN_AN_EXPORT } else { 1 };
        self.counts_steps.then(|| self.advance(steps as f64 * step_size(scenario)))
    }

    /// A new guess, if pairs are what it counts.
    pub(super) fn after_pair(&self) -> Option<Option<Duration>> {
        (!self.counts_steps).then(|| self.advance(1.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rest_goes_at_the_pace_so_far() {
        let left = |done| Count { planned: 8.0, done }.time_left(Duration::from_secs(10));
        assert_eq!(left(2.0), Some(Duration::from_secs(30)));
        assert_eq!([left(0.0), left(9.0)], [None, None]);
    }
}
