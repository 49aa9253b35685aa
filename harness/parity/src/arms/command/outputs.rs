//! The files that a command is to write, from before it runs until they are a record.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use parity_import::logs::LogOptions;
use parity_import::recorded::{Files, Imported};
use parity_schema::record_folder::METRICS;

use super::placeholders::Placeholders;
use crate::scenario::Trainer;
use crate::{Error, Result};

pub(super) struct Outputs {
    files: Files,
    metrics: PathBuf,
    /// Those that were there already, with the time of their last change.
    existing: Vec<(PathBuf, SystemTime)>,
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().ok().filter(|metadata| metadata.is_file())?.modified().ok()
}

impl Outputs {
    /// Call this before the command runs. Its paths start from `cwd`.
    pub(super) fn expected(trainer: &Trainer, values: &Placeholders, cwd: &Path) -> Result<Self> {
        let templates = &trainer.outputs;
        let text =
            |template: &Option<String>| template.as_ref().map(|it| values.fill(it)).transpose();
        let path = |template| -> Result<_> { Ok(text(template)?.map(|path| cwd.join(path))) };
        let folder = path(&templates.record)?.unwrap_or(values.fill("{out}")?.into());
        let metrics = folder.join(METRICS);
        let files = Files {
            folder: Some(folder),
            log: path(&templates.log)?,
            // A pattern's braces are its own.
            options: LogOptions {
                metric: text(&templates.metric)?,
                pattern: templates.pattern.clone(),
            },
            gradients: path(&templates.gradients)?,
            trace: path(&templates.trace)?,
        };
        let named = [&files.log, &files.gradients, &files.trace].into_iter().flatten();
        let existing = named.chain([&metrics]).filter_map(|it| Some((it.clone(), modified(it)?)));
        let existing = existing.collect();
        Ok(Self { files, metrics, existing })
    }

    /// `output` holds what the command printed.
    pub(super) fn import(mut self, output: &Path) -> Result<Imported> {
        let mut existing = self.existing.iter();
        if let Some((stale, _)) = existing.find(|(path, then)| modified(path) == Some(*then)) {
            return Err(Error::Trainer(format!(
                "the command left {} as it was; have it write under {{out}}",
                stale.display()
            )));
        }
        let only_prints = self.files.log.is_none() && !self.metrics.exists();
        if only_prints {
            self.files.log = Some(output.to_owned());
        }
        self.files.import().map_err(|error| {
            Error::Trainer(if only_prints {
                format!(
                    "the command wrote no metrics.jsonl in {{out}}, and its trainer names no \
                     `log`; nor does its output serve: {error}"
                )
            } else {
                format!("{error}\nthe command's output is in {}", output.display())
            })
        })
    }
}
