//! Gathers what a reader finds. Every name is remembered, for messages; values are stored only
//! under the names that could be chosen.

use std::collections::HashMap;

use super::error::{Problem, excerpt};
use super::limits;
use super::names::{self, FieldRole, StepKey};
use super::number::Number;
use super::precision;
use super::request::{Request, Selector};
use super::series::{NO_RANK, Point, Series};

/// How many missing values of each kind a column remembers.
const MOST_MISSING_VALUES: usize = 10_000;

pub(super) enum Reading {
    Number(Number),
    Empty,
    Unreadable(String),
}

impl Reading {
    pub(super) fn of(number: Option<Number>, text: &[u8]) -> Self {
        match number {
            Some(number) => Self::Number(number),
            None if is_empty(text) => Self::Empty,
            None => Self::Unreadable(excerpt(text)),
        }
    }
}

pub(super) fn is_empty(text: &[u8]) -> bool {
    text.is_empty() || text.eq_ignore_ascii_case(b"null") || text.eq_ignore_ascii_case(b"none")
}

/// The values of one line, row or event. Readers fill the same one again and again.
#[derive(Default)]
pub(super) struct Record {
    pub(super) step: Option<(StepKey, i64)>,
    pub(super) rank: Option<u16>,
    /// By column.
    pub(super) values: Vec<(usize, Reading)>,
    /// The line reports a validation loss too, so its training loss may be an estimate.
    pub(super) beside_validation: bool,
}

impl Record {
    pub(super) fn clear(&mut self) {
        self.values.clear();
        self.step = None;
        self.rank = None;
        self.beside_validation = false;
    }
}

/// A place where a column should have had a number.
pub(super) struct MissingValue {
    pub(super) step: Option<i64>,
    pub(super) line: u32,
    pub(super) text: String,
}

impl MissingValue {
    pub(super) fn refusal(&self, name: &str) -> Problem {
        let message = format!(
            "`{name}` is `{}`, which is not plainly a number; write it like 1234.5, or remove the line",
            self.text
        );
        Problem::malformed(message).at(self.line)
    }
}

/// How often something happened, and where it first did.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub(super) count: usize,
    pub(super) first_line: u32,
}

impl Tally {
    pub(super) fn add(&mut self, line: u32) {
        if self.count == 0 {
            self.first_line = line;
        }
        self.count += 1;
    }
}

pub(super) struct Column {
    pub(super) name: String,
    pub(super) role: FieldRole,
    pub(super) stored: bool,
    /// How many numbers it had, stored or not.
    pub(super) count: usize,
    pub(super) always_beside_validation: bool,
    /// Values counted by step must not mix with values counted by epoch.
    pub(super) series: Vec<(StepKey, Series)>,
    pub(super) empty: Vec<MissingValue>,
    pub(super) unreadable: Vec<MissingValue>,
    /// Numbers on console lines that gave no step.
    pub(super) unnumbered: Tally,
    spelling: Vec<u8>,
    /// The column that was looked up after this one. Lines repeat their keys, so it saves hashing.
    successor: usize,
}

impl Column {
    fn series_for(&mut self, key: StepKey, selector: Selector) -> &mut Series {
        let found = self.series.iter().position(|(known, _)| *known == key);
        let index = found.unwrap_or(self.series.len());
        if found.is_none() {
            self.series.push((key, Series::new(matches!(self.role, FieldRole::Loss(_)), selector)));
        }
        &mut self.series[index].1
    }

    /// Whether a reading at the very end of the file seems to have lost its last characters.
    pub(super) fn looks_cut(&self, reading: &Reading) -> bool {
        match reading {
            Reading::Number(number) => {
                self.series.iter().any(|(_, series)| precision::looks_cut(*number, &series.points))
            }
            Reading::Empty => false,
            Reading::Unreadable(_) => self.count > 0,
        }
    }
}

pub(super) struct Collector {
    pub(super) request: Request,
    /// In the order of the file.
    pub(super) columns: Vec<Column>,
    pub(super) warnings: Vec<String>,
    /// The format round-trips its floats, however short they are.
    pub(super) exact: bool,
    by_spelling: HashMap<Vec<u8>, usize>,
    latest: usize,
    values: u64,
}

impl Collector {
    pub(super) fn new(request: Request) -> Self {
        Self {
            request,
            columns: Vec::new(),
            warnings: Vec::new(),
            exact: false,
            by_spelling: HashMap::new(),
            latest: 0,
            values: 0,
        }
    }

    /// The index of the column with this name, which is added if it is new.
    pub(super) fn column(&mut self, spelling: &[u8]) -> Result<usize, Problem> {
        let spelling = &spelling[..spelling.len().min(limits::NAME_BYTES)];
        let expected = self.columns.get(self.latest).map(|column| column.successor);
        if let Some(index) = expected.filter(|&index| self.columns[index].spelling == spelling) {
            self.latest = index;
            return Ok(index);
        }
        let index = match self.by_spelling.get(spelling).copied() {
            Some(index) => index,
            None => self.add_column(spelling)?,
        };
        self.columns[self.latest].successor = index;
        self.latest = index;
        Ok(index)
    }

    fn add_column(&mut self, spelling: &[u8]) -> Result<usize, Problem> {
        let index = self.columns.len();
        if index == limits::SERIES {
            return Err(Problem::over_limit(format!(
                "holds more than the limit of {} series; export the loss alone, or pass --pattern",
                limits::SERIES
            )));
        }
        let name = text_of(spelling).replace(char::is_control, " ");
        let role = names::role(&name);
        self.columns.push(Column {
            stored: self.request.needs(&name, role),
            name,
            role,
            count: 0,
            always_beside_validation: true,
            series: Vec::new(),
            empty: Vec::new(),
            unreadable: Vec::new(),
            unnumbered: Tally::default(),
            spelling: spelling.to_vec(),
            successor: index,
        });
        self.by_spelling.insert(spelling.to_vec(), index);
        Ok(index)
    }

    /// Takes a record's values and clears it. With no step, they are numbered in order.
    pub(super) fn add(&mut self, record: &mut Record, line: u32) -> Result<(), Problem> {
        let selector = self.request.selector;
        if matches!(selector, Selector::Rank(rank) if record.rank != Some(rank)) {
            record.clear();
            return Ok(());
        }
        let given = if selector == Selector::Order { None } else { record.step };
        let (key, step) = match given {
            Some(step) => step,
            None => (StepKey::Order, self.next_in_order(record)),
        };
        if step.unsigned_abs() > limits::STEP {
            let message =
                format!("step {step} is past the limit of 2^53; check what counts the steps");
            return Err(Problem::over_limit(message).at(line));
        }
        let rank = record.rank.unwrap_or(NO_RANK);
        // An empty cell in a row that is about another loss is not missing.
        let has_loss = self.has_loss(record);
        for (index, reading) in &record.values {
            let column = &mut self.columns[*index];
            let missing = |text: &str| MissingValue {
                step: given.map(|(_, step)| step),
                line,
                text: text.to_owned(),
            };
            match reading {
                Reading::Number(number) => {
                    column.count += 1;
                    column.always_beside_validation &= record.beside_validation;
                    if column.stored {
                        let Number { value, printed } = *number;
                        let point = Point { step, value, printed, line, rank };
                        column.series_for(key, selector).push(point);
                        self.values += 1;
                    }
                }
                _ if !column.stored => {}
                Reading::Empty if !has_loss && column.empty.len() < MOST_MISSING_VALUES => {
                    column.empty.push(missing(""))
                }
                Reading::Empty => {}
                Reading::Unreadable(text) if column.unreadable.len() < MOST_MISSING_VALUES => {
                    column.unreadable.push(missing(text));
                }
                // Later ones cannot be checked, and one with no step is never excused.
                Reading::Unreadable(_) => column.unreadable[0].step = None,
            }
        }
        record.clear();
        if self.values > limits::VALUES {
            let message = format!(
                "holds more than the limit of {} values; pass --metric, or a part of the file",
                limits::VALUES
            );
            return Err(Problem::over_limit(message).at(line));
        }
        Ok(())
    }

    /// For formats in which each value comes alone.
    pub(super) fn add_one(
        &mut self,
        column: usize,
        step: Option<i64>,
        reading: Reading,
    ) -> Result<(), Problem> {
        let step = step.map(|step| (StepKey::Step, step));
        self.add(&mut Record { step, values: vec![(column, reading)], ..Record::default() }, 0)
    }

    pub(super) fn warn_of_cut_line(&mut self, line: u32) {
        self.warnings.push(format!("left out line {line}, the last, which is cut short"));
    }

    fn has_loss(&self, record: &Record) -> bool {
        record.values.iter().any(|(index, reading)| {
            matches!((self.columns[*index].role, reading), (FieldRole::Loss(_), Reading::Number(_)))
        })
    }

    /// A whole record shares one number, so that a norm stays with its loss.
    fn next_in_order(&self, record: &Record) -> i64 {
        let stored = record.values.iter().filter_map(|(index, reading)| {
            let column = &self.columns[*index];
            (column.stored && matches!(reading, Reading::Number(_))).then_some(column)
        });
        let series = stored.flat_map(|column| &column.series);
        let in_order = series.filter(|(key, _)| *key == StepKey::Order);
        in_order.map(|(_, series)| series.latest_step()).max().unwrap_or(0) + 1
    }
}

/// UTF-8, or else Latin-1.
pub(super) fn text_of(bytes: &[u8]) -> String {
    match std::str::from_utf8(bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => bytes.iter().copied().map(char::from).collect(),
    }
}
