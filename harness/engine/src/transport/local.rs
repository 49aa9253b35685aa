//! Ranks as threads on one device.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};

use parity_kernels::{Device, Tensor};
use parity_nn::{Collective, Failure};

use super::matcher::Matcher;
use super::rank_order::{self, Contribution};
use super::{CallSignature, Sink, Task, Transport, guarded, interrupted};
use crate::rank::RankContext;
use crate::report::{Report, Reporter};

/// A call that every member has arrived at.
struct MatchedCall {
    contributions: Vec<Contribution>,
    /// An output that is the same for all is worked out once.
    common: OnceLock<Tensor>,
}

struct MatchState {
    matcher: Matcher<Contribution>,
    /// By rank, the call whose output it has yet to take.
    matched: Vec<Option<Arc<MatchedCall>>>,
    /// The first failure, which ends every rank.
    failure: Option<Failure>,
}

/// What the threads of one run have in common.
struct World<'a, 'sink> {
    state: Mutex<MatchState>,
    /// One for each rank, so that a call wakes its members alone.
    wakeups: Vec<Condvar>,
    sink: &'a Sink<'sink>,
    stop: &'a AtomicBool,
}

struct Thread<'a, 'world, 'sink> {
    world: &'a World<'world, 'sink>,
    rank: usize,
}

impl World<'_, '_> {
    fn state(&self) -> MutexGuard<'_, MatchState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends every rank, and returns the run's first failure.
    fn fail(&self, state: &mut MatchState, failure: Failure) -> Failure {
        self.wakeups.iter().for_each(Condvar::notify_one);
        state.failure.get_or_insert(failure).clone()
    }

    fn finish(&self, rank: usize, outcome: Result<(), Failure>) {
        let mut state = self.state();
        let is_only_rank = self.wakeups.len() == 1;
        let outcome = match outcome {
            Ok(()) => state.matcher.finish(rank),
            Err(failure) if is_only_rank => Err(failure),
            Err(failure) => {
                let last_call = state.matcher.last_call(rank);
                Err(Failure(format!("rank {rank} failed: {failure}; {last_call}")))
            }
        };
        if let Err(failure) = outcome {
            self.fail(&mut state, failure);
        }
    }
}

impl Transport for Thread<'_, '_, '_> {
    fn run(
        &self,
        signature: CallSignature,
        collective: &Collective,
        x: Tensor,
    ) -> Result<Tensor, Failure> {
        let world = self.world;
        let index = signature.index(self.rank);
        let group = signature.group.clone();
        let contribution = Contribution::new(&signature, x);
        let mut state = world.state();
        match state.matcher.arrive(self.rank, signature, contribution) {
            Err(failure) => return Err(world.fail(&mut state, failure)),
            Ok(None) => {}
            Ok(Some(contributions)) => {
                let matched = Arc::new(MatchedCall { contributions, common: OnceLock::new() });
                for &member in &group.members {
                    state.matched[member] = Some(matched.clone());
                    world.wakeups[member].notify_one();
                }
            }
        }
        let matched = loop {
            if let Some(failure) = &state.failure {
                return Err(failure.clone());
            }
            if let Some(matched) = state.matched[self.rank].take() {
                break matched;
            }
            state = world.wakeups[self.rank].wait(state).unwrap_or_else(PoisonError::into_inner);
        };
        drop(state);
        let output = || rank_order::output(collective, &matched.contributions, index, group.run);
        Ok(match collective {
            Collective::AllReduce(_) | Collective::AllGather => {
                matched.common.get_or_init(output).clone()
            }
            _ => output(),
        })
    }
}

impl Reporter for Thread<'_, '_, '_> {
    fn send(&self, report: Report, values: &[f32]) -> Result<(), Failure> {
        (self.world.sink)(self.rank, report, values)
    }

    fn check_running(&self) -> Result<(), Failure> {
        if self.world.stop.load(Ordering::Relaxed) { Err(interrupted()) } else { Ok(()) }
    }
}

pub(crate) fn run(
    task: &Task,
    device: &Device,
    stop: &AtomicBool,
    sink: &Sink,
) -> Result<(), Failure> {
    run_threads(task.ranks(), device, stop, sink, &*task.program()?)
}

fn run_threads(
    ranks: usize,
    device: &Device,
    stop: &AtomicBool,
    sink: &Sink,
    program: &(dyn Fn(RankContext) -> Result<(), Failure> + Sync),
) -> Result<(), Failure> {
    let state =
        MatchState { matcher: Matcher::new(ranks), matched: vec![None; ranks], failure: None };
    let wakeups = (0..ranks).map(|_| Condvar::new()).collect();
    let world = &World { state: Mutex::new(state), wakeups, sink, stop };
    std::thread::scope(|scope| {
        for rank in 0..ranks {
            let body = move || {
                let thread = &Thread { world, rank };
                let context = RankContext {
                    rank,
                    device: device.clone(),
                    transport: thread,
                    reporter: thread,
                };
                world.finish(rank, guarded(|| program(context)));
            };
            let named = std::thread::Builder::new().name(format!("rank {rank}"));
            if let Err(error) = named.spawn_scoped(scope, body) {
                world.finish(rank, Err(Failure(format!("its thread did not start: {error}"))));
            }
        }
    });
    let failure = world.state().failure.take();
    match failure {
        Some(failure) => Err(failure),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests;
