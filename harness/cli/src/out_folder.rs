//! `--out`: one run at a time, and every file replaced in one step.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use parity_render::{markdown_summary, write_atomically, write_reports};
use parity_schema::result::RunResult;

use crate::console;
use crate::exit::{Result, bad_input, could_not_run, unwritten};

pub(crate) const LOCK_FILE: &str = ".parity-lock";
const RESULT_FILE: &str = "result.json";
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

pub(crate) struct OutFolder {
    /// Absolute.
    pub(crate) path: PathBuf,
    scratch: tempfile::TempDir,
    _lock: File,
}

/// Reads a folder's `result.json`, or that file itself.
pub(crate) fn read_result(path: &Path) -> Result<RunResult> {
    let path = if path.is_dir() { path.join(RESULT_FILE) } else { path.to_owned() };
    let text = parity_spec::read_text(&path, 4 << 30).map_err(bad_input)?;
    RunResult::from_json(&text).map_err(|error| bad_input(format!("{}: {error}", path.display())))
}

impl OutFolder {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let path = &std::path::absolute(path).map_err(unwritten(path))?;
        let lock = path.join(LOCK_FILE);
        let taken = WRITTEN.iter().map(|name| path.join(name)).find(|file| file.exists());
        if let Some(file) = taken.filter(|_| !lock.exists() && read_result(path).is_err()) {
            return Err(bad_input(format!(
                "parity did not write {}; choose another --out",
                file.display()
            )));
        }
        std::fs::create_dir_all(path).map_err(unwritten(path))?;
        let lock =
            File::options().create(true).append(true).open(&lock).map_err(unwritten(&lock))?;
        // Some network file systems have no locks, and a run there must still be possible.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(could_not_run(format!(
                "another run is using {}; wait, or choose another --out",
                path.display()
            )));
        }
        for entry in path.read_dir().map_err(unwritten(path))?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(SCRATCH_PREFIX) {
                // A killed run left it. If it will not go, it only takes up space.
                let _ = std::fs::remove_dir_all(entry.path());
            }
        }
        let scratch = tempfile::Builder::new()
            .prefix(SCRATCH_PREFIX)
            .tempdir_in(path)
            .map_err(unwritten(path))?;
        Ok(Self { path: path.clone(), scratch, _lock: lock })
    }

    /// For files that last only as long as the run.
    pub(crate) fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub(crate) fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.path.join(name);
        write_atomically(&path, text.as_bytes()).map_err(unwritten(&path))
    }

    pub(crate) fn write_result(&self, result: &RunResult) -> Result<()> {
        self.write(RESULT_FILE, &console::json_text(result))
    }

    pub(crate) fn write_everything(&self, result: &RunResult) -> Result<()> {
        self.write_result(result)?;
        write_reports(result, &self.path).map(drop).map_err(could_not_run)
    }
}

/// Adds a run to the page of a GitHub Actions job, if this is one.
pub(crate) fn add_step_summary(result: &RunResult) {
    let Some(path) = std::env::var_os("GITHUB_STEP_SUMMARY").filter(|path| !path.is_empty()) else {
        return;
    };
    let file = File::options().create(true).append(true).open(&path);
    if let Err(error) = file.and_then(|mut file| writeln!(file, "{}", markdown_summary(result))) {
        console::tell(&format!("warning: cannot write GITHUB_STEP_SUMMARY: {error}"));
    }
}
