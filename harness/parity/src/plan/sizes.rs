//! Refuses what does not fit the model, the batch or the memory, before any weight is read.

use parity_engine::{estimate_bytes, find_misfit};
use parity_schema::settings::Training;
use parity_spec::{ModelConfig, Table};

use super::Machine;
use super::inputs::{aligned_training, model_config};
use crate::scenario::{Arm, Kind, ModelSource};
use crate::{Result, Scenario};

pub(super) const GIB: f64 = (1u64 << 30) as f64;

/// Every arm must fit the model and the batch, and those in `to_run` this run and this machine.
pub(super) fn check<'a>(
    scenario: &'a Scenario,
    steps: Option<usize>,
    to_run: impl Iterator<Item = &'a Arm>,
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
    // Pieces can be chosen only for layouts that fit.
    check_layouts(scenario, &table, &plain)?;
    let training = aligned_training(scenario).unwrap_or(plain);
    check_layouts(scenario, &table, &training)?;

    for arm in to_run.filter(|arm| matches!(arm.kind, Kind::BuiltIn { .. })) {
        check_resume(arm, steps)?;
        check_memory(arm, &config, &training, machine)?;
    }
    Ok(())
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

fn check_memory(
    arm: &Arm,
    config: &ModelConfig,
    training: &Training,
    machine: &Machine,
) -> Result<()> {
    let estimates = arm.strategies().map(|strategy| estimate_bytes(config, training, &strategy));
    // The machine's own estimate may be twice too high, and that must not refuse an arm that fits.
    let needed = estimates.fold(machine.estimate_bytes(arm, config, training) / 2.0, f64::max);
    match machine.memory(arm) {
        Some(memory) if needed > memory => Err(arm.location.refuse(format!(
            "`{}` needs about {:.1} GiB of memory, and {:.1} GiB is available; lower seq_len or \
             global_batch, or use microbatches, recompute or a smaller model",
            arm.name,
            needed / GIB,
            memory / GIB
        ))),
        _ => Ok(()),
    }
}
