//! One pair before it runs: its arms are checked, and the judge chooses its standard.

use parity_engine::{TransportKind, estimate_device_bytes};
use parity_judge::{
    AskedSteps, Choice, Code, Criterion, Divergence, Expect, NoiseAtHand, PairPlan, Terms,
    choose_standard, repeats_candidate,
};

use super::sizes::{Budget, built_in_arms};
use super::{ArmPreview, EngineInputs, Machine, NoiseLayout, PlannedScenario};
use crate::arms::{self, ArmRunner, CheckedArm};
use crate::records::StoredPair;
use crate::scenario::Pair;
use crate::{Error, Options, Result};

pub(crate) struct PlannedPair {
    /// Its place among the scenario's pairs.
    pub(super) index: usize,
    /// `None` if it has no baseline.
    pub(crate) facts: Option<PairPlan>,
    pub(crate) choice: Choice,
    pub(crate) terms: Terms,
    /// Present if its arms are the records of a stored pair, whose standard and noise it takes.
    pub(crate) stored: Option<StoredPair>,
    pub(super) arms: Vec<ArmPreview>,
    /// Present if the built-in engine may be asked for its noise.
    pub(crate) noise_layout: Option<NoiseLayout>,
    /// What the baseline runs a step again on.
    pub(crate) replay_transport: TransportKind,
}

impl PlannedPair {
    pub(super) fn new(
        scenario: &PlannedScenario,
        index: usize,
        options: &Options,
        machine: &Machine,
    ) -> Result<Self> {
        let pair = &scenario.scenario.pairs[index];
        let runner = |arm| arms::runner(scenario, arm, options, machine);
        let checked: Vec<CheckedArm> =
            pair.arms().map(|arm| runner(arm).check()).collect::<Result<_>>()?;
        check_noise(pair, &checked)?;
        let candidate = runner(&pair.candidate);

        let mut facts = None;
        let mut stored_pairs = Vec::new();
        if let Some(baseline) = &pair.baseline {
            stored_pairs =
                StoredPair::find(checked[0].stored.as_ref(), checked[1].stored.as_ref())?;
            let baseline = runner(baseline);
            let mut plan = PairPlan::new(baseline.plan(), candidate.plan());
            let uses_nccl = pair.arms().any(|arm| runner(arm).uses_nccl());
            plan.code = code(&*baseline, &*candidate, uses_nccl);
            plan.noise = noise_at_hand(scenario, pair, &*baseline);
            plan.stored = stored_pairs.iter().map(StoredPair::criterion).collect();
            facts = Some(plan);
        }
        let choice = choose_standard(pair.expect, facts.as_ref());
        let choice = choice.map_err(|error| pair.candidate.location.refuse(error))?;

        let mut terms = Terms::new(choice.criterion);
        terms.require = pair.require.clone();
        let arms = pair.baseline.iter().chain([&pair.candidate]);
        let each_asked = arms.map(|arm| runner(arm).asked_steps(scenario.steps));
        terms.asked_steps = each_asked.flatten().reduce(asked_of_both);
        if let Expect::Diverge(check) = pair.expect {
            terms.divergence = Some(Divergence { check });
        }
        let previews = pair.arms().zip(checked).map(|(arm, checked)| ArmPreview {
            name: arm.name.clone(),
            ranks: arm.ranks(),
            work: checked.work,
        });
        let stored = StoredPair::chosen(stored_pairs, &choice);
        let is_measured =
            choice.criterion == Criterion::Noise && stored.is_none() && pair.noise.is_empty();
        let inputs =
            scenario.engine_inputs().filter(|_| is_measured && machine.can_run(&scenario.scenario));
        let (noise_layout, replay_transport) = match inputs {
            Some(inputs) => {
                (noise_layout(pair, inputs, machine)?, replay_transport(pair, inputs, machine)?)
            }
            None => (None, TransportKind::Local),
        };
        let arms = previews.collect();
        Ok(Self { index, facts, choice, terms, stored, arms, noise_layout, replay_transport })
    }

    /// Whether other processes read the tensors of its arms, which must then be on disk.
    pub(crate) fn replays_on_workers(&self) -> bool {
        let noise = self.noise_layout.map(|noise| noise.transport);
        noise.into_iter().chain([self.replay_transport]).any(|it| it != TransportKind::Local)
    }
}

/// Refuses a pair whose noise fits nowhere.
fn noise_layout(
    pair: &Pair,
    inputs: &EngineInputs,
    machine: &Machine,
) -> Result<Option<NoiseLayout>> {
    let config = &inputs.checkpoint.config;
    let training = &inputs.training;
    let Some(single) = NoiseLayout::single(pair, config, training) else { return Ok(None) };
    let fitted = single.fitted(config, training, machine);
    // Two trainers' noise comes first from their own runs.
    if fitted.is_some() || built_in_arms(pair).next().is_none() {
        return Ok(fitted.or(Some(single)));
    }
    let budget = Budget { pairs: &[pair], config, training, machine };
    let what = format!("measuring the noise of `{}`", pair.name);
    let needed = single.least_bytes(config, training);
    let problem = budget.refusal(&what, needed, machine.device_memory().unwrap_or(0.0));
    Err(pair.candidate.location.refuse(problem))
}

/// Threads start at once, so they are used wherever one device has room for them all.
fn replay_transport(
    pair: &Pair,
    inputs: &EngineInputs,
    machine: &Machine,
) -> Result<TransportKind> {
    let Some(baseline) = pair.baseline.as_ref().filter(|arm| arm.is_built_in()) else {
        return Ok(TransportKind::Local);
    };
    let config = &inputs.checkpoint.config;
    let bytes =
        estimate_device_bytes(config, &inputs.training, &baseline.strategy, baseline.zero, true);
    let fits = machine.device_memory().is_none_or(|memory| bytes <= memory);
    if fits { Ok(TransportKind::Local) } else { machine.transport(baseline) }
}

/// Refuses a log that is the candidate's under another name, before anything is trained.
fn check_noise(pair: &Pair, checked: &[CheckedArm]) -> Result<()> {
    let [baseline, candidate, variants @ ..] = checked else { return Ok(()) };
    let Some(candidate) = &candidate.record else { return Ok(()) };
    for (arm, variant) in pair.noise.iter().zip(variants) {
        let (Some(baseline), Some(variant)) = (&baseline.record, &variant.record) else { continue };
        if repeats_candidate(baseline, candidate, variant) {
            let error = Error::unfit_noise(&arm.name, "has the candidate's own losses");
            return Err(arm.location.refuse(error));
        }
    }
    Ok(())
}

fn asked_of_both(one: AskedSteps, other: AskedSteps) -> AskedSteps {
    AskedSteps {
        steps: one.steps,
        was_told: one.was_told && other.was_told,
        is_from_start: one.is_from_start && other.is_from_start,
        has_probes: one.has_probes || other.has_probes,
    }
}

fn code(baseline: &dyn ArmRunner, candidate: &dyn ArmRunner, uses_nccl: bool) -> Code {
    match (baseline.known_code(uses_nccl), candidate.known_code(uses_nccl)) {
        (Some(one), Some(other)) if one == other => one,
        // A script may not repeat itself, which its further runs find out.
        _ if baseline.arm().is_attached => Code::Different,
        _ if baseline.arm().kind == candidate.arm().kind => Code::Same,
        _ => Code::Different,
    }
}

fn noise_at_hand(scenario: &PlannedScenario, pair: &Pair, baseline: &dyn ArmRunner) -> NoiseAtHand {
    if !pair.noise.is_empty() {
        NoiseAtHand::Variants
    } else if scenario.engine_inputs().is_some() || !baseline.plan().is_recorded {
        NoiseAtHand::Reruns
    } else {
        NoiseAtHand::Nothing
    }
}
