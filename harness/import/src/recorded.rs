//! Makes a record of the files that another trainer wrote.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use parity_schema::record::{Probe, Record};
use parity_spec::{SpecError, TensorSet, digest, read_text};
use serde::de::DeserializeOwned;

use crate::logs::{LogError, LogOptions, read_log};
use crate::profile::{ProfileError, read_profile};
use parity_schema::words::counted;

const MAX_JSON_BYTES: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error(transparent)]
    Log(#[from] LogError),
    #[error(transparent)]
    Trace(#[from] ProfileError),
    #[error(transparent)]
    Tensors(#[from] SpecError),
    #[error("{}: {problem}", path.display())]
    Folder { path: PathBuf, problem: String },
}

/// Where an arm's files are. Those that are named take the place of the folder's.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Files {
    pub folder: Option<PathBuf>,
    pub log: Option<PathBuf>,
    pub options: LogOptions,
    /// Of step 1, before clipping.
    pub gradients: Option<PathBuf>,
    pub trace: Option<PathBuf>,
}

pub struct Recorded {
    pub record: Record,
    /// The format, metric and steps that were read, in words.
    pub source: String,
    pub warnings: Vec<String>,
}

impl Files {
    /// A record folder, or else a log.
    pub fn at(path: &Path, options: LogOptions) -> Self {
        match path.join("metrics.jsonl").exists() {
            true => Self { folder: Some(path.into()), options, ..Self::default() },
            false => Self { log: Some(path.into()), options, ..Self::default() },
        }
    }

    pub fn read(&self) -> Result<Recorded, RecordError> {
        let metrics = || self.folder.clone().unwrap_or_default().join("metrics.jsonl");
        let log = read_log(&self.log.clone().unwrap_or_else(metrics), &self.options)?;
        let steps = &log.curve.steps;
        let source = format!(
            "{}, `{}`, {} from {} to {}",
            log.format,
            log.metric,
            counted(steps.len(), "step"),
            steps[0],
            steps[steps.len() - 1]
        );
        let record = Record { curve: log.curve, resolution: log.resolution, ..Record::default() };
        let mut recorded = Recorded { record, source, warnings: log.warnings };
        if let Some(folder) = &self.folder {
            recorded.add_folder(folder)?;
        }
        if let Some(path) = &self.gradients {
            recorded.record.probes.entry(1).or_default().gradients = vec![path.clone()];
        }
        if let Some(path) = &self.trace {
            recorded.record.traces.clear();
            recorded.add_trace(path, None)?;
        }
        for Probe { gradients, weights, .. } in recorded.record.probes.values() {
            TensorSet::open(gradients).and(TensorSet::open(weights))?;
        }
        Ok(recorded)
    }
}

impl Recorded {
    fn add_folder(&mut self, folder: &Path) -> Result<(), RecordError> {
        let record = &mut self.record;
        for (step, files) in numbered(&folder.join("grads"), "step-", &[".safetensors"])? {
            record.probes.entry(step).or_default().gradients = files;
        }
        for (step, files) in numbered(&folder.join("weights"), "step-", &[".safetensors"])? {
            record.probes.entry(step).or_default().weights = files;
        }
        record.digests = read_json(&folder.join("digests.json"))?.unwrap_or_default();
        record.replicas = read_json(&folder.join("replicas.json"))?;
        if let Some(first) = record.probes.get(&1) {
            let weights = TensorSet::open(&first.weights)?;
            for name in weights.names() {
                let digest = digest::of_floats(0, &weights.read(name)?.values);
                record.digests.weights.insert(name.to_owned(), digest::hex(digest));
            }
        }
        for (rank, files) in numbered(&folder.join("trace"), "rank-", &[".json", ".json.gz"])? {
            files.iter().try_for_each(|path| self.add_trace(path, Some(rank as usize)))?;
        }
        Ok(())
    }

    fn add_trace(&mut self, path: &Path, rank: Option<usize>) -> Result<(), RecordError> {
        let mut trace = read_profile(path)?.trace;
        trace.rank = rank.unwrap_or(trace.rank);
        if self.record.traces.is_empty() {
            self.warnings.extend(crate::profile::unchecked(&trace));
        }
        self.record.traces.push(trace);
        Ok(())
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, RecordError> {
    if !path.exists() {
        return Ok(None);
    }
    serde_json::from_str(&read_text(path, MAX_JSON_BYTES)?).map_err(|error| RecordError::Folder {
        path: path.into(),
        problem: format!("{error}; docs/your-trainer.md gives the format"),
    })
}

/// The files named `PREFIX` `N` `[.PART]` `SUFFIX`, by their number. The folder may be absent.
fn numbered(
    folder: &Path,
    prefix: &str,
    suffixes: &[&str],
) -> Result<BTreeMap<i64, Vec<PathBuf>>, RecordError> {
    let mut files: BTreeMap<i64, Vec<PathBuf>> = BTreeMap::new();
    if !folder.exists() {
        return Ok(files);
    }
    let refuse = |path: &Path, problem: String| RecordError::Folder { path: path.into(), problem };
    let entries = folder.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>);
    for entry in entries.map_err(|error| refuse(folder, format!("cannot read it: {error}")))? {
        let name = entry.file_name().to_string_lossy().into_owned();
        let stem = suffixes.iter().find_map(|suffix| name.strip_suffix(suffix));
        let Some(stem) = stem.filter(|_| !name.starts_with('.')) else { continue };
        let number =
            stem.strip_prefix(prefix).and_then(|rest| rest.split('.').next()?.parse::<u32>().ok());
        let misnamed =
            || refuse(&entry.path(), format!("name it {prefix}N{}, or move it", suffixes[0]));
        files.entry(number.ok_or_else(misnamed)?.into()).or_default().push(entry.path());
    }
    files.values_mut().for_each(|parts| parts.sort());
    Ok(files)
}
