//! The steps that one run has logged, and the rhythm that it keeps.

use parity_schema::record::{ArmRecord, Omitted};

/// A log with consecutive steps in more than one gap of this many was to have every step.
const DENSE_ONE_IN: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Logged<'a> {
    pub(crate) steps: &'a [i64],
    blank: &'a [i64],
    before: Option<i64>,
    after: Option<i64>,
}

impl<'a> Logged<'a> {
    pub(crate) fn of(arm: &'a ArmRecord) -> Self {
        let Omitted { blank, before, after, .. } = &arm.observed.omitted;
        Self { steps: &arm.measured.curve.steps, blank, before: *before, after: *after }
    }

    pub(crate) fn of_steps(steps: &'a [i64]) -> Self {
        Self { steps, blank: &[], before: None, after: None }
    }

    pub(crate) fn first(self) -> i64 {
        self.steps.first().copied().unwrap_or(0)
    }

    pub(crate) fn last(self) -> i64 {
        self.steps.last().copied().unwrap_or(0)
    }

    /// The first step that it was running at, as far as the range that was asked for goes.
    pub(super) fn start(self) -> i64 {
        self.before.map_or(self.first(), |before| before + 1)
    }

    /// The last such step.
    pub(super) fn end(self) -> i64 {
        self.after.map_or(self.last(), |after| after - 1)
    }

    pub(super) fn has(self, step: i64) -> bool {
        self.steps.binary_search(&step).is_ok()
    }

    pub(super) fn has_between(self, after: i64, before: i64) -> bool {
        let next = self.steps.get(self.steps.partition_point(|&step| step <= after));
        next.is_some_and(|&step| step < before)
    }

    fn gaps(self) -> Vec<i64> {
        let mut steps: Vec<i64> = self.before.into_iter().collect();
        steps.extend(self.steps);
        steps.extend(self.after);
        // Trainers log step 1 beside the multiples of their interval, and the last step too.
        if let [first @ 1, (3..), ..] = &mut steps[..] {
            *first = 0;
        }
        let mut gaps: Vec<i64> = steps.windows(2).map(|pair| pair[1] - pair[0]).collect();
        if let [.., previous, last] = gaps[..]
            && last < previous
        {
            gaps.pop();
        }
        gaps
    }

    /// The usual number of steps between its lines. `None` if it has just one.
    pub(crate) fn interval(self) -> Option<i64> {
        let mut gaps = self.gaps();
        gaps.sort_unstable();
        // The lower median, so that a hole is never taken for the interval.
        gaps.get(gaps.len().saturating_sub(1) / 2).copied()
    }

    /// The step that it would have logged next, had it gone on.
    pub(crate) fn next_due(self) -> i64 {
        let closing = match self.gaps()[..] {
            [.., previous, last] if previous == last => Some(last),
            _ => self.interval(),
        };
        self.after.unwrap_or(self.last() + closing.unwrap_or(1))
    }

    /// The most steps that the run can have had. A log may count from 0.
    pub(super) fn reach(self) -> i64 {
        match (self.steps, self.interval()) {
            ([], _) => 0,
            (_, Some(_)) => self.next_due() - i64::from(self.first() > 0),
            (_, None) => (2 * self.last() - 1).max(1),
        }
    }

    /// Whether its interval shows more than once, and so is no accident of the lines that are left.
    pub(super) fn has_rhythm(self) -> bool {
        self.steps.len() + self.before.iter().chain(&self.after).count() > 2
    }

    /// The steps that were due by its interval, and whose loss it left blank. Step 0 trains
    /// nothing.
    pub(super) fn blanks(self) -> Vec<i64> {
        let gaps = self.gaps();
        let is_dense = DENSE_ONE_IN * gaps.iter().filter(|&&gap| gap == 1).count() > gaps.len();
        let is_shown = |&interval: &i64| self.has_rhythm() || self.first() == interval;
        let interval = self.interval().filter(|_| !is_dense).filter(is_shown).unwrap_or(1);
        let is_due = |&step: &i64| {
            let previous = self.steps.partition_point(|&logged| logged < step).saturating_sub(1);
            self.steps.get(previous).is_some_and(|logged| (step - logged) % interval == 0)
        };
        self.blank.iter().copied().filter(|&step| step > 0).filter(is_due).collect()
    }
}
