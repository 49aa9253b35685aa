//! Every rank's trace shows what its layout owes, and every call was waited for.

mod itemised;
mod owed;

use std::collections::{BTreeMap, BTreeSet};

use parity_schema::arm::{Declared, Strategy};
use parity_schema::collective::{Count, Trace};
use parity_schema::record::ArmRecord;
use parity_schema::result::Check;
use parity_schema::settings::Training;
use parity_spec::Table;

use self::owed::{Key, owed};
use crate::case::{Case, Side};
use crate::evidence::table_of;
use crate::findings::{Findings, Symptom};
use crate::traces;

/// A fault in every layer of a deep model would otherwise fill the report.
const MOST_FINDINGS: usize = 32;

/// What one step owes on rank 0, as a collectives table without sizes.
pub fn collectives_due(table: &Table, training: &Training, strategy: Strategy) -> Vec<Count> {
    let mut rows = BTreeMap::new();
    for (Key { phase, kind, axis, .. }, dtype) in owed(table, training, strategy, 0) {
        let empty = Count { phase, kind, axis, dtype, count: 0, elements: 0 };
        rows.entry((phase, kind, axis, dtype)).or_insert(empty).count += 1;
    }
    rows.into_values().collect()
}

pub(super) fn check(case: &Case, findings: &mut Findings) {
    for (side, arm) in case.arms() {
        if let Some(declared) = arm.declared {
            hold_to_declaration(case, side, arm, declared, findings);
        }
    }
    // Traces that cannot be held call by call still owe the same calls, if they declare the same.
    let has_itemised = case.arms().iter().any(|(_, arm)| arm.observed.itemised_traces);
    if !has_itemised && case.baseline.declared == case.candidate.declared {
        hold_to_each_other(case, findings);
    }
}

fn hold_to_declaration(
    case: &Case,
    side: Side,
    arm: &ArmRecord,
    declared: Declared,
    findings: &mut Findings,
) {
    // An arm's calls follow from the model that it trained, whatever the pair was given.
    let own_setup = arm.observed.setup.as_ref();
    let own_table = own_setup.and_then(table_of);
    let table = own_table.as_ref().or(case.table);
    let training = own_setup.map(|setup| &setup.training).or(case.training);

    // The same fault on many ranks is one finding.
    let mut told = BTreeSet::new();
    for trace in &arm.measured.traces {
        if side == Side::Candidate {
            findings.ran(Check::Collectives);
        }
        let strategy = declared.at(trace.step.unwrap_or(i64::MAX));
        let problems = match (table, training) {
            (Some(table), Some(training)) if arm.observed.itemised_traces => {
                itemised::problems(&owed(table, training, strategy, trace.rank), trace)
            }
            _ => profiled_problems(trace, &strategy, declared.states_precision),
        };
        for problem in problems {
            if told.len() < MOST_FINDINGS && told.insert(problem.clone()) {
                let message = format!("{problem} (the {side}'s rank {})", trace.rank);
                findings.fail(Symptom::Collectives, trace.step, None, message);
            }
        }
    }
}

fn profiled_problems(trace: &Trace, strategy: &Strategy, states_precision: bool) -> Vec<String> {
    let mut problems = traces::hold_to_layout(trace, strategy, states_precision);
    problems.extend(traces::wait_findings(trace));
    problems.into_iter().map(|finding| finding.message).collect()
}

/// Stops at the first rank that differs: the others would say the same.
fn hold_to_each_other(case: &Case, findings: &mut Findings) {
    for seen in &case.candidate.measured.traces {
        let mut baseline = case.baseline.measured.traces.iter();
        let Some(due) = baseline.find(|due| due.rank == seen.rank) else { continue };
        if due.events.is_empty() && seen.events.is_empty() {
            continue;
        }
        findings.ran(Check::Collectives);
        let differences = traces::compare(due, seen);
        if differences.is_empty() {
            continue;
        }
        for difference in differences {
            findings.fail(Symptom::Collectives, difference.step, None, difference.message);
        }
        return;
    }
}
