//! The files that a command is to write, from before it runs until they are a record.
//!
//! A file outside the command's own folder may be an earlier run's, and a later command may write
//! over it. So what this command wrote there is copied as soon as it ends, and nothing else is
//! read.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use parity_import::logs::{LogOptions, logs_in};
use parity_import::recorded::{Files, Imported, RecordError, files_in};
use parity_schema::record_folder::METRICS;
use parity_schema::words::listed;

use super::placeholders::Placeholders;
use super::written::{Before, Share, copy_from, is_linked};
use crate::listing::Stamp;
use crate::scenario::Trainer;
use crate::{Error, Result};

/// In a command's folder, this receives the copies.
const COPIES: &str = "written";

/// Where a trainer says that its files will be. Its paths start from `cwd`.
pub(super) fn named(trainer: &Trainer, values: &Placeholders, cwd: &Path) -> Result<Files> {
    let templates = &trainer.outputs;
    let text = |template: &Option<String>| template.as_ref().map(|it| values.fill(it)).transpose();
    let path = |template| -> Result<_> { Ok(text(template)?.map(|path| cwd.join(path))) };
    Ok(Files {
        folder: Some(path(&templates.record)?.unwrap_or(values.fill("{out}")?.into())),
        log: path(&templates.log)?,
        // A pattern's braces are its own.
        options: LogOptions {
            metric: text(&templates.metric)?,
            pattern: templates.pattern.clone(),
        },
        gradients: path(&templates.gradients)?,
        trace: path(&templates.trace)?,
    })
}

/// One of the places that a trainer names.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Record,
    Log,
    Gradients,
    Trace,
}

impl Place {
    const ALL: [Self; 4] = [Self::Record, Self::Log, Self::Gradients, Self::Trace];

    /// Its key in a `[trainer]`.
    fn key(self) -> &'static str {
        match self {
            Self::Record => "record",
            Self::Log => "log",
            Self::Gradients => "gradients",
            Self::Trace => "trace",
        }
    }

    fn path(self, files: &mut Files) -> &mut Option<PathBuf> {
        match self {
            Self::Record => &mut files.folder,
            Self::Log => &mut files.log,
            Self::Gradients => &mut files.gradients,
            Self::Trace => &mut files.trace,
        }
    }

    /// All that could be read there.
    fn files(self, path: &Path) -> Result<Vec<PathBuf>> {
        Ok(match self {
            Self::Record => files_in(path),
            Self::Log if path.is_dir() => logs_in(path).map_err(RecordError::from)?,
            _ => Vec::from_iter(path.exists().then(|| path.to_owned())),
        })
    }
}

pub(super) struct Outputs {
    files: Files,
    /// The command's own, with no link in its path.
    folder: PathBuf,
    before: Before,
    /// When the whole run began, as the file system counts time.
    run_started: (i64, i64),
    /// The log that the command added to, if it did.
    appended: Option<PathBuf>,
    warnings: Vec<String>,
}

impl Outputs {
    /// Call this just before the command runs.
    pub(super) fn watch(mut files: Files, folder: &Path, run_started: (i64, i64)) -> Result<Self> {
        let mut logs = Vec::new();
        let mut others = Vec::new();
        for place in Place::ALL {
            let Some(path) = place.path(&mut files) else { continue };
            for file in place.files(path)? {
                let is_log = place == Place::Log || file.ends_with(METRICS);
                if is_log { logs.push(file) } else { others.push(file) }
            }
        }
        let before = Before::new(&logs, &others, folder);
        let folder = folder.canonicalize().map_err(Error::writing(folder))?;
        Ok(Self { files, folder, before, run_started, appended: None, warnings: Vec::new() })
    }

    /// Call this as soon as it has ended. `output` holds what it printed.
    pub(super) fn import(mut self, output: &Path, resumes: bool) -> Result<Imported> {
        self.before.stop_watching();
        for place in Place::ALL {
            if let Some(path) = place.path(&mut self.files).clone() {
                *place.path(&mut self.files) = Some(self.make_private(place, path)?);
            }
        }
        let has_metrics = self.files.folder.as_ref().is_some_and(|it| it.join(METRICS).exists());
        let only_prints = self.files.log.is_none() && !has_metrics;
        if only_prints {
            self.files.log = Some(output.to_owned());
        }
        let imported = self.files.check_can_be_read_again().and_then(|()| self.files.import());
        let mut imported = imported.map_err(|error| {
            let warnings: String = self.warnings.iter().map(|it| format!("{it}\n")).collect();
            Error::Trainer(if only_prints {
                format!(
                    "{warnings}the command wrote no metrics.jsonl in {{out}}, and its trainer \
                     names no `log`; nor does its output serve: {error}"
                )
            } else {
                format!("{warnings}{error}\nthe command's output is in {}", output.display())
            })
        })?;
        if let Some(log) = self.appended.filter(|_| !resumes && starts_late(&imported)) {
            return Err(Error::Trainer(format!(
                "{} starts with the lines that it had before, and what is new starts at step {}, \
                 so its first steps may be an earlier run's; have the command write under {{out}}",
                log.display(),
                imported.arm.measured.curve.steps[0]
            )));
        }
        imported.warnings.extend(self.warnings);
        Ok(imported)
    }

    /// Whether no other command can have written this file, or can write it later.
    fn is_private(&self, file: &Path) -> bool {
        let has_one_name = file.metadata().is_ok_and(|metadata| metadata.nlink() == 1);
        has_one_name && file.canonicalize().is_ok_and(|file| file.starts_with(&self.folder))
    }

    /// `cp -p` and `mv` keep a file's time, and so show that the command did not write it.
    fn check_is_no_copy(&mut self, file: &Path) -> Result<()> {
        let stamp = Stamp::of(file).filter(|&it| self.is_private(file) && self.before.is_older(it));
        let Some(stamp) = stamp else { return Ok(()) };
        if stamp.modified <= self.run_started {
            // A command may hand in a record that was made beforehand.
            let warning =
                "some of its files were written before this run, and only copied in".to_owned();
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
            return Ok(());
        }
        Err(Error::Trainer(format!(
            "{} was written by an earlier command of this run, and only copied here; have each \
             command write under {{out}}",
            file.display()
        )))
    }

    /// Returns where to read this place from.
    fn make_private(&mut self, place: Place, path: PathBuf) -> Result<PathBuf> {
        let files = place.files(&path)?;
        if let Some(pipe) = files.iter().find(|file| !file.is_file()) {
            let pipe = pipe.display();
            return Err(Error::Trainer(format!("{pipe} is not a regular file; write one there")));
        }
        files.iter().try_for_each(|file| self.check_is_no_copy(file))?;
        if files.iter().all(|file| self.is_private(file)) {
            return Ok(path);
        }

        let copies = self.folder.join(COPIES).join(place.key());
        let base = if path.is_dir() { &path } else { path.parent().unwrap_or(&path) };
        let mut stale = Vec::new();
        for file in &files {
            let copy = copies.join(file.strip_prefix(base).unwrap_or(file));
            let share = self.before.share(file, is_linked(file, base) || path.is_symlink());
            let share =
                share.map_err(|error| Error::Trainer(format!("{}: {error}", file.display())))?;
            match share {
                Share::Nothing => stale.push(file.display().to_string()),
                Share::All => copy_from(file, 0, &copy).map_err(Error::writing(&copy))?,
                Share::Appended(start) => {
                    copy_from(file, start, &copy).map_err(Error::writing(&copy))?;
                    self.appended = Some(file.clone());
                    self.warnings
                        .push(format!("took only what the command added to {}", file.display()));
                }
            }
        }
        if !stale.is_empty() {
            let left = format!("the command left {} as it was", listed(&stale));
            let lacks_curve = self.files.log.is_none() && !copies.join(METRICS).exists();
            let is_needed = match place {
                Place::Record => lacks_curve && path.join(METRICS).exists(),
                Place::Log | Place::Gradients | Place::Trace => stale.len() == files.len(),
            };
            if is_needed {
                return Err(Error::Trainer(format!("{left}; have it write under {{out}}")));
            }
            self.warnings.push(format!("{left}, so that was not read"));
        }
        Ok(copies.join(path.strip_prefix(base).unwrap_or(&path)))
    }
}

/// Whether a log's first step is later than its interval calls for.
fn starts_late(imported: &Imported) -> bool {
    match imported.arm.measured.curve.steps[..] {
        [first, second, ..] => first > second - first,
        [only] => only > 1,
        [] => false,
    }
}
