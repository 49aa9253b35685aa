//! Tells a file's format from its first bytes. Its name plays no part.

use memchr::memmem;

use super::cells::{Splitter, WHITESPACE};
use super::error::{LogErrorKind, Problem};
use super::json::{self, JsonError};
use super::names::{self, FieldRole, HEADERLESS_LOSS};
use super::number::{self, Decimal};
use super::table::{self, Layout};
use super::{events, lines};

pub(super) const HEAD_BYTES: usize = 1 << 20;
/// How far down a table's header may be.
const TITLE_LINES: usize = 100;
/// How many lines under a header must bear it out.
const TRIAL_ROWS: usize = 40;
/// The comma is last, since it may be a decimal mark between any of the others.
const DELIMITERS: &[u8] = b";\t| ,";

pub(super) enum Format {
    Events,
    Document,
    JsonLines,
    Table(Layout),
    Text,
}

/// A line that is not blank, and its number.
struct Numbered {
    number: u32,
    text: Vec<u8>,
}

pub(super) fn format(head: &[u8]) -> Result<Format, Problem> {
    if events::starts_a_record(head) {
        return Ok(Format::Events);
    }
    refuse_foreign(head)?;
    let whole = head.len() < HEAD_BYTES;
    let mut top: Vec<Numbered> = Vec::new();
    // A line past the limit may be one JSON value, whose limit is its own. Readers refuse the rest.
    let _ = lines::for_each_line(head, |line| {
        if top.len() < 1000 && (line.ended || whole) && !line.text.trim_ascii().is_empty() {
            top.push(Numbered { number: line.number, text: line.text.to_vec() });
        }
        Ok(())
    });
    let content =
        || top.iter().map(|line| line.text.as_slice()).filter(|text| !lines::is_comment(text));
    let objects = content().filter(|text| opens_object(text)).count();
    let mostly_objects = objects > 0 && objects * 2 >= content().count();

    let text = json::without_comments(head);
    let opens_list = text.strip_prefix(b"[").is_some_and(|rest| {
        opens_object(rest)
            || matches!(rest.trim_ascii_start(), [b'[', b'0'..=b'9' | b'[' | b'\r' | b'\n', ..])
    });
    if opens_list || opens_object(text) {
        let is_document = match json::value_end(text, 0) {
            Ok(end) => json::without_comments(&text[end..]).is_empty(),
            Err(JsonError::TooDeep) => true,
            Err(_) => opens_list || !mostly_objects || objects == 1,
        };
        if is_document && memmem::find(text, b"\"traceEvents\"").is_some() {
            let message = "is a profiler trace, and holds no loss; read it with `parity trace`";
            return Err(Problem::new(LogErrorKind::NoLoss, message));
        }
        if is_document {
            return Ok(Format::Document);
        }
    }
    if mostly_objects {
        return Ok(Format::JsonLines);
    }
    let mut splitters: Vec<Splitter> = DELIMITERS.iter().copied().map(Splitter::new).collect();
    let top = join_broken_rows(&top, &mut splitters);
    if let Some(layout) = with_header(&top, &mut splitters) {
        return Ok(Format::Table(layout));
    }
    let layout = splitters.iter_mut().find_map(|splitter| without_header(&top, splitter));
    Ok(layout.map_or(Format::Text, Format::Table))
}

/// Makes one line of a row with line breaks inside quotes. It has the number of its last line.
fn join_broken_rows(mut lines: &[Numbered], splitters: &mut [Splitter]) -> Vec<Numbered> {
    let mut joined = Vec::new();
    while let [first, rest @ ..] = lines {
        let is_open = has_odd_quotes(first)
            && splitters.iter_mut().any(|splitter| !splitter.split(&first.text, &mut Vec::new()));
        let closing = if is_open { rest.iter().position(has_odd_quotes) } else { None };
        let (row, after) = lines.split_at(closing.map_or(1, |index| index + 2));
        let parts: Vec<&[u8]> = row.iter().map(|line| line.text.as_slice()).collect();
        joined.push(Numbered { number: row[row.len() - 1].number, text: parts.join(&b' ') });
        lines = after;
    }
    joined
}

fn has_odd_quotes(line: &Numbered) -> bool {
    memchr::memchr_iter(b'"', &line.text).count() % 2 == 1
}

fn refuse_foreign(head: &[u8]) -> Result<(), Problem> {
    let message = match head {
        _ if head.len() < HEAD_BYTES && head.trim_ascii().is_empty() => {
            return Err(Problem::new(
                LogErrorKind::NoLoss,
                "is empty; check that the run wrote its log",
            ));
        }
        [b'P', b'K', 3, 4, ..] => "is a zip archive or a workbook; unpack it, or save it as CSV",
        [0x28, 0xb5, 0x2f, 0xfd, ..]
        | [0xfd, b'7', b'z', b'X', b'Z', ..]
        | [b'B', b'Z', b'h', _, b'1', b'A', ..] => {
            "is compressed, and not with gzip; unpack it first"
        }
        [0x1f, 0x8b, ..] => "is gzipped twice; unpack it first",
        [b'P', b'A', b'R', b'1', ..] => "is a Parquet file; export it as CSV",
        [b':', b'W', b'&', b'B', ..] => {
            "is Weights & Biases' own binary log; export the chart as CSV"
        }
        _ => return Ok(()),
    };
    Err(Problem::malformed(message))
}

/// A Python dict has single quotes, and is console text.
pub(super) fn opens_object(text: &[u8]) -> bool {
    let inside = text.trim_ascii_start().strip_prefix(b"{");
    inside.is_some_and(|inside| inside.trim_ascii_start().starts_with(b"\""))
}

fn is_number(cell: &[u8]) -> bool {
    !cell.ends_with(b",")
        && Decimal::Point.value(cell).or_else(|| Decimal::Comma.value(cell)).is_some()
}

fn rows<'a>(lines: &'a [Numbered], splitter: &mut Splitter) -> impl Iterator<Item = Vec<&'a [u8]>> {
    let content = lines.iter().filter(|line| !lines::is_comment(&line.text));
    let split = content.map(move |line| splitter.cells(&line.text));
    split.filter(|row| row.iter().any(|cell| !cell.is_empty()))
}

fn header_names(text: &[u8], splitter: &mut Splitter) -> Vec<String> {
    splitter.cells(text).into_iter().map(table::header_name).collect()
}

/// How much a line looks like a header. The fields are compared in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct HeaderScore {
    names_step: bool,
    names_loss: bool,
    columns: usize,
}

/// A line that may be the header.
struct Candidate {
    score: HeaderScore,
    layout: Layout,
    /// Which of the splitters has the layout's delimiter.
    splitter_index: usize,
}

/// Of the lines above the first numbers, the one that looks most like a header.
fn with_header(top: &[Numbered], splitters: &mut [Splitter]) -> Option<Layout> {
    let mut best: Option<Candidate> = None;
    for (index, line) in top.iter().enumerate().take(TITLE_LINES) {
        let text = line.text.as_slice();
        if let Some(best) = &best
            && splitters[best.splitter_index].cells(text).into_iter().any(is_number)
        {
            break;
        }
        let text = text.trim_ascii_start().strip_prefix(b"#").unwrap_or(text);
        for (splitter_index, splitter) in splitters.iter_mut().enumerate() {
            let header = header_names(text, splitter);
            let Some(score) = header_score(&header, &top[index + 1..], splitter) else { continue };
            if best.as_ref().is_some_and(|best| score <= best.score) {
                continue;
            }
            // Remarks may have outnumbered the rows under an earlier copy of this header.
            let first_copy = top[..index]
                .iter()
                .position(|line| table::is_header(splitter.cells(&line.text), &header))
                .unwrap_or(index);
            let first_line = top[first_copy].number + 1;
            let layout = layout(header, first_line, &top[first_copy + 1..], splitter);
            best = Some(Candidate { score, layout, splitter_index });
        }
    }
    best.map(|best| best.layout)
}

/// `None` unless the lines below have numbers under the header's step, or else under its loss.
fn header_score(
    header: &[String],
    below: &[Numbered],
    splitter: &mut Splitter,
) -> Option<HeaderScore> {
    let delimiter = splitter.delimiter();
    let roles: Vec<FieldRole> = header.iter().map(|name| names::role(name)).collect();
    let steps = roles.iter().enumerate().filter_map(|(index, role)| match role {
        FieldRole::Step(key) => Some((*key, index)),
        _ => None,
    });
    let step = steps.min().map(|(_, index)| index);
    let loss = roles.iter().position(|role| matches!(role, FieldRole::Loss(_)));
    let key = step.or(loss)?;
    let is_setting = loss.is_none() && header.iter().any(|name| is_number(name.as_bytes()));
    let has_other_delimiter = header.iter().any(|name| name.contains([',', ';', '|']));
    if is_setting || (delimiter == WHITESPACE && has_other_delimiter) {
        return None;
    }
    let fits = |row: &[&[u8]]| {
        if delimiter == WHITESPACE {
            row.len() == header.len()
                && is_number(row[key])
                && row.iter().filter(|cell| !is_number(cell)).count() * 2 < row.len()
        } else {
            row.get(key).is_some_and(|cell| {
                is_number(cell) || (cell.is_empty() && row.iter().any(|cell| is_number(cell)))
            })
        }
    };
    // A script that appends writes its header again, which says nothing against the first.
    let rows_fit: Vec<bool> = rows(below, splitter)
        .filter(|row| !table::is_header(row.iter().copied(), header))
        .take(TRIAL_ROWS)
        .map(|row| fits(&row))
        .collect();
    let fitting = rows_fit.iter().filter(|&&fits| fits).count();
    // A title can mention the loss as well, so a header with no step has more to prove.
    let credible = step.is_some() || (delimiter != WHITESPACE && rows_fit.first() == Some(&true));
    if !credible || fitting == 0 || fitting * 2 < rows_fit.len() {
        return None;
    }
    Some(HeaderScore {
        names_step: step.is_some(),
        names_loss: loss.is_some(),
        columns: header.len(),
    })
}

/// Bare numbers, or numbers under a header with no name that we know.
fn without_header(top: &[Numbered], splitter: &mut Splitter) -> Option<Layout> {
    let all_numbers = |row: &[&[u8]]| !row.is_empty() && row.iter().all(|cell| is_number(cell));
    let first =
        top.iter().take(TITLE_LINES).position(|line| all_numbers(&splitter.cells(&line.text)))?;
    let below = &top[first..];
    let first_line = top[first].number;
    let width = splitter.cells(&top[first].text).len();
    let rows_fit: Vec<bool> = rows(below, splitter)
        .take(TRIAL_ROWS)
        .map(|row| row.len() == width && all_numbers(&row))
        .collect();
    // With one column any delimiter fits, and `1,2` would pass for a decimal comma.
    if rows_fit.iter().filter(|&&fits| fits).count() * 2 <= rows_fit.len()
        || (width == 1 && splitter.delimiter() != b',')
    {
        return None;
    }
    let above = top[..first].iter().rfind(|line| !lines::is_comment(&line.text));
    let header: Vec<String> = match above {
        Some(line) if line.number + 1 == first_line => header_names(&line.text, splitter),
        _ if width == 1 => vec!["Value".to_owned()],
        _ if width == 2 => vec!["step".to_owned(), HEADERLESS_LOSS.to_owned()],
        _ => ["step".to_owned()]
            .into_iter()
            .chain((2..=width).map(|column| format!("column {column}")))
            .collect(),
    };
    if header.len() != width {
        return None;
    }
    Some(layout(header, first_line, below, splitter))
}

fn layout(
    header: Vec<String>,
    first_line: u32,
    below: &[Numbered],
    splitter: &mut Splitter,
) -> Layout {
    let delimiter = splitter.delimiter();
    let is_step: Vec<bool> =
        header.iter().map(|name| matches!(names::role(name), FieldRole::Step(_))).collect();
    // `2,531` shows a decimal comma only between semicolons, which spreadsheets use for that reason.
    let shows_comma = |cell: &[u8]| {
        cell.contains(&b',')
            && Decimal::Comma.value(cell).is_some()
            && (delimiter == b';' || !number::is_grouped(cell, b','))
    };
    let comma = rows(below, splitter)
        .any(|row| row.iter().zip(&is_step).any(|(cell, is_step)| !is_step && shows_comma(cell)));
    Layout {
        delimiter,
        decimal: if comma { Decimal::Comma } else { Decimal::Point },
        header,
        first_line,
    }
}
