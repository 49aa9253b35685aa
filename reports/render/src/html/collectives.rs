//! The collectives that each arm owed, beside those it ran.

use parity_schema::collective::Count;
use parity_schema::result::{Check, PairResult, Status};

use super::table::{Cell, Section, Table};
use crate::collectives::{KEY_HEADINGS, Total, elements_text, merge};
use crate::outcome::{arms, status};

pub(super) fn due_and_seen(pair: &PairResult) -> Option<Section> {
    let mut headings: Vec<Cell> = KEY_HEADINGS.map(Cell::new).into();
    let mut tables: Vec<&[Count]> = Vec::new();
    let mut due_is_known = Vec::new();
    for (role, arm) in arms(pair) {
        if !arm.collectives_due.is_empty() || !arm.collectives.is_empty() {
            let names = [format!("{role} due"), "seen".to_owned(), "elements".to_owned()];
            headings.extend(names.map(|name| Cell::new(name).class("number")));
            tables.extend([arm.collectives_due.as_slice(), arm.collectives.as_slice()]);
            due_is_known.push(!arm.collectives_due.is_empty());
        }
    }
    if tables.is_empty() {
        return None;
    }

    // Only the judge knows which differences matter: an outside trace names no phases.
    let failed = status(pair, Check::Collectives) == Status::Failed;
    let mut rows = Vec::new();
    for merged in merge(&tables) {
        let mut row: Vec<Cell> = merged.key.map(Cell::new).into();
        for (&[due, seen], &known) in merged.totals.as_chunks::<2>().0.iter().zip(&due_is_known) {
            row.extend(arm_cells(known.then_some(due), seen, failed));
        }
        rows.push(row);
    }
    Some(Section {
        heading: "Collectives due and seen".to_owned(),
        caption: "One step on rank 0. Elements are unsharded, and summed over the calls."
            .to_owned(),
        table: Table::new("plain", headings, rows),
    })
}

fn arm_cells(due: Option<Total>, seen: Total, check_failed: bool) -> [Cell; 3] {
    let seen_cell = if check_failed && due.is_some_and(|due| due.count != seen.count) {
        Cell::new(format!("≠ {}", seen.count)).class("number over")
    } else {
        Cell::new(seen.count.to_string()).class("number")
    };
    let due_text = due.map_or_else(|| "?".to_owned(), |due| due.count.to_string());
    [Cell::new(due_text).class("number"), seen_cell, Cell::new(elements_text(seen)).class("number")]
}
