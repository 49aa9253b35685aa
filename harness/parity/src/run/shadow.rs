//! The further runs of arms that the Python package records.
//!
//! An attached arm's first run keeps only digests, which is all that two equal runs need. If they
//! differ, the candidate is run again for its whole tensors, and the baseline in its shadow.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use parity_judge::{
    Criterion, Evidence, NoiseError, RerunError, ShadowPerturbation, Shadowing, attached,
};
use parity_schema::record::ArmRecord;
use parity_schema::recording::Recording;

use super::pair::{PairRun, TrainedArm};
use crate::Result;
use crate::arms::{ArmRunner, Orders, Run};

/// Tensors are stored in fp32 at most.
const ELEMENT_BYTES: u64 = 4;
/// Of the whole model: the baseline's, and the candidate's in each of its two runs.
const STARTING_COPIES: u64 = 3;
/// Of the trained weights, at each step: gradients and new weights, in the candidate and in up to
/// three shadows.
const STEP_COPIES: u64 = 8;
/// Each has a row in the result for every tensor.
const MOST_KEPT_STEPS: u64 = 200;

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
        let purpose = match perturbation {
            None => "in the candidate's shadow",
            Some(_) => "perturbed, to measure noise",
        };
        let orders = Orders { purpose: Some(purpose), perturbation, ..self.orders.clone() };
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

    /// Runs again whichever arm has too little for the pair's standard. Returns the orders for the
    /// baseline's shadow runs, if it is to have any.
    pub(super) fn keep_tensors<'r>(
        &self,
        baseline: &mut TrainedArm<'r>,
        candidate: &mut TrainedArm<'r>,
    ) -> Result<Option<Orders>> {
        let terms = &self.planned.terms;
        if terms.criterion != Criterion::Noise
            || self.planned.stored.is_some()
            || attached::are_identical(&baseline.record, &candidate.record)
        {
            return Ok(None);
        }
        let evidence = Evidence::new(Some(&baseline.record), &candidate.record, terms);
        // The verdict says why, and no further run could change that.
        if attached::check_readable(&evidence).is_err() {
            return Ok(None);
        }
        let is_writable = |arm: &TrainedArm| {
            arm.takes_orders() && recording(arm).is_some_and(|recording| recording.can_follow)
        };
        let can_follow =
            is_writable(baseline) && is_writable(candidate) && self.pair.noise.is_empty();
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
        let orders = Orders { after_clipping, names, ..candidate.orders.clone() };
        let kept_steps = self.run_for_tensors(candidate, orders)?;
        Ok(Some(Orders {
            kept_steps,
            leader: candidate.run.folder.clone(),
            follows: true,
            after_clipping,
            early_clips: early_clips(baseline),
            skipped_steps: attached::skipped_steps(&candidate.record),
            ..Orders::default()
        }))
    }

    /// Makes the new run the arm's own. Returns how many steps it has kept.
    fn run_for_tensors(&self, arm: &mut TrainedArm, mut orders: Orders) -> Result<usize> {
        let budget = self.session.options.disk_bytes;
        orders.purpose = Some("again, for its tensors");
        orders.kept_steps = recording(arm).map_or(1, |recording| kept_steps(recording, budget));
        let run = self.run_to_order(&*arm.runner, &orders)?;
        let reads_alike = !orders.after_clipping && orders.names.is_empty();
        attached::check_repeats(&arm.record, &run.record, reads_alike).map_err(NoiseError::from)?;
        let first = std::mem::replace(&mut arm.record, run.record.clone());
        if reads_alike && attached::are_identical(&first, &arm.record) {
            arm.record.repeat = Some(first.measured);
        }
        let first_run = std::mem::replace(&mut arm.run, run);
        arm.other_runs.push(first_run);
        arm.is_pairs_own = true;
        Ok(orders.kept_steps)
    }
}

fn recording<'a>(arm: &'a TrainedArm) -> Option<&'a Recording> {
    arm.record.observed.recording.as_ref()
}

fn early_clips(arm: &TrainedArm) -> BTreeMap<i64, Vec<u64>> {
    let steps = recording(arm).into_iter().flat_map(|recording| &recording.steps);
    steps.map(|recorded| (recorded.step, recorded.early_clips.clone())).collect()
}

/// At least one, since with none there would be nothing to judge.
fn kept_steps(recording: &Recording, budget: u64) -> usize {
    let bytes = |is_wanted: fn(bool) -> bool| -> u64 {
        let tensors = recording.tensors.iter().filter(|tensor| is_wanted(tensor.is_trained));
        ELEMENT_BYTES * tensors.map(|tensor| tensor.elements).sum::<u64>()
    };
    let room = budget.saturating_sub(STARTING_COPIES * bytes(|_| true));
    let step_bytes = STEP_COPIES * bytes(|is_trained| is_trained);
    (room / step_bytes.max(1)).clamp(1, MOST_KEPT_STEPS) as usize
}

/// Other kinds of arm keep the weights that a step starts from, which the step before ended with.
fn add_weights_to_probes(arm: &mut ArmRecord) {
    for (step, probe) in arm.measured.probes.range_mut(2..) {
        probe.weights = arm.updated.get(&(step - 1)).cloned().unwrap_or_default();
    }
}
