//! Accepted curves on disk: one file for each platform, scenario and arm.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use parity_judge::{ALL_DATA, Accepted, ArmGolden, Goldens};
use parity_render::{file_stem, write_atomically};
use parity_schema::golden::{Golden, Identity};
use parity_schema::record::Curve;
use parity_schema::result::{ArmResult, Check, Expected, PairResult, Platform, Verdict};
use parity_schema::words::counted;
use serde_json::json;

use crate::listing::sorted_entries;
use crate::plan::{CUBLAS, PlannedScenario};
use crate::scenario::{Arm, Train};
use crate::{Error, Options, Result, read_result, shell_line};

/// Room for the curve of the longest run.
const MAX_GOLDEN_BYTES: u64 = 1 << 30;
/// In the environment of a trainer's golden alone.
const COMMAND: &str = "command";

/// Which golden an arm's run belongs to. `result` says how and from what it ran.
pub(crate) fn identity(
    planned: &PlannedScenario,
    arm: &Arm,
    result: &ArmResult,
    platform: &Platform,
) -> Identity {
    let trainer = planned.scenario.trainer_of(arm);
    let mut environment = platform.versions.clone();
    environment.insert("device".into(), platform.device_name.clone());
    if let Some(commit) = &result.commit {
        environment.insert("commit".into(), commit.clone());
    }
    if let Some(trainer) = trainer {
        environment.insert(COMMAND.into(), shell_line(&trainer.command));
    }
    if let Some(stream) = planned.inputs().and_then(|inputs| inputs.stream.as_ref()) {
        let steps = counted(planned.steps.unwrap_or(0), "step");
        environment.insert(ALL_DATA.into(), format!("{} over {steps}", stream.digest));
    }
    let mut name = format!("{} {}", arm.name, arm.strategy.precision);
    if let Some(transport) = result.transport.as_deref().filter(|&transport| transport != "local") {
        name += &format!(" {transport}");
    }
    let named_platform = trainer.and_then(|trainer| trainer.platform.as_ref());
    Identity {
        scenario: planned.scenario.name.clone(),
        arm: name,
        platform: named_platform.unwrap_or(&platform.key).clone(),
        settings: settings(planned),
        environment,
    }
}

fn settings(planned: &PlannedScenario) -> BTreeMap<String, String> {
    let inputs = planned.inputs();
    let training = match inputs.and_then(|inputs| inputs.training.as_ref()) {
        Some(training) => json!(training),
        None => planned.scenario.train.as_ref().map(Train::to_json).unwrap_or_default(),
    };
    // A golden from before these settings has none of them.
    let recipe = planned.scenario.recipe().changed();
    let fields = training.as_object().into_iter().flatten().chain(&recipe);
    let mut settings: BTreeMap<_, _> =
        fields.map(|(key, it)| (key.clone(), it.to_string())).collect();
    if let Some(seed) = inputs.and_then(|inputs| inputs.seed.as_ref()) {
        settings.insert("checkpoint digest".into(), seed.digest.clone());
        settings.insert("config digest".into(), seed.config_digest.clone());
    }
    if let Some(stream) = inputs.and_then(|inputs| inputs.stream.as_ref()) {
        settings.insert("data digest".into(), stream.first_batch_digest.clone());
    }
    settings
}

fn scenario_folder(folder: &Path, platform: &str, scenario: &str) -> PathBuf {
    folder.join(file_stem(platform)).join(file_stem(scenario))
}

fn path(folder: &Path, Identity { scenario, arm, platform, .. }: &Identity) -> PathBuf {
    scenario_folder(folder, platform, scenario).join(format!("{}.json", file_stem(arm)))
}

/// Whether a scenario has goldens of built-in arms, and cuBLAS made none of them.
pub(crate) fn are_by_own_kernels(folder: &Path, platform: &str, scenario: &str) -> bool {
    let mut environments = Vec::new();
    for path in sorted_entries(&scenario_folder(folder, platform, scenario)) {
        if let Accepted::Found(golden) = read(&path)
            && !golden.identity.environment.contains_key(COMMAND)
        {
            environments.push(golden.identity.environment);
        }
    }
    !environments.is_empty() && environments.iter().all(|it| !it.contains_key(CUBLAS))
}

/// What the arms in `heading` are held to. `None` if they have only each other.
pub(crate) fn for_pair(
    heading: &PairResult,
    has_baseline: bool,
    options: &Options,
) -> Option<Goldens> {
    let folder = options.golden.as_deref();
    if folder.is_none() && has_baseline {
        return None;
    }
    let arm_golden = |arm: &ArmResult| {
        let identity = arm.golden.clone()?;
        let accepted = folder.map_or(Accepted::Missing, |folder| load(folder, &identity));
        Some(ArmGolden { identity, accepted })
    };
    let out = options.out.to_string_lossy();
    let target = folder.unwrap_or(Path::new("goldens")).to_string_lossy();
    let mut goldens = Goldens::default();
    goldens.baseline = arm_golden(&heading.baseline);
    goldens.candidate = arm_golden(&heading.candidate);
    goldens.is_cut = options.steps.is_some();
    goldens.has_folder = folder.is_some();
    goldens.accept_command = shell_line(["parity", "accept", &out, "--golden", &target]);
    Some(goldens)
}

fn load(folder: &Path, identity: &Identity) -> Accepted {
    let path = path(folder, identity);
    if path.exists() { read(&path) } else { Accepted::Missing }
}

fn read(path: &Path) -> Accepted {
    let text = match parity_spec::read_text(path, MAX_GOLDEN_BYTES) {
        Ok(text) => text,
        Err(error) => return Accepted::Unreadable(error.to_string()),
    };
    match Golden::from_json(&text) {
        Ok(golden) => Accepted::Found(Box::new(golden)),
        Err(error) => Accepted::Unreadable(format!("{}: {error}", path.display())),
    }
}

fn store(folder: &Path, identity: &Identity, curve: &Curve) -> Result<PathBuf> {
    let golden =
        Golden { format: parity_schema::FORMAT, identity: identity.clone(), curve: curve.clone() };
    let path = path(folder, identity);
    let text = format!("{:#}\n", json!(golden));
    write_atomically(&path, text.as_bytes()).map_err(Error::writing(&path))?;
    Ok(path)
}

/// Stores the curves of the run in `out` as the goldens in `folder`, and returns their files.
///
/// Unless `force` is set, the run must be complete, must have passed but for its goldens, and must
/// be no shorter than they are.
pub fn accept(out: &Path, folder: &Path, force: bool) -> Result<Vec<PathBuf>> {
    let result = read_result(out)?;
    let refuse = |problem: &str| Err(Error::BadInput(format!("{}: {problem}", out.display())));
    let arms = || result.pairs.iter().flat_map(|pair| [&pair.baseline, &pair.candidate]);
    let trained = || arms().filter_map(|arm| Some((arm.golden.as_ref()?, &arm.curve)));
    if !force {
        if !result.complete {
            return refuse(
                "the run is incomplete; finish it with --resume, or accept it with --force",
            );
        }
        if let Some(pair) = result.pairs.iter().find(|pair| !is_sound(pair)) {
            return refuse(&format!(
                "`{}` in {} did not pass its other checks; mend that, or accept it with --force",
                pair.name, pair.scenario
            ));
        }
        if let Some(problem) = trained().find_map(|(it, curve)| shortening(folder, it, curve)) {
            return refuse(&problem);
        }
    }
    let mut files = BTreeSet::new();
    for (identity, curve) in trained() {
        files.insert(store(folder, identity, curve)?);
    }
    if files.is_empty() {
        return refuse("no arm was trained, so there is nothing to accept");
    }
    Ok(Vec::from_iter(files))
}

/// Says so, if storing `curve` would lose steps that the arm's golden has.
fn shortening(folder: &Path, identity: &Identity, curve: &Curve) -> Option<String> {
    let Accepted::Found(golden) = load(folder, identity) else { return None };
    let is_shorter = curve.steps.len() < golden.curve.steps.len()
        || curve.steps.last() < golden.curve.steps.last();
    is_shorter.then(|| {
        format!(
            "`{}` has {}, and its golden has {}; run it whole, or replace the golden with --force",
            identity.arm,
            counted(curve.steps.len(), "step"),
            golden.curve.steps.len()
        )
    })
}

/// Whether a pair would have passed, but for its goldens.
fn is_sound(pair: &PairResult) -> bool {
    match (pair.verdict, pair.expected) {
        (Verdict::Error, _) => false,
        (Verdict::Skipped, _) => true,
        (_, Expected::Diverge) => pair.reason.is_none(),
        _ => pair.findings.iter().all(|finding| finding.check == Check::Golden),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keep_own_kernels(environments: &[&[&str]]) -> bool {
        let folder = tempfile::tempdir().unwrap();
        for (index, keys) in environments.iter().enumerate() {
            let identity = Identity {
                scenario: "nightly".into(),
                arm: format!("arm {index}"),
                platform: "cuda-h100".into(),
                environment: keys.iter().map(|&key| (key.into(), "13".into())).collect(),
                ..Identity::default()
            };
            store(folder.path(), &identity, &Curve::default()).unwrap();
        }
        assert!(!are_by_own_kernels(folder.path(), "cuda-a100", "nightly"));
        are_by_own_kernels(folder.path(), "cuda-h100", "nightly")
    }

    #[test]
    fn goldens_keep_the_kernels_that_made_them() {
        assert!(keep_own_kernels(&[&["nvrtc"], &[COMMAND]]));
        assert!(!keep_own_kernels(&[&[CUBLAS]]));
        assert!(!keep_own_kernels(&[&[COMMAND]]));
        assert!(!keep_own_kernels(&[]));
    }

    #[test]
    fn a_stale_golden_does_not_undo_a_move_to_cublas() {
        assert!(!keep_own_kernels(&[&["nvrtc"], &[CUBLAS]]));
    }
}
