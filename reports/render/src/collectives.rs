//! Tables of collectives, side by side.

use std::collections::BTreeMap;

use parity_schema::collective::{Axis, Count, Dtype, Kind, Phase};

use crate::columns::aligned;
use crate::text::printable;

pub(crate) const KEY_HEADINGS: [&str; 4] = ["phase", "kind", "axis", "dtype"];

#[derive(Clone, Copy, Default)]
pub(crate) struct Total {
    pub(crate) count: u64,
    pub(crate) elements: u64,
}

pub(crate) struct MergedRow {
    /// Named by [`KEY_HEADINGS`].
    pub(crate) key: [&'static str; 4],
    /// One for each table that was merged.
    pub(crate) totals: Vec<Total>,
}

/// Rows sort as these variants are declared, and not by their names.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RowOrder {
    phase: Phase,
    kind: Kind,
    axis: Axis,
    dtype: Dtype,
}

/// A row for each phase, kind, axis and dtype that any of the tables has.
pub(crate) fn merge(tables: &[&[Count]]) -> Vec<MergedRow> {
    let mut rows = BTreeMap::new();
    for (column, &table) in tables.iter().enumerate() {
        for it in table {
            let &Count { phase, kind, axis, dtype, .. } = it;
            let row =
                rows.entry(RowOrder { phase, kind, axis, dtype }).or_insert_with(|| MergedRow {
                    key: [phase.name(), kind.name(), axis.name(), dtype.name()],
                    totals: vec![Total::default(); tables.len()],
                });
            let total = &mut row.totals[column];
            total.count = total.count.saturating_add(it.count);
            total.elements = total.elements.saturating_add(it.elements);
        }
    }
    rows.into_values().collect()
}

/// A size of 0 means that it is not known.
pub(crate) fn elements_text(total: Total) -> String {
    if total.elements == 0 { "-".to_owned() } else { total.elements.to_string() }
}

/// A plain-text table with a count and a number of elements for each named column.
pub fn collectives_table(columns: &[(&str, &[Count])]) -> String {
    let tables: Vec<&[Count]> = columns.iter().map(|column| column.1).collect();
    let merged = merge(&tables);
    if merged.is_empty() {
        return "no collectives\n".to_owned();
    }
    // A count and its size share one column, so that a name can stand over both.
    let cell = |count: &str, elements: &str| format!("{count:>7} {elements:>12}");

    let mut names = vec![String::new(); KEY_HEADINGS.len()];
    names.extend(columns.iter().map(|column| printable(column.0)));
    let mut headings = KEY_HEADINGS.map(String::from).to_vec();
    headings.extend(vec![cell("count", "elements"); columns.len()]);

    let mut rows = vec![names, headings];
    for row in merged {
        let mut cells = row.key.map(String::from).to_vec();
        cells.extend(row.totals.iter().map(|&it| cell(&it.count.to_string(), &elements_text(it))));
        rows.push(cells);
    }
    format!("{}\n", aligned(&rows, Some(KEY_HEADINGS.len())).join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_collective_in_another_dtype_gets_its_own_row() {
        let phase = Phase::Backward;
        let kind = Kind::AllReduce;
        let axis = Axis::Ddp;
        let due = [Count { phase, kind, axis, dtype: Dtype::Fp32, count: 5, elements: 0 }];
        let seen = [Count { phase, kind, axis, dtype: Dtype::Bf16, count: 5, elements: 640 }];
        let table = collectives_table(&[("due", &due[..]), ("seen", &seen[..])]);
        let lines: Vec<String> =
            table.lines().map(|it| it.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        assert_eq!(lines[0], "due seen");
        assert_eq!(lines[2], "backward all_reduce ddp bf16 0 - 5 640");
        assert_eq!(lines[3], "backward all_reduce ddp fp32 5 - 0 -");
    }
}
