//! Compares two traces by their counts of calls.

use std::collections::BTreeMap;

use parity_schema::collective::{Dtype, Event, Kind, Phase, Trace};
use parity_schema::result::Finding;

use super::{finding, shows_phase};
use parity_schema::words::{call_name, difference, kind_name};

/// Compares the count of each kind in each phase and, where the counts agree, the dtypes. A call
/// of unknown phase or dtype may stand for any, so annotating only one run raises no alarm.
pub fn compare(baseline: &Trace, candidate: &Trace) -> Vec<Finding> {
    if baseline.events.is_empty() && candidate.events.is_empty() {
        let message = "neither trace shows a collective, so there is nothing to compare: profile \
                       a whole training step of a job with several ranks";
        return vec![finding(candidate, message.to_string())];
    }
    // Autograd marks all of backward, so a trace that shows it has no unplaced backward call.
    let backward_is_known =
        shows_phase(baseline, Phase::Backward) && shows_phase(candidate, Phase::Backward);
    let everything = Sides {
        baseline: baseline.events.iter().collect(),
        candidate: candidate.events.iter().collect(),
    };
    let mut messages = Vec::new();
    for &kind in Kind::ALL {
        let is_apart = |event: &Event| backward_is_known && event.phase == Phase::Backward;
        let calls = everything.only(|event| event.kind == kind);
        messages.extend(calls.only(|event| !is_apart(event)).differences(kind));
        messages.extend(calls.only(is_apart).differences(kind));
    }
    messages.into_iter().map(|message| finding(candidate, message)).collect()
}

/// The corresponding calls of both traces.
struct Sides<'a> {
    baseline: Vec<&'a Event>,
    candidate: Vec<&'a Event>,
}

impl Sides<'_> {
    fn only(&self, keep: impl Fn(&Event) -> bool) -> Self {
        Self {
            baseline: self.baseline.iter().copied().filter(|event| keep(event)).collect(),
            candidate: self.candidate.iter().copied().filter(|event| keep(event)).collect(),
        }
    }

    fn differences(&self, kind: Kind) -> Vec<String> {
        if self.may_differ_by_annotation() {
            return self.difference(&kind_name(kind)).into_iter().collect();
        }
        let in_phase = |&phase: &Phase| {
            self.only(|event| event.phase == phase).difference(&call_name(phase, kind))
        };
        Phase::ALL.iter().filter_map(in_phase).collect()
    }

    /// Whether counts by phase would mislead, because one side places calls that the other does not.
    fn may_differ_by_annotation(&self) -> bool {
        let due = tally(&self.baseline, |event| event.phase);
        let seen = tally(&self.candidate, |event| event.phase);
        if self.baseline.len() == self.candidate.len() {
            due != seen && self.can_match(|event| event.phase, Phase::Unknown)
        } else {
            due.get(&Phase::Unknown) != seen.get(&Phase::Unknown)
        }
    }

    fn difference(&self, name: &str) -> Option<String> {
        let due = self.baseline.len();
        let seen = self.candidate.len();
        if due != seen {
            let gap = difference(due, seen);
            return Some(format!("{name}: {due} in the baseline, {seen} in the candidate ({gap})"));
        }
        (!self.can_match(|event| event.dtype, Dtype::Unknown)).then(|| {
            let due = dtypes(&self.baseline);
            let seen = dtypes(&self.candidate);
            format!("{name}: {due} in the baseline, {seen} in the candidate")
        })
    }

    /// Whether equally many calls can be paired off by a property, with `unknown` matching any.
    fn can_match<T: Ord + Copy>(&self, property: fn(&Event) -> T, unknown: T) -> bool {
        let candidate = tally(&self.candidate, property);
        let seen = |value: T| candidate.get(&value).copied().unwrap_or(0);
        let unmatched: usize = tally(&self.baseline, property)
            .into_iter()
            .filter(|&(value, _)| value != unknown)
            .map(|(value, due)| due.saturating_sub(seen(value)))
            .sum();
        unmatched <= seen(unknown)
    }
}

fn tally<T: Ord>(events: &[&Event], property: fn(&Event) -> T) -> BTreeMap<T, usize> {
    let mut counts = BTreeMap::new();
    for &event in events {
        *counts.entry(property(event)).or_insert(0) += 1;
    }
    counts
}

/// Such as `4 bf16 and 1 fp32`.
fn dtypes(events: &[&Event]) -> String {
    let counts = tally(events, |event| event.dtype);
    let parts: Vec<String> = counts.iter().map(|(dtype, n)| format!("{n} {dtype}")).collect();
    parts.join(" and ")
}
