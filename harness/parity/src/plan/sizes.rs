//! Refuses what does not fit the model, the batch or the memory, before any weight is read.

use parity_engine::{estimate_bytes, find_misfit};
use parity_schema::settings::Training;
use parity_spec::{ModelConfig, Table};

use super::inputs::{aligned_training, model_config, with_layers};
use super::{Machine, NoiseLayout};
use crate::scenario::{Arm, ModelSource, Pair};
use crate::{Result, Scenario};

const GIB: f64 = (1u64 << 30) as f64;

/// An estimate is rough, so the layers that a refusal offers leave the rest of the memory free.
const OFFERED_SHARE: f64 = 0.92;

/// Every arm must fit the model and the batch, and those in `to_run` this run and this machine.
pub(super) fn check(
    scenario: &Scenario,
    steps: Option<usize>,
    to_run: &[&Pair],
    machine: &Machine,
) -> Result<()> {
    check_one_seed(scenario)?;
    for arm in scenario.arms().filter(|arm| scenario.trainer_of(arm).is_some()) {
        check_batch(scenario, arm)?;
    }

    let Some(first) = scenario.engine_arms().next() else { return Ok(()) };
    let needs = |what: &str| {
        first.location.refuse(format!("the built-in arm `{}` needs {what}", first.name))
    };
    if scenario.seeding_arm().is_some() {
        return Err(needs("a [model] in place of the trainer's `seed_command`"));
    }
    let config = model_config(scenario.model.as_ref().ok_or_else(|| needs("a [model]"))?)?;
    let plain = scenario.training();
    let plain = plain.ok_or_else(|| needs("[data], and [train] with `steps` and `lr`"))?;
    let table = config.table();
    if scenario.recipe().aux_loss_coef > 0.0 && table.routing().is_none() {
        return Err(needs("a model with experts for `aux_loss_coef`; remove that key"));
    }
    // Pieces can be chosen only for layouts that fit.
    check_layouts(scenario, &table, &plain)?;
    let training = aligned_training(scenario).unwrap_or(plain);
    check_layouts(scenario, &table, &training)?;

    let budget = Budget { pairs: to_run, config: &config, training: &training, machine };
    for arm in to_run.iter().flat_map(|pair| built_in_arms(pair)) {
        check_resume(arm, steps)?;
        if let Some([needed, memory]) = budget.shortfall(arm, &config) {
            return Err(arm.location.refuse(budget.refusal(
                &format!("`{}`", arm.name),
                needed,
                memory,
            )));
        }
    }
    Ok(())
}

pub(super) fn built_in_arms(pair: &Pair) -> impl Iterator<Item = &Arm> {
    pair.arms().filter(|arm| arm.is_built_in())
}

fn check_one_seed(scenario: &Scenario) -> Result<()> {
    let Some(model) = &scenario.model else { return Ok(()) };
    if scenario.seeding_arm().is_none() || matches!(model.source, ModelSource::Config(_)) {
        return Ok(());
    }
    let problem = "a trainer's `seed_command` writes the checkpoint too; keep one of them";
    Err(model.location.refuse(problem))
}

fn check_batch(scenario: &Scenario, arm: &Arm) -> Result<()> {
    let Some(data) = &scenario.data else { return Ok(()) };
    let ranks = arm.strategy.layout.data_parallel();
    let microbatches = arm.strategy.microbatches;
    if data.global_batch.is_multiple_of(ranks * microbatches) {
        return Ok(());
    }
    Err(arm.location.refuse(format!(
        "`{}`: {ranks} data-parallel ranks x {microbatches} microbatches do not divide the global \
         batch of {}",
        arm.name, data.global_batch
    )))
}

fn check_layouts(scenario: &Scenario, table: &Table, training: &Training) -> Result<()> {
    for arm in scenario.engine_arms() {
        if let Some(misfit) = arm.strategies().find_map(|it| find_misfit(table, training, &it)) {
            return Err(arm.location.refuse(format!("`{}`: {misfit}", arm.name)));
        }
    }
    Ok(())
}

fn check_resume(arm: &Arm, steps: Option<usize>) -> Result<()> {
    match (arm.resume, steps) {
        (Some(resume), Some(steps)) if resume.step >= steps => Err(arm.location.refuse(format!(
            "`{}` resumes after step {}, and the run has {steps} steps; resume earlier",
            arm.name, resume.step
        ))),
        _ => Ok(()),
    }
}

/// How many layers it takes to reach one with experts, if the model has any.
pub(super) fn layers_to_experts(config: &ModelConfig) -> Option<usize> {
    config.table().blocks.iter().position(|block| block.routing.is_some()).map(|first| first + 1)
}

/// The two are rounded away from each other, so that they never read the same.
pub(super) fn shortfall_in_words(needed: f64, memory: f64) -> String {
    let needed = (10.0 * needed / GIB).ceil() / 10.0;
    let memory = (10.0 * memory / GIB).floor() / 10.0;
    format!("{needed:.1} GiB of memory, and {memory:.1} GiB is available")
}

/// Some pairs, and the memory that they have.
pub(super) struct Budget<'a> {
    pub(super) pairs: &'a [&'a Pair],
    pub(super) config: &'a ModelConfig,
    pub(super) training: &'a Training,
    pub(super) machine: &'a Machine,
}

impl Budget<'_> {
    /// What an arm needs and what it may use, if that is too little.
    fn shortfall(&self, arm: &Arm, config: &ModelConfig) -> Option<[f64; 2]> {
        let mut needed = self.machine.estimate_bytes(arm, config, self.training);
        if !self.machine.is_on_gpu(arm) {
            // A process's estimate may be twice too high, and that must not refuse an arm that fits.
            let tensors = arm.strategies().map(|it| estimate_bytes(config, self.training, &it));
            needed = tensors.fold(needed / 2.0, f64::max);
        }
        self.machine.memory(arm).filter(|&memory| needed > memory).map(|memory| [needed, memory])
    }

    fn arms(&self) -> impl Iterator<Item = &Arm> {
        self.pairs.iter().flat_map(|pair| built_in_arms(pair))
    }

    /// Whether no arm and no noise run would be refused.
    fn accepts(&self, config: &ModelConfig) -> bool {
        let can_measure = |pair: &&Pair| {
            let single = NoiseLayout::single(pair, config, self.training);
            single.is_none_or(|single| single.fitted(config, self.training, self.machine).is_some())
        };
        self.arms().all(|arm| self.shortfall(arm, config).is_none())
            && self.pairs.iter().all(can_measure)
    }

    fn has_room_to_spare(&self, config: &ModelConfig) -> bool {
        self.arms().all(|arm| {
            let needed = self.machine.estimate_bytes(arm, config, self.training);
            self.machine.memory(arm).is_none_or(|memory| needed <= OFFERED_SHARE * memory)
        })
    }

    /// The most layers that leave room to spare, or else the fewest, if even those fit. Each pipeline
    /// stage needs one, and a model with experts must keep some.
    fn fitting_layers(&self) -> Option<usize> {
        let stages = self.arms().flat_map(Arm::strategies).map(|it| it.stages()).max().unwrap_or(1);
        let least = stages.max(layers_to_experts(self.config).unwrap_or(1));
        let depths = Vec::from_iter(least..self.config.layers);
        let fits = |&layers: &usize| {
            with_layers(self.config, layers).is_ok_and(|config| {
                self.accepts(&config) && (layers == least || self.has_room_to_spare(&config))
            })
        };
        depths[..depths.partition_point(fits)].last().copied()
    }

    /// Why `what` cannot run, and what to change.
    pub(super) fn refusal(&self, what: &str, needed: f64, memory: f64) -> String {
        let cut = self.fitting_layers().map(|layers| {
            format!("set `layers = {layers}` under [model] to check it at its true width, or ")
        });
        format!(
            "{what} needs about {}; {}lower seq_len or global_batch, or use microbatches, \
             recompute or a smaller model",
            shortfall_in_words(needed, memory),
            cut.unwrap_or_default()
        )
    }
}
