//! What an arm leaves behind. The engine, a log file and another trainer all yield an
//! [`ArmRecord`], with the parts that they cannot give left empty.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::arm::{Declared, Zero};
use crate::collective::Trace;
use crate::float;
use crate::gradient_norms::GradientNorms;
use crate::judged::ObservedRun;
use crate::optimizer::Optimizer;
use crate::recipe::{Recipe, ScaledStep};
use crate::recording::{Microbatch, Recording};
use crate::settings::Training;

/// Loss and gradient norm by step. `steps` rises strictly, and `loss` is as long.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Curve {
    /// Counted from 1, unless a log counts otherwise.
    pub steps: Vec<i64>,
    /// The mean over the global batch, at each step.
    #[serde(with = "float")]
    pub loss: Vec<f64>,
    /// As long as `steps`, with `None` where a step has no norm; empty if none has.
    #[serde(with = "float")]
    pub grad_norm: Vec<Option<f64>>,
}

/// How finely a log printed each value: the size of one unit in its last digit, or 0 where the
/// value is exact. Each list is as long as the curve, or empty if all of it is exact.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resolution {
    /// Of each loss.
    pub loss: Vec<f64>,
    /// Of each gradient norm.
    pub grad_norm: Vec<f64>,
}

impl Curve {
    /// The loss and the gradient norm of one step.
    pub fn at(&self, step: i64) -> Option<(f64, Option<f64>)> {
        let index = self.steps.binary_search(&step).ok()?;
        Some((*self.loss.get(index)?, self.grad_norm.get(index).copied().flatten()))
    }
}

/// All that is known of one arm, and all that the judge sees of it.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ArmRecord {
    /// The numbers of its run.
    pub measured: Record,
    /// How those numbers came about.
    pub observed: Observed,
    /// `None` for a log that names no layout.
    pub declared: Option<Declared>,
    /// The same arm run again, perhaps for fewer steps.
    pub repeat: Option<Record>,
    /// By step, the files of the weights that it ended with. They lack those that are frozen.
    pub updated: BTreeMap<i64, Vec<PathBuf>>,
    /// By step, the files of some tokens' activations, and of the routers' choices.
    pub samples: BTreeMap<i64, Vec<PathBuf>>,
    /// They show the steps between its probes.
    pub gradient_norms: GradientNorms,
}

impl ArmRecord {
    /// An arm of which nothing is known but its numbers.
    pub fn new(measured: Record) -> Self {
        Self { measured, ..Self::default() }
    }

    /// As [`Record::restrict`], for its repeat too. It remembers where steps were cut off.
    pub fn restrict(&mut self, shift: i64, kept: &RangeInclusive<i64>) {
        let shifted = |step: &i64| step.saturating_add(shift);
        let steps = self.measured.curve.steps.iter().map(shifted);
        let Omitted { blank, before, after } = &mut self.observed.omitted;
        *blank = blank.iter().map(shifted).filter(|step| kept.contains(step)).collect();
        *before = steps.clone().rfind(|step| step < kept.start()).or(before.as_ref().map(shifted));
        *after = steps.clone().find(|step| step > kept.end()).or(after.as_ref().map(shifted));
        if let Some(probes) = &mut self.observed.probe_steps {
            *probes = probes.iter().map(shifted).filter(|step| kept.contains(step)).collect();
        }
        self.measured.restrict(shift, kept);
        move_steps(&mut self.updated, shift, kept);
        move_steps(&mut self.samples, shift, kept);
        move_steps(&mut self.observed.microbatches, shift, kept);
        move_steps(&mut self.observed.aux_losses, shift, kept);
        move_steps(&mut self.observed.scaled_steps, shift, kept);
        for norms in self.gradient_norms.values_mut() {
            move_steps(norms, shift, kept);
        }
        if let Some(repeat) = &mut self.repeat {
            repeat.restrict(shift, kept);
        }
    }

    /// Whether its loss scaler says that this step overflowed, and was to be skipped.
    pub fn overflowed_at(&self, step: i64) -> bool {
        self.observed.scaled_steps.get(&step).is_some_and(|it| it.overflowed)
    }

    /// Adds what a second run of the arm saw at `step`: its tensors, and the digest of each op.
    pub fn add_closer_look(&mut self, step: i64, look: &Record) {
        self.measured.digests.ops = look.digests.ops.clone();
        self.measured.probes.extend(look.probes.clone());
        self.observed.ops_step = Some(step);
    }
}

/// What is known of how a run made its numbers. Each fact lets a check hold it more closely.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Observed {
    /// The model and the settings that it trained with.
    pub setup: Option<Setup>,
    /// The rule of its updates.
    pub optimizer: Option<Optimizer>,
    /// Whether the squares in its gradient norm were added up without rounding.
    pub exact_norm: bool,
    /// Whether it is known to keep the training contract: no dropout, and every softmax in fp32.
    pub follows_contract: bool,
    /// Whether its traces hold every call, each with its unit, axis and payload.
    pub itemised_traces: bool,
    /// The step that its digests of ops belong to.
    pub ops_step: Option<i64>,
    /// The number of ranks that took part in its last step.
    pub ranks: Option<usize>,
    /// Whether nobody stated its layout, so that the one in its declaration is only the default.
    pub layout_is_assumed: bool,
    /// At least this many elements of gradients were accumulated in a pass, as its trace shows.
    pub accumulated_elements: Option<u64>,
    /// The only steps whose gradients it was to keep, where it was not to keep all that it could.
    pub probe_steps: Option<Vec<i64>>,
    /// The step that its repeat was to end with, where that is before its own last.
    pub repeat_steps: Option<i64>,
    /// The steps that it reached, and that its curve lacks.
    pub omitted: Omitted,
    /// The engine's, at each probe. A trainer's are in its recording.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub microbatches: BTreeMap<i64, Vec<Microbatch>>,
    /// The stage of ZeRO that it declares, beside its layout.
    #[serde(skip_serializing_if = "Zero::is_off")]
    pub zero: Zero,
    /// By step, the part of its loss that balances the experts' loads.
    #[serde(with = "float", skip_serializing_if = "BTreeMap::is_empty")]
    pub aux_losses: BTreeMap<i64, f64>,
    /// Every step of the engine in fp16.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub scaled_steps: BTreeMap<i64, ScaledStep>,
    /// What its trainer says of the run. The ranks that count are those in `ranks`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<ObservedRun>,
    /// Present if the Python package recorded it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recording: Option<Recording>,
}

/// Steps that a run's log has, and its curve does not.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Omitted {
    /// Those whose loss is empty or `null`, which is how some writers store NaN. Rising.
    pub blank: Vec<i64>,
    /// The last one before the range that was asked for.
    pub before: Option<i64>,
    /// The first one after that range.
    pub after: Option<i64>,
}

/// A model and its training, in the terms of docs/scenarios.md.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    /// The model's `config.json`.
    pub model: serde_json::Value,
    /// The batch, the optimizer's settings and the schedule.
    pub training: Training,
    /// The rest of the settings.
    #[serde(default, skip_serializing_if = "Recipe::is_default")]
    pub recipe: Recipe,
}

/// What was measured in one run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The one part that every record has.
    pub curve: Curve,
    /// How finely the curve was printed.
    pub resolution: Resolution,
    /// Of the inputs, and of the state after each step.
    pub digests: Digests,
    /// The steps at which whole tensors were kept.
    pub probes: BTreeMap<i64, Probe>,
    /// The first step at which each weight's copies differed; `None` if they were not watched.
    pub replicas: Option<Vec<ReplicaMismatch>>,
    /// Each rank's first step, and any later step whose calls differ from it.
    pub traces: Vec<Trace>,
    /// At each step, the plain mean of the losses of the tokens that the arm counted. Empty if
    /// they were not seen.
    #[serde(with = "float")]
    pub token_means: Vec<f64>,
    /// For a resumed arm: the tensors whose loaded state was not the saved state.
    pub lost_in_resume: Option<Vec<String>>,
    /// For reports. No check reads it.
    #[serde(with = "float")]
    pub median_step_seconds: Option<f64>,
}

impl Record {
    /// Renumbers every step by `shift`, and keeps those that then lie in `kept`.
    pub fn restrict(&mut self, shift: i64, kept: &RangeInclusive<i64>) {
        fn cut<T>(values: &mut Vec<T>, [start, end]: [usize; 2]) {
            values.truncate(end);
            values.drain(..start.min(values.len()));
        }
        let Curve { steps, loss, grad_norm } = &mut self.curve;
        steps.iter_mut().for_each(|step| *step = step.saturating_add(shift));
        let ends = [
            steps.partition_point(|step| step < kept.start()),
            steps.partition_point(|step| step <= kept.end()),
        ];
        cut(steps, ends);
        cut(grad_norm, ends);
        for values in
            [loss, &mut self.token_means, &mut self.resolution.loss, &mut self.resolution.grad_norm]
        {
            cut(values, ends);
        }
        move_steps(&mut self.probes, shift, kept);
        let Digests { batches, updated, routing, .. } = &mut self.digests;
        for digests in [batches, updated, routing] {
            move_steps(digests, shift, kept);
        }
    }
}

fn move_steps<T>(map: &mut BTreeMap<i64, T>, shift: i64, kept: &RangeInclusive<i64>) {
    let moved = std::mem::take(map).into_iter().map(|(step, it)| (step.saturating_add(shift), it));
    map.extend(moved.filter(|(step, _)| kept.contains(step)));
}

/// A record folder's `digests.json`. Digests do not depend on the layout.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Digests {
    /// Of each starting weight, by name.
    pub weights: BTreeMap<String, String>,
    /// Of the global batch, by step.
    pub batches: BTreeMap<i64, String>,
    /// Of all the weights after each step's update.
    pub updated: BTreeMap<i64, String>,
    /// Of all the choices of experts, by step.
    pub routing: BTreeMap<i64, String>,
    /// Of each op's output and gradient at one step, in the order of execution, when asked for.
    pub ops: Vec<(String, String)>,
}

/// A close look at one step. Tensors stay on disk, as safetensors files whose contents merge.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    /// Whole gradients, before clipping.
    pub gradients: Vec<PathBuf>,
    /// The whole weights that the step started from.
    pub weights: Vec<PathBuf>,
    /// For each layer with experts, `N.scores` and `N.choices`, a row for each token.
    pub routing: Vec<PathBuf>,
    /// What the ranks found when they held this step to their own state.
    pub audit: Option<Audit>,
}

/// How far an arm's step is from what its own state calls for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Audit {
    /// One for each trained tensor.
    pub updates: Vec<UpdateResidual>,
    /// Weights that some rank computed with, and that were not its cast master weights.
    pub stale: Vec<String>,
    /// Blocks whose sum over different microbatches held only bf16 values on some rank.
    pub bf16_sums: Vec<String>,
}

/// The worst distances from AdamW in one tensor, in units of what fp32 rounding can explain.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UpdateResidual {
    /// The parameter's name.
    pub tensor: String,
    /// Of the new weight, from what the new moments call for.
    #[serde(with = "float")]
    pub weight: f64,
    /// Of the new moments, from what the clipped gradient calls for.
    #[serde(with = "float")]
    pub moments: f64,
    /// As `weight`, letting each element leave out its weight decay.
    #[serde(with = "float")]
    pub weight_if_undecayed: f64,
}

/// Two copies of a weight that should be equal, and are not.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplicaMismatch {
    /// The first step after which they differed.
    pub step: i64,
    /// The parameter's name.
    pub tensor: String,
    /// The lowest rank of each of two copies that differ.
    pub ranks: [usize; 2],
}
