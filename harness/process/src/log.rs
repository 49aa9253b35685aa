//! The end of a process's output, to quote in an error.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

/// A log may be gigabytes, and a message should fit on a screen.
const TAIL_BYTES: u64 = 4096;

/// The last `count` lines of a log that are not blank. Empty if it cannot be read.
pub fn log_tail(log: &Path, count: usize) -> String {
    let bytes = last_bytes(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<&str> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}

fn last_bytes(log: &Path) -> io::Result<Vec<u8>> {
    if !log.is_file() {
        return Ok(Vec::new());
    }
    let mut file = File::open(log)?;
    let start = file.metadata()?.len().saturating_sub(TAIL_BYTES);
    file.seek(SeekFrom::Start(start))?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}
