//! A plan as data, for `parity check`.

use parity_schema::result::{Expected, ScenarioInfo};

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
    /// What a reader should know of its data.
    pub notes: Vec<String>,
    /// Whether it is skipped without a GPU.
    pub needs_gpu: bool,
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
    };
    ScenarioPreview {
        info: scenario.info(),
        steps: scenario.steps,
        notes: scenario.notes(),
        needs_gpu: scenario.scenario.needs_gpu,
        pairs: scenario.pairs.iter().map(pair_preview).collect(),
    }
}
