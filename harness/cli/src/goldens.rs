//! Accepted curves: one file for each platform, scenario and arm.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use parity_render::{file_stem, write_atomically};
use parity_schema::golden::{Golden, Identity};
use parity_schema::record::Curve;
use parity_schema::result::{ArmResult, Check, Finding, Platform};

use crate::exit::{Result, unwritten};
use crate::plan::Inputs;
use crate::scenario::{Arm, Scenario};

pub(crate) fn identity(
    scenario: &Scenario,
    inputs: &Inputs,
    arm: &Arm,
    result: &ArmResult,
    platform: &Platform,
) -> Identity {
    let mut settings = BTreeMap::new();
    let training =
        inputs.training.as_ref().or(scenario.train.as_ref().map(|train| &train.settings));
    for (key, value) in serde_json::json!(training).as_object().into_iter().flatten() {
        settings.insert(key.clone(), value.to_string());
    }
    if let Some(seed) = &inputs.seed {
        settings.insert("checkpoint digest".into(), seed.digest.clone());
        settings.insert("config digest".into(), seed.config_digest.clone());
    }
    settings.extend(
        inputs.stream.iter().map(|it| ("data digest".into(), it.first_batch_digest.clone())),
    );

    let mut environment = platform.versions.clone();
    environment.insert("device".into(), platform.device_name.clone());
    environment.extend(result.commit.clone().map(|commit| ("commit".into(), commit)));
    let trainer = scenario.trainer_of(arm);
    environment
        .extend(trainer.map(|it| ("command".into(), crate::console::shell_line(&it.command))));
    let transport = result.transport.as_deref().filter(|&transport| transport != "local");
    Identity {
        scenario: scenario.name.clone(),
        arm: format!(
            "{} {}{}",
            arm.name,
            arm.strategy.precision,
            transport.map_or_else(String::new, |it| format!(" {it}"))
        ),
        platform: trainer
            .and_then(|it| it.platform.clone())
            .unwrap_or_else(|| platform.key.clone()),
        settings,
        environment,
    }
}

fn path(folder: &Path, Identity { scenario, arm, platform, .. }: &Identity) -> PathBuf {
    folder
        .join(file_stem(platform))
        .join(file_stem(scenario))
        .join(format!("{}.json", file_stem(arm)))
}

pub(crate) fn store(folder: &Path, identity: &Identity, curve: &Curve) -> Result<PathBuf> {
    let golden =
        Golden { format: parity_schema::FORMAT, identity: identity.clone(), curve: curve.clone() };
    let (path, text) = (path(folder, identity), format!("{:#}\n", serde_json::json!(golden)));
    write_atomically(&path, text.as_bytes()).map_err(unwritten(&path))?;
    Ok(path)
}

/// `None` if none has been accepted.
pub(crate) fn load(folder: &Path, identity: &Identity) -> Result<Option<Golden>, String> {
    let path = path(folder, identity);
    if !path.exists() {
        return Ok(None);
    }
    let text = parity_spec::read_text(&path, 1 << 30).map_err(|error| error.to_string())?;
    Golden::from_json(&text).map(Some).map_err(|error| format!("{}: {error}", path.display()))
}

/// Each entry that differs, in words.
fn changes(then: &BTreeMap<String, String>, now: &BTreeMap<String, String>) -> Vec<String> {
    let keys: BTreeSet<&String> = then.keys().chain(now.keys()).collect();
    let value = |map: &BTreeMap<String, String>, key| {
        map.get::<String>(key).map_or("unset".into(), String::clone)
    };
    let changed = keys.into_iter().filter(|key| then.get(*key) != now.get(*key));
    changed.map(|key| format!("{key} from {} to {}", value(then, key), value(now, key))).collect()
}

/// `accept` is the command that stores this run. A run that `--steps` cut may end early.
pub(crate) fn hold(
    golden: Option<&Golden>,
    identity: &Identity,
    curve: &Curve,
    is_cut: bool,
    accept: &str,
) -> Option<Finding> {
    let finding =
        |step, message| Some(Finding { check: Check::Golden, message, step, tensor: None });
    let Identity { arm, platform, .. } = identity;
    let Some(golden) = golden else {
        return finding(
            None,
            format!(
                "`{arm}` has no golden for {platform}; if this run is right, store it with `{accept}`"
            ),
        );
    };
    let due = golden
        .curve
        .steps
        .iter()
        .filter(|&step| !is_cut || curve.steps.last().is_some_and(|last| step <= last));
    let bits = |curve: &Curve, step| {
        curve.at(step).map(|(loss, norm)| (loss.to_bits(), norm.map(f64::to_bits)))
    };
    let step = curve
        .steps
        .iter()
        .chain(due)
        .copied()
        .filter(|&it| bits(curve, it) != bits(&golden.curve, it))
        .min();
    let settings = changes(&golden.identity.settings, &identity.settings);
    let problem = match step.map(|step| (step, curve.at(step), golden.curve.at(step))) {
        Some((step, Some((loss, _)), Some((due, _)))) if loss.to_bits() != due.to_bits() => {
            format!("left its golden at step {step}: the loss is {loss}, and was {due}")
        }
        Some((step, Some(_), Some(_))) => {
            format!("left its golden at step {step}, in the gradient norm")
        }
        Some((step, Some(_), None)) if settings.is_empty() => {
            let message = format!(
                "`{arm}` has a step {step}, and its golden is of a shorter run; to lengthen it, run `{accept}`"
            );
            return finding(Some(step), message);
        }
        Some((step, Some(_), None)) => format!("has a step {step}, and its golden does not"),
        Some((step, None, _)) => format!("lacks step {step} of its golden"),
        None if settings.is_empty() => return None,
        None => "has the curve of its golden, but not its settings".into(),
    };
    let changed = [settings, changes(&golden.identity.environment, &identity.environment)].concat();
    let context = match changed.is_empty() {
        true => {
            "the settings, data, device and versions are the same, so the code has changed".into()
        }
        false => format!("changed since it was accepted: {}", changed.join("; ")),
    };
    finding(step, format!("`{arm}` {problem}; {context}. If that is intended, run `{accept}`"))
}
