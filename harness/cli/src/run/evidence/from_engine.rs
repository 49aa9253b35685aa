//! Noise as the built-in engine measures it. It always measures an honest `single`, so that a bug
//! in the baseline cannot widen its own bounds.

use std::sync::Arc;

use parity_engine::{Job, Perturbation};
use parity_judge::{Band, Comparison, Rounding, Subject};
use parity_schema::arm::{Precision, Strategy};
use parity_schema::layout::Layout;
use parity_schema::record::Probe;
use parity_spec::TensorSet;

use super::{Evidence, Trial, bound_by_variants, finer, perturbations};
use crate::run::arms::Run;

pub(super) fn gather(trial: &Trial) -> Result<Evidence, String> {
    let (baseline, baseline_record) = trial.baseline;
    let table = &trial.setting.built_in()?.table;
    let mut evidence = Evidence {
        band: band(trial)?,
        comparisons: Vec::new(),
        notes: Vec::new(),
        _replays: Vec::new(),
    };
    let mut drifted = Comparison::direct(baseline_record, trial.candidate);
    for (&step, probe) in &trial.candidate.probes {
        let weights = TensorSet::open(&probe.weights).map_err(|error| error.to_string())?;
        let is_whole =
            table.params.iter().all(|param| weights.shape(&param.name) == Some(&param.shape));
        let own = baseline_record.probes.get(&step).filter(|probe| !probe.gradients.is_empty());
        let can_compare =
            if step == 1 { own.is_some() } else { baseline.is_built_in() && is_whole };
        if probe.gradients.is_empty() || !can_compare || step < 1 {
            continue;
        }
        drifted.retain(|comparison| comparison.step != step);
        // Nothing can be learnt from a step that starts after the run has blown up.
        if step > 1 && trial.candidate.curve.at(step).is_some_and(|(loss, _)| !loss.is_finite()) {
            continue;
        }
        let from_there = |job: Job| Job {
            weights: if step == 1 { job.weights.clone() } else { probe.weights.clone() },
            steps: step as usize..=step as usize,
            probes: vec![step as usize],
            pinned_routing: probe.routing.clone(),
            ..job
        };
        let mut replay = |job: Job| {
            let run = trial.arms.measure(
                trial.setting,
                &from_there(job),
                step == 1 && probe.routing.is_empty(),
            )?;
            Ok::<Probe, String>(evidence._replays.push_mut(run).record.probes[&step].clone())
        };
        let routes_alike = baseline_record.digests.routing.get(&step)
            == trial.candidate.digests.routing.get(&step);
        let due = match own.filter(|_| {
            step == 1 && (routes_alike || !baseline.is_built_in() || probe.routing.is_empty())
        }) {
            Some(own) => own.clone(),
            None => {
                replay(Job { fault: baseline.fault(), ..trial.setting.job(baseline.strategy)? })?
            }
        };
        let precision = trial.precision();
        let (coarse, fine) =
            (replay(honest(trial, precision)?)?, replay(honest(trial, finer(precision))?)?);
        let mut rounding =
            Rounding::against_finer(&coarse, &fine, precision).map_err(|it| it.to_string())?;
        for arm in [baseline, &trial.pair.candidate]
            .into_iter()
            .filter(|it| it.strategy.reduce_precision == Precision::Bf16)
        {
            rounding = rounding.with_bf16_sum(arm.ranks());
        }
        if table.routing().is_some() && (probe.routing.is_empty() || due.routing.is_empty()) {
            rounding = rounding.pooled();
            evidence.notes.push(
                "an outside arm's routing cannot be pinned, so every gradient has the widest bound"
                    .into(),
            );
        }
        evidence.comparisons.push(Comparison {
            step,
            subject: Subject::Gradients,
            baseline: due,
            rounding: Some(rounding),
        });
    }

    // Where no step can be replayed, tensors are compared as they are, drift and all.
    if !drifted.is_empty() {
        let probes = drifted.iter().map(|comparison| comparison.step.max(1) as usize).collect();
        let job = Job { probes, watched: true, ..honest(trial, trial.precision())? };
        let (reference, variants) = (
            trial.arms.measure(trial.setting, &job, true)?,
            perturbed(trial, &job, trial.coarsest())?,
        );
        let variants: Vec<_> = variants.iter().map(|run| &run.record).collect();
        evidence.comparisons.extend(bound_by_variants(
            drifted,
            &reference.record,
            &variants,
            trial.coarsest(),
            &mut evidence.notes,
        )?);
        evidence.comparisons.sort_by_key(|comparison| comparison.step);
    }
    Ok(evidence)
}

fn honest(trial: &Trial, precision: Precision) -> Result<Job, String> {
    let mut job = trial.setting.job(Strategy::new(Layout::SINGLE, precision))?;
    job.training.pieces = None;
    Ok(job)
}

fn perturbed(trial: &Trial, job: &Job, like: Precision) -> Result<Vec<Arc<Run>>, String> {
    let rerun = |(seed, relative)| Job {
        perturbation: Some(Perturbation { seed, relative }),
        ..job.clone()
    };
    perturbations(like)
        .into_iter()
        .map(|by| trial.arms.measure(trial.setting, &rerun(by), true))
        .collect()
}

fn band(trial: &Trial) -> Result<Band, String> {
    let ((baseline, record), job) = (trial.baseline, honest(trial, trial.precision())?);
    let is_reference = baseline.is_built_in()
        && (baseline.strategy, baseline.resume, baseline.fault()) == (job.strategy, None, None)
        && trial.setting.built_in()?.training.pieces.is_none();
    let reference = match is_reference {
        true => record.curve.clone(),
        false => trial.arms.measure(trial.setting, &job, true)?.record.curve.clone(),
    };
    let measure = |like| {
        let runs = perturbed(trial, &job, like)?;
        Ok::<_, String>(Band::measure(
            &reference,
            &runs.iter().map(|run| &run.record.curve).collect::<Vec<_>>(),
            like,
        ))
    };
    let band = measure(trial.coarsest())?;

    // One token that goes to another expert moves a run as far as bf16 rounding does.
    let (due, seen) = (&record.digests.routing, &trial.candidate.digests.routing);
    let first_flip = match due.is_empty() || seen.is_empty() {
        true => trial.setting.built_in()?.table.routing().map(|_| 2),
        false => due.iter().find(|(step, digest)| seen.get(step) != Some(digest)).map(|it| *it.0),
    };
    match first_flip {
        Some(step) => Ok(band.widened_from(step, &measure(Precision::Bf16)?)),
        None => Ok(band),
    }
}
