//! The coordinator: keeps a worker process for each rank, lets a collective go once all of its
//! members want the same one, and ends an arm whose worker dies or falls silent.

mod listener;

use std::collections::BTreeMap;
use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use parity_nn::Failure;

use self::listener::Listener;
use super::matcher::Matcher;
use super::spawn::{self, Process};
use super::wire::{self, FromWorker, ToAgent, ToWorker};
use super::{Sink, Task, interrupted};
use crate::Options;

const POLL: Duration = Duration::from_millis(20);
/// Bounds the reports that wait in memory.
const BACKLOG: usize = 16;

type Incoming = (usize, io::Result<(FromWorker, Vec<u8>)>);

pub(crate) struct Pool {
    options: Options,
    listener: Listener,
    workers: Workers,
    pub(crate) nccl_version: Option<String>,
}

/// Workers that have only ever succeeded together. After a failure, all are replaced.
struct Workers {
    streams: BTreeMap<usize, TcpStream>,
    /// The workers that this process started itself.
    processes: BTreeMap<usize, Process>,
    sender: SyncSender<Incoming>,
    inbox: Receiver<Incoming>,
}

impl Workers {
    fn new() -> Self {
        let (sender, inbox) = sync_channel(BACKLOG);
        Self { streams: BTreeMap::new(), processes: BTreeMap::new(), sender, inbox }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.streams.values().for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
    }
}

impl Pool {
    pub(crate) fn open(options: &Options) -> Result<Self, Failure> {
        let listener = Listener::open(options)?;
        Ok(Self { options: options.clone(), listener, workers: Workers::new(), nccl_version: None })
    }

    pub(crate) fn run(&mut self, task: &Task, nccl: bool, sink: &mut Sink) -> Result<(), Failure> {
        let outcome =
            self.start_workers(task.ranks(), nccl).and_then(|()| self.supervise(task, sink));
        if outcome.is_err() {
            self.workers = Workers::new();
            self.listener.tell_agents(&ToAgent::Stop);
        }
        outcome
    }

    fn check_stop(&self) -> Result<(), Failure> {
        if self.options.stop.load(Ordering::Relaxed) { Err(interrupted()) } else { Ok(()) }
    }

    /// Starts whichever of the first `ranks` workers are not running, and waits for them.
    fn start_workers(&mut self, ranks: usize, nccl: bool) -> Result<(), Failure> {
        let Options { logs, timeout, launcher, .. } = &self.options;
        let started = Instant::now();
        let mut unasked: Vec<usize> =
            (0..ranks).filter(|rank| !self.workers.streams.contains_key(rank)).collect();
        while let Some(absent) = (0..ranks).find(|rank| !self.workers.streams.contains_key(rank)) {
            self.check_stop()?;
            for rank in std::mem::take(&mut unasked) {
                if launcher.is_none() || rank == 0 {
                    let local_rank = launcher.as_ref().map_or(rank, |it| it.local_rank);
                    let rendezvous = &self.listener.rendezvous;
                    let process = spawn::worker(rendezvous, [rank, local_rank], nccl, logs)?;
                    self.workers.processes.insert(rank, process);
                } else if !self.listener.tell_agent(rank, &ToAgent::Start { nccl }) {
                    unasked.push(rank);
                }
            }
            if let Some((handshake, stream)) = self.listener.next_worker(POLL) {
                let failed = |error| Failure(format!("cannot talk to rank {absent}: {error}"));
                stream.set_write_timeout(Some(*timeout)).map_err(failed)?;
                let reader = stream.try_clone().map_err(failed)?;
                let sender = self.workers.sender.clone();
                std::thread::spawn(move || forward(handshake.rank, &reader, &sender));
                self.workers.streams.insert(handshake.rank, stream);
                self.nccl_version = handshake.nccl_version;
            }
            let process = self.workers.processes.get_mut(&absent);
            let problem = match process.and_then(|it| it.child.try_wait().ok().flatten()) {
                Some(status) => format!("ended as it started ({status})"),
                None if started.elapsed() > *timeout => {
                    format!("did not start in {} s", timeout.as_secs())
                }
                None => continue,
            };
            let log = spawn::log_ending(logs, absent);
            return Err(Failure(format!("the worker of rank {absent} {problem}; {log}")));
        }
        Ok(())
    }

    fn supervise(&mut self, task: &Task, sink: &mut Sink) -> Result<(), Failure> {
        let mut matcher = Matcher::new(task.ranks());
        let blame = |matcher: &Matcher<_>, rank: usize, problem: &str| {
            let last = matcher.last_call(rank);
            let log = spawn::log_ending(&self.options.logs, rank);
            Failure(format!("rank {rank} {problem}; {last}; {log}"))
        };
        let tell = |matcher: &Matcher<_>, rank: usize, message: &ToWorker, bytes: &[u8]| {
            wire::send(&self.workers.streams[&rank], message, bytes)
                .map_err(|error| blame(matcher, rank, &format!("cannot be reached ({error})")))
        };
        let order = ToWorker::Run(task.clone());
        (0..task.ranks()).try_for_each(|rank| tell(&matcher, rank, &order, &[]))?;

        let mut heard = Instant::now();
        while !matcher.all_finished() {
            self.check_stop()?;
            let Ok((rank, message)) = self.workers.inbox.recv_timeout(POLL) else {
                if heard.elapsed() < self.options.timeout {
                    continue;
                }
                let silent: Vec<usize> = matcher.running().collect();
                let others = match &silent[1..] {
                    [] => String::new(),
                    others => format!(", and so were ranks {others:?}"),
                };
                let seconds = self.options.timeout.as_secs();
                let problem = format!("was silent for the --timeout of {seconds} s{others}");
                return Err(blame(&matcher, silent[0], &problem));
            };
            heard = Instant::now();
            match message {
                Err(_) if rank >= task.ranks() => {
                    return Err(Failure(format!("the idle worker of rank {rank} died")));
                }
                Err(_) => return Err(blame(&matcher, rank, "died")),
                Ok((FromWorker::Failed(cause), _)) => {
                    return Err(blame(&matcher, rank, &format!("failed: {cause}")));
                }
                Ok((FromWorker::Done, _)) => matcher.finish(rank).map_err(Failure)?,
                Ok((FromWorker::Report(report), bytes)) => {
                    sink(rank, report, &bytemuck::pod_collect_to_vec(&bytes))?;
                }
                Ok((FromWorker::Arrive(signature), bytes)) => {
                    let members = signature.group.members.clone();
                    let sent = signature.rows.clone().map_or_else(Vec::new, |[sent, _]| sent);
                    let Some(all) =
                        matcher.arrive(rank, signature, (bytes, sent)).map_err(Failure)?
                    else {
                        continue;
                    };
                    let (bytes, sent): (Vec<Vec<u8>>, _) = all.into_iter().unzip();
                    let go = ToWorker::Go { lengths: bytes.iter().map(Vec::len).collect(), sent };
                    let joined = bytes.concat();
                    members
                        .into_iter()
                        .try_for_each(|member| tell(&matcher, member, &go, &joined))?;
                }
            }
        }
        Ok(())
    }
}

/// Hands on a worker's messages, and last the error that ended them.
fn forward(rank: usize, stream: &TcpStream, to: &SyncSender<Incoming>) {
    loop {
        let message = wire::receive(stream, u64::MAX);
        let is_last = message.is_err();
        if to.send((rank, message)).is_err() || is_last {
            return;
        }
    }
}
