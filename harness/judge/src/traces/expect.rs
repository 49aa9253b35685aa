//! A count that the user states, as in `--expect backward.all_to_all=4`.

use std::str::FromStr;

use parity_schema::collective::{Kind, Phase, Trace};
use parity_schema::result::Finding;

use super::{finding, shows_phase};
use parity_schema::words::{call_name, counted, difference, kind_name};

/// Written in place of a phase, to count the whole step.
const ANY_PHASE: &str = "any";

/// How many calls of one kind a phase, or the whole step, must have. Parsed from `PHASE.KIND=N`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CountExpectation {
    /// `None` counts the whole step.
    phase: Option<Phase>,
    kind: Kind,
    count: usize,
}

impl FromStr for CountExpectation {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || format!("`{text}` is not PHASE.KIND=N, as in `backward.all_to_all=4`");
        let (call, count) = text.split_once('=').ok_or_else(malformed)?;
        let (phase, kind) = call.split_once('.').ok_or_else(malformed)?;
        let phase = match phase.trim() {
            ANY_PHASE => None,
            name => Some(
                name.parse::<Phase>().map_err(|error| format!("the phase {error}, {ANY_PHASE}"))?,
            ),
        };
        let kind = kind.trim().replace('-', "_");
        let kind = kind.parse::<Kind>().map_err(|error| format!("the kind {error}"))?;
        let count = count.trim().parse::<usize>().map_err(|_| malformed())?;
        Ok(Self { phase, kind, count })
    }
}

impl CountExpectation {
    /// A finding if the trace has another count, or does not show the phase that is to be counted.
    pub fn check(&self, trace: &Trace) -> Option<Finding> {
        let Self { phase, kind, count } = *self;
        let count_in = |phase: Option<Phase>| {
            let of_kind = trace.events.iter().filter(|event| event.kind == kind);
            of_kind.filter(|event| phase.is_none_or(|phase| event.phase == phase)).count()
        };
        let seen = count_in(phase);
        let unplaced = count_in(Some(Phase::Unknown));
        let name = phase.map_or_else(|| kind_name(kind), |phase| call_name(phase, kind));
        // Otherwise an expected 0 would pass on a trace that merely does not show the phase.
        if unplaced > 0 && phase.is_some_and(|phase| !shows_phase(trace, phase)) {
            let unplaced = counted(unplaced, &kind_name(kind));
            let message = format!(
                "{name}: {count} expected, but the trace does not show the phase of {unplaced}; \
                 annotate the phases, or count the whole step with `{ANY_PHASE}.{kind}=N`"
            );
            return Some(finding(trace, message));
        }
        (seen != count).then(|| {
            let gap = difference(count, seen);
            finding(trace, format!("{name}: {count} expected, {seen} in the trace ({gap})"))
        })
    }
}
