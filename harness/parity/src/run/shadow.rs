//! The further runs of arms that the Python package records.
//!
//! An attached baseline's own run keeps only digests, which is all that two equal runs need. The
//! candidate keeps whole tensors if its first gradient differs, and is run again for them if the
//! arms part later. Then the baseline is run in its shadow.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use parity_judge::{
    Criterion, Evidence, NoiseError, RerunError, ShadowPerturbation, Shadowing, attached,
};
use parity_schema::record::{ArmRecord, Record};
use parity_schema::recording::Recording;
use parity_schema::result::{Check, PairResult};

use super::pair::{PairRun, TrainedArm};
use crate::arms::{ArmRunner, Orders, Run};
use crate::{Error, Result};

/// The baseline's command, ready to follow the candidate's record.
pub(super) struct Shadow<'a> {
    pair: &'a PairRun<'a>,
    baseline: &'a dyn ArmRunner,
    orders: Orders,
    /// All that it has handed out, whose tensors must last.
    pub(super) runs: RefCell<Vec<Arc<Run>>>,
}

impl<'a> Shadow<'a> {
    pub(super) fn new(pair: &'a PairRun, baseline: &'a dyn ArmRunner, orders: Orders) -> Self {
        Self { pair, baseline, orders, runs: RefCell::default() }
    }
}

impl Shadowing for Shadow<'_> {
    fn follow(&self, perturbation: Option<ShadowPerturbation>) -> Result<ArmRecord, RerunError> {
        let reference = self.runs.borrow().first().and_then(|plain| plain.folder.clone());
        let purpose = match perturbation {
            None if reference.is_some() => "in the shadow again, to see that it repeats",
            None => "in the candidate's shadow",
            Some(_) => "perturbed, to measure noise",
        };
        let orders =
            Orders { purpose: Some(purpose), perturbation, reference, ..self.orders.clone() };
        let run = self.pair.run_to_order(self.baseline, &orders)?;
        self.runs.borrow_mut().push(run.clone());
        Ok(run.record.clone())
    }

    fn reads_alike(&self) -> bool {
        !self.orders.after_clipping
    }
}

impl PairRun<'_> {
    pub(super) fn run_to_order(&self, runner: &dyn ArmRunner, orders: &Orders) -> Result<Arc<Run>> {
        let run = runner.run_to_order(self.session, orders);
        let name = &runner.arm().name;
        let run_name = orders.purpose.map_or_else(|| name.clone(), |it| format!("{name}, {it}"));
        run.map(Arc::new).map_err(|error| error.in_run(&run_name))
    }

    /// What an attached candidate is told at its first run, if that depends on the baseline.
    pub(super) fn first_orders(
        &self,
        baseline: &TrainedArm,
        notes: &mut Vec<String>,
    ) -> Result<Option<Orders>> {
        let trainer = self.scenario.scenario.trainer_of(&self.pair.candidate);
        let Some(attach) = trainer.and_then(|trainer| trainer.attach) else { return Ok(None) };
        let Some(due) = recording(baseline).filter(|recording| recording.is_attached) else {
            let refusal = Error::bad_input("`share_weights` needs a baseline with `attach = true`");
            return if attach.shares_weights { Err(refusal) } else { Ok(None) };
        };
        let mut orders = Orders::default();
        if attach.shares_weights {
            notes.push("the candidate was given the baseline's starting weights".into());
            orders.leader = baseline.run.folder.clone();
        }
        if self.planned.terms.criterion == Criterion::Noise && self.pair.noise.is_empty() {
            orders.kept_steps = attached::kept_steps(&due.tensors, self.session.options.disk_bytes);
            orders.equal_gradients = due.at(1).map(|it| it.checksums.clone()).unwrap_or_default();
        }
        Ok(Some(orders))
    }

    /// Fails if an attached candidate, run again as far as its first finding, gives something else.
    /// That finding would then be of chance.
    pub(super) fn check_failure_repeats(
        &self,
        result: &PairResult,
        candidate: &TrainedArm,
    ) -> Result<()> {
        // A call that is never waited for is a race, and its trace is evidence enough.
        let is_traced = result.findings.first().is_some_and(|it| it.check == Check::Collectives);
        if !candidate.runner.arm().is_attached || candidate.has_run_twice || is_traced {
            return Ok(());
        }
        let step = result.findings.first().and_then(|finding| finding.step).unwrap_or(1);
        // A run's last step ends a little sooner than its others do.
        let last_step = (step as usize + 1).min(candidate.record.measured.curve.steps.len());
        let orders = Orders {
            purpose: Some("again, to see that it repeats"),
            last_step: Some(last_step),
            ..candidate.orders.clone()
        };
        let again = self.run_to_order(&*candidate.runner, &orders)?;
        let mut first = candidate.record.clone();
        first.restrict(0, &(1..=step));
        Ok(attached::check_repeats(&first, &again.record, true).map_err(NoiseError::from)?)
    }

    /// Runs again whichever arm has too little for the pair's standard. Returns the orders for the
    /// baseline's shadow runs, if it is to have any.
    pub(super) fn keep_tensors<'r>(
        &self,
        baseline: &mut TrainedArm<'r>,
        candidate: &mut TrainedArm<'r>,
    ) -> Result<Option<Orders>> {
        let terms = &self.planned.terms;
        let evidence = Evidence::new(Some(&baseline.record), &candidate.record, terms);
        if terms.criterion != Criterion::Noise
            || self.planned.stored.is_some()
            || attached::is_settled(&evidence)
        {
            return Ok(None);
        }
        let can_follow = baseline.takes_orders()
            && candidate.takes_orders()
            && attached::can_follow(&baseline.record, &candidate.record)
            && self.pair.noise.is_empty();
        if !can_follow {
            for arm in [baseline, candidate].into_iter().filter(|arm| arm.runner.arm().is_attached)
            {
                self.run_for_tensors(arm, Orders::default())?;
                add_weights_to_probes(&mut arm.record);
            }
            return Ok(None);
        }

        let after_clipping = attached::clips_by_hand(&baseline.record, &candidate.record);
        let names = attached::renaming(&baseline.record, &candidate.record);
        if candidate.record.updated.is_empty() || after_clipping || !names.is_empty() {
            let orders = Orders { after_clipping, names, ..candidate.orders.clone() };
            self.run_for_tensors(candidate, orders)?;
        }
        Ok(Some(Orders {
            kept_steps: candidate.record.updated.len(),
            leader: candidate.run.folder.clone(),
            follows: true,
            after_clipping,
            early_clips: early_clips(baseline),
            skipped_steps: attached::skipped_steps(&candidate.record),
            ..Orders::default()
        }))
    }

    /// Makes the new run the arm's own.
    fn run_for_tensors(&self, arm: &mut TrainedArm, mut orders: Orders) -> Result<()> {
        let budget = self.session.options.disk_bytes;
        orders.purpose = Some("again, for its tensors");
        orders.kept_steps =
            recording(arm).map_or(1, |it| attached::kept_steps(&it.tensors, budget));
        // Its first run may have filled the budget already.
        arm.run = Arc::new(Run::default());
        let run = self.run_to_order(&*arm.runner, &orders)?;
        let reads_alike = !orders.after_clipping && orders.names.is_empty();
        attached::check_repeats(&arm.record, &run.record, reads_alike).map_err(NoiseError::from)?;
        let first = std::mem::replace(&mut arm.record, run.record.clone());
        if reads_alike && attached::are_identical(&first, &arm.record) {
            arm.record.repeat = Some(Record { probes: BTreeMap::new(), ..first.measured });
        }
        arm.run = run;
        arm.has_run_twice = true;
        arm.is_pairs_own = true;
        Ok(())
    }
}

fn recording<'a>(arm: &'a TrainedArm) -> Option<&'a Recording> {
    arm.record.observed.recording.as_ref()
}

fn early_clips(arm: &TrainedArm) -> BTreeMap<i64, Vec<u64>> {
    let steps = recording(arm).into_iter().flat_map(|recording| &recording.steps);
    steps.map(|recorded| (recorded.step, recorded.early_clips.clone())).collect()
}

/// Other kinds of arm keep the weights that a step starts from, which the step before ended with.
fn add_weights_to_probes(arm: &mut ArmRecord) {
    for (step, probe) in arm.measured.probes.range_mut(2..) {
        probe.weights = arm.updated.get(&(step - 1)).cloned().unwrap_or_default();
    }
}
