//! `parity report`: reports from stored results, with no training.

use std::path::{Path, PathBuf};

use parity_render::{history_summary, write_history, write_reports};

use crate::console;
use crate::exit::{Result, could_not_run};
use crate::out_folder::{OutFolder, read_result};

/// The latest result gets its reports. Several get a history too.
pub(super) fn report(results: &[PathBuf], out: &Path) -> Result<()> {
    let label = |path: &Path| {
        let path = std::path::absolute(path).unwrap_or_default();
        let folder = if path.is_dir() { Some(path.as_path()) } else { path.parent() };
        folder.and_then(Path::file_name).unwrap_or_default().to_string_lossy().into_owned()
    };
    let mut runs = results
        .iter()
        .map(|path| Ok((label(path), read_result(path)?)))
        .collect::<Result<Vec<_>>>()?;
    runs.sort_by(|a, b| a.1.started.cmp(&b.1.started));
    let Some((_, latest)) = runs.last() else { return Ok(()) };
    let _held = OutFolder::open(out)?;
    write_reports(latest, out).map_err(could_not_run)?;
    if runs.len() == 1 {
        console::print_result(latest, false)?;
        console::tell(&format!("report: {}", out.join("report.html").display()));
    } else {
        write_history(&runs, out).map_err(could_not_run)?;
        console::print(&history_summary(&runs))?;
        console::tell(&format!("history: {}", out.join("history.html").display()));
    }
    Ok(())
}
