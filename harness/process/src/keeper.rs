//! A process between `parity` and a command, so that nothing of the command outlives either.
//!
//! The keeper is a subreaper: every orphan of the command becomes its child, whatever session or
//! environment it has taken. It holds one end of a socket. When the other closes, because `parity`
//! is done with the command or has been killed, it ends them all.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::{Pid, getppid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::tree::processes;
use crate::{GRACE, POLL, on_termination};

/// The one argument that makes a `parity` process a keeper.
pub const KEEPER_COMMAND: &str = "__keeper";
/// A process that is stuck in a driver cannot be killed, and is not waited for longer than this.
pub(crate) const KILL_PATIENCE: Duration = Duration::from_secs(10);

/// What a keeper is to run. The command's variables must not apply to the keeper itself.
#[derive(Serialize, Deserialize)]
struct Order {
    program: OsString,
    args: Vec<OsString>,
    env: Vec<(OsString, Option<OsString>)>,
    cwd: Option<OsString>,
}

impl Order {
    fn of(command: &Command) -> Self {
        let env = command.get_envs().map(|(name, value)| (name.into(), value.map(OsString::from)));
        Self {
            program: command.get_program().into(),
            args: command.get_args().map(OsString::from).collect(),
            env: env.collect(),
            cwd: command.get_current_dir().map(OsString::from),
        }
    }

    fn command(self) -> Command {
        let mut command = Command::new(self.program);
        command.args(self.args).stdin(Stdio::null()).process_group(0);
        for (name, value) in self.env {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        if let Some(cwd) = self.cwd {
            command.current_dir(PathBuf::from(cwd));
        }
        command
    }
}

/// The keeper's first answer: the command's process id, or why it has none.
type Start = Result<u32, String>;

/// One end of the socket. Each message is a line of JSON.
struct Line(BufReader<UnixStream>);

impl Line {
    fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let text = serde_json::to_string(message)? + "\n";
        self.0.get_ref().write_all(text.as_bytes())
    }

    fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut text = String::new();
        if self.0.read_line(&mut text)? == 0 {
            return Err(io::Error::other("its keeper process has ended"));
        }
        Ok(serde_json::from_str(&text)?)
    }
}

/// `parity`'s side of a keeper.
pub(crate) struct Keeper {
    line: Line,
    /// The command's process id, which is its group's too.
    pub(crate) command: u32,
}

impl Keeper {
    /// Starts `keeper`, and has it start `command` with the same output streams.
    pub(crate) fn spawn(mut keeper: Command, command: &Command) -> io::Result<(Child, Self)> {
        let (ours, theirs) = UnixStream::pair()?;
        // In a group of its own, it survives a signal to all of ours.
        keeper.arg(KEEPER_COMMAND).stdin(OwnedFd::from(theirs)).process_group(0);
        let mut child = keeper.spawn()?;
        // It holds a copy of the keeper's end, which would hide the keeper's death.
        drop(keeper);
        let mut line = Line(BufReader::new(ours));
        let start = line.send(&Order::of(command)).and_then(|()| line.receive::<Start>());
        match start.and_then(|start| start.map_err(io::Error::other)) {
            Ok(command) => Ok((child, Self { line, command })),
            Err(error) => {
                drop(line);
                child.wait()?;
                Err(error)
            }
        }
    }

    /// How the command ended. Call this once, after the keeper has.
    pub(crate) fn command_status(&mut self) -> io::Result<ExitStatus> {
        self.line.receive().map(ExitStatus::from_raw)
    }

    pub(crate) fn dismiss(&self) {
        // This fails only where the keeper has ended already.
        let _ = self.line.0.get_ref().shutdown(Shutdown::Write);
    }
}

/// The whole life of a process that was started with [`KEEPER_COMMAND`].
pub fn serve_as_keeper() -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut lifeline = socket.try_clone()?;
    let mut line = Line(BufReader::new(socket));
    let order: Order = line.receive()?;
    prctl::set_child_subreaper(true)?;
    // So that `pkill parity` leaves it to do its work.
    prctl::set_name(c"trainer-keeper")?;
    // A command that signals its parent means `parity`.
    let parent = getppid();
    on_termination(move |signal| {
        if getppid() == parent {
            let _ = kill(parent, signal);
        }
    })?;

    let mut command = match order.command().spawn() {
        Ok(command) => command,
        Err(error) => return line.send(&Start::Err(error.to_string())),
    };
    // If `parity` is gone by now, the lifeline says so.
    let _ = line.send(&Start::Ok(command.id()));
    let dismissal = std::thread::spawn(move || lifeline.read(&mut [0]).map(drop));
    let status = watch(&mut command, || dismissal.is_finished());
    end_all_children();
    match status? {
        Some(status) => line.send(&status.into_raw()),
        None => Ok(()),
    }
}

/// Waits for the command's end. Once dismissed, it asks for that, and waits only a moment longer.
fn watch(command: &mut Child, is_dismissed: impl Fn() -> bool) -> io::Result<Option<ExitStatus>> {
    let pid = Pid::from_raw(command.id() as i32);
    let mut asked = None;
    loop {
        if let Some(status) = command.try_wait()? {
            return Ok(Some(status));
        }
        reap_orphans(pid);
        if asked.is_none() && is_dismissed() {
            let _ = killpg(pid, Signal::SIGTERM);
            asked = Some(Instant::now());
        }
        if asked.is_some_and(|asked| asked.elapsed() > GRACE) {
            return Ok(None);
        }
        std::thread::sleep(POLL);
    }
}

/// Leaves the command itself to be waited for.
fn reap_orphans(command: Pid) {
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    while let Some(orphan) = waitid(Id::All, peek).ok().and_then(|status| status.pid()) {
        if orphan == command || waitpid(orphan, None).is_err() {
            return;
        }
    }
}

/// A killed child's own children become ours, and go in the next round.
fn end_all_children() {
    let started = Instant::now();
    while let Ok(status) = waitpid(None, Some(WaitPidFlag::WNOHANG)) {
        if status != WaitStatus::StillAlive {
            continue;
        }
        if started.elapsed() > KILL_PATIENCE {
            return;
        }
        for process in processes().filter(|process| process.parent() == Some(Pid::this())) {
            let _ = kill(process.pid, Signal::SIGKILL);
        }
        std::thread::sleep(POLL);
    }
}
