//! Every rank's trace shows what its layout owes, and every call was waited for.

mod owed;

use std::collections::{BTreeMap, BTreeSet};

use parity_schema::arm::Strategy;
use parity_schema::collective::{Count, Dtype, Event, Payload, Phase, Trace, Wait};
use parity_schema::result::Check;
use parity_schema::settings::Training;
use parity_spec::Table;

use self::owed::{Key, owed};
use crate::pair::{Judgement, Rank};
use crate::{Arm, Pair, profile};
use parity_schema::words::{call_name, counted, kind_name};

const MOST_FINDINGS: usize = 32;

/// What one step owes on rank 0, as a collectives table without sizes.
pub fn collectives_due(table: &Table, training: &Training, strategy: Strategy) -> Vec<Count> {
    let mut counts = BTreeMap::new();
    for (Key { phase, kind, axis, .. }, dtype) in owed(table, training, strategy, 0) {
        *counts.entry((phase, kind, axis, dtype)).or_insert(0) += 1;
    }
    let row = |((phase, kind, axis, dtype), count)| Count {
        phase,
        kind,
        axis,
        dtype,
        count,
        elements: 0,
    };
    counts.into_iter().map(row).collect()
}

pub(super) fn check(pair: &Pair, judgement: &mut Judgement) {
    for (role, arm) in pair.arms() {
        // The same fault on many ranks is one finding.
        let mut told = BTreeSet::new();
        for trace in &arm.record.traces {
            let Some(problems) = problems(pair, arm, trace) else { continue };
            if role == "candidate" {
                judgement.ran(Check::Collectives);
            }
            for problem in problems {
                if told.len() < MOST_FINDINGS && told.insert(problem.clone()) {
                    let message = format!("{problem} (the {role}'s rank {})", trace.rank);
                    judgement.fail(Rank::Collectives, trace.step, None, message);
                }
            }
        }
    }

    // Two outside arms that declare the same owe the same calls, whatever those are.
    let baseline = pair.baseline;
    let candidate = pair.candidate;
    if baseline.is_built_in || candidate.is_built_in || baseline.declared != candidate.declared {
        return;
    }
    for seen in &candidate.record.traces {
        let due = baseline.record.traces.iter().find(|due| due.rank == seen.rank);
        if let Some(due) = due.filter(|due| !due.events.is_empty() || !seen.events.is_empty()) {
            judgement.ran(Check::Collectives);
            let findings = profile::compare(due, seen);
            for finding in &findings {
                judgement.fail(Rank::Collectives, finding.step, None, finding.message.clone());
            }
            if !findings.is_empty() {
                return;
            }
        }
    }
}

/// `None` if there is nothing to hold the trace to.
fn problems(pair: &Pair, arm: Arm, trace: &Trace) -> Option<Vec<String>> {
    let declared = arm.declared?;
    let strategy = declared.at(trace.step.unwrap_or(i64::MAX));
    let Some((table, training)) = pair.table.zip(pair.training).filter(|_| arm.is_built_in) else {
        let findings = profile::hold_to_layout(trace, &strategy, declared.states_precision);
        return Some(
            findings
                .into_iter()
                .chain(profile::wait_findings(trace))
                .map(|it| it.message)
                .collect(),
        );
    };
    let due = owed(table, training, strategy, trace.rank);
    let key = |event: &Event| {
        let &Event { phase, kind, axis, payload, .. } = event;
        Key { unit: event.unit.clone(), phase, kind, axis, payload }
    };
    let seen: Vec<(Key, Dtype)> =
        trace.events.iter().map(|event| (key(event), event.dtype)).collect();
    let mut problems = miscounts(&due, &seen);
    if problems.is_empty() {
        problems = misorders(&due, &seen);
    }
    problems.extend(trace.events.iter().filter_map(|event| {
        let fault = match event.wait {
            Wait::Never => "was never waited for",
            Wait::ReadEarly => "was read before its wait",
            Wait::Waited | Wait::Unchecked => return None,
        };
        Some(format!(
            "{}a {} over {} {fault}",
            in_unit(&event.unit),
            call_name(event.phase, event.kind),
            event.axis
        ))
    }));
    Some(problems)
}

fn in_unit(unit: &str) -> String {
    if unit.is_empty() { String::new() } else { format!("{unit}: ") }
}

fn miscounts(due: &[(Key, Dtype)], seen: &[(Key, Dtype)]) -> Vec<String> {
    let mut dtypes: BTreeMap<&Key, [Vec<Dtype>; 2]> = BTreeMap::new();
    for (side, calls) in [due, seen].into_iter().enumerate() {
        calls.iter().for_each(|(key, dtype)| dtypes.entry(key).or_default()[side].push(*dtype));
    }
    let problem = |(key, mut sides): (&Key, [Vec<Dtype>; 2])| {
        sides.iter_mut().for_each(|side| side.sort_unstable());
        let unit = in_unit(&key.unit);
        let call = call_name(key.phase, key.kind);
        let [due, seen] = sides;
        if due.len() != seen.len() {
            return Some(format!(
                "{unit}{} over {} due, {} seen",
                counted(due.len(), &call),
                key.axis,
                seen.len()
            ));
        }
        let (due, seen) = due.into_iter().zip(seen).find(|(due, seen)| due != seen)?;
        Some(format!(
            "{unit}the {call} of {} over {} ran in {seen}, and is due in {due}",
            key.payload, key.axis
        ))
    };
    dtypes.into_iter().filter_map(problem).collect()
}

/// In each unit's backward, weights are gathered before gradients are reduced, axis by axis.
fn misorders(due: &[(Key, Dtype)], seen: &[(Key, Dtype)]) -> Vec<String> {
    let mut units: BTreeMap<&str, [Vec<&Key>; 2]> = BTreeMap::new();
    for (side, calls) in [due, seen].into_iter().enumerate() {
        for (key, _) in calls {
            let is_ordered = key.payload == Payload::Weights
                || key.payload == Payload::Gradients
                    && key.axis != parity_schema::collective::Axis::Pp;
            if is_ordered && key.phase == Phase::Backward {
                units.entry(&key.unit).or_default()[side].push(key);
            }
        }
    }
    let problem = |(unit, [due, seen]): (&str, [Vec<&Key>; 2])| {
        let (due, seen) = due.into_iter().zip(seen).find(|(due, seen)| due != seen)?;
        let [due, seen] =
            [due, seen].map(|key| format!("{} over {}", kind_name(key.kind), key.axis));
        Some(format!("{unit}: in backward, the {seen} came before the {due} that it must follow"))
    };
    units.into_iter().filter_map(problem).collect()
}
