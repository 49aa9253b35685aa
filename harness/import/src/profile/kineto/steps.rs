//! Picks the step that stands for the trace.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use parity_schema::collective::{Dtype, Event, Kind, Phase};
use parity_schema::words::{counted, listed};

pub(super) struct Step {
    pub(super) number: Option<i64>,
    pub(super) events: Vec<Event>,
}

/// Sizes are left out: they vary with the batch, and with routing.
type Pattern = Vec<(Phase, Kind, Dtype)>;

impl Step {
    fn pattern(&self) -> Pattern {
        let mut pattern: Pattern =
            self.events.iter().map(|event| (event.phase, event.kind, event.dtype)).collect();
        pattern.sort_unstable();
        pattern
    }

    fn reduces_in_backward(&self) -> bool {
        self.events.iter().any(|event| {
            event.phase == Phase::Backward
                && matches!(event.kind, Kind::AllReduce | Kind::ReduceScatter)
        })
    }

    fn name(&self) -> String {
        self.number.map(|number| format!("#{number}")).unwrap_or_default()
    }
}

/// Takes the commonest pattern of calls, then the longest, then the earliest, which passes over a
/// first step's set-up and a last step cut short. A step that reduces in backward goes before all
/// others, because the steps of gradient accumulation rightly do not.
pub(super) fn choose(mut steps: Vec<Step>, notes: &mut Vec<String>) -> Option<Step> {
    let patterns: Vec<Pattern> = steps.iter().map(Step::pattern).collect();
    let mut frequency: BTreeMap<&Pattern, usize> = BTreeMap::new();
    for pattern in &patterns {
        *frequency.entry(pattern).or_default() += 1;
    }
    let (index, chosen) = steps.iter().enumerate().max_by_key(|&(index, step)| {
        let calls = step.events.len();
        let alike = frequency.get(&patterns[index]).copied();
        (step.reduces_in_backward(), calls > 0, alike, calls, Reverse(index))
    })?;
    notes.push(format!(
        "Took ProfilerStep{}, out of {}.",
        chosen.name(),
        counted(steps.len(), "step")
    ));
    let differing: Vec<String> = steps
        .iter()
        .zip(&patterns)
        .filter(|(_, pattern)| **pattern != patterns[index])
        .map(|(step, _)| format!("{} ({})", step.name(), counted(step.events.len(), "call")))
        .collect();
    if !differing.is_empty() {
        notes.push(format!(
            "The steps differ. The one taken has {}; these have other counts, phases or dtypes, \
             and are unchecked: {}.",
            counted(chosen.events.len(), "call"),
            listed(&differing)
        ));
    }
    Some(steps.swap_remove(index))
}
