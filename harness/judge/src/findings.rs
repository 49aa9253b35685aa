//! What the checks have found so far, and the order in which a reader should meet it.

use parity_schema::result::{Check, Finding, PairResult, Status};

/// Where in a run a fault shows. Earlier symptoms are nearer to a cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Symptom {
    Inputs,
    Collectives,
    Repeat,
    /// The state that a step starts from.
    State,
    Routing,
    Gradients,
    /// What a step makes of its gradients.
    Update,
    Replicas,
    GradNorm,
    Loss,
}

impl Symptom {
    pub(crate) fn check(self) -> Check {
        match self {
            Self::Inputs => Check::Inputs,
            Self::Collectives => Check::Collectives,
            Self::Repeat => Check::Repeat,
            Self::State | Self::Update => Check::Update,
            Self::Routing => Check::Routing,
            Self::Gradients => Check::Gradients,
            Self::Replicas => Check::Replicas,
            Self::GradNorm => Check::GradNorm,
            Self::Loss => Check::Loss,
        }
    }

    /// The symptoms inside a step sort by their step first, and so do the two curves.
    fn precedence(self, step: Option<i64>) -> Precedence {
        let (group, step) = match self {
            Self::Inputs | Self::Collectives | Self::Repeat => (self, None),
            Self::State | Self::Routing | Self::Gradients | Self::Update | Self::Replicas => {
                (Self::State, step)
            }
            Self::GradNorm | Self::Loss => (Self::GradNorm, step),
        };
        Precedence { group, step, symptom: self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Precedence {
    /// The first symptom of those that sort together.
    group: Symptom,
    step: Option<i64>,
    symptom: Symptom,
}

/// Whether a check has passed or failed.
pub(crate) fn has_run(result: &PairResult, check: Check) -> bool {
    result.checks.get(&check).is_some_and(|status| *status != Status::NotRun)
}

pub(crate) struct Findings<'a> {
    /// Receives the checks' statuses, gaps and notes at once.
    pub(crate) result: &'a mut PairResult,
    /// Whether any compared number differed at all.
    pub(crate) differs: bool,
    failures: Vec<(Precedence, Finding)>,
}

impl<'a> Findings<'a> {
    pub(crate) fn new(result: &'a mut PairResult) -> Self {
        Self { result, differs: false, failures: Vec::new() }
    }

    /// Marks a check as run.
    pub(crate) fn ran(&mut self, check: Check) {
        if !self.has_run(check) {
            self.result.checks.insert(check, Status::Passed);
        }
    }

    pub(crate) fn has_run(&self, check: Check) -> bool {
        has_run(self.result, check)
    }

    pub(crate) fn has_failure(&self) -> bool {
        !self.failures.is_empty()
    }

    pub(crate) fn fail(
        &mut self,
        symptom: Symptom,
        step: Option<i64>,
        tensor: Option<&str>,
        message: String,
    ) {
        let check = symptom.check();
        self.result.checks.insert(check, Status::Failed);
        let finding = Finding { check, message, step, tensor: tensor.map(str::to_owned) };
        self.failures.push((symptom.precedence(step), finding));
    }

    pub(crate) fn note(&mut self, note: String) {
        if !self.result.notes.contains(&note) {
            self.result.notes.push(note);
        }
    }

    /// Likeliest cause first.
    pub(crate) fn into_sorted(mut self) -> Vec<Finding> {
        self.failures.sort_by_key(|(precedence, _)| *precedence);
        self.failures.into_iter().map(|(_, finding)| finding).collect()
    }
}
