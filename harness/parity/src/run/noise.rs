//! Makes the honest runs that the judge asks for.

use std::sync::Arc;

use parity_judge::{
    BaselineRerun, Criterion, Evidence, Noise, NoiseError, NoiseSource, PairPlan, Perturbation,
    RerunError, attached, decide, is_near_miss, measure_noise, needs_own_rounding,
};
use parity_schema::arm::Precision;
use parity_schema::record::Record;

use super::pair::{PairRun, TrainedArm};
use super::reference::EngineReference;
use super::shadow::Shadow;
use crate::arms::{Orders, Run, Variation};
use crate::plan::NoiseLayout;
use crate::scenario::{Arm, Kind};
use crate::{Error, Result};

pub(super) struct MeasuredNoise {
    pub(super) noise: Noise,
    /// Their scratch files hold the tensors of its replays.
    _runs: Vec<Arc<Run>>,
}

impl PairRun<'_> {
    /// `None` unless the pair is held to noise.
    pub(super) fn measure_noise(
        &self,
        evidence: &Evidence,
        baseline: Option<&TrainedArm>,
        candidate: &TrainedArm,
        shadow: Option<Orders>,
    ) -> Result<Option<MeasuredNoise>> {
        let (Criterion::Noise, Some(plan), Some(baseline)) =
            (evidence.terms.criterion, &self.planned.facts, baseline)
        else {
            return Ok(None);
        };
        let mut runs = Vec::new();
        let noise = if let Some(stored) = &self.planned.stored {
            stored.noise().cloned()
        } else if attached::is_settled(evidence) {
            None
        } else if let Some(orders) = shadow {
            let shadow = Shadow::new(self, &*baseline.runner, orders);
            let noise = measure_noise(evidence, plan, NoiseSource::Shadow(&shadow))?;
            runs = shadow.runs.into_inner();
            Some(noise)
        } else if !self.pair.noise.is_empty() {
            for arm in &self.pair.noise {
                runs.push(self.run_arm(&*self.runner(arm), Variation::default())?);
            }
            let variants: Vec<&Record> = runs.iter().map(|run| &run.record.measured).collect();
            let noise = match measure_noise(evidence, plan, NoiseSource::Variants(&variants)) {
                Err(NoiseError::Unfit { variant: Some(index), flaw }) => {
                    return Err(Error::unfit_noise(&self.pair.noise[index].name, &flaw));
                }
                measured => measured?,
            };
            Some(noise.with_note("noise was measured from the pair's `noise` arms"))
        } else {
            Some(self.noise_without_shadow(evidence, plan, [baseline, candidate], &mut runs)?)
        };
        Ok(noise.map(|noise| MeasuredNoise { noise, _runs: runs }))
    }

    /// Two trainers need not train as the engine does, so their own reruns come first.
    fn noise_without_shadow(
        &self,
        evidence: &Evidence,
        plan: &PairPlan,
        arms: [&TrainedArm; 2],
        runs: &mut Vec<Arc<Run>>,
    ) -> Result<Noise> {
        let baseline = &*arms[0].runner;
        let by_rerunning = || {
            let rerun = RerunBaseline { pair: self, baseline: baseline.arm() };
            measure_noise(evidence, plan, NoiseSource::Baseline(&rerun))
        };
        let Some(inputs) = self.scenario.engine_inputs() else { return Ok(by_rerunning()?) };
        let is_trainer = |arm: &&TrainedArm| matches!(arm.runner.arm().kind, Kind::Trainer { .. });
        if arms.iter().all(is_trainer) {
            match by_rerunning() {
                // The baseline does not start from the seed that it is given.
                Err(NoiseError::NoneSeen { .. }) => {}
                measured => return Ok(measured?),
            }
        }
        // A seed that a trainer writes is not there when the run is planned.
        let unplanned =
            || NoiseLayout::single(self.pair, &inputs.checkpoint.config, &inputs.training);
        let Some(layout) = self.planned.noise_layout.or_else(unplanned) else {
            return Ok(by_rerunning()?);
        };
        let records = arms.map(|arm| &arm.record);
        let engine = EngineReference::new(self, inputs, baseline, records, layout);
        let mut noise = measure_noise(evidence, plan, NoiseSource::Reference(&engine))?;
        runs.extend(engine.into_runs());
        if !layout.adds_up_as_single() {
            let name = layout.name();
            noise = noise
                .with_note(&format!("`single` does not fit, so noise was measured under `{name}`"));
        }
        let is_fp32 = |arm: &&TrainedArm| arm.runner.arm().strategy.precision == Precision::Fp32;
        match arms.into_iter().find(is_trainer) {
            Some(trainer) if arms.iter().all(is_fp32) => {
                Ok(self.add_own_noise(evidence, noise, trainer))
            }
            _ => Ok(noise),
        }
    }

    /// Runs the trainer's first step in fp64, if its own rounding matters to the result.
    fn add_own_noise(&self, evidence: &Evidence, noise: Noise, trainer: &TrainedArm) -> Noise {
        let mut trial = *evidence;
        trial.noise = Some(&noise);
        trial.goldens = None;
        let result = decide(&trial, self.heading());
        if !needs_own_rounding(&result) {
            return noise;
        }
        let rerun = RerunBaseline { pair: self, baseline: trainer.runner.arm() };
        let fine = rerun.train_first_step(Precision::Fp64).ok();
        let widen = |fine| noise.clone().with_own(&trainer.record.measured, &fine).ok();
        match fine.and_then(widen) {
            Some(widened) => widened,
            None if is_near_miss(&result) => noise.with_note(
                "the pair fails narrowly, and the trainer may only round more than the built-in \
                 engine does; it has no fp64 to measure that by, so compare it with itself",
            ),
            None => noise,
        }
    }
}

/// The baseline's own runner, in whatever precision is asked for.
struct RerunBaseline<'a> {
    pair: &'a PairRun<'a>,
    baseline: &'a Arm,
}

impl RerunBaseline<'_> {
    fn run(&self, precision: Precision, variation: Variation) -> Result<Record, RerunError> {
        let arm = self.baseline.in_precision(precision);
        let run = self.pair.run_arm(&*self.pair.runner(&arm), variation)?;
        Ok(run.record.measured.clone())
    }
}

impl BaselineRerun for RerunBaseline<'_> {
    fn can_perturb(&self) -> bool {
        self.pair.scenario.inputs().is_some_and(|inputs| inputs.seed.is_some())
    }

    fn train(
        &self,
        precision: Precision,
        perturbation: Option<Perturbation>,
    ) -> Result<Record, RerunError> {
        self.run(precision, Variation { perturbation, ..Variation::default() })
    }

    /// A trainer that decides its own number of steps is not told another.
    fn train_first_step(&self, precision: Precision) -> Result<Record, RerunError> {
        let steps = self.pair.scenario.steps.is_some().then_some(1);
        self.run(precision, Variation { steps, ..Variation::default() })
    }
}
