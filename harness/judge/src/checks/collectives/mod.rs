//! Every rank's trace shows what its layout owes, and every call was waited for.

mod attached;
mod itemised;
mod owed;

use std::collections::{BTreeMap, BTreeSet};

use parity_schema::arm::{Declared, Strategy, Zero};
use parity_schema::collective::Count;
use parity_schema::recipe::Recipe;
use parity_schema::record::ArmRecord;
use parity_schema::result::Check;
use parity_schema::settings::Training;
use parity_spec::{SpecError, Table, TensorSet};

use self::owed::{Contract, Key};
use crate::case::{Case, Side};
use crate::coverage::Seen;
use crate::evidence::table_of;
use crate::findings::{Findings, Symptom};
use crate::traces;

/// A fault in every layer of a deep model would otherwise fill the report.
const MOST_FINDINGS: usize = 32;

/// What one step owes on rank 0, as a collectives table without sizes.
pub fn collectives_due(table: &Table, training: &Training, strategy: Strategy) -> Vec<Count> {
    collectives_due_with(table, training, Recipe::default(), strategy, Zero::Off)
}

/// As [`collectives_due`], for a run that has a recipe or a stage of ZeRO.
pub fn collectives_due_with(
    table: &Table,
    training: &Training,
    recipe: Recipe,
    strategy: Strategy,
    zero: Zero,
) -> Vec<Count> {
    let contract = Contract { table, training, recipe, strategy, zero };
    let mut rows = BTreeMap::new();
    for (Key { phase, kind, axis, .. }, dtype) in contract.owed(0) {
        let empty = Count { phase, kind, axis, dtype, count: 0, elements: 0 };
        rows.entry((phase, kind, axis, dtype)).or_insert(empty).count += 1;
    }
    rows.into_values().collect()
}

pub(super) fn check(case: &Case, findings: &mut Findings) -> Result<(), SpecError> {
    for (side, arm) in case.arms() {
        if let Some(declared) = arm.declared.filter(|_| !is_own_trace(arm) || states_layout(arm)) {
            hold_to_declaration(case, side, arm, declared, findings)?;
        }
    }
    if is_own_trace(case.candidate) && !case.candidate.measured.traces.is_empty() {
        let is_held = attached::check(case, findings) || states_layout(case.candidate);
        let why = match crate::attached::recording(case.candidate) {
            Some(_) => "since the arms shard otherwise",
            None => "which takes a profiler's trace",
        };
        let unseen = (!is_held).then(|| format!("whether a call is missing, {why}"));
        findings.claim(Check::Collectives).saw(Seen::exactly(1), "").unseen(unseen);
        return Ok(());
    }
    // Traces that cannot be held call by call still owe the same calls, if they declare the same.
    let has_itemised = case.arms().iter().any(|(_, arm)| arm.observed.itemised_traces);
    let is_compared = !has_itemised
        && !is_own_trace(case.baseline)
        && case.baseline.declared == case.candidate.declared
        && case.baseline.observed.zero == case.candidate.observed.zero
        && hold_to_each_other(case, findings);
    claim(case, is_compared, findings)
}

/// Whether its traces, if it has any, are the Python package's own.
fn is_own_trace(arm: &ArmRecord) -> bool {
    arm.observed.recording.as_ref().is_some_and(|it| it.is_attached || it.is_traced)
}

/// A trainer with the recorder is told its layout, and may make it with calls of another design. It
/// is held to all of that layout only through a profiler's trace.
fn states_layout(arm: &ArmRecord) -> bool {
    let is_attached = crate::attached::recording(arm).is_some();
    is_attached && arm.declared.is_some() && !arm.observed.layout_is_assumed
}

/// The baseline's traces would say nothing of the candidate's.
fn claim(case: &Case, is_compared: bool, findings: &mut Findings) -> Result<(), SpecError> {
    let arm = case.candidate;
    let traces = &arm.measured.traces;
    if traces.is_empty() || (arm.declared.is_none() && !is_compared) {
        let why = if traces.is_empty() {
            "the candidate has no trace"
        } else {
            "the candidate declares no layout, and the baseline has no like trace"
        };
        findings.claim(Check::Collectives).not_run(why);
        return Ok(());
    }
    let mut unseen = Vec::new();
    let traced: BTreeSet<usize> = traces.iter().map(|trace| trace.rank).collect();
    let layout = arm.declared.map(|declared| declared.strategy.layout);
    let ranks = arm.observed.ranks.or(layout.map(|layout| layout.ranks())).unwrap_or(0);
    if traced.len() < ranks {
        unseen.push(format!("{} of the candidate's {ranks} ranks", ranks - traced.len()));
    }
    // An itemised trace stands for every later step that made the same calls.
    let mut steps = arm.measured.curve.steps.len();
    if !arm.observed.itemised_traces {
        steps = traces.iter().map(|trace| trace.step).collect::<BTreeSet<_>>().len();
        if let Some(layout) = layout.filter(|layout| layout.ddp > 1) {
            let is_sized = gradient_elements(case, arm)?.is_some()
                && traces.iter().all(|trace| traces::reduced_elements(trace, layout).is_some());
            unseen.extend((!is_sized).then(|| "whether all the gradients were reduced".into()));
        }
    }
    findings.claim(Check::Collectives).saw(Seen::exactly(steps), "it has no step").unseen(unseen);
    Ok(())
}

/// The size of all of an arm's gradients. Recorded ones come first, since weights may be frozen.
fn gradient_elements(case: &Case, arm: &ArmRecord) -> Result<Option<u64>, SpecError> {
    let probes = [arm, case.baseline, case.candidate].map(|arm| arm.measured.probes.values());
    if let Some(probe) = probes.into_iter().flatten().find(|probe| !probe.gradients.is_empty()) {
        let gradients = TensorSet::open(&probe.gradients)?;
        let shapes = gradients.names().filter_map(|name| gradients.shape(name));
        return Ok(Some(shapes.map(|shape| shape.iter().product::<usize>() as u64).sum()));
    }
    let of_model = |table: &Table| table.trained().map(|param| param.elements() as u64).sum();
    Ok(arm.observed.accumulated_elements.or(case.table.map(of_model)))
}

fn hold_to_declaration(
    case: &Case,
    side: Side,
    arm: &ArmRecord,
    declared: Declared,
    findings: &mut Findings,
) -> Result<(), SpecError> {
    // An arm's calls follow from the model that it trained, whatever the pair was given.
    let own_setup = arm.observed.setup.as_ref();
    let own_table = own_setup.and_then(table_of);
    let table = own_table.as_ref().or(case.table);
    let training = own_setup.map(|setup| &setup.training).or(case.training);
    let recipe = own_setup.map(|setup| setup.recipe).unwrap_or_default();

    // The same fault on many ranks is one finding.
    let mut told = BTreeSet::new();
    for trace in &arm.measured.traces {
        let strategy = declared.at(trace.step.unwrap_or(i64::MAX));
        let is_own_layout = strategy.layout == declared.strategy.layout;
        let zero = if is_own_layout { arm.observed.zero } else { Zero::Off };
        let problems = match (table, training) {
            (Some(table), Some(training)) if arm.observed.itemised_traces => {
                let contract = Contract { table, training, recipe, strategy, zero };
                itemised::problems(&contract.owed(trace.rank), trace)
            }
            _ => {
                let gradients = gradient_elements(case, arm)?;
                let trace = &attached::for_layout(arm, trace);
                let dtypes = declared.states_precision;
                let mut found = traces::hold_to_strategy(trace, &strategy, zero, dtypes, gradients);
                found.extend(traces::wait_findings(trace));
                found.into_iter().map(|finding| finding.message).collect()
            }
        };
        for problem in problems {
            if told.len() < MOST_FINDINGS && told.insert(problem.clone()) {
                let message = format!("{problem} (the {side}'s rank {})", trace.rank);
                findings.fail(Symptom::Collectives, trace.step, None, message);
            }
        }
    }
    Ok(())
}

/// Stops at the first rank that differs: the others would say the same. Returns whether any rank
/// had calls to compare.
fn hold_to_each_other(case: &Case, findings: &mut Findings) -> bool {
    let mut is_compared = false;
    for seen in &case.candidate.measured.traces {
        let mut baseline = case.baseline.measured.traces.iter();
        let Some(due) = baseline.find(|due| due.rank == seen.rank) else { continue };
        if due.events.is_empty() && seen.events.is_empty() {
            continue;
        }
        is_compared = true;
        let differences = traces::compare(due, seen);
        if differences.is_empty() {
            continue;
        }
        for difference in differences {
            findings.fail(Symptom::Collectives, difference.step, None, difference.message);
        }
        break;
    }
    is_compared
}
