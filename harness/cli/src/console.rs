//! Results go to standard output, and everything else to standard error. A closed pipe is no
//! error: the exit code still gives the verdict.

use std::fs::File;
use std::io::{ErrorKind, Write};

use parity_harness::{Error, Result};
use parity_render::judged::{markdown_summary, terminal_summary};
use parity_schema::judged::JudgedRun;
use serde::Serialize;

pub(crate) fn print(text: &str) -> Result<()> {
    let mut out = anstream::stdout();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Error::Machine(format!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

pub(crate) fn tell(line: &str) {
    let _ = writeln!(std::io::stderr(), "{}", printable(line));
}

/// Messages quote users' files, whose control characters must not reach the terminal.
pub(crate) fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

pub(crate) fn print_json(value: &impl Serialize) -> Result<()> {
    let text = format!("{:#}\n", serde_json::json!(value));
    // JSON leaves DEL as it is, and a stream that strips colours would drop it.
    print(&text.replace('\u{7f}', "\\u007f"))
}

pub(crate) fn print_result(result: &JudgedRun, as_json: bool) -> Result<()> {
    if as_json { print_json(result) } else { print(&terminal_summary(result)) }
}

/// Adds a run to the page of a GitHub Actions job, if this is one.
pub(crate) fn add_step_summary(result: &JudgedRun) {
    let Some(path) = std::env::var_os("GITHUB_STEP_SUMMARY").filter(|path| !path.is_empty()) else {
        return;
    };
    let file = File::options().create(true).append(true).open(&path);
    if let Err(error) = file.and_then(|mut file| writeln!(file, "{}", markdown_summary(result))) {
        tell(&format!("warning: cannot write GITHUB_STEP_SUMMARY: {error}"));
    }
}
