//! The interface of release 0.1.0, for results with no coverage. [`judged`] does the work.

use std::path::{Path, PathBuf};

use parity_schema::judged::{JudgedPair, JudgedRun};
use parity_schema::result::RunResult;

use crate::{RenderError, judged};

fn whole(result: &RunResult) -> JudgedRun {
    result.clone().map_pairs(JudgedPair::from).into()
}

fn all_whole(runs: &[(String, RunResult)]) -> Vec<(String, JudgedRun)> {
    runs.iter().map(|(label, run)| (label.clone(), whole(run))).collect()
}

/// As [`judged::write_reports`].
pub fn write_reports(result: &RunResult, out: &Path) -> Result<Vec<PathBuf>, RenderError> {
    judged::write_reports(&whole(result), out)
}

/// As [`judged::write_history`].
pub fn write_history(
    runs: &[(String, RunResult)],
    out: &Path,
) -> Result<Vec<PathBuf>, RenderError> {
    judged::write_history(&all_whole(runs), out)
}

/// As [`judged::terminal_summary`].
pub fn terminal_summary(result: &RunResult) -> String {
    judged::terminal_summary(&whole(result))
}

/// As [`judged::markdown_summary`].
pub fn markdown_summary(result: &RunResult) -> String {
    judged::markdown_summary(&whole(result))
}

/// As [`judged::history_summary`].
pub fn history_summary(runs: &[(String, RunResult)]) -> String {
    judged::history_summary(&all_whole(runs))
}
