//! Holds a trace that names each call's unit, axis and payload to what is owed, call by call.

use std::collections::BTreeMap;

use parity_schema::collective::{Axis, Dtype, Event, Payload, Phase, Trace, Wait};
use parity_schema::words::{call_name, counted, kind_name};

use super::owed::Key;

/// What is owed of one sort, and what was called.
struct DueAndSeen<T> {
    due: Vec<T>,
    seen: Vec<T>,
}

impl<T> Default for DueAndSeen<T> {
    fn default() -> Self {
        Self { due: Vec::new(), seen: Vec::new() }
    }
}

pub(super) fn problems(due: &[(Key, Dtype)], trace: &Trace) -> Vec<String> {
    let call = |event: &Event| {
        let &Event { phase, kind, axis, payload, dtype, .. } = event;
        (Key { unit: event.unit.clone(), phase, kind, axis, payload }, dtype)
    };
    let seen: Vec<(Key, Dtype)> = trace.events.iter().map(call).collect();
    let mut problems = miscounts(due, &seen);
    // With a call missing, all that follow it would seem out of order.
    if problems.is_empty() {
        problems = misorders(due, &seen);
    }
    problems.extend(trace.events.iter().filter_map(wait_problem));
    problems
}

fn wait_problem(event: &Event) -> Option<String> {
    let fault = match event.wait {
        Wait::Never => "was never waited for",
        Wait::ReadEarly => "was read before its wait",
        Wait::Waited | Wait::Unchecked => return None,
    };
    let call = call_name(event.phase, event.kind);
    Some(format!("{}a {call} over {} {fault}", in_unit(&event.unit), event.axis))
}

fn in_unit(unit: &str) -> String {
    if unit.is_empty() { String::new() } else { format!("{unit}: ") }
}

fn miscounts(due: &[(Key, Dtype)], seen: &[(Key, Dtype)]) -> Vec<String> {
    let mut dtypes: BTreeMap<&Key, DueAndSeen<Dtype>> = BTreeMap::new();
    for (key, dtype) in due {
        dtypes.entry(key).or_default().due.push(*dtype);
    }
    for (key, dtype) in seen {
        dtypes.entry(key).or_default().seen.push(*dtype);
    }
    dtypes.into_iter().filter_map(|(key, calls)| miscount(key, calls)).collect()
}

fn miscount(key: &Key, DueAndSeen { mut due, mut seen }: DueAndSeen<Dtype>) -> Option<String> {
    let unit = in_unit(&key.unit);
    let call = call_name(key.phase, key.kind);
    let Key { axis, payload, .. } = key;
    if due.len() != seen.len() {
        let calls = counted(due.len(), &call);
        return Some(format!("{unit}{calls} over {axis} due, {} seen", seen.len()));
    }
    due.sort_unstable();
    seen.sort_unstable();
    let (due, seen) = due.into_iter().zip(seen).find(|(due, seen)| due != seen)?;
    Some(format!("{unit}the {call} of {payload} over {axis} ran in {seen}, and is due in {due}"))
}

/// In each unit's backward, weights are gathered before gradients are reduced, axis by axis.
fn misorders(due: &[(Key, Dtype)], seen: &[(Key, Dtype)]) -> Vec<String> {
    let mut units: BTreeMap<&str, DueAndSeen<&Key>> = BTreeMap::new();
    for (key, _) in due.iter().filter(|(key, _)| has_fixed_order(key)) {
        units.entry(&key.unit).or_default().due.push(key);
    }
    for (key, _) in seen.iter().filter(|(key, _)| has_fixed_order(key)) {
        units.entry(&key.unit).or_default().seen.push(key);
    }
    let words = |key: &Key| format!("{} over {}", kind_name(key.kind), key.axis);
    let mut problems = Vec::new();
    for (unit, DueAndSeen { due, seen }) in units {
        if let Some((due, seen)) = due.into_iter().zip(seen).find(|(due, seen)| due != seen) {
            problems.push(format!(
                "{unit}: in backward, the {} came before the {} that it must follow",
                words(seen),
                words(due)
            ));
        }
    }
    problems
}

fn has_fixed_order(key: &Key) -> bool {
    let is_reduction = key.payload == Payload::Gradients && key.axis != Axis::Pp;
    key.phase == Phase::Backward && (key.payload == Payload::Weights || is_reduction)
}
