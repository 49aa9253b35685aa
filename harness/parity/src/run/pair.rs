//! One pair, from its arms to its verdict. This gathers the evidence, and the judge does the rest.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use parity_judge::{Criterion, Evidence, decide, parting_step};
use parity_schema::judged::JudgedPair;
use parity_schema::record::ArmRecord;
use parity_schema::result::{ArmResult, Check, PairResult, Verdict};

use super::Session;
use crate::arms::{self, ArmRunner, Attempt, Orders, Run, Variation};
use crate::plan::{EngineInputs, PlannedPair, PlannedScenario};
use crate::records::{PairToStore, StoredArm};
use crate::scenario::{Arm, Pair};
use crate::{Phase, Result, goldens};

pub(super) struct PairRun<'a> {
    pub(super) session: &'a Session<'a>,
    pub(super) scenario: &'a PlannedScenario,
    pub(super) planned: &'a PlannedPair,
    pub(super) pair: &'a Pair,
    pub(super) fingerprint: String,
}

/// An arm that has run.
pub(super) struct TrainedArm<'a> {
    pub(super) runner: Box<dyn ArmRunner + 'a>,
    pub(super) record: ArmRecord,
    /// The run that the record is of. Its scratch files hold the tensors.
    pub(super) run: Arc<Run>,
    attempt: Attempt,
    /// What each of its runs in this pair is told.
    pub(super) orders: Orders,
    /// Whether that run was made for this pair, and serves no other.
    pub(super) is_pairs_own: bool,
    /// Whether it took the place of a first run, which it was held to.
    pub(super) has_run_twice: bool,
    /// Present if records are kept.
    stored: Option<StoredArm>,
    /// Its other runs, some of whose tensors the record has too.
    other_runs: Vec<Arc<Run>>,
}

impl TrainedArm<'_> {
    /// Whether the Python package records it, and can be told what a run is for.
    pub(super) fn takes_orders(&self) -> bool {
        self.runner.takes_orders() && self.record.observed.recording.is_some()
    }
}

impl<'a> PairRun<'a> {
    pub(super) fn new(
        session: &'a Session,
        scenario: &'a PlannedScenario,
        planned: &'a PlannedPair,
    ) -> Self {
        let pair = scenario.pair(planned);
        let mut run = Self { session, scenario, planned, pair, fingerprint: String::new() };
        run.fingerprint = run.take_fingerprint();
        run
    }

    pub(super) fn runner<'r>(&'r self, arm: &'r Arm) -> Box<dyn ArmRunner + 'r> {
        arms::runner(self.scenario, arm, self.session.options, self.session.machine)
    }

    /// An arm's tensors stay until the last pair that has reserved it has run.
    pub(super) fn reserve(&self) {
        for key in self.pair.arms().filter_map(|arm| self.runner(arm).scratch_key()) {
            self.session.runs.reserve(key);
        }
    }

    fn release(&self) {
        for key in self.pair.arms().filter_map(|arm| self.runner(arm).scratch_key()) {
            self.session.runs.release(&key);
        }
    }

    /// Whatever goes wrong here is this pair's result, and stops no other.
    pub(super) fn run(&self) -> JudgedPair {
        let started = Instant::now();
        let mut heading = self.heading();
        let unjudged = |heading, verdict, reason| {
            let seconds = started.elapsed().as_secs_f64();
            PairResult { verdict, reason: Some(reason), seconds, ..heading }.into()
        };
        let result = if let Some(reason) = self.missing() {
            unjudged(heading, Verdict::Skipped, reason)
        } else {
            match catch_unwind(AssertUnwindSafe(|| self.judge(&mut heading, started))) {
                Ok(Ok(result)) => result,
                Ok(Err(error)) => unjudged(heading, Verdict::Error, error.to_string()),
                Err(_) => {
                    let reason = "parity itself failed; please report it".to_owned();
                    unjudged(heading, Verdict::Error, reason)
                }
            }
        };
        self.session.in_phase(Phase::Tidy, || self.release());
        result
    }

    /// Why the pair cannot run on this machine, if it cannot.
    fn missing(&self) -> Option<String> {
        if !self.session.machine.can_run(&self.scenario.scenario) {
            return Some("the scenario needs a GPU, and this run has none".into());
        }
        self.pair.arms().find_map(|arm| self.runner(arm).missing(self.session))
    }

    /// `heading` is filled in as the arms run, so that an error still shows those that did.
    fn judge(&self, heading: &mut PairResult, started: Instant) -> Result<JudgedPair> {
        let session = self.session;
        session.in_phase(Phase::Prepare, || self.seed())?;
        let (mut baseline, mut candidate) =
            session.in_phase(Phase::Train, || self.train_arms(heading))?;
        let mut shadow = None;
        if let Some(baseline) = &mut baseline {
            shadow =
                session.in_phase(Phase::Train, || self.keep_tensors(baseline, &mut candidate))?;
            self.add_to_result(baseline, &mut heading.baseline, &mut heading.notes)?;
            self.add_to_result(&candidate, &mut heading.candidate, &mut heading.notes)?;
        }
        for arm in baseline.iter_mut().chain([&mut candidate]) {
            session.in_phase(Phase::Repeat, || self.repeat(arm))?;
            session.in_phase(Phase::Tidy, || self.store(arm))?;
        }
        if let Some(baseline) = &mut baseline {
            session.in_phase(Phase::Judge, || self.look_closer(baseline, &mut candidate))?;
            if let Some(stored) = &self.planned.stored {
                stored.complete(Some(&mut baseline.record), &mut candidate.record)?;
            }
        }

        let setup = match &self.planned.stored {
            Some(stored) => stored.setup().cloned(),
            None => self.scenario.engine_inputs().map(EngineInputs::setup),
        };
        let goldens = goldens::for_pair(heading, baseline.is_some(), self.session.options);
        let baseline_record = baseline.as_ref().map(|arm| &arm.record);
        let mut evidence = Evidence::new(baseline_record, &candidate.record, &self.planned.terms);
        evidence.setup = setup.as_ref();
        evidence.goldens = goldens.as_ref();
        let measure = || self.measure_noise(&evidence, baseline.as_ref(), &candidate, shadow);
        let measured = session.in_phase(Phase::Noise, measure)?;
        evidence.noise = measured.as_ref().map(|measured| &measured.noise);
        self.pair.arms().try_for_each(|arm| self.runner(arm).check_unchanged(self.session))?;

        let mut result = session.in_phase(Phase::Judge, || decide(&evidence, heading.clone()));
        if result.verdict == Verdict::Diverged {
            session.in_phase(Phase::Repeat, || self.check_failure_repeats(&result, &candidate))?;
        }
        result.seconds = started.elapsed().as_secs_f64();
        if let Some(candidate) = &candidate.stored {
            let baseline = baseline.as_ref().and_then(|arm| arm.stored.as_ref());
            let pair = PairToStore {
                result: &result,
                notes: &heading.notes,
                evidence,
                baseline,
                candidate,
            };
            session.in_phase(Phase::Tidy, || pair.write())?;
        }
        session.in_phase(Phase::Tidy, || drop(measured));
        Ok(result)
    }

    /// Has a trainer write the seed checkpoint, if one is to and has not yet.
    fn seed(&self) -> Result<()> {
        let Some(arm) = self.scenario.scenario.seeding_arm() else { return Ok(()) };
        match self.scenario.inputs.get_or_init(|| self.runner(arm).seed(self.session)) {
            Ok(_) => Ok(()),
            Err(error) => Err(error.clone()),
        }
    }

    /// `heading` describes each arm as soon as it has run.
    fn train_arms(
        &self,
        heading: &mut PairResult,
    ) -> Result<(Option<TrainedArm<'_>>, TrainedArm<'_>)> {
        let PairResult { notes, baseline: baseline_result, candidate: candidate_result, .. } =
            heading;
        notes.extend(self.scenario.notes());
        let mut baseline = None;
        let mut attempt = Attempt::First;
        if let Some(arm) = &self.pair.baseline {
            let trained = self.train_arm(arm, Attempt::First, None)?;
            self.add_to_result(&trained, baseline_result, notes)?;
            baseline = Some(trained);
            // An arm is not compared with its own record.
            if arm.trains_like(&self.pair.candidate) {
                attempt = Attempt::Twin;
            }
        }
        let orders = baseline.as_ref().map(|baseline| self.first_orders(baseline, notes));
        let candidate =
            self.train_arm(&self.pair.candidate, attempt, orders.transpose()?.flatten())?;
        self.add_to_result(&candidate, candidate_result, notes)?;
        Ok((baseline, candidate))
    }

    /// With `orders`, the run is this pair's own.
    fn train_arm<'r>(
        &'r self,
        arm: &'r Arm,
        attempt: Attempt,
        orders: Option<Orders>,
    ) -> Result<TrainedArm<'r>> {
        let runner = self.runner(arm);
        let run = match &orders {
            Some(orders) => self.run_to_order(&*runner, orders)?,
            None => self.run_arm(&*runner, Variation { attempt, ..Variation::default() })?,
        };
        let is_pairs_own = orders.is_some();
        let orders =
            Orders { leader: orders.and_then(|orders| orders.leader), ..Orders::default() };
        Ok(TrainedArm {
            runner,
            record: run.record.clone(),
            run,
            attempt,
            orders,
            is_pairs_own,
            has_run_twice: false,
            stored: None,
            other_runs: Vec::new(),
        })
    }

    fn add_to_result(
        &self,
        arm: &TrainedArm,
        result: &mut ArmResult,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        for note in self.describe(&*arm.runner, &arm.run, result)? {
            if !notes.contains(&note) {
                notes.push(note);
            }
        }
        Ok(())
    }

    /// Keeps its record, if records are kept.
    fn store(&self, arm: &mut TrainedArm) -> Result<()> {
        let Some(records) = self.session.records.get() else { return Ok(()) };
        let variant = match arm.attempt {
            _ if arm.is_pairs_own => format!(".{}", self.fingerprint),
            Attempt::Twin => ".twin".into(),
            Attempt::First | Attempt::Repeat => String::new(),
        };
        let stored = records.store_arm(self.scenario, &*arm.runner, &variant, &arm.run)?;
        if let Some(repeat) = &arm.record.repeat {
            records.store_repeat(&stored, repeat)?;
        }
        arm.stored = Some(stored);
        Ok(())
    }

    pub(super) fn run_arm(&self, runner: &dyn ArmRunner, variation: Variation) -> Result<Arc<Run>> {
        runner.run(self.session, variation).map_err(|error| error.in_run(&runner.arm().name))
    }

    fn repeat(&self, arm: &mut TrainedArm) -> Result<()> {
        let is_required = self.pair.require.contains(&Check::Repeat);
        let variation = arm.runner.repetition(is_required);
        let Some(variation) = variation.filter(|_| arm.record.repeat.is_none()) else {
            return Ok(());
        };
        let run = if arm.orders.leader.is_some() {
            self.run_to_order(&*arm.runner, &arm.orders)?
        } else {
            self.run_arm(&*arm.runner, variation)?
        };
        arm.record.repeat = Some(run.record.measured.clone());
        arm.other_runs.push(run);
        Ok(())
    }

    /// Where equal bits are due op by op, runs both arms again to the step where they part.
    fn look_closer<'r>(
        &self,
        baseline: &mut TrainedArm<'r>,
        candidate: &mut TrainedArm<'r>,
    ) -> Result<()> {
        if self.planned.terms.criterion != Criterion::Bitwise {
            return Ok(());
        }
        let Some(step) = parting_step(&baseline.record.measured, &candidate.record.measured) else {
            return Ok(());
        };
        let look = |arm: &TrainedArm| arm.runner.closer_look(step as usize);
        let (Some(one), Some(other)) = (look(baseline), look(candidate)) else { return Ok(()) };
        for (arm, variation) in [(baseline, one), (candidate, other)] {
            let run = self.run_arm(&*arm.runner, variation)?;
            arm.record.add_closer_look(step, &run.record.measured);
            arm.other_runs.push(run);
        }
        Ok(())
    }
}
