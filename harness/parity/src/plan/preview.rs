//! A plan as data, for `parity check`.

use parity_schema::result::{Expected, ScenarioInfo};

use super::sizes::built_in_arms;
use super::{Earlier, Machine, PlannedPair, PlannedScenario, plan_scenarios};
use crate::{ArmWork, Error, Options, Result, Suite};

/// What a run would do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Preview {
    /// What the built-in engine would compute on, in words.
    pub device: String,
    /// Those that have a selected pair.
    pub scenarios: Vec<ScenarioPreview>,
    /// For each folder with scenarios that the search passed by: why, in words.
    pub unsearched: Vec<String>,
}

/// What one scenario would do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScenarioPreview {
    /// Its model, data and settings, as a result gives them.
    pub info: ScenarioInfo,
    /// `None` if it leaves that to its logs and trainers.
    pub steps: Option<usize>,
    /// What a reader should know of its data, its model and its kernels.
    pub notes: Vec<String>,
    /// Whether it is skipped without a GPU.
    pub needs_gpu: bool,
    /// The version of cuBLAS, if the built-in engine would use it.
    pub cublas: Option<String>,
    /// Those that are selected.
    pub pairs: Vec<PairPreview>,
}

/// What one pair would be held to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PairPreview {
    /// Unique within its scenario.
    pub name: String,
    /// The numeric standard, with `auto` resolved.
    pub standard: Expected,
    /// The reason for that standard.
    pub why: &'static str,
    /// Whether it passes by failing that standard.
    pub expects_divergence: bool,
    /// The baseline if there is one, the candidate, and any noise arms.
    pub arms: Vec<ArmPreview>,
    /// Present if the built-in engine would measure its noise.
    pub noise: Option<NoisePreview>,
}

/// The runs that would measure a pair's noise. A near miss asks for more.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NoisePreview {
    /// Their layout, with what the largest of them takes.
    pub arm: ArmPreview,
    /// How many are as long as the arms.
    pub whole_runs: usize,
    /// How many are of one step.
    pub single_steps: usize,
}

/// How one arm would get its record.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ArmPreview {
    /// Its layout or its file, with the options that are not default.
    pub name: String,
    /// The most that it declares at any step.
    pub ranks: usize,
    /// What would be run for it.
    pub work: ArmWork,
}

/// Checks a suite as [`plan`](super::plan) does, but leaves the output folder alone and starts no
/// process of a trainer's.
pub fn preview(suite: Suite, options: &Options) -> Result<Preview> {
    let machine = Machine::find(options)?;
    let scratch = tempfile::tempdir().map_err(Error::writing(&std::env::temp_dir()))?;
    let earlier = Earlier::default();
    let scenarios = plan_scenarios(suite.scenarios, &earlier, options, &machine, scratch.path())?;
    Ok(Preview {
        device: machine.describe(),
        scenarios: scenarios.iter().map(scenario_preview).collect(),
        unsearched: suite.unsearched.iter().map(ToString::to_string).collect(),
    })
}

fn scenario_preview(scenario: &PlannedScenario) -> ScenarioPreview {
    let pair_preview = |planned: &PlannedPair| PairPreview {
        name: scenario.pair(planned).name.clone(),
        standard: planned.choice.criterion.expected(),
        why: planned.choice.why,
        expects_divergence: planned.terms.divergence.is_some(),
        arms: planned.arms.clone(),
        noise: noise_preview(scenario, planned),
    };
    ScenarioPreview {
        info: scenario.info(),
        steps: scenario.steps,
        notes: scenario.notes(),
        needs_gpu: scenario.scenario.needs_gpu,
        cublas: scenario.kernels.cublas.clone(),
        pairs: scenario.pairs.iter().map(pair_preview).collect(),
    }
}

pub(crate) fn noise_preview(
    scenario: &PlannedScenario,
    planned: &PlannedPair,
) -> Option<NoisePreview> {
    let noise = planned.noise_layout?;
    built_in_arms(scenario.pair(planned)).next()?;
    let arm = ArmPreview {
        name: noise.name(),
        ranks: noise.strategy(noise.runs.precision).layout.ranks(),
        work: ArmWork::BuiltIn { transport: noise.transport.name(), bytes: noise.bytes },
    };
    // Step 1 is run in the finer precision. A later probe is in both, and by the baseline too.
    let later_probes = scenario.engine_inputs()?.probes().iter().filter(|&&step| step > 1).count();
    Some(NoisePreview { arm, whole_runs: noise.runs.whole, single_steps: 1 + 3 * later_probes })
}
