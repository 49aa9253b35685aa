//! The numbers behind the plots. A long run shows only the steps worth reading.

use std::collections::BTreeSet;

use parity_schema::judged::JudgedPair;
use parity_schema::result::PairResult;

use super::table::{Cell, Section, Table};
use crate::numbers::{brief, exact, nan_as_infinite, rounded};
use crate::steps::{StepRow, judged_rows};

const HEADINGS: [&str; 8] = [
    "step",
    "baseline loss",
    "candidate loss",
    "gap",
    "allowed",
    "baseline norm",
    "candidate norm",
    "relative gap",
];
const SHOWN_IN_FULL: usize = 60;
/// How many steps are picked by each rule, in a longer run.
const PICKED: usize = 10;

pub(super) fn step_table(pair: &JudgedPair) -> Option<Section> {
    let all = judged_rows(pair);
    if all.is_empty() {
        return None;
    }
    let shown = rows_worth_reading(pair, &all);
    let mut caption = if shown.len() == all.len() {
        "Hover for exact values.".to_owned()
    } else {
        format!(
            "{} of {} steps: the start, the largest gaps, those named above and an even sample. \
             losses.csv has them all. Hover for exact values.",
            shown.len(),
            all.len()
        )
    };
    if pair.shadow.is_some() {
        caption += " The baseline's are from the candidate's weights at each step.";
    }
    let rows = shown.into_iter().map(|index| cells(pair, &all[index])).collect();
    let table = Table::new("steps", HEADINGS.map(Cell::new).into(), rows);
    Some(Section { heading: "Steps".to_owned(), caption, table })
}

/// Indices into `rows`.
fn rows_worth_reading(pair: &PairResult, rows: &[StepRow]) -> BTreeSet<usize> {
    if rows.len() <= SHOWN_IN_FULL {
        return (0..rows.len()).collect();
    }
    let mut shown: BTreeSet<usize> = (0..PICKED).collect();
    shown.extend((1..=PICKED).map(|part| rows.len() * part / PICKED - 1));
    shown.extend(largest(rows, StepRow::loss_gap));
    shown.extend(largest(rows, StepRow::grad_norm_gap));

    let found = pair.findings.iter().filter_map(|finding| finding.step).take(PICKED);
    for step in found.chain(pair.first_differing_step).chain(pair.judged_through_step) {
        if let Ok(index) = rows.binary_search_by_key(&step, |row| row.step) {
            shown.extend([index.saturating_sub(1), index]);
        }
    }
    shown
}

fn largest(rows: &[StepRow], gap: fn(&StepRow) -> Option<f64>) -> Vec<usize> {
    let sized = rows.iter().enumerate().filter_map(|(index, row)| Some((index, gap(row)?)));
    let mut gaps: Vec<(usize, f64)> =
        sized.map(|(index, it)| (index, nan_as_infinite(it))).collect();
    gaps.sort_by(|a, b| b.1.total_cmp(&a.1));
    gaps.into_iter().take(PICKED).map(|(index, _)| index).collect()
}

fn cells(pair: &PairResult, row: &StepRow) -> Vec<Cell> {
    let band = pair.band.as_ref();
    let index = band.and_then(|it| it.steps.binary_search(&row.step).ok());
    let loss_limit = band.and_then(|it| it.loss.get(index?)).copied();
    let grad_norm_limit = band.and_then(|it| it.grad_norm.get(index?)).copied();
    vec![
        Cell::new(row.step.to_string()),
        value_cell(row.loss[0], rounded),
        value_cell(row.loss[1], rounded),
        gap_cell(row.loss_gap(), loss_limit),
        value_cell(loss_limit, brief),
        value_cell(row.grad_norm[0], rounded),
        value_cell(row.grad_norm[1], rounded),
        gap_cell(row.grad_norm_gap(), grad_norm_limit),
    ]
}

fn value_cell(value: Option<f64>, show: fn(f64) -> String) -> Cell {
    value.map_or_else(|| Cell::new("-"), |value| Cell::new(show(value)).hover(exact(value)))
}

fn gap_cell(gap: Option<f64>, limit: Option<f64>) -> Cell {
    match gap {
        Some(gap) if !gap.is_finite() || limit.is_some_and(|limit| gap > limit) => {
            Cell::new(format!("✗ {}", brief(gap))).class("over").hover(exact(gap))
        }
        _ => value_cell(gap, brief),
    }
}
