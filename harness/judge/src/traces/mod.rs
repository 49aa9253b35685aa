//! Holds the collectives of one step to another trace, to a layout or to a count. These rules need
//! only what a profiler shows of a call.

mod compare;
mod expect;
mod layout;
mod waits;

use parity_schema::collective::{Phase, Trace};
use parity_schema::layout::Layout;
use parity_schema::result::{Check, Finding};
use parity_schema::words::listed;

pub use self::compare::compare;
pub use self::expect::CountExpectation;
pub(crate) use self::layout::reduced_elements;
pub use self::layout::{hold_to_gradient_size, hold_to_layout, hold_to_strategy};
pub use self::waits::wait_findings;

/// The finding, if a trace that states the size of its job is not of a job with this layout.
pub fn hold_to_ranks(ranks: usize, layout: Layout) -> Option<Finding> {
    let due = layout.ranks();
    let message = format!("the trace is of a job with {ranks} ranks, and {layout} has {due}");
    (ranks != due).then_some(Finding {
        check: Check::Collectives,
        message,
        step: None,
        tensor: None,
    })
}

fn finding(trace: &Trace, message: String) -> Finding {
    Finding { check: Check::Collectives, message, step: trace.step, tensor: None }
}

fn shows_phase(trace: &Trace, phase: Phase) -> bool {
    trace.events.iter().any(|event| event.phase == phase)
}

/// Such as ` (layer 0, layer 1)`, or nothing if the trace names no unit.
fn in_parentheses(units: &[String]) -> String {
    if units.is_empty() { String::new() } else { format!(" ({})", listed(units)) }
}
