//! The layouts that a sweep tries.

use std::cmp::Reverse;

use parity_engine::find_misfit;
use parity_schema::arm::{Precision, Strategy};
use parity_schema::layout::Layout;
use parity_schema::result::LeftOut;
use parity_spec::Table;

use crate::Scenario;

/// The axes that add ranks: all but ep, which comes last among a layout's degrees.
const RANK_AXES: usize = 5;

/// Fewer ranks are simpler, and then fewer axes.
pub(super) fn complexity(layout: Layout) -> (usize, usize) {
    let axes = layout.degrees().iter().filter(|&&degree| degree > 1).count();
    (layout.ranks(), axes)
}

/// The layouts of 2 to `ranks` ranks that fit, simplest first, and why each other one does not.
/// `table` is `None` for a model that only a trainer knows.
pub(super) fn fitting(
    scenario: &Scenario,
    table: Option<&Table>,
    ranks: usize,
) -> (Vec<Layout>, Vec<LeftOut>) {
    let has_experts = table.is_some_and(|table| table.routing().is_some());
    let mut fitting = Vec::new();
    let mut left_out = Vec::new();
    for layout in all(ranks, has_experts) {
        match misfit(scenario, table, layout) {
            None => fitting.push(layout),
            Some(reason) => left_out.push(LeftOut { layout: layout.to_string(), reason }),
        }
    }
    (fitting, left_out)
}

fn all(ranks: usize, has_experts: bool) -> Vec<Layout> {
    let mut layouts = vec![Layout::SINGLE];
    for axis in 0..RANK_AXES {
        let grow = |layout: Layout| {
            (1..=ranks / layout.ranks()).map(move |degree| {
                let mut degrees = layout.degrees();
                degrees[axis] = degree;
                Layout::from_degrees(degrees)
            })
        };
        layouts = layouts.into_iter().flat_map(grow).collect();
    }
    if has_experts {
        let with_each_ep = |layout: Layout| {
            let available = layout.expert_fsdp();
            let degrees = (1..=available).filter(move |&ep| available.is_multiple_of(ep));
            degrees.map(move |ep| Layout { ep, ..layout })
        };
        layouts = layouts.into_iter().flat_map(with_each_ep).collect();
    }
    layouts.retain(|layout| *layout != Layout::SINGLE);
    layouts.sort_by_key(|&layout| (complexity(layout), Reverse(layout)));
    layouts
}

fn misfit(scenario: &Scenario, table: Option<&Table>, layout: Layout) -> Option<String> {
    let strategy = Strategy::new(layout, Precision::Fp32);
    if let (Some(table), Some(training)) = (table, scenario.training()) {
        return find_misfit(table, &training, &strategy).map(|misfit| misfit.cause().to_owned());
    }
    let batch = scenario.data.as_ref()?.global_batch;
    let ways = layout.data_parallel() * strategy.microbatches;
    (!batch.is_multiple_of(ways)).then(|| {
        format!("ddp x fsdp x microbatches = {ways} does not divide the global batch of {batch}")
    })
}
