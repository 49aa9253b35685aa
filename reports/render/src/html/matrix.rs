//! The verdict matrix: every pair against every check.

use parity_schema::judged::{JudgedPair, JudgedRun};
use parity_schema::result::{Check, Status};

use super::anchor;
use super::table::{Cell, Table};
use crate::outcome::{FIGURE_HEADINGS, Outcome, by_scenario, failures_first, figures, status};
use crate::text::shorten;

pub(super) fn verdict_matrix(result: &JudgedRun) -> Table {
    let names_scenarios = by_scenario(result).len() > 1;
    let mut headings = vec![Cell::new("result"), Cell::new("pair")];
    if names_scenarios {
        headings.push(Cell::new("scenario"));
    }
    headings.extend(FIGURE_HEADINGS.map(Cell::new));
    headings.extend(Check::ALL.iter().map(|check| Cell::new(check.name()).class("upright")));

    let mut rows = Vec::new();
    for (index, pair) in failures_first(result) {
        let name = Cell::new(&pair.name).class("name").link(anchor(index));
        let mut row = vec![Cell::outcome(Outcome::of(pair)), name];
        if names_scenarios {
            row.push(Cell::new(&pair.scenario));
        }
        row.extend(figures(pair).map(Cell::new));
        row.extend(Check::ALL.iter().map(|&check| check_cell(pair, check)));
        rows.push(row);
    }
    Table::new("matrix", headings, rows)
}

fn check_cell(pair: &JudgedPair, check: Check) -> Cell {
    let status = status(pair, check);
    let (mark, class) = match status {
        Status::Passed => ("✓", "held"),
        Status::Failed => ("✗", "broke"),
        Status::NotRun => ("–", "unrun"),
    };
    let finding = pair.findings.iter().find(|finding| finding.check == check);
    let detail = finding.map_or_else(|| status.to_string(), |it| shorten(&it.message, 400));
    Cell::new(mark).class(class).hover(format!("{check}: {detail}"))
}
