//! The map of gradient error: a row for each kind of tensor, and a column for each layer.

use std::collections::{BTreeMap, BTreeSet};

use parity_schema::result::{PairResult, TensorGap};
use parity_schema::words::counted;

use super::table::{Cell, Section, Table};
use crate::numbers::{brief, nan_as_infinite, percent, rounded};
use crate::outcome::{grouped, share_used};

const MAX_ROWS: usize = 80;
const MAX_COLUMNS: usize = 130;

/// The cell of the map that a tensor falls in. A layer's experts share one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct MapCell {
    /// The row: the tensor's name without its layer or expert.
    kind: String,
    /// The column.
    layer: Option<u32>,
}

/// A map for each probe step. Where every tensor held, one map of the worst says enough.
pub(super) fn gradient_maps(pair: &PairResult) -> Vec<Section> {
    let by_step = grouped(pair.gradients.iter().map(|tensor| (tensor.step, tensor)));
    if by_step.len() > 1 && pair.gradients.iter().all(|tensor| tensor.passed) {
        let steps: Vec<String> = by_step.iter().map(|(step, _)| step.to_string()).collect();
        let heading = format!("Gradient error, the worst of steps {}", steps.join(", "));
        let tensors: Vec<&TensorGap> = pair.gradients.iter().collect();
        return vec![map(heading, &tensors)];
    }
    let sections = by_step.into_iter();
    sections
        .map(|(step, tensors)| map(format!("Gradient error at step {step}"), &tensors))
        .collect()
}

fn map(heading: String, tensors: &[&TensorGap]) -> Section {
    // Tensors come in backward order, and a model reads better forward.
    let by_cell = grouped(tensors.iter().rev().map(|&tensor| (locate(&tensor.tensor), tensor)));
    let mut worst: Vec<(&MapCell, &TensorGap)> = Vec::new();
    for (map_cell, sharers) in &by_cell {
        let tensor = sharers.iter().copied().max_by_key(|tensor| severity(tensor));
        worst.extend(tensor.map(|tensor| (map_cell, tensor)));
    }

    // Rows and columns go to the worst tensors first, in case there is no room for all.
    worst.sort_by_key(|(_, tensor)| std::cmp::Reverse(severity(tensor)));
    let mut kinds: BTreeMap<&str, BTreeMap<Option<u32>, &TensorGap>> = BTreeMap::new();
    let mut layers = BTreeSet::new();
    let mut hidden = 0;
    for (MapCell { kind, layer }, tensor) in worst {
        let has_row = kinds.len() < MAX_ROWS || kinds.contains_key(kind.as_str());
        if has_row && (layers.len() < MAX_COLUMNS || layers.contains(layer)) {
            kinds.entry(kind.as_str()).or_default().insert(*layer, tensor);
            layers.insert(*layer);
        } else {
            hidden += 1;
        }
    }

    let mut headings = vec![Cell::new("tensor, by layer")];
    headings.extend(layers.iter().map(|layer| match layer {
        Some(layer) => Cell::new(layer.to_string()),
        None => Cell::new("none"),
    }));
    let mut rows = Vec::new();
    for (MapCell { kind, .. }, _) in &by_cell {
        let Some(by_layer) = kinds.remove(kind.as_str()) else { continue };
        let mut row = vec![Cell::new(kind)];
        row.extend(layers.iter().map(|it| by_layer.get(it).copied().map(cell).unwrap_or_default()));
        rows.push(row);
    }
    Section { heading, caption: caption(tensors, hidden), table: Table::new("map", headings, rows) }
}

fn caption(tensors: &[&TensorGap], hidden: usize) -> String {
    let reading = if tensors.iter().any(|tensor| tensor.bound > 0.0) {
        "The share of each tensor's bound that its gap used"
    } else {
        "Each tensor's relative gap, where equal bits are owed"
    };
    let rest = match hidden {
        0 => String::new(),
        _ => format!(" No room for {}, none worse than the worst shown.", counted(hidden, "cell")),
    };
    format!("{reading}: = is no gap, ✗ fails, and * is the worst expert. Hover for more.{rest}")
}

/// The first number in a name is its layer, unless it numbers an expert.
fn locate(name: &str) -> MapCell {
    let mut layer = None;
    let mut kind = String::new();
    let mut after_experts = false;
    for part in name.split_inclusive(['.', '/']) {
        let word = part.trim_end_matches(['.', '/']);
        let shown = match word.parse::<u32>() {
            Ok(_) if after_experts => "*",
            Ok(number) if layer.is_none() => {
                layer = Some(number);
                "N"
            }
            _ => word,
        };
        kind.push_str(shown);
        kind.push_str(&part[word.len()..]);
        after_experts = word.contains("expert");
    }
    MapCell { kind, layer }
}

/// Failures rank highest. Floats that are not negative are ordered as their bits are.
fn severity(tensor: &TensorGap) -> (bool, u64) {
    let size = share_used(tensor).unwrap_or(nan_as_infinite(tensor.gap));
    (!tensor.passed, size.abs().to_bits())
}

fn cell(tensor: &TensorGap) -> Cell {
    let share = share_used(tensor);
    let reading = share.map_or_else(|| brief(tensor.gap), percent);
    let (text, class) = match share {
        _ if !tensor.passed => (format!("✗ {reading}"), "over"),
        _ if tensor.gap == 0.0 => ("=".to_owned(), "heat0"),
        Some(share) if share > 0.5 => (reading, "heat3"),
        Some(share) if share > 0.2 => (reading, "heat2"),
        _ => (reading, "heat1"),
    };
    let bound = match share {
        Some(share) => format!("bound {}, share {}", brief(tensor.bound), percent(share)),
        None => "equal bits owed".to_owned(),
    };
    let gap = brief(tensor.gap);
    let scale = rounded(tensor.scale);
    let hover =
        format!("{}, step {}\ngap {gap}, {bound}, scale {scale}", tensor.tensor, tensor.step);
    Cell::new(text).class(class).hover(hover)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_has_a_cell() {
        let cases = [
            (
                "model.layers.12.mlp.experts.7.up.weight",
                "model.layers.N.mlp.experts.*.up.weight",
                Some(12),
            ),
            ("blocks/3/net/0/kernel", "blocks/N/net/0/kernel", Some(3)),
            ("experts.2", "experts.*", None),
            ("lm_head.weight", "lm_head.weight", None),
            ("", "", None),
        ];
        for (name, kind, layer) in cases {
            assert_eq!(locate(name), MapCell { kind: kind.to_owned(), layer });
        }
    }
}
