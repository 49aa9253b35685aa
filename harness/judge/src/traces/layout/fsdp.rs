//! What FSDP owes: each unit is gathered for forward, gathered again for backward if it was
//! resharded, and reduced.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use parity_schema::arm::Strategy;
use parity_schema::collective::{Event, Payload, Phase, Trace};

use super::traffic::Traffic;
use crate::traces::in_parentheses;
use parity_schema::words::{counted, missing};

/// The call that `reshard_after_forward` adds, as findings name it.
const BACKWARD_GATHER: &str = "backward all-gather";
/// The root stays gathered, so a step with no more gathers than this may have no other unit, and
/// owe none in backward.
const ROOT_GATHERS: usize = 1;
/// Where a unit may stay gathered between microbatches, resharding still owes it one backward
/// gather in the step.
const FEWEST_BACKWARD_GATHERS: usize = 1;

/// The backward gathers that a trace lacks.
struct Shortfall {
    gathers: usize,
    /// Those that lack them, the worst first. Empty if the trace names no units.
    units: Vec<String>,
}

pub(super) fn differences(traffic: &Traffic<'_>, strategy: &Strategy) -> Vec<String> {
    if strategy.layout.fsdp == 1 {
        return Vec::new();
    }
    [gathering(traffic, strategy), reducing(traffic)].into_iter().flatten().collect()
}

fn gathers_in<'a>(traffic: &Traffic<'a>, phase: Phase) -> Vec<&'a Event> {
    traffic.gathers.iter().copied().filter(|event| event.phase == phase).collect()
}

fn gathering(traffic: &Traffic<'_>, strategy: &Strategy) -> Option<String> {
    let layout = strategy.layout;
    let forward = gathers_in(traffic, Phase::Forward);
    let backward = gathers_in(traffic, Phase::Backward);
    let unplaced = gathers_in(traffic, Phase::Unknown);
    let are_weights = traffic.gathers.iter().all(|event| traffic.is_certain(event));
    if forward.is_empty() && unplaced.is_empty() {
        return Some(format!(
            "the forward all-gathers are missing: {layout} gathers its weights before it uses them"
        ));
    }
    if !strategy.reshard_after_forward {
        return (are_weights && !backward.is_empty()).then(|| {
            format!(
                "{} of weights, but {layout} without reshard_after_forward owes none: the \
                 weights were resharded",
                counted(backward.len(), BACKWARD_GATHER)
            )
        });
    }
    if forward.is_empty() && backward.is_empty() {
        // With no phases, the totals still tell: resharding gathers more often than it reduces.
        let gathers = unplaced.len();
        let reductions = traffic.reduce_scatters.len();
        return (are_weights && ROOT_GATHERS < gathers && gathers <= reductions).then(|| {
            format!(
                "the backward all-gathers are missing: {layout} with reshard_after_forward \
                 gathers each unit but the root twice, and the trace has {gathers} all-gathers \
                 for {reductions} reduce-scatters"
            )
        });
    }
    // A pipeline's schedule may keep a unit gathered from one microbatch to the next.
    let every_pass_counts = are_weights && layout.pp == 1;
    // Each of a rank's stages has a root.
    let roots = strategy.stages() / layout.pp;
    let shortfall = if are_named(&traffic.gathers) {
        let maybe_forward = [forward.as_slice(), unplaced.as_slice()].concat();
        shortfall_by_unit(&maybe_forward, &backward, every_pass_counts, roots)
    } else if every_pass_counts {
        // Each pass gathers the root in forward alone.
        let gathers = forward.len().saturating_sub(passes(traffic.trace) + backward.len());
        Shortfall { gathers, units: Vec::new() }
    } else {
        let root_gathers = passes(traffic.trace).max(roots * strategy.microbatches);
        return (backward.is_empty() && forward.len() > root_gathers).then(|| {
            format!(
                "the backward all-gathers are missing: {layout} with reshard_after_forward \
                 gathers its weights again in backward"
            )
        });
    };
    (shortfall.gathers > 0).then(|| {
        let units = in_parentheses(&shortfall.units);
        format!(
            "{}{units}: the root stays gathered, so {layout} with reshard_after_forward owes {} \
             after {} in forward, and the trace has {}",
            missing(shortfall.gathers, BACKWARD_GATHER),
            backward.len() + shortfall.gathers,
            traffic.gathers.len() - backward.len(),
            backward.len()
        )
    })
}

/// Lets off the `roots` units that lack the most.
fn shortfall_by_unit(
    forward: &[&Event],
    backward: &[&Event],
    every_pass_counts: bool,
    roots: usize,
) -> Shortfall {
    let mut seen = BTreeSet::new();
    let mut lacking_by_unit: Vec<(&str, usize)> = Vec::new();
    for event in forward {
        let unit = event.unit.as_str();
        let is_first_gather = seen.insert(unit);
        if is_first_gather {
            let count = |events: &[&Event]| events.iter().filter(|it| it.unit == unit).count();
            let due = if every_pass_counts { count(forward) } else { FEWEST_BACKWARD_GATHERS };
            lacking_by_unit.push((unit, due.saturating_sub(count(backward))));
        }
    }
    // A trainer may keep its head gathered in place of the root, so the name does not matter.
    lacking_by_unit.sort_by_key(|&(_, lacking)| Reverse(lacking));
    let mut shortfall = Shortfall { gathers: 0, units: Vec::new() };
    for (unit, lacking) in lacking_by_unit.into_iter().skip(roots) {
        if lacking > 0 {
            shortfall.gathers += lacking;
            shortfall.units.push(unit.to_owned());
        }
    }
    shortfall
}

/// The number of forward passes, as under gradient accumulation.
fn passes(trace: &Trace) -> usize {
    let mut phases: Vec<Phase> = trace.events.iter().map(|event| event.phase).collect();
    phases.retain(|phase| matches!(phase, Phase::Forward | Phase::Backward));
    phases.dedup();
    phases.iter().filter(|&&phase| phase == Phase::Forward).count()
}

fn reducing(traffic: &Traffic<'_>) -> Option<String> {
    let layout = traffic.layout;
    if traffic.reduce_scatters.is_empty() {
        return Some(format!(
            "the backward reduce-scatters are missing: {layout} reduces its gradients with them"
        ));
    }
    // Only FSDP's own calls come one to a unit. Others may be in buckets of any size.
    let units = if are_named(&traffic.gathers) {
        units_in(&traffic.gathers)
    } else if layout.pp == 1 && traffic.gathers.iter().all(|it| it.payload == Payload::Weights) {
        // A trace that shows no phases counts as one pass.
        gathers_in(traffic, Phase::Forward).len() / passes(traffic.trace).max(1)
    } else {
        return None;
    };
    let lacking = |reductions: &[&Event], noun: &str| {
        let reduced = units_in(reductions);
        (reduced < units).then(|| {
            let gap = missing(units - reduced, noun);
            let units = counted(units, "unit");
            format!("{gap}: {layout} gathers {units}, and the trace reduces {reduced}")
        })
    };
    if let Some(message) = lacking(&traffic.reduce_scatters, "backward reduce-scatter") {
        return Some(message);
    }
    let reduces_replicas_by_unit = layout.ddp > 1 && are_named(&traffic.all_reduces);
    if reduces_replicas_by_unit {
        lacking(&traffic.all_reduces, "backward all-reduce")
    } else {
        None
    }
}

fn are_named(events: &[&Event]) -> bool {
    !events.is_empty() && events.iter().all(|event| !event.unit.is_empty())
}

/// Each unnamed call counts as a unit of its own.
fn units_in(events: &[&Event]) -> usize {
    if !are_named(events) {
        return events.len();
    }
    events.iter().map(|event| event.unit.as_str()).collect::<BTreeSet<_>>().len()
}
