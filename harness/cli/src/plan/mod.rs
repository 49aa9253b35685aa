//! Everything that can be checked and decided before any training.

mod data;
mod inputs;
mod machine;
mod standard;

use std::path::Path;
use std::sync::OnceLock;

use parity_engine::TransportKind;
use parity_schema::result::Expected;

pub(crate) use self::inputs::{BuiltIn, Inputs, Seed, draw_checkpoint, model_config};
pub(crate) use self::machine::{Machine, available_memory};
pub(crate) use self::standard::WAYS_TO_NOISE;
use crate::args::PlanArgs;
use crate::exit::{Result, bad_input};
use crate::outside;
use crate::scenario::{Arm, Expect, Kind, Pair, Scenario};

/// A scenario, ready to run.
pub(crate) struct Study {
    pub(crate) scenario: Scenario,
    /// The steps to run. `None` if the scenario leaves that to its logs and trainers.
    pub(crate) steps: Option<usize>,
    /// Whether `--steps` has moved a resume.
    pub(crate) resumes_early: bool,
    /// Empty until a trainer's `seed_command` has run, if there is one.
    pub(crate) inputs: OnceLock<Result<Inputs, String>>,
    /// The pairs that were selected.
    pub(crate) pairs: Vec<Planned>,
    scratch: tempfile::TempDir,
}

pub(crate) struct Planned {
    /// Its place among the scenario's pairs.
    pub(crate) index: usize,
    /// The numeric standard, with `auto` resolved. An expected divergence has one too.
    pub(crate) standard: Expected,
    pub(crate) why: &'static str,
}

impl Study {
    pub(crate) fn pair(&self, planned: &Planned) -> &Pair {
        &self.scenario.pairs[planned.index]
    }

    pub(crate) fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub(crate) fn prepared(&self) -> Option<&Inputs> {
        self.inputs.get()?.as_ref().ok()
    }

    pub(crate) fn arms(&self) -> impl Iterator<Item = &Arm> {
        self.pairs.iter().flat_map(|planned| self.pair(planned).arms())
    }
}

impl Planned {
    pub(crate) fn expected(&self, pair: &Pair) -> Expected {
        if matches!(pair.expect, Expect::Diverge(_)) { Expected::Diverge } else { self.standard }
    }
}

/// `scratch` receives the seed checkpoints and the tokens.
pub(crate) fn plan(
    scenarios: Vec<Scenario>,
    args: &PlanArgs,
    machine: &Machine,
    scratch: &Path,
) -> Result<Vec<Study>> {
    if let Some((name, _)) =
        args.set.first().filter(|_| scenarios.iter().all(|it| it.trainers.is_empty()))
    {
        return Err(bad_input(format!(
            "--set {name} fills a trainer's placeholder, and no scenario has a [trainer]"
        )));
    }
    let mut studies = Vec::new();
    for scenario in scenarios {
        let selects = |pair: &Pair| {
            let title = format!("{} {}", scenario.name, pair.name);
            args.filter.as_ref().is_none_or(|text| title.contains(text))
        };
        let selected: Vec<usize> =
            (0..scenario.pairs.len()).filter(|&it| selects(&scenario.pairs[it])).collect();
        if !selected.is_empty() {
            studies.push(study(scenario, &selected, args, machine, scratch)?);
        }
    }
    match studies.is_empty() {
        true => Err(bad_input(format!(
            "no pair's scenario or name contains `{}`; `parity check` lists them",
            args.filter.as_deref().unwrap_or_default()
        ))),
        false => Ok(studies),
    }
}

fn study(
    mut scenario: Scenario,
    selected: &[usize],
    args: &PlanArgs,
    machine: &Machine,
    scratch: &Path,
) -> Result<Study> {
    let steps = scenario.steps(args.steps);
    let resumes_early = steps.is_some_and(|steps| scenario.resume_within(steps));
    let scratch = tempfile::tempdir_in(scratch).map_err(crate::exit::unwritten(scratch))?;
    let arms = || selected.iter().flat_map(|&index| scenario.pairs[index].arms());
    // A scenario that will be skipped need not fit this machine.
    let is_skipped = scenario.needs_gpu && machine.hardware.gpus() == 0;
    inputs::check_sizes(&scenario, steps, arms().filter(|_| !is_skipped), machine)?;
    let inputs = OnceLock::new();
    if scenario.seeder().is_none() {
        let prepared = Inputs::prepare(&scenario, steps, scratch.path(), None)?;
        inputs.get_or_init(|| Ok(prepared));
    }
    let mut study = Study { scenario, steps, resumes_early, inputs, pairs: Vec::new(), scratch };

    for &index in selected {
        let pair = &study.scenario.pairs[index];
        for arm in pair.arms() {
            match &arm.kind {
                Kind::BuiltIn { .. } => {
                    machine.transport(arm).map_err(|it| arm.place.refuse(it))?;
                }
                Kind::Recorded { files, .. } => {
                    drop(files.read().map_err(|it| arm.place.refuse(it))?)
                }
                Kind::Trainer { .. } => drop(outside::preview(&study, arm, args)?),
            }
        }
        let uses_nccl = pair.arms().any(|arm| machine.transport(arm) == Ok(TransportKind::Nccl));
        let (standard, why) = standard::decide(&study, pair, uses_nccl)?;
        study.pairs.push(Planned { index, standard, why });
    }
    Ok(study)
}
