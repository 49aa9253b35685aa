//! Reports from stored results, with no training.

use std::path::{Path, PathBuf};

use parity_render::{write_history, write_reports};
use parity_schema::result::RunResult;

use crate::out_folder::OutFolder;
use crate::{Result, read_result};

/// Writes the reports of the latest of `results` into `out`, and a history too if there are
/// several. Returns the runs, oldest first, each with the name of its folder.
pub fn report(results: &[PathBuf], out: &Path) -> Result<Vec<(String, RunResult)>> {
    let mut runs = Vec::new();
    for path in results {
        runs.push((folder_name(path), read_result(path)?));
    }
    runs.sort_by(|(_, one), (_, other)| one.started.cmp(&other.started));
    let Some((_, latest)) = runs.last() else { return Ok(runs) };
    let _lock = OutFolder::open(out)?;
    write_reports(latest, out)?;
    if runs.len() > 1 {
        write_history(&runs, out)?;
    }
    Ok(runs)
}

fn folder_name(result: &Path) -> String {
    let path = std::path::absolute(result).unwrap_or_default();
    let folder = if path.is_dir() { Some(path.as_path()) } else { path.parent() };
    folder.and_then(Path::file_name).unwrap_or_default().to_string_lossy().into_owned()
}
