//! What the shadow runs say of activations, of routers and of the loss's parts.

use std::collections::BTreeMap;

use parity_schema::recording::{Flips, Microbatch};
use parity_spec::SpecError;
use rayon::prelude::*;

use super::Runs;
use crate::attached::recorded;
use crate::noise::SiteNoise;
use crate::samples::Samples;

impl Runs<'_> {
    /// `None` if the shadow has no samples.
    pub(super) fn sites(&self) -> Result<Option<SiteNoise>, SpecError> {
        let overflowed = self.overflowed_steps();
        let mut replays = self.shadow.samples.clone();
        replays.retain(|step, _| self.distances.contains_key(step) && !overflowed.contains(step));
        let by_step = replays.par_iter().map(|(step, files)| {
            let plain = Samples::open(files)?;
            let mut honest = Vec::new();
            for moved in self.perturbed.iter().filter_map(|run| run.samples.get(step)) {
                honest.extend(plain.compare(&Samples::open(moved)?));
            }
            Ok(honest)
        });
        let honest = by_step.collect::<Result<Vec<_>, SpecError>>()?.concat();
        Ok(SiteNoise::measure(replays, &honest, self.format, self.widening()))
    }

    pub(super) fn microbatches(&self) -> BTreeMap<i64, Vec<Microbatch>> {
        let of_step = |step| Some((step, recorded(&self.shadow, step)?.microbatches.clone()));
        self.kept_steps().into_iter().filter_map(of_step).collect()
    }

    pub(super) fn flips(&self) -> BTreeMap<i64, BTreeMap<String, Flips>> {
        let of_step = |step| Some((step, recorded(&self.shadow, step)?.flips.clone()));
        let steps = self.kept_steps().into_iter().filter_map(of_step);
        steps.filter(|(_, flips)| !flips.is_empty()).collect()
    }
}
