//! The steps that two logs have in common, and the stretches between them.

use std::collections::BTreeMap;

use parity_schema::words::counted;

use super::Logged;
use crate::AskedSteps;

/// Holes may take up one part in this many of a run.
const HOLES_ONE_IN: i64 = 10;
/// A stretch of up to one part in this many is no hole. Sampled exports and garbled lines leave
/// such.
const SLIGHT_ONE_IN: i64 = 40;
/// A command that declares no resume must have logged over one part in this many of its steps.
const LATE_START_ONE_IN: i64 = 4;
/// Gaps may grow this many times from one to the next, as in a log of steps 1, 2, 5 and 10.
const MOST_GROWTH: i64 = 3;

/// The part of a run that two logs both span.
pub(crate) struct Overlap<'a> {
    logs: [Logged<'a>; 2],
    start: i64,
    end: i64,
    common: Vec<i64>,
    /// How often their intervals meet.
    period: i64,
}

/// The steps between two that were compared, or between one and an end of the overlap.
#[derive(Clone, Copy)]
struct Stretch {
    after: i64,
    before: i64,
}

impl Stretch {
    fn length(self) -> i64 {
        self.before - self.after
    }
}

impl<'a> Overlap<'a> {
    pub(crate) fn new(one: Logged<'a>, other: Logged<'a>) -> Self {
        let [a, b] = [one, other].map(|log| log.interval().unwrap_or(1));
        Self {
            logs: [one, other],
            start: one.start().max(other.start()).max(one.first().min(other.first())),
            end: one.end().min(other.end()).min(one.last().max(other.last())),
            common: one.steps.iter().copied().filter(|&step| other.has(step)).collect(),
            period: (a / num_integer::gcd(a, b)).saturating_mul(b),
        }
    }

    pub(super) fn late_start(&self, asked: Option<AskedSteps>) -> Option<String> {
        let steps = asked.filter(|asked| asked.is_from_start)?.steps as i64;
        let first = *self.common.first()?;
        let has_interval = self.logs.iter().all(|log| log.interval().is_some());
        let is_late = has_interval && self.start > self.period;
        (is_late && (steps - first + 1) * LATE_START_ONE_IN < steps).then(|| {
            format!(
                "{steps} steps were asked for, and the records have none in common before step \
                 {first}; log from the start, or declare the arm's `resume`"
            )
        })
    }

    fn span(&self) -> i64 {
        self.end - self.start + 1
    }

    fn stretches(&self) -> Vec<Stretch> {
        let mut edges = vec![self.start - 1];
        edges.extend(&self.common);
        edges.push(self.end + 1);
        edges.windows(2).map(|pair| Stretch { after: pair[0], before: pair[1] }).collect()
    }

    /// Says which steps went unseen, if they are too many. Where `all_are_due`, a hole that both
    /// logs have counts too; elsewhere they may be like excerpts of two runs.
    pub(crate) fn problem(&self, all_are_due: bool) -> Option<String> {
        let stretches = self.stretches();
        let Stretch { after, before } = self
            .unmet_tail(&stretches)
            .or_else(|| self.worst_of_many(self.holes(&stretches, all_are_due)))?;
        Some(format!(
            "the runs have {} in common between steps {} and {}, and none from {} to {}, which no \
             steady interval explains; log the same steps in both, or choose a range with \
             `--steps`",
            counted(self.common.len(), "step"),
            self.start,
            self.end,
            after + 1,
            before - 1
        ))
    }

    /// Intervals that meet too seldom leave no hole, and most of the run unseen all the same.
    fn unmet_tail(&self, stretches: &[Stretch]) -> Option<Stretch> {
        let tail = *stretches.last()?;
        let both_go_on = self.logs.iter().all(|log| log.has_between(tail.after, tail.before));
        (both_go_on && 2 * (tail.length() - 1) > self.span()).then_some(tail)
    }

    fn holes(&self, stretches: &[Stretch], all_are_due: bool) -> Vec<Stretch> {
        let blanks: Vec<i64> = self.logs.iter().flat_map(|log| log.blanks()).collect();
        let mut counts = BTreeMap::new();
        for stretch in stretches {
            *counts.entry(stretch.length()).or_insert(0) += 1;
        }
        let mut holes = Vec::new();
        for (index, &stretch) in stretches.iter().enumerate() {
            let Stretch { after, before } = stretch;
            let length = stretch.length();
            // A count that starts again in each epoch leaves one such gap at each epoch's end.
            let recurs = counts[&length] > 1 && length / 2 < self.period;
            let is_slight = length <= self.span() / SLIGHT_ONE_IN;
            if length - 1 <= self.period || is_slight || recurs || is_steady(stretches, index) {
                continue;
            }
            let previous = stretches[index.saturating_sub(1)].length().max(self.period);
            if self.logs.iter().any(|log| log.has_between(after, before))
                || blanks.iter().any(|&step| after < step && step < before)
                || (all_are_due && length > MOST_GROWTH.saturating_mul(previous))
            {
                holes.push(stretch);
            }
        }
        holes
    }

    /// `None` if they are few enough.
    fn worst_of_many(&self, holes: Vec<Stretch>) -> Option<Stretch> {
        let allowed = self.span() / HOLES_ONE_IN;
        let unseen: i64 = holes.iter().map(|hole| hole.length() - 1).sum();
        let has_many_lines = self.period <= allowed;
        let is_one_line = matches!(holes[..], [hole] if hole.length() / 2 <= self.period);
        let worst = holes.into_iter().max_by_key(|hole| hole.length());
        worst.filter(|_| unseen > allowed && !(is_one_line && has_many_lines))
    }
}

/// Whether a stretch belongs to an interval of its own, as when a run logs less often after its
/// start.
fn is_steady(stretches: &[Stretch], index: usize) -> bool {
    let around = &stretches[index.saturating_sub(2)..stretches.len().min(index + 3)];
    let keeps_its_ratio = |run: &[Stretch]| {
        let [a, b, c] = [0, 1, 2].map(|place| i128::from(run[place].length()));
        b * b == a * c && b <= a * i128::from(MOST_GROWTH)
    };
    // Two are enough at the multiples of their length, and a shorter one may lead up to them.
    let starts_multiples = |first: usize| match stretches.get(first..first + 2) {
        Some(&[one, next]) => one.length() == next.length() && one.after % one.length() == 0,
        _ => false,
    };
    let leads_up =
        starts_multiples(index + 1) && stretches[index].length() <= stretches[index + 1].length();
    around.windows(3).any(keeps_its_ratio)
        || starts_multiples(index)
        || starts_multiples(index.saturating_sub(1))
        || leads_up
}
