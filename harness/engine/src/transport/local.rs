//! Ranks as threads on one device.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};

use parity_kernels::{Device, Tensor};
use parity_nn::{Collective, Failure};

use super::matcher::Matcher;
use super::rank_order::{self, Offer};
use super::{Meeting, Sink, Task, Transport, guarded, interrupted};
use crate::rank::Wiring;
use crate::report::{Link, Report};

/// A call that every member has come to.
struct Met {
    offers: Vec<Offer>,
    /// An output that is the same for all is worked out once.
    common: OnceLock<Tensor>,
}

struct Board {
    matcher: Matcher<Offer>,
    met: Vec<Option<Arc<Met>>>,
    /// The first failure, which ends every rank.
    failure: Option<Failure>,
}

struct Hub<'a, 'sink> {
    board: Mutex<Board>,
    /// One for each rank, so that a call wakes its members alone.
    bells: Vec<Condvar>,
    sink: Mutex<&'a mut Sink<'sink>>,
    stop: &'a AtomicBool,
}

struct Thread<'a, 'hub, 'sink> {
    hub: &'a Hub<'hub, 'sink>,
    rank: usize,
}

impl Hub<'_, '_> {
    fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fail(&self, board: &mut Board, problem: String) -> Failure {
        self.bells.iter().for_each(Condvar::notify_one);
        board.failure.get_or_insert(Failure(problem)).clone()
    }

    fn finish(&self, rank: usize, outcome: Result<(), Failure>) {
        let mut board = self.board();
        let outcome = outcome
            .map_err(|failure| match self.bells.len() {
                1 => failure.0,
                _ => format!("rank {rank} failed: {failure}; {}", board.matcher.last_call(rank)),
            })
            .and_then(|()| board.matcher.finish(rank));
        if let Err(problem) = outcome {
            self.fail(&mut board, problem);
        }
    }
}

impl Transport for Thread<'_, '_, '_> {
    fn run(&self, meeting: Meeting, collective: &Collective, x: Tensor) -> Result<Tensor, Failure> {
        let hub = self.hub;
        let index = meeting.index(self.rank);
        let group = meeting.group.clone();
        let offer = Offer::new(&meeting, x);
        let mut board = hub.board();
        match board.matcher.arrive(self.rank, meeting, offer) {
            Err(problem) => return Err(hub.fail(&mut board, problem)),
            Ok(None) => {}
            Ok(Some(offers)) => {
                let met = Arc::new(Met { offers, common: OnceLock::new() });
                for &member in &group.members {
                    board.met[member] = Some(met.clone());
                    hub.bells[member].notify_one();
                }
            }
        }
        let met = loop {
            if let Some(failure) = &board.failure {
                return Err(failure.clone());
            }
            match board.met[self.rank].take() {
                Some(met) => break met,
                None => {
                    board = hub.bells[self.rank].wait(board).unwrap_or_else(PoisonError::into_inner)
                }
            }
        };
        drop(board);
        let output = || rank_order::output(collective, &met.offers, index, group.run);
        Ok(match collective {
            Collective::AllReduce(_) | Collective::AllGather => {
                met.common.get_or_init(output).clone()
            }
            _ => output(),
        })
    }
}

impl Link for Thread<'_, '_, '_> {
    fn send(&self, report: Report, values: &[f32]) -> Result<(), Failure> {
        self.hub.sink.lock().unwrap_or_else(PoisonError::into_inner)(self.rank, report, values)
    }

    fn check_running(&self) -> Result<(), Failure> {
        if self.hub.stop.load(Ordering::Relaxed) { Err(interrupted()) } else { Ok(()) }
    }
}

pub(crate) fn run(
    task: &Task,
    device: &Device,
    stop: &AtomicBool,
    sink: &mut Sink,
) -> Result<(), Failure> {
    run_threads(task.ranks(), device, stop, sink, &*task.program()?)
}

fn run_threads(
    ranks: usize,
    device: &Device,
    stop: &AtomicBool,
    sink: &mut Sink,
    program: &(dyn Fn(Wiring) -> Result<(), Failure> + Sync),
) -> Result<(), Failure> {
    let board = Board { matcher: Matcher::new(ranks), met: vec![None; ranks], failure: None };
    let bells = (0..ranks).map(|_| Condvar::new()).collect();
    let hub = &Hub { board: Mutex::new(board), bells, sink: Mutex::new(sink), stop };
    std::thread::scope(|scope| {
        for rank in 0..ranks {
            let body = move || {
                let thread = &Thread { hub, rank };
                let wiring =
                    Wiring { rank, device: device.clone(), transport: thread, link: thread };
                hub.finish(rank, guarded(|| program(wiring)));
            };
            let named = std::thread::Builder::new().name(format!("rank {rank}"));
            if let Err(error) = named.spawn_scoped(scope, body) {
                hub.finish(rank, Err(Failure(format!("its thread did not start: {error}"))));
            }
        }
    });
    hub.board().failure.take().map_or(Ok(()), Err)
}

#[cfg(test)]
mod tests;
