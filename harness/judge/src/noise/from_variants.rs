//! Noise from honest variants of the baseline: those that the user lists, or else the baseline
//! itself, run again from perturbed weights and in a finer precision.

use std::path::PathBuf;

use parity_schema::arm::Precision;
use parity_schema::record::{Curve, Record};
use parity_schema::record_folder::TensorKind;
use parity_spec::{SpecError, TensorSet};

use super::vetting::{flaw, repeats_candidate};
use super::{Band, Noise, NoiseError, Perturbation, ProbeNoise, RerunError, Rounding, Trained};
use crate::tensors::Distance;
use crate::{Subject, precision};

/// A baseline that can be run again. The tensors of its records must last until the verdict.
pub trait BaselineRerun {
    /// Whether it starts from weights that can be perturbed.
    fn can_perturb(&self) -> bool;

    /// The whole run.
    fn train(
        &self,
        precision: Precision,
        perturbation: Option<Perturbation>,
    ) -> Result<Record, RerunError>;

    /// A run that need not go past step 1.
    fn train_first_step(&self, precision: Precision) -> Result<Record, RerunError>;
}

pub(super) fn given(pair: &Trained, variants: &[&Record]) -> Result<Noise, NoiseError> {
    for (index, variant) in variants.iter().enumerate() {
        let unfit = |flaw| NoiseError::Unfit { variant: Some(index), flaw };
        if repeats_candidate(pair.baseline, pair.candidate, variant) {
            return Err(unfit("has the candidate's own losses".into()));
        }
        if let Some(flaw) = flaw(pair.baseline, pair.candidate, variant) {
            return Err(unfit(flaw));
        }
    }
    let band = band(pair, pair.baseline, variants.iter().copied());
    if band.is_zero() {
        return Err(NoiseError::NoneSeen { finer_run: None });
    }
    let mut probes = ProbeNoise::direct(pair.baseline, pair.candidate);
    let mut own = Vec::new();
    for variant in variants {
        own.push(without_candidates_tensors(variant, pair.candidate)?);
    }
    let notes = bound(&mut probes, pair.baseline, &Vec::from_iter(&own), pair.coarsest)?;
    Ok(Noise { is_vouched: true, ..Noise::new(band, probes, notes) })
}

/// A variant's probes, less the tensors that are the candidate's to the bit. Those may be honest,
/// and still cannot say that the candidate's are.
fn without_candidates_tensors(variant: &Record, candidate: &Record) -> Result<Record, SpecError> {
    let mut probes = variant.probes.clone();
    for (step, probe) in &mut probes {
        let Some(theirs) = candidate.probes.get(step) else { continue };
        for kind in [TensorKind::Gradients, TensorKind::Weights] {
            if are_equal(kind.files(probe), kind.files(theirs))? {
                kind.files_mut(probe).clear();
            }
        }
    }
    Ok(Record { probes, ..Record::default() })
}

fn are_equal(one: &[PathBuf], other: &[PathBuf]) -> Result<bool, SpecError> {
    let one = TensorSet::open(one)?;
    let other = TensorSet::open(other)?;
    for name in one.names() {
        if Distance::of(name, &one, &other)?.is_some_and(|distance| distance.gap != 0.0) {
            return Ok(false);
        }
    }
    Ok(true)
}

pub(super) fn by_rerunning(pair: &Trained, rerun: &dyn BaselineRerun) -> Result<Noise, NoiseError> {
    let train = |perturbation| rerun.train(pair.precision, perturbation).map_err(NoiseError::Rerun);
    let plain = train(None)?;
    let mut variants = Vec::new();
    if rerun.can_perturb() {
        for perturbation in Perturbation::of_rounding(pair.coarsest) {
            variants.push(train(Some(perturbation))?);
        }
    }

    // A finer run bounds the first gradients, and the curves too if no other variant has moved.
    let mut probes = ProbeNoise::direct(pair.baseline, pair.candidate);
    let first = probes.iter_mut().find(|it| it.subject == Subject::Gradients && it.step == 1);
    let needs_band = band(pair, &plain, &variants).is_zero();
    let finer = precision::row(pair.precision).finer;
    let finer_run = if needs_band {
        Some(rerun.train(finer, None))
    } else {
        first.is_some().then(|| rerun.train_first_step(finer))
    };
    let mut finer_failure = None;
    match finer_run {
        Some(Ok(fine)) => {
            if let Some(first) = first {
                first.rounding = first_step_rounding(&plain, &fine, pair.precision)?;
            }
            if needs_band {
                variants.push(fine);
            }
        }
        // A trainer need not support the finer precision.
        Some(Err(problem)) => finer_failure = Some(format!("in {finer}, {problem}")),
        None => {}
    }

    let against_plain = variants.iter().map(|variant| (&plain, variant));
    for (baseline, rerun) in [(pair.baseline, &plain)].into_iter().chain(against_plain) {
        if let Some(flaw) = flaw(baseline, pair.candidate, rerun) {
            return Err(NoiseError::Unfit { variant: None, flaw });
        }
    }
    let band = band(pair, &plain, &variants);
    if band.is_zero() {
        return Err(NoiseError::NoneSeen { finer_run: finer_failure });
    }
    let variants: Vec<&Record> = variants.iter().collect();
    let mut notes = bound(&mut probes, &plain, &variants, pair.coarsest)?;
    notes.push("noise was measured by running the baseline's own command again".into());
    Ok(Noise::new(band, probes, notes))
}

fn band<'a>(
    pair: &Trained,
    plain: &Record,
    variants: impl IntoIterator<Item = &'a Record>,
) -> Band {
    let curves: Vec<&Curve> = variants.into_iter().map(|variant| &variant.curve).collect();
    Band::measure(&plain.curve, &curves, pair.coarsest)
}

/// `None` if the two runs have no first gradients that differ.
fn first_step_rounding(
    own: &Record,
    fine: &Record,
    precision: Precision,
) -> Result<Option<Rounding>, SpecError> {
    let (Some(own), Some(fine)) = (own.probes.get(&1), fine.probes.get(&1)) else {
        return Ok(None);
    };
    let rounding = Rounding::against_finer(own, fine, precision)?;
    Ok((!rounding.is_zero()).then_some(rounding))
}

/// Gives each probe that has no bounds yet those that `variants` show against `plain`. Returns a
/// note for each that they say nothing of.
pub(super) fn bound(
    probes: &mut [ProbeNoise],
    plain: &Record,
    variants: &[&Record],
    precision: Precision,
) -> Result<Vec<String>, SpecError> {
    let mut notes = Vec::new();
    for probe in probes {
        let ProbeNoise { step, subject, .. } = *probe;
        let are_starting_weights = subject == Subject::Weights && step == 1;
        if probe.rounding.is_some() || are_starting_weights {
            continue;
        }
        let theirs: Vec<_> = variants.iter().filter_map(|it| it.probes.get(&step)).collect();
        let measured = match plain.probes.get(&step) {
            Some(own) => Rounding::among_variants(subject, own, &theirs, precision)?,
            None => Rounding::default(),
        };
        if !measured.is_zero() {
            probe.rounding = Some(measured);
            continue;
        }
        let tensors = match subject {
            Subject::Weights => "weights",
            Subject::Gradients => "gradients",
        };
        notes.push(format!(
            "no noise run has other {tensors} at step {step} to measure by, so only gross errors \
             would show there"
        ));
        probe.rounding = Some(Rounding::unmeasured(step));
    }
    Ok(notes)
}
