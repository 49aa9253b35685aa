//! Other trainers as arms: their commands are filled in, run, and read back as records.

mod placeholders;
mod process;
mod worktree;

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parity_judge::logs::LogOptions;
use parity_judge::recorded::{Files, Recorded};
use parity_render::file_stem;

pub(crate) use self::placeholders::check_placeholder_name;
use self::placeholders::{Handover, Values};
use self::process::Invocation;
use self::worktree::Source;
use crate::args::PlanArgs;
use crate::console::shell_line;
use crate::exit::Result;
use crate::plan::{Inputs, Seed, Study};
use crate::scenario::{Arm, Kind, ModelSource, Trainer};

const NEEDS_TIMEOUT: Duration = Duration::from_secs(300);

/// What every command of one run shares.
pub(crate) struct Host<'a> {
    pub(crate) args: &'a PlanArgs,
    /// Receives a new folder for each command.
    pub(crate) folder: PathBuf,
    pub(crate) stop: &'a AtomicBool,
}

pub(crate) struct Trained {
    pub(crate) recorded: Recorded,
    pub(crate) commit: Option<String>,
    pub(crate) dirty: Option<bool>,
}

fn parts<'a>(
    study: &'a Study,
    arm: &'a Arm,
) -> Result<(&'a Trainer, &'a [String], Option<&'a str>), String> {
    match (&arm.kind, study.scenario.trainer_of(arm)) {
        (Kind::Trainer { args, rev, .. }, Some(trainer)) => Ok((trainer, args, rev.as_deref())),
        _ => Err(format!("`{}` is not a trainer's arm", arm.name)),
    }
}

fn invocation(
    study: &Study,
    trainer: &Trainer,
    words: &[&[String]],
    values: &Values,
) -> Result<Invocation, String> {
    let env = trainer.env.iter().map(|(name, value)| Ok((name.clone(), values.fill(value)?)));
    Ok(Invocation {
        words: words.concat().iter().map(|word| values.fill(word)).collect::<Result<_, _>>()?,
        env: env.collect::<Result<_, String>>()?,
        cwd: study.scenario.folder.join(values.fill(trainer.cwd.as_deref().unwrap_or("."))?),
        timeout: trainer.timeout,
    })
}

/// The command that trains an arm, and where its files will be.
fn training_command(
    study: &Study,
    arm: &Arm,
    args: &PlanArgs,
    values: &Values,
) -> Result<(Invocation, Files), String> {
    let (trainer, arm_args, _) = parts(study, arm)?;
    let mut command = invocation(study, trainer, &[&trainer.command, arm_args], values)?;
    let prefix = args.launcher.iter().flat_map(|prefix| prefix.split_whitespace());
    command.words.splice(..0, prefix.map(|word| values.fill(word)).collect::<Result<Vec<_>, _>>()?);

    let text = |key| trainer.files.get(key).map(|template| values.fill(template)).transpose();
    let path = |key| Ok::<_, String>(text(key)?.map(|path| command.cwd.join(path)));
    let files = Files {
        folder: path("record")?.or(Some(values.fill("{out}")?.into())),
        log: path("log")?,
        // A pattern's braces are its own.
        options: LogOptions {
            metric: text("metric")?,
            pattern: trainer.files.get("pattern").cloned(),
        },
        gradients: path("gradients")?,
        trace: path("trace")?,
    };
    Ok((command, files))
}

/// Checks an arm's templates, and returns its commands with the paths of the run left open.
pub(crate) fn preview(study: &Study, arm: &Arm, args: &PlanArgs) -> Result<Vec<String>> {
    let (trainer, _, rev) = parts(study, arm).map_err(|problem| arm.place.refuse(problem))?;
    let values = Values::new(study, arm, study.steps, args, &Handover::unfilled(study));
    let refuse = |problem: String| trainer.place.refuse(problem);
    let (command, _) = training_command(study, arm, args, &values).map_err(refuse)?;
    if let Some(rev) = rev {
        let rev = values.fill(rev).map_err(|problem| arm.place.refuse(problem))?;
        worktree::resolve(&study.scenario.folder, &rev)
            .map_err(|problem| arm.place.refuse(problem))?;
        if !format!("{command:?}").contains("{src}") {
            return Err(arm.place.refuse(
                "`rev` would change nothing: use {src} in the trainer's command, cwd or env",
            ));
        }
    }
    let others = trainer
        .needs
        .iter()
        .chain(&trainer.seed_command)
        .map(|it| invocation(study, trainer, &[it], &values));
    let commands = others.chain([Ok(command)]).map(|command| {
        let command = command.map_err(refuse)?;
        let env: String =
            command.env.iter().map(|(name, it)| format!("{name}={} ", shell_line([it]))).collect();
        Ok(format!("{env}{}", shell_line(&command.words)))
    });
    commands.collect()
}

impl Host<'_> {
    /// A new folder. An earlier run's is never reused, since a trainer wrote its files.
    fn new_folder(&self, study: &Study, name: &str) -> Result<PathBuf, String> {
        let parent = self.folder.join(file_stem(&study.scenario.name));
        let free = (1..)
            .map(|number| parent.join(format!("{}.{number}", file_stem(name))))
            .find(|it| !it.exists());
        let folder = free.unwrap_or(parent);
        std::fs::create_dir_all(folder.join("out"))
            .map_err(|error| format!("cannot write {}: {error}", folder.display()))?;
        Ok(folder)
    }

    /// Fails with the first of the trainer's `needs` that does.
    pub(crate) fn check_needs(&self, study: &Study, arm: &Arm) -> Result<(), String> {
        let (trainer, ..) = parts(study, arm)?;
        let values = Values::new(study, arm, study.steps, self.args, &Handover::unfilled(study));
        for words in &trainer.needs {
            let command = Invocation {
                cwd: study.scenario.folder.clone(),
                timeout: NEEDS_TIMEOUT,
                ..invocation(study, trainer, &[words], &values)?
            };
            let log = study.scratch().join("needs.log");
            command.run(&log, self.stop).map_err(|_| {
                let last = process::ending(&log, 1);
                format!(
                    "its trainer needs `{}` to succeed here{}{last}",
                    shell_line(&command.words),
                    if last.is_empty() { "" } else { ": " }
                )
            })?;
        }
        Ok(())
    }

    /// Runs the scenario's `seed_command`, and prepares the inputs around what it wrote.
    pub(crate) fn seed(&self, study: &Study) -> Result<Inputs, String> {
        let scenario = &study.scenario;
        let seeds =
            |arm: &&Arm| scenario.trainer_of(arm).is_some_and(|it| it.seed_command.is_some());
        let arm = scenario.arms().find(seeds).ok_or("no trainer has a seed_command")?;
        let ((trainer, ..), folder) = (parts(study, arm)?, self.new_folder(study, "seed")?);
        let checkpoint = study.scratch().join("seed");
        let prepare = std::fs::create_dir_all(&checkpoint).and_then(|()| match &scenario.model {
            Some(crate::scenario::Model { source: ModelSource::Config(path), .. }) => {
                std::fs::copy(path, checkpoint.join("config.json")).map(drop)
            }
            _ => Ok(()),
        });
        prepare.map_err(|error| format!("cannot prepare {}: {error}", checkpoint.display()))?;
        let source = Source::open(&scenario.folder, None)?;
        let handover = Handover::at(&folder, &source.root, Some(&checkpoint), None)?;
        let values = Values::new(study, arm, study.steps, self.args, &handover);
        values.write_settings(&handover)?;
        let words = trainer.seed_command.as_deref().unwrap_or_default();
        invocation(study, trainer, &[words], &values)?
            .run(&folder.join("output.log"), self.stop)?;
        Inputs::prepare(scenario, study.steps, study.scratch(), Some(&checkpoint))
            .map_err(|it| it.to_string())
    }

    /// `perturbation` is a seed and a relative size to move the starting weights by.
    pub(crate) fn train(
        &self,
        (study, inputs): (&Study, &Inputs),
        arm: &Arm,
        steps: Option<usize>,
        perturbation: Option<(u64, f64)>,
    ) -> Result<Trained, String> {
        let (_, _, rev) = parts(study, arm)?;
        let folder = self.new_folder(study, &format!("{} {}", arm.name, arm.strategy.precision))?;
        let checkpoint = inputs
            .seed
            .as_ref()
            .map(|seed| checkpoint_view(seed, perturbation, study.scratch()))
            .transpose()?;
        let unfilled = Values::new(study, arm, steps, self.args, &Handover::unfilled(study));
        let source =
            Source::open(&study.scenario.folder, rev.map(|rev| unfilled.fill(rev)).transpose()?)?;
        let tokens = inputs.stream.as_ref().map(|stream| stream.path.as_path());
        let handover =
            Handover::at(&folder, &source.root, checkpoint.as_ref().map(|it| it.path()), tokens)?;
        let values = Values::new(study, arm, steps, self.args, &handover);
        values.write_settings(&handover)?;

        let (mut command, mut files) = training_command(study, arm, self.args, &values)?;
        command.env.push(("PARITY_SETTINGS".into(), values.fill("{settings}")?));
        let log = folder.join("output.log");
        let named = [&files.log, &files.gradients, &files.trace].into_iter().flatten().cloned();
        let stamp = |path: &Path| {
            path.metadata().and_then(|it| it.modified()).ok().filter(|_| path.is_file())
        };
        let before: Vec<_> = named
            .chain(files.folder.iter().map(|it| it.join("metrics.jsonl")))
            .map(|it| (stamp(&it), it))
            .collect();
        command.run(&log, self.stop)?;
        if let Some((_, stale)) =
            before.iter().find(|(then, path)| then.is_some() && *then == stamp(path))
        {
            return Err(format!(
                "the command left {} as it was; have it write under {{out}}",
                stale.display()
            ));
        }
        // A trainer that only prints is read from its output.
        let metrics =
            files.folder.as_ref().is_some_and(|folder| folder.join("metrics.jsonl").exists());
        if !metrics && files.log.is_none() {
            files.log = Some(log.clone());
        }
        let recorded = files.read().map_err(|error| match metrics || files.log != Some(log.clone()) {
            true => format!("{error}\nthe command's output is in {}", log.display()),
            false => format!("the command wrote no metrics.jsonl in {{out}}, and its trainer names no `log`; nor does its output serve: {error}"),
        })?;
        Ok(Trained { recorded, commit: source.commit.clone(), dirty: source.dirty })
    }
}

/// A copy of the seed's folder with no safetensors file but its own. The weights are links, unless
/// they are perturbed.
fn checkpoint_view(
    seed: &Seed,
    perturbation: Option<(u64, f64)>,
    scratch: &Path,
) -> Result<tempfile::TempDir, String> {
    const MAX_COPIED_BYTES: u64 = 64 << 20;
    let failed = |error: std::io::Error| format!("cannot copy the seed checkpoint: {error}");
    let view = tempfile::tempdir_in(scratch).map_err(failed)?;
    for path in seed.folder.read_dir().map_err(failed)?.flatten().map(|entry| entry.path()) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_weights = name.ends_with(".safetensors")
            || perturbation.is_some() && name.ends_with(".index.json");
        if !is_weights
            && path.metadata().is_ok_and(|it| it.is_file() && it.len() <= MAX_COPIED_BYTES)
        {
            std::fs::copy(&path, view.path().join(&*name)).map_err(failed)?;
        }
    }
    if let Some((key, relative)) = perturbation {
        let weights = view.path().join("model.safetensors");
        parity_spec::write_perturbed(&seed.files, &weights, key, relative)
            .map_err(|it| it.to_string())?;
        return Ok(view);
    }
    for file in &seed.files {
        let link = view.path().join(file.strip_prefix(&seed.folder).unwrap_or(file));
        std::fs::create_dir_all(link.parent().unwrap_or(view.path())).map_err(failed)?;
        std::os::unix::fs::symlink(file, link).map_err(failed)?;
    }
    Ok(view)
}
