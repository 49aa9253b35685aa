//! The output folder: one run at a time, and every file replaced in one step.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use parity_render::{write_atomically, write_reports};
use parity_schema::result::RunResult;

use crate::{Error, Result};

pub(crate) const LOCK_FILE: &str = ".parity-lock";
const RESULT_FILE: &str = "result.json";
/// A diff of a million steps stays well below this.
const MAX_RESULT_BYTES: u64 = 4 << 30;
/// In a folder that is not parity's, a file by one of these names is somebody else's.
const WRITTEN: [&str; 8] = [
    RESULT_FILE,
    "losses.csv",
    "junit.xml",
    "summary.md",
    "report.html",
    "history.html",
    "history.md",
    "shrunk.toml",
];
const SCRATCH_PREFIX: &str = ".parity-scratch-";

/// Reads a folder's `result.json`, or that file itself.
pub fn read_result(path: &Path) -> Result<RunResult> {
    let path = if path.is_dir() { path.join(RESULT_FILE) } else { path.to_owned() };
    let text = parity_spec::read_text(&path, MAX_RESULT_BYTES)?;
    RunResult::from_json(&text)
        .map_err(|error| Error::BadInput(format!("{}: {error}", path.display())))
}

/// Writes `result.json` and every report into `out`, as a run does.
pub fn write_result(result: &RunResult, out: &Path) -> Result<()> {
    OutFolder::open(out)?.write_everything(result)
}

pub(crate) struct OutFolder {
    /// Absolute.
    pub(crate) path: PathBuf,
    scratch: tempfile::TempDir,
    _lock: File,
}

impl OutFolder {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path).map_err(Error::writing(path))?;
        check_is_ours(&path)?;
        std::fs::create_dir_all(&path).map_err(Error::writing(&path))?;
        let lock = lock(&path)?;
        for entry in path.read_dir().map_err(Error::writing(&path))?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(SCRATCH_PREFIX) {
                // A killed run left it. If it will not go, it only takes up space.
                let _ = std::fs::remove_dir_all(entry.path());
            }
        }
        let scratch = tempfile::Builder::new().prefix(SCRATCH_PREFIX).tempdir_in(&path);
        let scratch = scratch.map_err(Error::writing(&path))?;
        Ok(Self { path, scratch, _lock: lock })
    }

    /// For files that last only as long as the run.
    pub(crate) fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub(crate) fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.path.join(name);
        write_atomically(&path, text.as_bytes()).map_err(Error::writing(&path))
    }

    pub(crate) fn write_result(&self, result: &RunResult) -> Result<()> {
        self.write(RESULT_FILE, &format!("{:#}\n", serde_json::json!(result)))
    }

    pub(crate) fn write_everything(&self, result: &RunResult) -> Result<()> {
        self.write_result(result)?;
        write_reports(result, &self.path)?;
        Ok(())
    }
}

fn check_is_ours(folder: &Path) -> Result<()> {
    let mut files = WRITTEN.iter().map(|name| folder.join(name));
    let Some(taken) = files.find(|file| file.exists()) else { return Ok(()) };
    if folder.join(LOCK_FILE).exists() || read_result(folder).is_ok() {
        return Ok(());
    }
    Err(Error::BadInput(format!("parity did not write {}; choose another --out", taken.display())))
}

fn lock(folder: &Path) -> Result<File> {
    let path = folder.join(LOCK_FILE);
    let file = File::options().create(true).append(true).open(&path);
    let file = file.map_err(Error::writing(&path))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::Busy(folder.to_owned())),
        // Some network file systems have no locks, and a run there must still be possible.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
    }
}
