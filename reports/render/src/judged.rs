//! Every report of a whole result, with what each check saw.

use std::path::{Path, PathBuf};

use parity_schema::judged::JudgedRun;

use crate::files::Folder;
use crate::history::History;
pub use crate::history::history_summary;
pub use crate::markdown::markdown_summary;
use crate::plot::{self, Figure};
pub use crate::terminal::terminal_summary;
use crate::{RenderError, file_stem, html, junit, losses};

/// Writes `losses.csv`, `junit.xml`, `summary.md`, `report.html` and `plots/` into `out`, and
/// returns their paths relative to it. Nothing is deleted.
pub fn write_reports(result: &JudgedRun, out: &Path) -> Result<Vec<PathBuf>, RenderError> {
    let mut folder = Folder::new(out);
    folder.write("losses.csv", &losses::losses_csv(result)?)?;
    folder.write("junit.xml", junit::junit_xml(result)?.as_bytes())?;
    folder.write("summary.md", markdown_summary(result).as_bytes())?;

    let mut plots = Vec::new();
    for pair in &result.pairs {
        let stem = format!("{}.{}", file_stem(&pair.scenario), file_stem(&pair.name));
        plots.push(write_plot(&mut folder, &stem, &plot::pair_figure(pair))?);
    }
    let mut overlays = Vec::new();
    for group in plot::shared_baselines(&result.pairs) {
        let stem = format!("{}.{}.overlay", file_stem(group.scenario), file_stem(&group.control));
        overlays.push(write_plot(&mut folder, &stem, &group.figure())?);
    }

    folder.write("report.html", html::report(result, &plots, &overlays)?.as_bytes())?;
    Ok(folder.into_written())
}

/// Writes `history.html` and `history.md` for labelled runs, oldest first, and returns their paths
/// relative to `out`.
pub fn write_history(
    runs: &[(String, JudgedRun)],
    out: &Path,
) -> Result<Vec<PathBuf>, RenderError> {
    let history = History::new(runs);
    let mut folder = Folder::new(out);
    folder.write("history.html", history.html()?.as_bytes())?;
    folder.write("history.md", history.markdown().as_bytes())?;
    Ok(folder.into_written())
}

/// Writes a figure in both formats, and returns the SVG for the page.
fn write_plot(folder: &mut Folder<'_>, stem: &str, figure: &Figure) -> Result<String, RenderError> {
    let drawing = figure.draw();
    let svg = drawing.svg()?;
    folder.write(&format!("plots/{stem}.svg"), svg.as_bytes())?;
    folder.write(&format!("plots/{stem}.png"), &drawing.png()?)?;
    Ok(svg)
}
