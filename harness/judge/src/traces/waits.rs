//! Calls whose result was used without a wait.

use std::collections::BTreeMap;

use parity_schema::collective::{Event, Kind, Phase, Trace, Wait};
use parity_schema::result::Finding;
use parity_schema::words::{call_name, counted};

use super::{finding, in_parentheses};

/// Calls that are alike in these share a finding, and findings come in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct MissedWait {
    phase: Phase,
    kind: Kind,
    wait: Wait,
}

/// One finding for each phase and kind of call that was read before, or left without, its wait.
pub fn wait_findings(trace: &Trace) -> Vec<Finding> {
    let mut groups: BTreeMap<MissedWait, Vec<&Event>> = BTreeMap::new();
    for event in &trace.events {
        let &Event { phase, kind, wait, .. } = event;
        if matches!(wait, Wait::Never | Wait::ReadEarly) {
            groups.entry(MissedWait { phase, kind, wait }).or_default().push(event);
        }
    }
    groups.iter().map(|(missed, events)| finding(trace, missed.describe(events))).collect()
}

impl MissedWait {
    fn describe(&self, events: &[&Event]) -> String {
        let name = call_name(self.phase, self.kind);
        let fault =
            if self.wait == Wait::Never { "never waited for" } else { "read before its wait" };
        let calls = counted(events.len(), "call");
        let mut units: Vec<String> =
            events.iter().map(|event| event.unit.clone()).filter(|unit| !unit.is_empty()).collect();
        units.dedup();
        format!("{name}: {fault} in {calls}{}", in_parentheses(&units))
    }
}
