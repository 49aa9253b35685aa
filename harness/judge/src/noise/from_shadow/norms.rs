//! Past the steps whose whole tensors were kept, each gradient still has its norm.

use std::collections::BTreeMap;

use parity_schema::float;
use serde::{Deserialize, Serialize};

use super::Runs;
use crate::attached::recorded;
use crate::noise::band::{FACTOR, LOOKAHEAD_STEPS};
use crate::noise::norm_gap;
use crate::tensors::median;

/// The least bound: one run is one sample of drift, for many tensors at many steps.
const LEAST_FINE_BOUND: f64 = 0.05;
/// The same in a coarse format, and where tokens may go to other experts.
const LEAST_COARSE_BOUND: f64 = 0.5;

/// What the norms of the candidate's gradients at one step are held to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NormNoise {
    pub(crate) step: i64,
    /// In the shadow, which runs free by then.
    #[serde(with = "float")]
    pub(crate) due: BTreeMap<String, f64>,
    /// Relative to the smaller norm. A tensor that may honestly vanish has none.
    #[serde(with = "float")]
    pub(crate) bounds: BTreeMap<String, f64>,
}

impl Runs<'_> {
    pub(super) fn norms(&self) -> Vec<NormNoise> {
        let overflowed = self.overflowed_steps();
        let free = self.shadow.observed.recording.iter().flat_map(|recording| &recording.steps);
        let free =
            free.filter(|it| !it.gradient_norms.is_empty() && !overflowed.contains(&it.step));
        let free = Vec::from_iter(free);

        // The largest gaps up to each of those steps.
        let mut peaks: Vec<BTreeMap<&String, f64>> = Vec::new();
        for plain in &free {
            let mut peak = peaks.last().cloned().unwrap_or_default();
            for moved in self.perturbed.iter().filter_map(|run| recorded(run, plain.step)) {
                for (name, &norm) in &plain.gradient_norms {
                    let Some(&other) = moved.gradient_norms.get(name) else { continue };
                    let gap = if norm == 0.0 { f64::INFINITY } else { norm_gap(norm, other) };
                    let largest = peak.entry(name).or_default();
                    *largest = largest.max(gap);
                }
            }
            peaks.push(peak);
        }

        let is_expert = |name: &str| name.contains("expert");
        let has_experts =
            !self.flips().is_empty() || peaks.iter().flatten().any(|it| is_expert(it.0));
        let is_coarse = self.format.is_coarse() || has_experts;
        let least = if is_coarse { LEAST_COARSE_BOUND } else { LEAST_FINE_BOUND };
        let mut all = Vec::new();
        for (index, plain) in free.iter().enumerate() {
            let ahead = &peaks[(index + LOOKAHEAD_STEPS as usize).min(peaks.len() - 1)];
            let usual = median(ahead.values().copied().collect());
            let bound = |gap: f64| (self.widening() * FACTOR * gap.max(usual)).max(least);
            let held = ahead.iter().filter(|(name, gap)| gap.is_finite() && !is_expert(name));
            let bounds = held.map(|(&name, &gap)| (name.clone(), bound(gap))).collect();
            all.push(NormNoise { step: plain.step, due: plain.gradient_norms.clone(), bounds });
        }
        all
    }
}
