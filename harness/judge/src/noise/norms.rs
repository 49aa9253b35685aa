//! How far drift moves each gradient's norm, which is all that a long run has of most steps.

use std::collections::BTreeMap;

use parity_schema::float;
use parity_schema::gradient_norms::GradientNorms;
use serde::{Deserialize, Serialize};

use super::band::{FACTOR, LOOKAHEAD_STEPS};
use super::{ProbeNoise, norm_gap};
use crate::Subject;
use crate::coverage::BLIND;
use crate::tensors::median;

/// The least bound: two runs are few samples of drift, for many tensors at many steps.
const LEAST_FINE_BOUND: f64 = 0.01;
/// The same in a coarse format, and where tokens may go to other experts.
const LEAST_COARSE_BOUND: f64 = 0.1;
/// A shadow may have one sample, of a model with near ties that none of ours has, as at a ReLU.
const SHADOW_WIDENING: f64 = 5.0;

/// By step.
type Series = BTreeMap<i64, f64>;

/// What the norms of the candidate's gradients are held to.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct NormNoise {
    /// The baseline's, or its shadow's.
    #[serde(with = "float")]
    due: GradientNorms,
    /// By tensor, and relative to the smaller norm. One that may honestly vanish has none.
    #[serde(with = "float")]
    bounds: BTreeMap<String, Series>,
}

/// One tensor at one step.
pub(crate) struct HeldNorm<'a> {
    pub(crate) name: &'a String,
    pub(crate) due: f64,
    pub(crate) seen: f64,
    pub(crate) bound: f64,
}

impl NormNoise {
    /// By step, those of the norms `seen` that have a bound.
    pub(crate) fn hold(&self, seen: &GradientNorms) -> BTreeMap<i64, Vec<HeldNorm<'_>>> {
        let mut steps: BTreeMap<i64, Vec<HeldNorm>> = BTreeMap::new();
        for (name, norms) in &self.due {
            for (step, &due) in norms {
                let seen = seen.get(name).and_then(|it| it.get(step));
                let bound = self.bounds.get(name).and_then(|it| it.get(step));
                if let Some((&seen, &bound)) = seen.zip(bound) {
                    steps.entry(*step).or_default().push(HeldNorm { name, due, seen, bound });
                }
            }
        }
        steps
    }

    /// The largest share of its bound that any of the norms `seen` takes up.
    pub(super) fn used(&self, seen: &GradientNorms) -> f64 {
        let held = self.hold(seen).into_values().flatten().filter(|it| it.bound < BLIND);
        held.map(|it| norm_gap(it.due, it.seen) / it.bound).fold(0.0, f64::max)
    }
}

/// Honest runs of one training.
pub(super) struct Drift<'a> {
    pub(super) plain: &'a GradientNorms,
    pub(super) perturbed: Vec<&'a GradientNorms>,
    /// The steps whose whole tensors are compared.
    pub(super) probes: &'a [ProbeNoise],
    /// Whether their format is, or their tokens may go to other experts.
    pub(super) is_coarse: bool,
    pub(super) is_shadow: bool,
    /// 1, or more for arms that round in different places.
    pub(super) widening: f64,
}

/// A routed expert's gradient moves with every token that comes or goes.
pub(super) fn is_expert(name: &str) -> bool {
    name.contains("expert") && !name.contains("shared")
}

impl Drift<'_> {
    /// `None` if there is nothing to hold to `due` at the steps that `is_wanted`.
    pub(super) fn bound(
        &self,
        due: &GradientNorms,
        is_wanted: impl Fn(i64) -> bool,
    ) -> Option<NormNoise> {
        let held = self.plain.keys().filter(|name| !is_expert(name) && !self.is_residue(name));
        let peaks = BTreeMap::from_iter(held.map(|name| (name, self.peaks(name))));
        let mut by_step: BTreeMap<i64, Vec<f64>> = BTreeMap::new();
        for (&step, &peak) in peaks.values().flatten().filter(|(_, peak)| peak.is_finite()) {
            by_step.entry(step).or_default().push(peak);
        }
        let usual: Series = by_step.into_iter().map(|(step, all)| (step, median(all))).collect();

        let least = if self.is_coarse { LEAST_COARSE_BOUND } else { LEAST_FINE_BOUND };
        let least = if self.is_shadow { SHADOW_WIDENING * least } else { least };
        let mut noise = NormNoise::default();
        for (name, mut bounds) in peaks {
            let Some(mut norms) = due.get(name).cloned() else { continue };
            bounds.retain(|&step, peak| is_wanted(step) && peak.is_finite());
            for (step, bound) in &mut bounds {
                *bound = (self.widening * FACTOR * bound.max(usual[step])).max(least);
            }
            norms.retain(|step, _| bounds.contains_key(step));
            if !norms.is_empty() {
                noise.due.insert(name.clone(), norms);
                noise.bounds.insert(name.clone(), bounds);
            }
        }
        (!noise.due.is_empty()).then_some(noise)
    }

    /// What rounding leaves of a zero has another size in each kernel, and drift does not show that.
    fn is_residue(&self, name: &str) -> bool {
        let mut probes = self.probes.iter().filter(|probe| probe.subject == Subject::Gradients);
        let Some(ProbeNoise { rounding: Some(rounding), .. }) = probes.next() else { return false };
        let largest_norm = self.plain[name].values().copied().fold(0.0, f64::max);
        rounding.is_all_noise(name, largest_norm)
    }

    /// At each step, the largest honest gap of one tensor until some steps later.
    fn peaks(&self, name: &str) -> Series {
        let mut so_far = Series::new();
        let mut peak = 0.0_f64;
        // One that has no gradient yet, as half of LoRA's at first, is not one that may vanish.
        for (step, &norm) in self.plain[name].iter().skip_while(|(_, norm)| **norm == 0.0) {
            for &other in self.perturbed.iter().filter_map(|run| run.get(name)?.get(step)) {
                let gap = if norm == 0.0 { f64::INFINITY } else { norm_gap(norm, other) };
                peak = peak.max(gap);
                so_far.insert(*step, peak);
            }
        }
        let ahead = |&step: &i64| {
            let (_, &peak) = so_far.range(..=step.saturating_add(LOOKAHEAD_STEPS)).next_back()?;
            Some((step, peak))
        };
        so_far.keys().filter_map(ahead).collect()
    }
}
