//! What FSDP owes: each unit is gathered for forward, gathered again for backward if it was
//! resharded, and reduced.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use parity_schema::arm::Strategy;
use parity_schema::collective::{Event, Payload, Phase, Trace};

use super::traffic::Traffic;
use parity_schema::words::{counted, listed, missing};

const BACKWARD_GATHER: &str = "backward all-gather";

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
        return (are_weights && 1 < gathers && gathers <= reductions).then(|| {
            format!(
                "the backward all-gathers are missing: {layout} with reshard_after_forward \
                 gathers each unit but the root twice, and the trace has {gathers} all-gathers \
                 for {reductions} reduce-scatters"
            )
        });
    }
    // A pipeline's schedule may keep a unit gathered from one microbatch to the next.
    let every_pass_counts = are_weights && layout.pp == 1;
    let roots = strategy.stages() / layout.pp;
    let (shortfall, units) = if are_named(&traffic.gathers) {
        shortfall_by_unit(
            &[forward.as_slice(), unplaced.as_slice()].concat(),
            &backward,
            every_pass_counts,
            roots,
        )
    } else if every_pass_counts {
        (forward.len().saturating_sub(passes(traffic.trace) + backward.len()), Vec::new())
    } else {
        let root_gathers = passes(traffic.trace).max(roots * strategy.microbatches);
        return (backward.is_empty() && forward.len() > root_gathers).then(|| {
            format!(
                "the backward all-gathers are missing: {layout} with reshard_after_forward \
                 gathers its weights again in backward"
            )
        });
    };
    (shortfall > 0).then(|| {
        let place = if units.is_empty() { String::new() } else { format!(" ({})", listed(&units)) };
        format!(
            "{}{place}: the root stays gathered, so {layout} with reshard_after_forward owes {} \
             after {} in forward, and the trace has {}",
            missing(shortfall, BACKWARD_GATHER),
            backward.len() + shortfall,
            traffic.gathers.len() - backward.len(),
            backward.len()
        )
    })
}

/// The number of backward gathers that are missing, and the units that lack them.
fn shortfall_by_unit(
    forward: &[&Event],
    backward: &[&Event],
    every_pass_counts: bool,
    roots: usize,
) -> (usize, Vec<String>) {
    let mut seen = BTreeSet::new();
    let mut short: Vec<(usize, String)> = Vec::new();
    for first in forward.iter().filter(|event| seen.insert(event.unit.clone())) {
        let count = |events: &[&Event]| events.iter().filter(|it| it.unit == first.unit).count();
        let due = if every_pass_counts { count(forward) } else { 1 };
        short.push((due.saturating_sub(count(backward)), first.unit.clone()));
    }
    // A trainer may keep its head gathered in place of the root, so the name does not matter.
    short.sort_by_key(|&(shortfall, _)| Reverse(shortfall));
    let owing: Vec<(usize, String)> =
        short.into_iter().skip(roots).filter(|&(shortfall, _)| shortfall > 0).collect();
    (owing.iter().map(|it| it.0).sum(), owing.into_iter().map(|it| it.1).collect())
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
    let reduces_replicas_by_unit = layout.ddp > 1 && are_named(&traffic.all_reduces);
    lacking(&traffic.reduce_scatters, "backward reduce-scatter").or_else(|| {
        lacking(&traffic.all_reduces, "backward all-reduce").filter(|_| reduces_replicas_by_unit)
    })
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
