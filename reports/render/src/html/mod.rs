//! `report.html`: one file, with no script and nothing to fetch.

mod collectives;
mod depth;
mod facts;
mod gradient_map;
mod matrix;
mod pair;
mod step_table;
pub(crate) mod table;

use askama::Template;
use parity_schema::judged::JudgedRun;

use self::pair::PairView;
use self::table::{Section, Table, outcome_class};
use crate::RenderError;
use crate::outcome::{Outcome, closing_line, failures_first};
use crate::text::printable;

/// Later pairs start folded, and so do all passing pairs of a run with more than this many.
const PAIRS_UNFOLDED: usize = 12;

#[derive(Template)]
#[template(path = "report.html", whitespace = "minimize")]
struct ReportPage<'a> {
    label: &'static str,
    class: &'static str,
    summary: String,
    complete: bool,
    matrix: Table,
    overlays: &'a [String],
    pairs: Vec<PairView<'a>>,
    sections: Vec<Section>,
}

/// `plots` holds each pair's SVG, in the order of the result.
pub(crate) fn report(
    result: &JudgedRun,
    plots: &[String],
    overlays: &[String],
) -> Result<String, RenderError> {
    let mut pairs = Vec::new();
    for (position, (index, pair)) in failures_first(result).into_iter().enumerate() {
        let is_wanted = !pair.passed || result.pairs.len() <= PAIRS_UNFOLDED;
        let plot = plots.get(index).map_or("", String::as_str);
        let unfolded = is_wanted && position < PAIRS_UNFOLDED;
        pairs.push(PairView::new(pair, anchor(index), plot, unfolded));
    }
    let outcome = Outcome::of_run(result);
    let page = ReportPage {
        label: outcome.label(),
        class: outcome_class(outcome),
        summary: printable(&closing_line(result)),
        complete: result.complete,
        matrix: matrix::verdict_matrix(result),
        overlays,
        pairs,
        sections: facts::of_run(result),
    };
    page.render().map_err(|cause| RenderError::encoding("report.html", cause))
}

/// The id of a pair's part of the page.
fn anchor(index: usize) -> String {
    format!("pair-{}", index + 1)
}
