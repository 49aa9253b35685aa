//! One pair before it runs: its arms are checked, and the judge chooses its standard.

use parity_judge::{
    Choice, Code, Divergence, Expect, NoiseAtHand, PairPlan, Terms, choose_standard,
};

use super::{ArmPreview, Machine, PlannedScenario};
use crate::arms::{self, ArmRunner, CheckedArm};
use crate::records::StoredPair;
use crate::scenario::Pair;
use crate::{Options, Result};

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
        terms.asked_steps = candidate.asked_steps();
        if let Expect::Diverge(check) = pair.expect {
            terms.divergence = Some(Divergence { check });
        }
        let previews = pair.arms().zip(checked).map(|(arm, checked)| ArmPreview {
            name: arm.name.clone(),
            ranks: arm.ranks(),
            work: checked.work,
        });
        let stored = StoredPair::chosen(stored_pairs, &choice);
        Ok(Self { index, facts, choice, terms, stored, arms: previews.collect() })
    }
}

fn code(baseline: &dyn ArmRunner, candidate: &dyn ArmRunner, uses_nccl: bool) -> Code {
    match (baseline.known_code(uses_nccl), candidate.known_code(uses_nccl)) {
        (Some(one), Some(other)) if one == other => one,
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
