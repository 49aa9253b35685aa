//! Why a log was refused, and the pieces that messages are made of.

use std::io;
use std::path::{Path, PathBuf};

/// The class of a refusal, for callers that act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogErrorKind {
    /// The file could not be opened or unpacked.
    Unreadable,
    /// The file, a value in it, or the pattern does not parse.
    Malformed,
    /// The file or folder is past a limit on size, depth or count.
    OverLimit,
    /// The file holds no training loss, or only a pipeline stage's dummy.
    NoLoss,
    /// The file can be read in several ways; the message lists them.
    Ambiguous,
    /// The metric that was asked for is not in the file.
    UnknownMetric,
}

/// Why a log was refused. It displays as `path, line N: message`.
#[derive(Debug, thiserror::Error)]
#[error("{}: {message}", location(.path, .line))]
pub struct LogError {
    /// The class of the cause; the message has the details.
    pub kind: LogErrorKind,
    /// The file at fault, which may be inside the folder that was given.
    pub path: PathBuf,
    /// Counted from 1; `None` if no one line is at fault, or the format has no lines.
    pub line: Option<u32>,
    /// The cause, then what to do about it.
    pub message: String,
}

fn location(path: &Path, line: &Option<u32>) -> String {
    match line {
        Some(line) => format!("{}, line {line}", path.display()),
        None => path.display().to_string(),
    }
}

/// A [`LogError`] that does not know its file yet.
#[derive(Debug)]
pub(super) struct Problem {
    kind: LogErrorKind,
    line: Option<u32>,
    message: String,
}

impl Problem {
    pub(super) fn new(kind: LogErrorKind, message: impl Into<String>) -> Self {
        Self { kind, line: None, message: message.into() }
    }

    pub(super) fn malformed(message: impl Into<String>) -> Self {
        Self::new(LogErrorKind::Malformed, message)
    }

    pub(super) fn over_limit(message: impl Into<String>) -> Self {
        Self::new(LogErrorKind::OverLimit, message)
    }

    /// Line 0 stands for a format without lines.
    pub(super) fn at(self, line: u32) -> Self {
        Self { line: (line > 0).then_some(line), ..self }
    }

    pub(super) fn in_file(self, path: &Path) -> LogError {
        LogError { kind: self.kind, path: path.to_owned(), line: self.line, message: self.message }
    }
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        let advice = match error.kind() {
            io::ErrorKind::FileTooLarge => return Self::over_limit(error.to_string()),
            io::ErrorKind::NotFound => "check the path",
            io::ErrorKind::PermissionDenied => "check its permissions",
            _ => "if it is damaged or cut short, copy it again",
        };
        Self::new(LogErrorKind::Unreadable, format!("cannot be read: {error}; {advice}"))
    }
}

/// ` (line N)`, or nothing in a format without lines.
pub(super) fn on_line(line: u32) -> String {
    if line == 0 { String::new() } else { format!(" (line {line})") }
}

/// The start of some text from a log, safe to print.
pub(super) fn excerpt(text: &[u8]) -> String {
    String::from_utf8_lossy(&text[..text.len().min(40)]).replace(char::is_control, " ")
}

/// One item a line, for the end of a message.
pub(super) fn listing(items: impl IntoIterator<Item = String>) -> String {
    const SHOWN: usize = 40;
    let mut items = items.into_iter();
    let mut text = String::new();
    for item in items.by_ref().take(SHOWN) {
        text.push_str("\n  ");
        text.push_str(&item);
    }
    match items.count() {
        0 => text,
        more => format!("{text}\n  and {more} more"),
    }
}
