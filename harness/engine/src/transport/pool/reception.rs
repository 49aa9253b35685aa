//! The coordinator's listening socket. It admits the peers that know this run's token.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use parity_nn::Failure;

use crate::transport::wire::{self, GREETING_BYTES, Greeting, Invitation, ToAgent};
use crate::{Launcher, Options};

const GREETING_TIME: Duration = Duration::from_secs(10);

pub(super) struct Reception {
    pub(super) invitation: Invitation,
    arrivals: Receiver<(Greeting, TcpStream)>,
    agents: BTreeMap<usize, TcpStream>,
    /// Under a launcher: the invitation's file, and the number of agents.
    posted: Option<(PathBuf, usize)>,
}

impl Reception {
    pub(super) fn open(options: &Options) -> Result<Self, Failure> {
        let host = options.address.as_deref().unwrap_or("127.0.0.1");
        let failed = |error| Failure(format!("cannot wait for workers at {host}: {error}"));
        let listener = TcpListener::bind((host, 0)).map_err(failed)?;
        // The standard library keys each `RandomState` from the system's randomness.
        let token =
            [0, 1].map(|half| format!("{:016x}", RandomState::new().hash_one(half))).concat();
        let invitation = Invitation { address: listener.local_addr().map_err(failed)?, token };

        let mut posted = None;
        if let Some(launcher) = &options.launcher {
            let path = Launcher::invitation_path(&options.logs);
            std::fs::create_dir_all(&options.logs).map_err(failed)?;
            // A temporary file is readable by its owner alone.
            let mut file = tempfile::NamedTempFile::new_in(&options.logs).map_err(failed)?;
            write!(file, "{}", serde_json::json!(invitation)).map_err(failed)?;
            file.persist(&path).map_err(|failure| failed(failure.error))?;
            posted = Some((path, launcher.world - 1));
        }

        let (sender, arrivals) = channel();
        let token = invitation.token.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let sender = sender.clone();
                let token = token.clone();
                std::thread::spawn(move || admit(stream, &token, &sender));
            }
        });
        Ok(Self { invitation, arrivals, agents: BTreeMap::new(), posted })
    }

    /// Waits for one arrival. An agent is kept here.
    pub(super) fn next_worker(&mut self, patience: Duration) -> Option<(Greeting, TcpStream)> {
        let (greeting, stream) = self.arrivals.recv_timeout(patience).ok()?;
        if !greeting.is_agent {
            return Some((greeting, stream));
        }
        self.agents.insert(greeting.rank, stream);
        None
    }

    /// Returns whether the agent was there to be told.
    pub(super) fn tell_agent(&self, rank: usize, message: &ToAgent) -> bool {
        self.agents.get(&rank).is_some_and(|agent| wire::send(agent, message, &[]).is_ok())
    }

    pub(super) fn tell_agents(&self, message: &ToAgent) {
        for &rank in self.agents.keys() {
            self.tell_agent(rank, message);
        }
    }
}

impl Drop for Reception {
    /// An agent that has not come yet would wait in vain, so it is given a moment.
    fn drop(&mut self) {
        let (Some((path, agents)), started) = (self.posted.take(), Instant::now()) else { return };
        while self.agents.len() < agents && started.elapsed() < GREETING_TIME {
            self.next_worker(Duration::from_millis(50));
        }
        self.tell_agents(&ToAgent::Exit);
        // A file that stays behind only invites agents to a closed port.
        let _ = std::fs::remove_file(path);
    }
}

fn admit(
    stream: TcpStream,
    token: &str,
    arrivals: &Sender<(Greeting, TcpStream)>,
) -> io::Result<()> {
    stream.set_read_timeout(Some(GREETING_TIME))?;
    let (greeting, _) = wire::receive::<Greeting>(&stream, GREETING_BYTES)?;
    if greeting.token != token {
        return Ok(());
    }
    stream.set_read_timeout(None)?;
    stream.set_nodelay(true)?;
    if greeting.is_agent {
        wire::send(&stream, &ToAgent::Welcome, &[])?;
    }
    arrivals.send((greeting, stream)).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Hardware;

    #[test]
    fn only_this_runs_peers_are_admitted_and_only_on_loopback() {
        let mut reception = Reception::open(&Options::new(Hardware::Cpu, PathBuf::new())).unwrap();
        assert!(reception.invitation.address.ip().is_loopback());
        let greet = |rank, token: &str| {
            let greeting =
                Greeting { token: token.into(), rank, is_agent: false, nccl_version: None };
            reception.invitation.connect(&greeting).unwrap()
        };
        let stranger = greet(7, "another run's");
        assert!(wire::receive::<ToAgent>(&stranger, GREETING_BYTES).is_err());
        let _peer = greet(1, &reception.invitation.token);
        assert_eq!(reception.next_worker(GREETING_TIME).unwrap().0.rank, 1);
        assert!(reception.next_worker(Duration::ZERO).is_none());
    }
}
