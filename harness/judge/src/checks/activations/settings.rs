//! What no bound can show in bf16: the dtype of a softmax, a norm's epsilon, and dropout that a
//! control has turned off.

use std::collections::BTreeMap;

use parity_schema::record::ArmRecord;
use parity_schema::recording::{DelicateOp, Recording};
use parity_schema::result::Check;
use parity_schema::words::listed;

use crate::case::Case;
use crate::findings::{Findings, Symptom};
use crate::format::Format;
use crate::noise::norm_gap;
use crate::{attached, layers};

/// The op of a cross-entropy. One arm may have it inside its model, and the other outside.
pub(in crate::checks) const LOG_SOFTMAX: &str = "log-softmax";
/// Epsilons that are nearer than this are one, which was stored in two formats.
const EPSILON_TOLERANCE: f64 = 1e-3;

/// An op, and the module that it is in.
type Place<'a> = (&'a str, &'a str);

pub(super) fn check(case: &Case, findings: &mut Findings) {
    let Some(own) = &case.candidate.observed.recording else { return };
    let other = case.baseline.observed.recording.as_ref();
    if other.is_none() && !case.baseline.observed.follows_contract {
        return;
    }
    check_dropout(own, other, findings);
    let mut controls = case.candidate.observed.run.iter().flat_map(|run| &run.controls);
    let draws_masks = !own.drop_rates.is_empty() && !controls.any(|it| it == "no_dropout");
    if draws_masks && findings.has_failed(Check::Gradients) {
        findings.note("dropout is on, and two layouts seldom draw the same masks".into());
    }
    check_dtypes(case, findings);
    let configured = case.baseline.observed.setup.as_ref().filter(|_| other.is_none());
    let configured = configured.and_then(|setup| setup.model["rms_norm_eps"].as_f64());
    // DeepSeek's latent norms do not take their epsilon from the config.
    let due = |name: &str| match other {
        Some(other) => other.epsilons.get(name).copied(),
        None => configured.filter(|_| !name.ends_with("_a_layernorm")),
    };
    check_epsilons(own, due, findings);
}

fn check_dropout(own: &Recording, other: Option<&Recording>, findings: &mut Findings) {
    let due = other.map_or(&[][..], |other| &other.drop_rates);
    let words = |rates: &[f64]| match rates {
        [] => "no dropout".to_owned(),
        _ => format!("dropout of {}", listed(&Vec::from_iter(rates.iter().map(f64::to_string)))),
    };
    if own.drop_rates == due {
        return;
    }
    let message = format!(
        "the candidate trains with {}, and the baseline with {}",
        words(&own.drop_rates),
        words(due)
    );
    let lacks = |rates: &[f64], others: &[f64]| others.iter().any(|rate| !rates.contains(rate));
    let is_sure = (lacks(&own.drop_rates, due) && !own.is_partly_compiled)
        || (lacks(due, &own.drop_rates) && !other.is_some_and(|it| it.is_partly_compiled));
    if is_sure {
        findings.fail(Symptom::Settings, None, None, message);
    } else {
        findings.note(format!("outside compiled code, {message}"));
    }
}

fn check_epsilons(own: &Recording, due: impl Fn(&str) -> Option<f64>, findings: &mut Findings) {
    let both = |(name, &seen): (&String, &f64)| Some((name.clone(), seen, due(name)?));
    let mut norms = Vec::from_iter(own.epsilons.iter().filter_map(both));
    norms.retain(|&(_, seen, due)| norm_gap(due, seen) > EPSILON_TOLERANCE);
    let Some((first, seen, due)) = norms.first() else { return };
    let [seen, due] = [seen, due].map(|&epsilon| epsilon as f32);
    let mut message = format!("{first} has an epsilon of {seen:e}, and the baseline's of {due:e}");
    if norms.len() > 1 {
        let rest = Vec::from_iter(norms[1..].iter().map(|(name, ..)| name.clone()));
        message += &format!("; it differs in {} too", listed(&layers::merged(&rest)));
    }
    findings.fail_in(Symptom::Settings, None, first, message);
}

/// The coarsest at each place.
fn formats(arm: &ArmRecord) -> BTreeMap<Place<'_>, Format> {
    let mut formats = BTreeMap::new();
    let ops = arm.observed.recording.iter().flat_map(|recording| &recording.ops);
    for DelicateOp { op, module, dtype, .. } in ops {
        let place = (op.as_str(), if op == LOG_SOFTMAX { "" } else { module });
        let format = formats.entry(place).or_insert(Format::Fp32);
        *format = Format::of_dtype(dtype).max(*format);
    }
    if arm.observed.run.as_ref().is_some_and(|run| !run.dtypes.loss.is_empty()) {
        let format = formats.entry((LOG_SOFTMAX, "")).or_insert(Format::Fp32);
        *format = Format::seen(arm, |dtypes| &dtypes.loss).max(*format);
    }
    formats
}

/// An op that only follows its arm into a coarser format, or that the baseline has inside a fused
/// kernel, gets a note.
fn check_dtypes(case: &Case, findings: &mut Findings) {
    let (baseline, candidate) = (case.baseline, case.candidate);
    let has_contract = baseline.observed.follows_contract;
    let is_comparable = has_contract || attached::round_alike(baseline, candidate);
    let due = formats(baseline);
    let mut coarser: BTreeMap<(bool, &str, Format), Vec<String>> = BTreeMap::new();
    for (place @ (op, module), format) in formats(candidate) {
        let finer = due.get(&place).copied();
        if format > finer.unwrap_or(Format::Fp32) {
            let is_fault = is_comparable && (has_contract || finer.is_some());
            coarser.entry((is_fault, op, format)).or_default().push(module.to_owned());
        }
    }
    for ((is_fault, op, format), modules) in coarser {
        let what = match (op, modules[0].as_str()) {
            (LOG_SOFTMAX, _) => "its loss".to_owned(),
            (_, "") => format!("a {op}"),
            _ => format!("the {op} in {}", listed(&layers::merged(&modules))),
        };
        let message = format!(
            "the candidate computes {what} in {}, and the baseline does not",
            format.name()
        );
        if is_fault {
            findings.fail_in(Symptom::Settings, None, &modules[0], message);
        } else {
            findings.note(message);
        }
    }
}
