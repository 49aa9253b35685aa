//! Makes the engine skip the steps that a candidate's loss scaler did, and no others. A run that
//! skipped one more by chance would be far from the rest, and that is no measure of rounding.

use std::collections::BTreeMap;

use parity_engine::{ArmJob, loss_scales};
use parity_judge::skipped_steps;
use parity_schema::arm::Precision;
use parity_schema::recipe::Recipe;
use parity_schema::record::ArmRecord;

/// The other steps take a scale that is so many times below any of the arms', and do not overflow.
const HEADROOM: f64 = 8.0;

pub(super) struct Skips {
    /// The candidate's loss scale at each step, from the first.
    scales: Vec<f64>,
    skipped: Vec<usize>,
    least_scale: f64,
}

/// A trainer is taken to have the recipe's scaler.
fn scales_of(arm: &ArmRecord, recipe: &Recipe, steps: usize) -> Vec<f64> {
    let skipped = skipped_steps(arm);
    loss_scales(recipe, (1..=steps as i64).map(|step| skipped.binary_search(&step).is_ok()))
}

impl Skips {
    pub(super) fn new(baseline: &ArmRecord, candidate: &ArmRecord, job: &ArmJob) -> Self {
        let steps = *job.steps.end();
        let [own, scales] = [baseline, candidate].map(|arm| scales_of(arm, &job.recipe, steps));
        let least_scale = own.iter().chain(&scales).copied().fold(f64::INFINITY, f64::min);
        let skipped = skipped_steps(candidate).into_iter().filter_map(|it| it.try_into().ok());
        Self { skipped: skipped.filter(|it| job.steps.contains(it)).collect(), scales, least_scale }
    }

    /// The loss scale that a replay of `step` starts from.
    pub(super) fn scale_at(&self, step: i64) -> f64 {
        self.scales.get(step as usize - 1).copied().unwrap_or(self.least_scale)
    }

    /// Each skipped step is tried at `factor` times the candidate's scale.
    pub(super) fn force_on(&self, mut job: ArmJob, factor: f64) -> ArmJob {
        let tried = |&step: &usize| (step, factor * self.scales[step - 1]);
        job.forced_skips = BTreeMap::from_iter(self.skipped.iter().map(tried));
        if job.strategy.precision == Precision::Fp16 {
            job.recipe.initial_loss_scale = (self.least_scale / HEADROOM).max(1.0);
            job.recipe.loss_scale_window = *job.steps.end() + 1;
        }
        job
    }
}
