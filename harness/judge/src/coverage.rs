//! A pass is a claim with a size. This is where each check states its own.

use parity_schema::judged::{Coverage, JudgedPair};
use parity_schema::result::{Check, Status, Verdict};

use crate::JudgeError;

/// From here on, a bound would let a value that is zero pass.
pub(crate) const BLIND: f64 = 1.0;

/// The widest of a step's bounds. `None` if most are blind, so that the step counts for nothing.
pub(crate) fn widest(bounds: impl IntoIterator<Item = f64>) -> Option<f64> {
    let bounds = Vec::from_iter(bounds);
    let sighted = bounds.iter().filter(|&&bound| bound < BLIND).count();
    (2 * sighted > bounds.len()).then(|| bounds.into_iter().fold(0.0, f64::max))
}

/// What a check has judged.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Seen {
    pub(crate) steps: usize,
    /// The widest relative bound at any of them.
    pub(crate) sensitivity: f64,
}

impl Seen {
    /// By a check that any difference fails.
    pub(crate) fn exactly(steps: usize) -> Self {
        Self { steps, sensitivity: 0.0 }
    }

    /// One more step, which was held to `bound`.
    pub(crate) fn add(&mut self, bound: f64) {
        self.steps += 1;
        self.sensitivity = self.sensitivity.max(bound);
    }
}

/// One check's status and coverage, which change together.
pub(crate) struct Claim<'a> {
    status: &'a mut Status,
    coverage: &'a mut Coverage,
}

impl<'a> Claim<'a> {
    /// `asked` is the number of steps that the check was to judge.
    pub(crate) fn of(pair: &'a mut JudgedPair, check: Check, asked: u64) -> Self {
        let coverage = pair.coverage.entry(check).or_default();
        coverage.of = asked;
        Self { status: pair.result.checks.entry(check).or_insert(Status::NotRun), coverage }
    }

    /// The one way for a check to pass. With no step seen it has not run, for the reason `why_not`.
    pub(crate) fn saw(&mut self, seen: Seen, why_not: &str) -> &mut Self {
        if seen.steps == 0 {
            return self.not_run(why_not);
        }
        self.coverage.steps = seen.steps as u64;
        self.coverage.of = self.coverage.of.max(self.coverage.steps);
        self.coverage.sensitivity = Some(seen.sensitivity);
        self.coverage.why = None;
        if *self.status == Status::NotRun {
            *self.status = Status::Passed;
        }
        self
    }

    /// A check that has failed stays so.
    pub(crate) fn not_run(&mut self, why: &str) -> &mut Self {
        self.coverage.steps = 0;
        self.coverage.sensitivity = None;
        self.coverage.why = Some(why.to_owned());
        if *self.status == Status::Passed {
            *self.status = Status::NotRun;
        }
        self
    }

    /// What was due, and is not in the records.
    pub(crate) fn missing(&mut self, parts: impl IntoIterator<Item = String>) -> &mut Self {
        self.coverage.missing.extend(parts);
        self
    }

    /// What was not due, or is there and says nothing.
    pub(crate) fn unseen(&mut self, parts: impl IntoIterator<Item = String>) -> &mut Self {
        self.coverage.unseen.extend(parts);
        self
    }
}

/// Gives every check its entry, with a reason just where it did not run.
pub(crate) fn complete(pair: &mut JudgedPair) {
    for &check in Check::ALL {
        let has_run = has_run(pair, check);
        let fallback = match (check, pair.verdict) {
            (_, Verdict::Error) => "the pair could not be judged",
            (Check::Golden, _) => "no goldens were given",
            _ => "the records do not allow it",
        };
        let coverage = pair.coverage.entry(check).or_default();
        if has_run {
            coverage.why = None;
        } else {
            coverage.why.get_or_insert_with(|| fallback.to_owned());
        }
    }
}

/// Whether a check has passed or failed.
pub(crate) fn has_run(pair: &JudgedPair, check: Check) -> bool {
    pair.checks.get(&check).is_some_and(|status| *status != Status::NotRun)
}

/// A check that is required must have failed, or passed on all that was due.
pub(crate) fn check_required(required: &[Check], pair: &JudgedPair) -> Result<(), JudgeError> {
    for check in required {
        let Some(coverage) = pair.coverage.get(check) else { continue };
        let problem = match (&coverage.why, coverage.missing.first()) {
            _ if pair.checks.get(check) == Some(&Status::Failed) => continue,
            (_, Some(part)) => format!("it lacks {part}"),
            (Some(why), None) => format!("it did not run: {why}"),
            (None, None) => continue,
        };
        let problem = format!("the pair requires the check `{check}`, and {problem}");
        return Err(JudgeError::NothingToCompare(problem));
    }
    Ok(())
}
