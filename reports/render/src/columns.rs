//! Plain-text tables.

use unicode_width::UnicodeWidthStr;

use crate::text::printable;

/// Rows in left-aligned columns, two spaces apart. Control characters in a cell are spelt out, so
/// each row is one line, which ends in a newline with no space before it.
pub fn text_table(rows: &[Vec<String>]) -> String {
    let mut safe_rows: Vec<Vec<String>> = Vec::new();
    for row in rows {
        safe_rows.push(row.iter().map(String::as_str).map(printable).collect());
    }
    let mut table = String::new();
    for line in aligned(&safe_rows, None) {
        table.push_str(&line);
        table.push('\n');
    }
    table
}

/// Pads rows into aligned lines. Columns from `first_number` on are aligned to the right.
pub(crate) fn aligned(rows: &[Vec<String>], first_number: Option<usize>) -> Vec<String> {
    let mut widths: Vec<usize> = Vec::new();
    for row in rows {
        widths.resize(widths.len().max(row.len()), 0);
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.width().max(*width);
        }
    }
    let mut lines = Vec::new();
    for row in rows {
        let mut cells = Vec::new();
        for (index, (cell, width)) in row.iter().zip(&widths).enumerate() {
            let padding = " ".repeat(width - cell.width());
            let is_number = first_number.is_some_and(|first| index >= first);
            cells.push(if is_number {
                format!("{padding}{cell}")
            } else {
                format!("{cell}{padding}")
            });
        }
        lines.push(cells.join("  ").trim_end().to_owned());
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table_of(rows: &[&[&str]]) -> String {
        let rows: Vec<Vec<String>> =
            rows.iter().map(|row| row.iter().copied().map(String::from).collect()).collect();
        text_table(&rows)
    }

    #[test]
    fn columns_are_two_spaces_apart_and_no_line_ends_in_a_space() {
        let table = table_of(&[&["layout", "ranks"], &["tp2", "2"], &["single", ""]]);
        assert_eq!(table, "layout  ranks\ntp2     2\nsingle\n");
    }

    #[test]
    fn a_control_character_is_spelt_out_before_its_cell_is_measured() {
        let table = table_of(&[&["a\nb", "1"], &["c", "\x1b"]]);
        assert_eq!(table, "a\\nb  1\nc     \\u{1b}\n");
    }

    #[test]
    fn rows_may_differ_in_length_and_no_rows_print_nothing() {
        assert_eq!(table_of(&[&["abc"], &["d", "e"]]), "abc\nd    e\n");
        assert_eq!(table_of(&[]), "");
    }

    #[test]
    fn wide_characters_take_two_columns() {
        let rows = [["模型", "1"], ["a", "100"]].map(|row| row.map(String::from).to_vec());
        assert_eq!(aligned(&rows, Some(1)), ["模型    1", "a     100"]);
    }
}
