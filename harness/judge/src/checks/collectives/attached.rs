//! The calls that the Python package has traced are held to the baseline's, to the arm's own dtypes,
//! and to the settings that a trainer with the recorder was given.

use std::collections::{BTreeMap, BTreeSet};

use parity_schema::arm::Strategy;
use parity_schema::collective::{Axis, Dtype, Event, Kind, Payload, Phase, Trace};
use parity_schema::record::ArmRecord;
use parity_schema::words::{call_name, counted};

use crate::case::{Case, Side};
use crate::findings::{Findings, Symptom};
use crate::format::Format;
use crate::{attached, traces};

/// What all ranks together reduce after backward is of metrics, if it is under this share of the
/// trained weights.
const LEAST_GRADIENT_SHARE: f64 = 0.05;

fn events(arm: &ArmRecord) -> impl Iterator<Item = &Event> {
    arm.measured.traces.iter().flat_map(|trace| &trace.events)
}

/// What a trainer with the recorder was told to do in its first step.
fn ordered(arm: &ArmRecord) -> Option<Strategy> {
    arm.declared.filter(|_| attached::recording(arm).is_none()).map(|declared| declared.at(1))
}

/// A layout's rules take it that FSDP labels both its gathers and its scatters, or neither. An
/// attached arm cannot tell what a gather carries.
pub(super) fn for_layout(arm: &ArmRecord, trace: &Trace) -> Trace {
    let mut trace = trace.clone();
    if attached::recording(arm).is_some() {
        let scatters = trace.events.iter_mut().filter(|it| it.kind == Kind::ReduceScatter);
        for event in scatters.filter(|it| it.payload == Payload::Gradients) {
            event.payload = Payload::Unknown;
        }
    }
    trace
}

/// Returns whether an attached arm's baseline shards alike, so that a missing call would show.
pub(super) fn check(case: &Case, findings: &mut Findings) -> bool {
    check_waits(case, findings);
    check_reductions(case, findings);
    let wrappers = |arm: &ArmRecord| arm.observed.run.as_ref().map(|run| run.wrappers.clone());
    let are_alike = wrappers(case.baseline) == wrappers(case.candidate)
        && case.baseline.measured.traces.len() == case.candidate.measured.traces.len();
    // A layout that is declared says for itself whether it gathers again.
    match ordered(case.candidate) {
        Some(strategy) => check_resharding(case.candidate, strategy, findings),
        None if are_alike && !super::states_layout(case.candidate) => check_gathers(case, findings),
        None => {}
    }
    are_alike && ordered(case.candidate).is_none()
}

fn check_waits(case: &Case, findings: &mut Findings) {
    let problems = |arm: &ArmRecord| {
        let mut first_ranks = BTreeMap::new();
        for trace in &arm.measured.traces {
            for finding in traces::wait_findings(trace) {
                first_ranks.entry(finding.message).or_insert(trace.rank);
            }
        }
        first_ranks
    };
    let trusted = problems(case.baseline);
    for (side, arm) in case.arms().into_iter().filter(|(_, arm)| super::is_own_trace(arm)) {
        for (problem, rank) in problems(arm) {
            let message = format!("{problem} (the {side}'s rank {rank})");
            // A framework may order its calls by other means, and the baseline is trusted.
            if side == Side::Candidate && trusted.is_empty() {
                findings.fail(Symptom::Collectives, Some(1), None, message);
            } else {
                findings.note(message);
            }
        }
    }
}

fn format_of(dtype: Dtype) -> Option<Format> {
    match dtype {
        Dtype::Fp32 | Dtype::Fp64 => Some(Format::Fp32),
        Dtype::Fp16 => Some(Format::Fp16),
        Dtype::Bf16 => Some(Format::Bf16),
        Dtype::Int8 | Dtype::Int32 | Dtype::Int64 | Dtype::Unknown => None,
    }
}

/// A call that reduces gradients in the coarsest format, with that format.
fn coarsest_reduction(arm: &ArmRecord) -> Option<(&Event, Format)> {
    let mut by_format: BTreeMap<Format, (&Event, u64)> = BTreeMap::new();
    for event in events(arm).filter(|event| event.payload == Payload::Gradients) {
        if let Some(format) = format_of(event.dtype) {
            by_format.entry(format).or_insert((event, 0)).1 += event.elements;
        }
    }
    let tensors = arm.observed.recording.iter().flat_map(|recording| &recording.tensors);
    let trained: u64 = tensors.filter(|it| it.is_trained).map(|it| it.elements).sum();
    let is_large = |elements: u64| elements as f64 >= LEAST_GRADIENT_SHARE * trained as f64;
    let (&format, &(event, _)) =
        by_format.iter().rfind(|(_, (_, elements))| is_large(*elements))?;
    Some((event, format))
}

fn check_reductions(case: &Case, findings: &mut Findings) {
    let Some((event, seen)) = coarsest_reduction(case.candidate) else { return };
    let due = coarsest_reduction(case.baseline).map(|(_, format)| format);
    let ordered = ordered(case.candidate).map(|it| Format::of_precision(it.reduce_precision));
    if seen <= ordered.or(due).unwrap_or(Format::Fp32) {
        return;
    }
    let name = call_name(event.phase, event.kind);
    let mut message = format!("{name}: the candidate's gradients travel in {}", event.dtype);
    // Gradients of bf16 weights are born in bf16, and many frameworks leave them so.
    let recording = attached::recording(case.candidate);
    let is_cast = recording.is_some_and(|recording| !recording.has_coarse_weights);
    match due {
        _ if ordered.is_some() => message += ", and its `reduce_precision` is fp32",
        Some(due) => message += &format!(", and the baseline's in {}", due.name()),
        None if is_cast => message += ", though it computes them for fp32 weights",
        None => {}
    }
    let is_comparable = due.is_some() && attached::round_alike(case.baseline, case.candidate);
    if is_cast || is_comparable || ordered.is_some() {
        findings.fail(Symptom::Collectives, Some(1), None, message);
    } else {
        findings.note(message);
    }
}

/// On its lowest rank.
fn gathers(arm: &ArmRecord, phase: Phase, axis: Axis) -> usize {
    let first = arm.measured.traces.iter().take(1).flat_map(|trace| &trace.events);
    first.filter(|it| (it.kind, it.phase, it.axis) == (Kind::AllGather, phase, axis)).count()
}

/// Those that it scatters its gradients over.
fn sharding_axes(arm: &ArmRecord) -> BTreeSet<Axis> {
    let scatters =
        events(arm).filter(|it| it.kind == Kind::ReduceScatter && it.payload == Payload::Gradients);
    scatters.map(|event| event.axis).collect()
}

fn check_resharding(arm: &ArmRecord, strategy: Strategy, findings: &mut Findings) {
    // A pipeline keeps its weights from one microbatch to the next.
    if !strategy.reshard_after_forward || strategy.layout.fsdp == 1 || strategy.layout.pp > 1 {
        return;
    }
    for axis in sharding_axes(arm) {
        // The root is never resharded, and may be the only unit.
        let has_units = gathers(arm, Phase::Forward, axis) > strategy.microbatches;
        if has_units && gathers(arm, Phase::Backward, axis) == 0 {
            let message = format!(
                "{}: missing in the candidate, so its weights stay gathered after forward; if that \
                 is meant, set `reshard_after_forward = false`",
                call_name(Phase::Backward, Kind::AllGather)
            );
            findings.fail(Symptom::Collectives, Some(1), None, message);
        }
    }
}

fn check_gathers(case: &Case, findings: &mut Findings) {
    for axis in sharding_axes(case.candidate) {
        let due = gathers(case.baseline, Phase::Backward, axis);
        let is_sharded = gathers(case.candidate, Phase::Forward, axis) > 0;
        if due > 0 && is_sharded && gathers(case.candidate, Phase::Backward, axis) == 0 {
            let message = format!(
                "{}: missing in the candidate, where the baseline makes {}, so its weights stay \
                 gathered after forward; if that is meant, make it the baseline",
                call_name(Phase::Backward, Kind::AllGather),
                counted(due, "call")
            );
            findings.fail(Symptom::Collectives, Some(1), None, message);
        }
    }
}
