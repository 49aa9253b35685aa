//! Plain-text tables.

use unicode_width::UnicodeWidthStr;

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

    #[test]
    fn wide_characters_take_two_columns() {
        let rows = [["模型", "1"], ["a", "100"]].map(|row| row.map(String::from).to_vec());
        assert_eq!(aligned(&rows, Some(1)), ["模型    1", "a     100"]);
    }
}
