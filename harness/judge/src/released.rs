//! The judge's interface of release 0.1.0, for programs that work out their own bounds. It runs the
//! same checks as [`decide`](crate::decide).

use parity_schema::arm::Declared;
use parity_schema::judged::JudgedPair;
use parity_schema::optimizer::Optimizer;
use parity_schema::record::{ArmRecord, Record};
use parity_schema::result::PairResult;
use parity_schema::settings::Training;
use parity_spec::Table;

use crate::case::Case;
use crate::{Comparison, JudgeError, Standard, verdict};

/// An [`ArmRecord`], by reference.
#[derive(Clone, Copy)]
pub struct Arm<'a> {
    /// The numbers of its run.
    pub record: &'a Record,
    /// `None` for a log that names no layout.
    pub declared: Option<Declared>,
    /// Stands for all that is [`Observed`](parity_schema::record::Observed) of the engine's arms.
    pub is_built_in: bool,
    /// The same arm run again, perhaps for fewer steps.
    pub repeat: Option<&'a Record>,
}

/// Two arms, and the bounds that they are held to.
pub struct Pair<'a> {
    /// The arm that is trusted.
    pub baseline: Arm<'a>,
    /// The arm that is tested.
    pub candidate: Arm<'a>,
    /// For the curves.
    pub standard: Standard,
    /// For the tensors, in order of steps.
    pub comparisons: Vec<Comparison>,
    /// The model's parameters, if they are known.
    pub table: Option<&'a Table>,
    /// The settings that both arms were given.
    pub training: Option<&'a Training>,
    /// By how many steps one arm may end before the other.
    pub slack: i64,
    /// The step that both records' digests of ops belong to.
    pub tapped_step: Option<i64>,
}

impl Arm<'_> {
    fn whole(self, ops_step: Option<i64>) -> ArmRecord {
        let mut arm = ArmRecord::new(self.record.clone());
        arm.declared = self.declared;
        arm.repeat = self.repeat.cloned();
        arm.observed.ops_step = ops_step;
        arm.observed.repeat_steps = self.repeat.and_then(|it| it.curve.steps.last().copied());
        if self.is_built_in {
            arm.observed.ranks = self.declared.map(|declared| declared.strategy.layout.ranks());
            arm.observed.optimizer = Some(Optimizer::AdamW);
            arm.observed.exact_norm = true;
            arm.observed.itemised_traces = true;
        }
        arm
    }
}

/// Fills in the checks, findings, gaps and verdict of `result`. It passes unless it diverged.
pub fn judge(pair: &Pair, result: &mut PairResult) -> Result<(), JudgeError> {
    let case = Case {
        baseline: &pair.baseline.whole(pair.tapped_step),
        candidate: &pair.candidate.whole(pair.tapped_step),
        standard: &pair.standard,
        comparisons: &pair.comparisons,
        table: pair.table,
        training: pair.training,
        slack: pair.slack,
        asked_steps: None,
        shadow: None,
        sites: None,
        norms: None,
        parting: None,
    };
    let mut judged = JudgedPair::from(result.clone());
    let outcome = verdict::run_checks(&case, &mut judged).map(drop);
    *result = judged.result;
    outcome
}
