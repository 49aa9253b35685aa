//! What no bound can show in bf16: the dtype of a softmax, a norm's epsilon, the rotary
//! frequencies, and dropout that a control has turned off.

use std::collections::BTreeMap;

use parity_schema::record::ArmRecord;
use parity_schema::recording::{DelicateOp, Recording};
use parity_schema::result::Check;
use parity_schema::words::listed;
use parity_spec::ModelConfig;

use crate::case::Case;
use crate::findings::{Findings, Symptom};
use crate::format::Format;
use crate::noise::norm_gap;
use crate::{Standard, attached, layers};

/// The op of a cross-entropy. One arm may have it inside its model, and the other outside.
pub(in crate::checks) const LOG_SOFTMAX: &str = "log-softmax";
/// The ops that the contract has in fp32, and that an autocast leaves so.
const ALWAYS_FINE: [&str; 4] = [LOG_SOFTMAX, "softmax", "norm", "cosine"];
/// One that it has in fp32, and that an autocast does not.
const ROUTERS_SIGMOID: &str = "router's sigmoid";
/// Epsilons that are nearer than this are one, which was stored in two formats.
const EPSILON_TOLERANCE: f64 = 1e-3;
/// The same for frequencies, which are powers that fp32 has rounded.
const FREQUENCY_TOLERANCE: f64 = 1e-4;

/// An op, and the module that it is in.
type Place<'a> = (&'a str, &'a str);

pub(super) fn check(case: &Case, findings: &mut Findings) {
    let Some(own) = &case.candidate.observed.recording else { return };
    let other = case.baseline.observed.recording.as_ref();
    if other.is_none() && !case.baseline.observed.follows_contract {
        return;
    }
    let mut controls = case.candidate.observed.run.iter().flat_map(|run| &run.controls);
    let is_dropout_off = controls.any(|it| it == "no_dropout");
    // A tolerance says how far the loss may differ. It cannot speak for what a control has hidden.
    let has_tolerance = matches!(case.standard, Standard::Tolerance { .. });
    if is_dropout_off || !has_tolerance {
        check_dropout(own, other, findings);
    }
    if has_tolerance {
        return;
    }
    let draws_masks = !own.drop_rates.is_empty() && !is_dropout_off;
    if draws_masks && findings.has_failed(Check::Gradients) {
        findings.note("dropout is on, and two layouts seldom draw the same masks".into());
    }
    check_dtypes(case, findings);
    let setup = case.baseline.observed.setup.as_ref().filter(|_| other.is_none());
    let config = setup.and_then(|setup| ModelConfig::from_json(setup.model.clone()).ok());
    for (module, seen) in &own.frequencies {
        let due = other.and_then(|other| other.frequencies.get(module));
        if let Some(due) = due.or(config.as_ref().map(|config| &config.rope.frequencies)) {
            check_frequencies(case, module, due, seen, findings);
        }
    }
    let configured = setup.and_then(|setup| setup.model["rms_norm_eps"].as_f64());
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

/// Arms that round in different places have other dtypes by design.
fn is_comparable(case: &Case) -> bool {
    case.baseline.observed.follows_contract || attached::round_alike(case.baseline, case.candidate)
}

fn check_frequencies(
    case: &Case,
    module: &str,
    due: &[f64],
    seen: &[f64],
    findings: &mut Findings,
) {
    let gaps = due.iter().zip(seen).map(|(&due, &seen)| norm_gap(due, seen));
    let gap = gaps.fold(0.0, f64::max);
    let is_reordered =
        || due.iter().all(|&one| seen.iter().any(|&it| norm_gap(one, it) <= FREQUENCY_TOLERANCE));
    if due.len() != seen.len() || gap <= FREQUENCY_TOLERANCE || is_reordered() {
        return;
    }
    let mut message = format!(
        "the rotary frequencies of {module} are up to {:.2}% from the baseline's",
        100.0 * gap
    );
    let is_bf16 =
        |values: &[f64]| values.iter().all(|&it| f64::from(Format::Bf16.round(it as f32)) == it);
    let is_rounding = gap < Format::Bf16.row().epsilon;
    if is_rounding && is_bf16(seen) {
        message += ": they have been rounded to bf16";
    }
    let is_fault = if is_rounding {
        is_comparable(case) && !is_bf16(due)
    } else {
        // One factor on all of them may be put on the positions instead.
        let has_factor = |(one, other): (&f64, &f64)| {
            norm_gap(one / other, due[0] / seen[0]) <= Format::Bf16.row().epsilon
        };
        !due.iter().zip(seen).all(has_factor) || findings.has_failed(Check::Gradients)
    };
    if is_fault {
        findings.fail_in(Symptom::Settings, None, module, message);
    } else {
        findings.note(message);
    }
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
    let autocasts = candidate.observed.recording.as_ref().is_some_and(|it| it.autocasts);
    let is_in_contract = |op: &str| {
        baseline.observed.follows_contract
            && (ALWAYS_FINE.contains(&op) || (op == ROUTERS_SIGMOID && !autocasts))
    };
    let due = formats(baseline);
    let mut coarser: BTreeMap<(bool, &str, Format), Vec<String>> = BTreeMap::new();
    for (place @ (op, module), format) in formats(candidate) {
        let finer = due.get(&place).copied();
        if format > finer.unwrap_or(Format::Fp32) {
            let is_fault = is_comparable(case) && (is_in_contract(op) || finer.is_some());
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
