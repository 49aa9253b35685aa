//! What the judge is given, and what it gives back.

use std::collections::BTreeMap;

use parity_schema::arm::{Resume, Strategy};
use parity_schema::record::{Probe, Record};
use parity_schema::result::{Check, Finding, PairResult, Status, Verdict};
use parity_schema::settings::Training;
use parity_spec::{SpecError, Table};

use crate::{Band, Rounding, checks};

#[derive(Debug, thiserror::Error)]
pub enum JudgeError {
    #[error(transparent)]
    Unreadable(#[from] SpecError),
    #[error("{0}")]
    NothingToCompare(String),
}

/// How an arm says that it trained.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Declared {
    pub strategy: Strategy,
    pub resume: Option<Resume>,
    /// Whether the precision was stated, and not assumed.
    pub states_precision: bool,
}

impl Declared {
    pub(crate) fn at(&self, step: i64) -> Strategy {
        let before = self.resume.filter(|resume| step <= resume.step as i64);
        before.map_or(self.strategy, |resume| resume.strategy(self.strategy))
    }
}

#[derive(Clone, Copy)]
pub struct Arm<'a> {
    pub record: &'a Record,
    pub declared: Option<Declared>,
    /// The built-in engine's traces name their units and axes, and its norm is exact.
    pub is_built_in: bool,
    /// The same arm run again, perhaps for fewer steps.
    pub repeat: Option<&'a Record>,
}

pub enum Standard {
    Bitwise,
    /// Equal to the precision that the logs print.
    Printed,
    Tolerance {
        atol: f64,
        rtol: f64,
    },
    Noise(Band),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Gradients,
    Weights,
}

/// What the candidate's probe at `step` is held to.
pub struct Comparison {
    pub step: i64,
    pub subject: Subject,
    /// The baseline's own probe, or its replay of the step from the candidate's weights.
    pub baseline: Probe,
    /// `None` asks for equal bits.
    pub rounding: Option<Rounding>,
}

impl Comparison {
    /// Whatever both records hold at the same steps, with no rounding allowed yet.
    pub fn direct(baseline: &Record, candidate: &Record) -> Vec<Self> {
        let mut all = Vec::new();
        for (&step, probe) in &baseline.probes {
            for subject in [Subject::Weights, Subject::Gradients] {
                let holds = |probe: &Probe| !subject.files(probe).is_empty();
                if holds(probe) && candidate.probes.get(&step).is_some_and(holds) {
                    all.push(Self { step, subject, baseline: probe.clone(), rounding: None });
                }
            }
        }
        all
    }
}

impl Subject {
    pub(crate) fn files(self, probe: &Probe) -> &[std::path::PathBuf] {
        match self {
            Self::Gradients => &probe.gradients,
            Self::Weights => &probe.weights,
        }
    }
}

pub struct Pair<'a> {
    pub baseline: Arm<'a>,
    pub candidate: Arm<'a>,
    pub standard: Standard,
    /// In order of steps.
    pub comparisons: Vec<Comparison>,
    pub table: Option<&'a Table>,
    pub training: Option<&'a Training>,
    /// By how many steps one arm may end before the other.
    pub slack: i64,
    /// The step that both records' digests of ops belong to.
    pub tapped_step: Option<i64>,
}

impl<'a> Pair<'a> {
    pub(crate) fn arms(&self) -> [(&'static str, Arm<'a>); 2] {
        [("candidate", self.candidate), ("baseline", self.baseline)]
    }
}

/// How near a finding is to a cause. Those that belong to a step sort by that step first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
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

impl Rank {
    fn check(self) -> Check {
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
}

pub(crate) struct Judgement<'a> {
    pub(crate) result: &'a mut PairResult,
    findings: Vec<(Rank, Finding)>,
    /// Whether any compared number differed at all.
    pub(crate) differs: bool,
}

impl Judgement<'_> {
    /// Marks a check as run.
    pub(crate) fn ran(&mut self, check: Check) {
        let status = self.result.checks.entry(check).or_insert(Status::NotRun);
        *status = if *status == Status::NotRun { Status::Passed } else { *status };
    }

    pub(crate) fn fail(
        &mut self,
        rank: Rank,
        step: Option<i64>,
        tensor: Option<&str>,
        message: String,
    ) {
        let check = rank.check();
        let tensor = tensor.map(str::to_owned);
        self.result.checks.insert(check, Status::Failed);
        self.findings.push((rank, Finding { check, message, step, tensor }));
    }

    pub(crate) fn note(&mut self, note: String) {
        if !self.result.notes.contains(&note) {
            self.result.notes.push(note);
        }
    }
}

/// Fills in the checks, findings, gaps and verdict of `result`. It passes unless it diverged.
pub fn judge(pair: &Pair, result: &mut PairResult) -> Result<(), JudgeError> {
    let mut judgement = Judgement { result, findings: Vec::new(), differs: false };
    checks::run(pair, &mut judgement)?;
    let Judgement { result, mut findings, differs } = judgement;
    findings.sort_by_key(|(rank, finding)| match rank {
        Rank::State | Rank::Routing | Rank::Gradients | Rank::Update | Rank::Replicas => {
            (Rank::State, finding.step, *rank)
        }
        Rank::GradNorm | Rank::Loss => (Rank::GradNorm, finding.step, *rank),
        _ => (*rank, None, *rank),
    });
    result.findings = findings.into_iter().map(|(_, finding)| finding).collect();
    result.passed = result.findings.is_empty();
    result.verdict = match (result.passed, differs) {
        (false, _) => Verdict::Diverged,
        (true, true) => Verdict::Close,
        (true, false) => Verdict::Bitwise,
    };
    Ok(())
}

/// The first step that both have, and at which they differ.
pub(crate) fn first_difference(
    a: &BTreeMap<i64, String>,
    b: &BTreeMap<i64, String>,
) -> Option<i64> {
    a.iter()
        .find(|(step, digest)| b.get(step).is_some_and(|other| other != *digest))
        .map(|it| *it.0)
}
