//! Noise from honest variants of the baseline: the pair's `noise` arms, or else the baseline's own
//! command, run again on a perturbed seed and in a finer precision.

use parity_judge::{Band, Comparison, Rounding, Subject};
use parity_schema::arm::Precision;
use parity_schema::record::Record;

use super::{Evidence, Trial, finer, perturbations};
use crate::plan::WAYS_TO_NOISE;
use crate::run::arms::Variation;

/// Gives each comparison the rounding that `variants` show against `reference`. One that they say
/// nothing of gets a note. Starting weights must be equal.
pub(crate) fn bound_by_variants(
    comparisons: Vec<Comparison>,
    reference: &Record,
    variants: &[&Record],
    precision: Precision,
    notes: &mut Vec<String>,
) -> Result<Vec<Comparison>, String> {
    let mut bounded = Vec::new();
    for mut comparison in comparisons {
        let Comparison { step, subject, .. } = comparison;
        if comparison.rounding.is_none() && (subject, step) != (Subject::Weights, 1) {
            let probes: Vec<_> =
                variants.iter().filter_map(|variant| variant.probes.get(&step)).collect();
            let measure = |own| Rounding::among_variants(subject, own, &probes, precision);
            let rounding = reference
                .probes
                .get(&step)
                .map(measure)
                .transpose()
                .map_err(|it| it.to_string())?;
            comparison.rounding = rounding.filter(|rounding| !rounding.is_zero());
            if comparison.rounding.is_none() {
                let what = if subject == Subject::Weights { "weights" } else { "gradients" };
                notes.push(format!("no noise run has other {what} at step {step} to measure by, so only gross errors would show there"));
                comparison.rounding = Some(Rounding::unmeasured(step));
            }
        }
        bounded.push(comparison);
    }
    Ok(bounded)
}

pub(super) fn gather(trial: &Trial) -> Result<Evidence, String> {
    let (Trial { arms, setting, pair, .. }, precision) = (*trial, trial.precision());
    let (plain, mut notes) = (Variation::default(), Vec::new());
    let mut comparisons = Comparison::direct(trial.baseline.1, trial.candidate);
    let baseline = if pair.noise.is_empty() {
        trial.baseline.0.in_precision(precision)
    } else {
        trial.baseline.0.clone()
    };
    let reference = arms.run(setting, &baseline, plain)?;
    let mut variants = pair
        .noise
        .iter()
        .map(|arm| arms.run(setting, arm, plain))
        .collect::<Result<Vec<_>, _>>()?;
    let band = |variants: &[std::sync::Arc<crate::run::arms::Run>]| {
        let curves: Vec<_> = variants.iter().map(|run| &run.record.curve).collect();
        Band::measure(&reference.record.curve, &curves, trial.coarsest())
    };

    let mut failure = String::new();
    if pair.noise.is_empty() {
        for by in
            perturbations(trial.coarsest()).into_iter().filter(|_| setting.inputs.seed.is_some())
        {
            variants.push(arms.run(
                setting,
                &baseline,
                Variation { perturbation: Some(by), ..plain },
            )?);
        }
        let needs_band = band(&variants).is_zero();
        let first =
            comparisons.iter_mut().find(|it| (it.subject, it.step) == (Subject::Gradients, 1));
        if needs_band || first.is_some() {
            let steps = setting.study.steps.filter(|_| !needs_band).map(|_| 1);
            // A trainer need not support the finer precision.
            match arms.run(
                setting,
                &baseline.in_precision(finer(precision)),
                Variation { steps, ..plain },
            ) {
                Ok(run) => {
                    let probes = reference.record.probes.get(&1).zip(run.record.probes.get(&1));
                    if let Some((first, (own, fine))) = first.zip(probes) {
                        let rounding = Rounding::against_finer(own, fine, precision)
                            .map_err(|it| it.to_string())?;
                        first.rounding = Some(rounding).filter(|rounding| !rounding.is_zero());
                    }
                    variants.extend(needs_band.then_some(run));
                }
                Err(problem) => failure = format!("\nin {}, {problem}", finer(precision)),
            }
        }
    }
    let band = band(&variants);
    if band.is_zero() {
        return Err(format!(
            "no noise could be measured, because no variant's loss differs from the baseline's: {WAYS_TO_NOISE}{failure}"
        ));
    }
    let records: Vec<_> = variants.iter().map(|run| &run.record).collect();
    let comparisons =
        bound_by_variants(comparisons, &reference.record, &records, trial.coarsest(), &mut notes)?;
    notes.push(match pair.noise.is_empty() {
        true => "noise was measured by running the baseline's own command again".into(),
        false => "noise was measured from the pair's `noise` arms".into(),
    });
    Ok(Evidence { band, comparisons, notes, _replays: Vec::new() })
}
