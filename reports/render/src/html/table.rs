//! The one kind of table that every part of a page is made of.

use askama::Template;

use crate::outcome::Outcome;
use crate::text::printable_lines;

#[derive(Template)]
#[template(path = "table.html")]
pub(crate) struct Table {
    class: &'static str,
    headings: Vec<Cell>,
    rows: Vec<Vec<Cell>>,
}

impl Table {
    pub(crate) fn new(class: &'static str, headings: Vec<Cell>, rows: Vec<Vec<Cell>>) -> Self {
        Self { class, headings, rows }
    }
}

#[derive(Default)]
pub(crate) struct Cell {
    text: String,
    class: &'static str,
    hover: String,
    /// The id of the element that it links to.
    target: String,
}

impl Cell {
    pub(crate) fn new(text: impl AsRef<str>) -> Self {
        Self { text: printable_lines(text.as_ref()), ..Self::default() }
    }

    pub(crate) fn outcome(outcome: Outcome) -> Self {
        Self::new(outcome.label()).class(outcome_class(outcome))
    }

    pub(crate) fn class(self, class: &'static str) -> Self {
        Self { class, ..self }
    }

    pub(crate) fn hover(self, hover: impl AsRef<str>) -> Self {
        Self { hover: printable_lines(hover.as_ref()), ..self }
    }

    pub(crate) fn link(self, target: String) -> Self {
        Self { target, ..self }
    }
}

/// A table under a heading.
pub(crate) struct Section {
    pub(crate) heading: String,
    pub(crate) caption: String,
    pub(crate) table: Table,
}

pub(crate) fn outcome_class(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Fail => "fail",
        Outcome::Error => "error",
        Outcome::Skip => "skip",
        Outcome::Pass => "pass",
    }
}
