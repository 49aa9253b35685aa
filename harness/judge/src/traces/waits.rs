//! Calls whose result was used without a wait.

use std::collections::BTreeMap;

use parity_schema::collective::{Event, Kind, Phase, Trace, Wait};
use parity_schema::result::Finding;
use parity_schema::words::{call_name, counted, listed};

use super::finding;

/// One finding for each phase and kind of call that was read before, or left without, its wait.
pub fn wait_findings(trace: &Trace) -> Vec<Finding> {
    let mut groups: BTreeMap<(Phase, Kind, Wait), Vec<&Event>> = BTreeMap::new();
    for event in trace.events.iter().filter(|it| matches!(it.wait, Wait::Never | Wait::ReadEarly)) {
        groups.entry((event.phase, event.kind, event.wait)).or_default().push(event);
    }
    let describe = |((phase, kind, wait), events): ((Phase, Kind, Wait), Vec<&Event>)| {
        let fault = if wait == Wait::Never { "never waited for" } else { "read before its wait" };
        let mut units: Vec<String> =
            events.iter().map(|event| event.unit.clone()).filter(|unit| !unit.is_empty()).collect();
        units.dedup();
        let place = if units.is_empty() { String::new() } else { format!(" ({})", listed(&units)) };
        let calls = counted(events.len(), "call");
        finding(trace, format!("{}: {fault} in {calls}{place}", call_name(phase, kind)))
    };
    groups.into_iter().map(describe).collect()
}
