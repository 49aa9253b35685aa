//! Runs one command to its end, keeps its output, and leaves none of its processes behind.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::console::shell_line;

const POLL: Duration = Duration::from_millis(10);
/// What a launcher gets to stop its remote tasks.
const GRACE: Duration = Duration::from_secs(3);
/// Marks every descendant, also those that leave the process group, as torchrun's do.
const MARK: &str = "PARITY_COMMAND";
const LINES_SHOWN: usize = 12;

#[derive(Debug)]
pub(super) struct Invocation {
    pub(super) words: Vec<String>,
    pub(super) env: Vec<(String, String)>,
    pub(super) cwd: PathBuf,
    pub(super) timeout: Duration,
}

impl Invocation {
    pub(super) fn run(&self, log: &Path, stop: &AtomicBool) -> Result<(), String> {
        let (line, mark) =
            (shell_line(&self.words), format!("{} {}", std::process::id(), log.display()));
        let program = match &self.words[0] {
            relative if relative.contains('/') => self.cwd.join(relative),
            name => name.into(),
        };
        let start = || {
            let output = File::create(log)?;
            let mut command = Command::new(program);
            command
                .args(&self.words[1..])
                .envs(self.env.clone())
                .env(MARK, &mark)
                .current_dir(&self.cwd);
            command
                .stdin(Stdio::null())
                .stdout(output.try_clone()?)
                .stderr(output)
                .process_group(0)
                .spawn()
        };
        let mut child = start()
            .map_err(|error| format!("cannot start `{line}` in {}: {error}", self.cwd.display()))?;
        let (group, started) = (Pid::from_raw(child.id() as i32), Instant::now());
        let problem = loop {
            match child.try_wait() {
                Ok(Some(status)) => {
                    break (!status.success()).then(|| format!("failed ({status})"));
                }
                Ok(None) if stop.load(Ordering::Relaxed) => break Some("was interrupted".into()),
                Ok(None) if started.elapsed() > self.timeout => {
                    break Some(format!(
                        "timed out after {} s; raise the trainer's `timeout`",
                        self.timeout.as_secs_f64()
                    ));
                }
                Ok(None) => std::thread::sleep(POLL),
                Err(error) => break Some(format!("was lost ({error})")),
            }
        };

        // Each of these fails only where nothing is left to stop.
        let (_, asked) = (killpg(group, Signal::SIGTERM), Instant::now());
        while matches!(child.try_wait(), Ok(None)) && asked.elapsed() < GRACE {
            std::thread::sleep(POLL);
        }
        let _ = killpg(group, Signal::SIGKILL);
        kill_marked(&mark);
        let _ = child.wait();
        problem.map_or(Ok(()), |problem| {
            Err(format!(
                "`{line}` {problem}; its output, in {}, ends:\n{}",
                log.display(),
                ending(log, LINES_SHOWN)
            ))
        })
    }
}

fn kill_marked(mark: &str) {
    let entry = format!("{MARK}={mark}");
    for process in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Some(pid) = process.file_name().to_str().and_then(|name| name.parse().ok()) else {
            continue;
        };
        let environment = std::fs::read(process.path().join("environ")).unwrap_or_default();
        if environment.split(|&byte| byte == 0).any(|it| it == entry.as_bytes()) {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
    }
}

/// The last lines of a log.
pub(super) fn ending(log: &Path, lines: usize) -> String {
    let mut bytes = Vec::new();
    // A log that cannot be read has no ending to show.
    let _ = File::open(log).and_then(|mut file| {
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(4096)))?;
        file.read_to_end(&mut bytes)
    });
    let text = String::from_utf8_lossy(&bytes);
    let all: Vec<&str> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    all[all.len().saturating_sub(lines)..].join("\n")
}
