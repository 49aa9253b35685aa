//! When, where and how a run was started.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::SystemTime;

use parity_schema::result::{Platform, RunResult};

use crate::console::shell_line;

/// What git printed, or what it complained of.
pub(crate) fn git(folder: &Path, args: &[&str]) -> Result<String, String> {
    let mut command = Command::new("git");
    // A hook's or a bisect's variables would point git at another checkout.
    for name in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"] {
        command.env_remove(name);
    }
    command.arg("--no-optional-locks").arg("-C").arg(folder).args(args).stdin(Stdio::null());
    let output = command.output().map_err(|error| format!("cannot run git: {error}"))?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// This process's arguments, after the program's name.
pub(crate) fn arguments() -> Vec<String> {
    std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect()
}

/// A result with no pairs yet.
pub(crate) fn begin(platform: Platform) -> RunResult {
    let now = chrono::DateTime::<chrono::Utc>::from(SystemTime::now());
    RunResult {
        format: parity_schema::FORMAT,
        started: now.to_rfc3339_opts(chrono::SecondsFormat::Secs, true),
        command: format!("parity {}", shell_line(arguments())),
        commit: git(Path::new("."), &["rev-parse", "HEAD"]).ok(),
        platform,
        ..RunResult::default()
    }
}
