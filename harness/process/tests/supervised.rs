//! A supervised process ends in a known way, and leaves nothing behind.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use parity_process::{Reach, Supervised, WaitError, log_tail};

/// Turns a hang into a failure. No test that works comes near it.
const PATIENCE: Duration = Duration::from_secs(60);

fn shell(script: &str, folder: &Path, reach: Reach) -> Supervised {
    let mut command = Command::new("sh");
    command.args(["-c", script]).current_dir(folder);
    Supervised::spawn(command, &folder.join("log"), reach).unwrap()
}

fn wait_until(holds: impl Fn() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE);
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn a_failure_has_its_status_and_the_end_of_both_streams() {
    let folder = tempfile::tempdir().unwrap();
    let script = "echo one; echo two; echo; echo three >&2; exit 7";
    let process = shell(script, folder.path(), Reach::Descendants);
    let error = process.wait(PATIENCE, &AtomicBool::new(false)).unwrap_err();
    assert_eq!(error.to_string(), "failed (exit status: 7)");
    assert_eq!(log_tail(&folder.path().join("log"), 2), "two\nthree");
}

#[test]
fn a_timeout_and_the_stop_flag_each_end_the_wait() {
    let folder = tempfile::tempdir().unwrap();
    let sleeper = || shell("exec sleep 600", folder.path(), Reach::Process);
    let timed_out = sleeper().wait(Duration::ZERO, &AtomicBool::new(false));
    assert!(matches!(timed_out, Err(WaitError::TimedOut(_))));
    let stopped = sleeper().wait(PATIENCE, &AtomicBool::new(true));
    assert!(matches!(stopped, Err(WaitError::Interrupted)));
}

#[test]
fn a_descendant_that_left_the_process_group_is_stopped_too() {
    let folder = tempfile::tempdir().unwrap();
    let script = "setsid sh -c 'echo $$ > new; mv new pid; exec sleep 600' & sleep 600";
    let process = shell(script, folder.path(), Reach::Descendants);
    let pid_file = folder.path().join("pid");
    wait_until(|| pid_file.exists());
    let pid = std::fs::read_to_string(pid_file).unwrap();
    // A process that has ended has no working folder, even before it is reaped.
    let is_alive = || Path::new("/proc").join(pid.trim()).join("cwd").exists();
    assert!(is_alive());
    drop(process);
    wait_until(|| !is_alive());
}
