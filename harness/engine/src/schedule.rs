//! Pipeline schedules as data: a list of actions for each rank. Without pp, the list is each
//! microbatch's forward and then its backward.

use std::collections::{BTreeSet, VecDeque};

use parity_schema::arm::{Schedule, Strategy};
use parity_schema::collective::Phase;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Action {
    /// Forward or backward.
    pub(crate) phase: Phase,
    pub(crate) stage: usize,
    pub(crate) microbatch: usize,
}

impl Action {
    /// The action on another stage that takes this one's output.
    pub(crate) fn receiver(self, stages: usize) -> Option<Self> {
        let stage = match self.phase {
            Phase::Forward => Some(self.stage + 1).filter(|&next| next < stages),
            _ => self.stage.checked_sub(1),
        };
        stage.map(|stage| Self { stage, ..self })
    }
}

/// Some forwards, then a forward and a backward in turn, then the backwards that are left. The
/// three schedules differ in how many forwards come first.
fn actions(strategy: &Strategy, rank: usize) -> VecDeque<Action> {
    let pp = strategy.layout.pp;
    let microbatches = strategy.microbatches;
    let chunks = strategy.stages() / pp;
    // A rank takes a round of microbatches through each of its chunks in turn.
    let rounds = (microbatches / pp).max(1);
    let in_order = |phase: Phase| {
        let mut actions = Vec::new();
        for round in 0..rounds {
            for turn in 0..chunks {
                let chunk = if phase == Phase::Forward { turn } else { chunks - 1 - turn };
                for microbatch in parity_spec::split(microbatches, rounds, round, 1) {
                    actions.push(Action { phase, stage: chunk * pp + rank, microbatch });
                }
            }
        }
        actions
    };
    let ahead = match strategy.schedule {
        Schedule::GPipe if pp > 1 => usize::MAX,
        _ => chunks * (pp - 1 - rank) + (chunks - 1) * microbatches.div_ceil(rounds),
    };
    let mut forwards = in_order(Phase::Forward).into_iter();
    let mut list: VecDeque<Action> = forwards.by_ref().take(ahead).collect();
    for backward in in_order(Phase::Backward) {
        list.extend(forwards.next());
        list.push_back(backward);
    }
    list
}

/// What each pipeline rank does at each tick. Outputs travel between ticks.
pub(crate) fn ticks(strategy: &Strategy) -> Vec<Vec<Option<Action>>> {
    let stages = strategy.stages();
    let mut lists: Vec<_> = (0..strategy.layout.pp).map(|rank| actions(strategy, rank)).collect();
    let mut arrived = BTreeSet::new();
    let mut ticks = Vec::new();
    loop {
        let is_ready = |action: &mut Action| {
            let source = if action.phase == Phase::Forward { 0 } else { stages - 1 };
            action.stage == source || arrived.contains(action)
        };
        let tick: Vec<_> = lists.iter_mut().map(|list| list.pop_front_if(is_ready)).collect();
        if tick.iter().all(Option::is_none) {
            assert!(lists.iter().all(VecDeque::is_empty), "a schedule waits for itself");
            return ticks;
        }
        arrived.extend(tick.iter().flatten().filter_map(|action| action.receiver(stages)));
        ticks.push(tick);
    }
}

#[cfg(test)]
mod tests {
    use parity_schema::arm::Precision;
    use parity_schema::layout::Layout;

    use super::*;

    fn strategy(schedule: Schedule, pp: usize, microbatches: usize) -> Strategy {
        let defaults = Strategy::new(Layout { pp, ..Layout::SINGLE }, Precision::Fp32);
        Strategy { schedule, microbatches, ..defaults }
    }

    #[test]
    fn the_first_rank_runs_ahead_by_what_its_schedule_says() {
        let spelt = |schedule| -> String {
            let letter = |it: &Action| ["F", "f", "B", "b"][2 * it.phase as usize + it.stage / 2];
            actions(&strategy(schedule, 2, 4), 0).iter().map(letter).collect()
        };
        assert_eq!(spelt(Schedule::GPipe), "FFFFBBBB");
        assert_eq!(spelt(Schedule::OneForwardOneBackward), "FFBFBFBB");
        assert_eq!(spelt(Schedule::Interleaved), "FFffFbFbfBfBbbBB");
    }

    #[test]
    fn every_schedule_runs_each_backward_once_and_after_its_forward() {
        for (&schedule, pp, microbatches) in Schedule::ALL
            .iter()
            .flat_map(|it| (1..=9).flat_map(move |pp| (1..=30).map(move |count| (it, pp, count))))
        {
            let strategy = strategy(schedule, pp, microbatches);
            let mut done = BTreeSet::new();
            for action in ticks(&strategy).into_iter().flatten().flatten() {
                assert!(done.insert(action));
                assert!(done.contains(&Action { phase: Phase::Forward, ..action }));
            }
            assert_eq!(done.len(), 2 * strategy.stages() * microbatches);
        }
    }
}
