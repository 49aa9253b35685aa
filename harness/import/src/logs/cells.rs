//! Splits a line of a table into cells.

use std::ops::Range;

/// As a delimiter, any run of spaces and tabs.
pub(super) const WHITESPACE: u8 = b' ';

/// Fills `cells` with each cell's place, less its quotes and padding. Returns false if a quote is
/// still open, so that the row goes on in the next line.
pub(super) fn split(line: &[u8], delimiter: u8, cells: &mut Vec<Range<usize>>) -> bool {
    cells.clear();
    let by_space = delimiter == WHITESPACE;
    let ends_cell = |byte: &u8| *byte == delimiter || (by_space && *byte == b'\t');
    let is_padding = |byte: u8| byte == b' ' || (byte == b'\t' && delimiter != b'\t');
    let mut at = 0;
    loop {
        while at < line.len() && is_padding(line[at]) {
            at += 1;
        }
        if by_space && at == line.len() {
            return true;
        }
        let mut cell = None;
        if line.get(at) == Some(&b'"') {
            let Some(close) = closing_quote(line, at + 1) else { return false };
            cell = Some(at + 1..close);
            at = close + 1;
        }
        let end = line[at..].iter().position(ends_cell).map_or(line.len(), |length| at + length);
        cells.push(trim(
            line,
            match cell {
                Some(quoted) if line[at..end].trim_ascii().is_empty() => quoted,
                Some(quoted) => quoted.start - 1..end,
                None => at..end,
            },
        ));
        if end == line.len() {
            return true;
        }
        at = end + 1;
    }
}

/// The cells of one line; none if a quote is left open.
pub(super) fn of(line: &[u8], delimiter: u8) -> Vec<&[u8]> {
    let mut cells = Vec::new();
    if !split(line, delimiter, &mut cells) {
        cells.clear();
    }
    cells.into_iter().map(|cell| &line[cell]).collect()
}

/// The first quote at or after `at` that is not doubled.
pub(super) fn closing_quote(line: &[u8], mut at: usize) -> Option<usize> {
    loop {
        at += line[at..].iter().position(|&byte| byte == b'"')?;
        if line.get(at + 1) != Some(&b'"') {
            return Some(at);
        }
        at += 2;
    }
}

fn trim(line: &[u8], mut cell: Range<usize>) -> Range<usize> {
    while cell.start < cell.end && line[cell.start].is_ascii_whitespace() {
        cell.start += 1;
    }
    while cell.start < cell.end && line[cell.end - 1].is_ascii_whitespace() {
        cell.end -= 1;
    }
    cell
}
