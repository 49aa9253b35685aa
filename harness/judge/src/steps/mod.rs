//! Whether two records have enough steps in common for a pass to mean anything.
//!
//! One arm that stops before the other is a finding of the loss check. Here is all else that leaves
//! steps unseen: both stopping early, holes, blanks, and intervals that never meet.

mod logged;

use parity_schema::words::{counted, named_steps};

pub(crate) use self::logged::Logged;
use crate::case::{Case, Side};
use crate::{AskedSteps, Evidence, JudgeError};

/// Holes may take up one part in this many of a run, as garbled lines do.
const HOLES_ONE_IN: i64 = 20;
/// A stretch of more than one part in this many must be what the intervals call for.
const LONG_ONE_IN: i64 = 10;
/// A command that declares no resume must have logged over one part in this many of its steps.
const LATE_START_ONE_IN: i64 = 4;
/// Gaps may grow this many times from one to the next, as in a log of steps 1, 2, 5 and 10.
const MOST_GROWTH: i64 = 3;

/// Fails if every arm ends before the step that was asked for. A command that counts its own steps
/// may be one short, as a loop from 1 up to that number is; its coverage then says so.
pub(crate) fn check_length(evidence: &Evidence) -> Result<(), JudgeError> {
    let Some(AskedSteps { steps, was_told, .. }) = evidence.terms.asked_steps else {
        return Ok(());
    };
    let arms = || evidence.baseline.into_iter().chain([evidence.candidate]).map(Logged::of);
    let least = steps as i64 - i64::from(!was_told && steps > 2);
    if arms().any(|arm| arm.reach() >= least) {
        return Ok(());
    }
    let last = arms().map(Logged::last).max().unwrap_or(0);
    let advice = if was_told { "" } else { "pass {steps} to the trainer, or " };
    Err(JudgeError::NothingToCompare(format!(
        "{steps} steps were asked for, and the records end at step {last}; {advice}ask for \
         `--steps {last}` to compare only that far"
    )))
}

/// The number of steps that a pair is about, whether or not they were logged.
pub(crate) fn run_length(case: &Case) -> u64 {
    let arms = case.arms().map(|(_, arm)| Logged::of(arm));
    let start_of = |arm: &Logged| {
        let is_from_start =
            arm.start() == arm.first() && arm.first() <= arm.interval().unwrap_or(1);
        if is_from_start { arm.first().min(1) } else { arm.first() }
    };
    let start = arms.iter().map(start_of).min().unwrap_or(1);
    let last = arms.iter().map(|arm| arm.last()).max().unwrap_or(0);
    let length = match case.asked_steps {
        Some(asked) if asked.is_from_start => asked.steps as i64,
        Some(asked) => asked.steps as i64 - start.max(1) + 1,
        None => last - start + 1,
    };
    length.max(0) as u64
}

/// Fails if the steps that both arms have are too few for a pass.
pub(crate) fn check_enough(case: &Case) -> Result<(), JudgeError> {
    let overlap = Overlap::new(Logged::of(case.baseline), Logged::of(case.candidate));
    let problem = blanks(case)
        .or_else(|| lone_step(case))
        .or_else(|| overlap.late_start(case.asked_steps))
        .or_else(|| overlap.holes(case.asked_steps.is_some()));
    match problem {
        Some(problem) => Err(JudgeError::NothingToCompare(problem)),
        None => Ok(()),
    }
}

/// Each arm with its side, and the other arm.
pub(crate) fn sides<'a>(case: &Case<'a>) -> [(Side, Logged<'a>, Logged<'a>); 2] {
    let baseline = Logged::of(case.baseline);
    let candidate = Logged::of(case.candidate);
    [(Side::Candidate, candidate, baseline), (Side::Baseline, baseline, candidate)]
}

fn blanks(case: &Case) -> Option<String> {
    sides(case).into_iter().find_map(|(side, own, other)| {
        let mut blanks = own.blanks();
        // A closing row may have no loss, and so may a step that both arms skipped.
        let trailing = blanks.iter().filter(|&&step| step > own.last()).count();
        blanks.retain(|&step| other.has(step) || (step > own.last() && trailing > 1));
        (!blanks.is_empty()).then(|| {
            format!(
                "the {side}'s loss is empty or null at {}, which is how some writers store NaN; \
                 if that is harmless, remove those lines",
                named_steps(&blanks)
            )
        })
    })
}

/// One line alone shows no interval, so nothing excuses the steps that it lacks.
fn lone_step(case: &Case) -> Option<String> {
    sides(case).into_iter().find_map(|(side, own, other)| {
        (own.interval().is_none() && other.steps.len() > 1).then(|| {
            format!(
                "the {side} has step {} alone, and the other arm has {}; log more steps",
                own.first(),
                counted(other.steps.len(), "step")
            )
        })
    })
}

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

    fn late_start(&self, asked: Option<AskedSteps>) -> Option<String> {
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

    /// Says which steps went unseen, if they are too many. Where `all_are_due`, a hole that both
    /// logs have counts too; elsewhere they may be like excerpts of two runs.
    pub(crate) fn holes(&self, all_are_due: bool) -> Option<String> {
        let span = self.end - self.start + 1;
        let mut edges = vec![self.start - 1];
        edges.extend(&self.common);
        edges.push(self.end + 1);
        let stretches: Vec<Stretch> =
            edges.windows(2).map(|pair| Stretch { after: pair[0], before: pair[1] }).collect();

        let blanks: Vec<i64> = self.logs.iter().flat_map(|log| log.blanks()).collect();
        let mut holes = Vec::new();
        for (index, &stretch) in stretches.iter().enumerate() {
            let Stretch { after, before } = stretch;
            let is_long = stretch.length() * LONG_ONE_IN > span;
            let allowance = if is_long { 1 } else { self.period / 2 };
            if stretch.length() <= self.period.saturating_add(allowance) {
                continue;
            }
            let previous = stretches[index.saturating_sub(1)].length().max(self.period);
            let is_due = self.logs.iter().any(|log| log.has_between(after, before))
                || blanks.iter().any(|&step| after < step && step < before)
                || (all_are_due && stretch.length() > MOST_GROWTH.saturating_mul(previous));
            if is_due && !is_steady(&stretches, index) {
                holes.push(stretch);
            }
        }
        let unseen: i64 = holes.iter().map(|hole| hole.length() - self.period).sum();
        let is_one_line = unseen <= self.period && span / LONG_ONE_IN >= self.period;
        let are_many = unseen * HOLES_ONE_IN > span && !is_one_line;
        let has_long = holes.iter().any(|hole| hole.length() * LONG_ONE_IN > span) && !is_one_line;

        // Intervals that meet too seldom leave no hole, and most of the run unseen all the same.
        let tail = *stretches.last()?;
        let never_meet_again = 2 * (tail.length() - 1) > span
            && self.logs.iter().all(|log| log.has_between(tail.after, tail.before));
        let Stretch { after, before } = if never_meet_again {
            tail
        } else {
            holes.into_iter().max_by_key(|hole| hole.length()).filter(|_| are_many || has_long)?
        };
        Some(format!(
            "the runs have {} in common between steps {} and {}, and none from {} to {}, which no \
             steady interval explains; log the same steps in both, or choose a range with `--steps`",
            counted(self.common.len(), "step"),
            self.start,
            self.end,
            after + 1,
            before - 1
        ))
    }
}

/// Three equal stretches in a row are an interval, as when a run logs less often after its start.
fn is_steady(stretches: &[Stretch], index: usize) -> bool {
    let around = &stretches[index.saturating_sub(2)..stretches.len().min(index + 3)];
    around.windows(3).any(|run| run.iter().all(|it| it.length() == stretches[index].length()))
}
