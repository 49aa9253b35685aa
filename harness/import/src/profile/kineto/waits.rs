//! Matches waits with their calls.
//!
//! A wait on a future, and any wait on gloo, leaves no event. So a call without a match is
//! unchecked: a profiler trace can never show that a wait is missing.

use std::collections::BTreeMap;

use parity_schema::collective::Wait;

use super::calls::Call;
use super::marks::{Layer, Mark};

/// What became of each call. Both lists are one step's, in order of time.
pub(super) fn of(calls: &[Call], waits: &[Mark]) -> Vec<Wait> {
    let mut outcomes: Vec<Wait> = calls
        .iter()
        .map(|call| {
            let blocks = !call.is_functional && call.details.is_async == Some(false);
            if blocks { Wait::Waited } else { Wait::Unchecked }
        })
        .collect();
    match_by_size(calls, waits, &mut outcomes);
    match_by_balance(calls, waits, &mut outcomes);
    outcomes
}

/// `wait_tensor` shows the size of the functional collective's output.
fn match_by_size(calls: &[Call], waits: &[Mark], outcomes: &mut [Wait]) {
    let mut pending: BTreeMap<u64, Vec<usize>> = BTreeMap::new();
    let mut to_issue = calls.iter().enumerate().filter(|(_, call)| call.is_functional).peekable();
    for wait in waits.iter().filter(|wait| wait.layer == Layer::Functional) {
        while let Some((index, call)) =
            to_issue.next_if(|(_, call)| call.span.start < wait.span.start)
        {
            if let Some(size) = call.details.output_elements {
                pending.entry(size).or_default().push(index);
            }
        }
        let matched = wait.details.output_elements.and_then(|size| pending.get_mut(&size)?.pop());
        if let Some(index) = matched {
            outcomes[index] = Wait::Waited;
        }
    }
}

/// NCCL's `wait` does not say for what. But whenever the waits catch up with the calls, every call
/// so far has had one.
fn match_by_balance(calls: &[Call], waits: &[Mark], outcomes: &mut [Wait]) {
    let mut waited = 0;
    let mut settled = 0;
    for wait in waits.iter().filter(|wait| wait.layer == Layer::Parameters) {
        let issued = calls.partition_point(|call| call.span.start < wait.span.start);
        waited = issued.min(waited + 1);
        if waited == issued {
            settled = issued;
        }
    }
    outcomes[..settled].fill(Wait::Waited);
}
