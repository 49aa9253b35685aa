//! A whole [`ArmRecord`] on disk.
//!
//! The files that any trainer may write keep their places, and `parity-record.json` holds the
//! rest. No number is stored twice, so what is read back is what the files say, also after an edit.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::arm::Declared;
use crate::collective::Trace;
use crate::record::{ArmRecord, Audit, Curve, Digests, Observed, Probe, Record, Resolution};
use crate::words::counted;
use crate::writer::{RecordWriter, unwritten};
use crate::{FORMAT, StoredError, float, gradient_norms, stored};

/// A line for each step, with its loss and gradient norm.
pub const METRICS: &str = "metrics.jsonl";
/// The record's [`Digests`].
pub const DIGESTS: &str = "digests.json";
/// Its [`ReplicaMismatch`](crate::record::ReplicaMismatch)es, if copies were watched.
pub const REPLICAS: &str = "replicas.json";
/// What a trainer says of its own run, as an [`ObservedRun`](crate::judged::ObservedRun).
pub const OBSERVED: &str = "observed.json";
/// Its [`Recording`](crate::recording::Recording), if the Python package made it.
pub const RECORDING: &str = "recording.json";
/// A line for each step, with its [`gradient_norms`].
pub const GRADIENT_NORMS: &str = "gradient_norms.jsonl";
/// The folder of the weights that steps ended with.
pub const UPDATED: &str = "updated";
/// The folder of its samples of activations.
pub const SAMPLES: &str = "samples";
/// Its [`Details`].
pub const DETAILS: &str = "parity-record.json";
/// The record folder of its repeat.
pub const REPEAT: &str = "repeat";
/// All of those that are files.
pub const FILES: &[&str] =
    &[DETAILS, METRICS, DIGESTS, REPLICAS, OBSERVED, RECORDING, GRADIENT_NORMS];

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct MetricsLine {
    pub(crate) step: i64,
    #[serde(with = "float")]
    pub(crate) loss: f64,
    #[serde(with = "float")]
    pub(crate) grad_norm: Option<f64>,
}

/// The curve that [`write()`] stored, to the bit. `None` if `text` is not in that form.
pub fn parse_metrics(text: &str) -> Option<Curve> {
    let mut curve = Curve::default();
    for line in text.lines() {
        let MetricsLine { step, loss, grad_norm } = serde_json::from_str(line).ok()?;
        curve.steps.push(step);
        curve.loss.push(loss);
        curve.grad_norm.push(grad_norm);
    }
    if curve.grad_norm.iter().all(Option::is_none) {
        curve.grad_norm.clear();
    }
    let is_rising = curve.steps.is_sorted_by(|earlier, later| earlier < later);
    (is_rising && !curve.steps.is_empty()).then_some(curve)
}

/// What a probe keeps tensors of. Each kind has a folder of `step-N.safetensors` files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TensorKind {
    /// Before clipping.
    Gradients,
    /// What the step started from.
    Weights,
    /// The router's scores and choices.
    Routing,
}

impl TensorKind {
    /// Every kind.
    pub const ALL: &[Self] = &[Self::Gradients, Self::Weights, Self::Routing];

    /// Its folder in a record folder.
    pub fn folder(self) -> &'static str {
        match self {
            Self::Gradients => "grads",
            Self::Weights => "weights",
            Self::Routing => "routing",
        }
    }

    /// A probe's files of this kind.
    pub fn files(self, probe: &Probe) -> &[PathBuf] {
        match self {
            Self::Gradients => &probe.gradients,
            Self::Weights => &probe.weights,
            Self::Routing => &probe.routing,
        }
    }

    /// The same, to change.
    pub fn files_mut(self, probe: &mut Probe) -> &mut Vec<PathBuf> {
        match self {
            Self::Gradients => &mut probe.gradients,
            Self::Weights => &mut probe.weights,
            Self::Routing => &mut probe.routing,
        }
    }
}

/// `parity-record.json`. Values go by step, so that none moves if lines leave the metrics.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Details {
    format: u32,
    /// Names the run as it was stored. A stored pair knows its arms by it.
    pub id: String,
    /// What the folder's other files held then, in words.
    contents: BTreeSet<String>,
    /// How many values its file of gradient norms held.
    #[serde(default)]
    norm_count: usize,
    declared: Option<Declared>,
    observed: Observed,
    loss_resolution: BTreeMap<i64, f64>,
    grad_norm_resolution: BTreeMap<i64, f64>,
    #[serde(with = "float")]
    token_means: BTreeMap<i64, f64>,
    audits: BTreeMap<i64, Audit>,
    traces: Vec<Trace>,
    lost_in_resume: Option<Vec<String>>,
    #[serde(with = "float")]
    median_step_seconds: Option<f64>,
}

impl Details {
    /// Refuses a newer format.
    pub fn from_json(text: &str) -> Result<Self, StoredError> {
        stored::from_json(text)
    }

    /// What was stored in the folder's other files, and is not in what they give now.
    pub fn lost_from(&self, measured: &Record) -> Vec<String> {
        self.contents.difference(&contents(measured)).cloned().collect()
    }

    /// As [`Self::lost_from`], for its gradients' norms too.
    pub fn lost_from_arm(&self, arm: &ArmRecord) -> Vec<String> {
        let mut lost = self.lost_from(&arm.measured);
        if norm_count(arm) < self.norm_count {
            lost.push(format!("{GRADIENT_NORMS} with {}", counted(self.norm_count, "norm")));
        }
        lost
    }

    /// Makes a whole record of what the folder's other files gave.
    pub fn complete(self, mut measured: Record) -> ArmRecord {
        let in_order = |values: &BTreeMap<i64, f64>| -> Vec<f64> {
            measured.curve.steps.iter().map_while(|step| values.get(step).copied()).collect()
        };
        measured.resolution = Resolution {
            loss: in_order(&self.loss_resolution),
            grad_norm: in_order(&self.grad_norm_resolution),
        };
        measured.token_means = in_order(&self.token_means);
        for (step, audit) in self.audits {
            measured.probes.entry(step).or_default().audit = Some(audit);
        }
        measured.traces = self.traces;
        measured.lost_in_resume = self.lost_in_resume;
        measured.median_step_seconds = self.median_step_seconds;
        ArmRecord { observed: self.observed, declared: self.declared, ..ArmRecord::new(measured) }
    }
}

fn norm_count(arm: &ArmRecord) -> usize {
    arm.gradient_norms.values().map(BTreeMap::len).sum()
}

/// The parts of a record whose loss would make a check see less, and say nothing.
fn contents(record: &Record) -> BTreeSet<String> {
    let mut parts = BTreeSet::new();
    parts.insert(format!("{METRICS} with {}", counted(record.curve.steps.len(), "step")));
    if record.digests != Digests::default() {
        parts.insert(DIGESTS.to_owned());
    }
    if record.replicas.is_some() {
        parts.insert(REPLICAS.to_owned());
    }
    for (step, probe) in &record.probes {
        for kind in TensorKind::ALL.iter().filter(|kind| !kind.files(probe).is_empty()) {
            parts.insert(format!("{}/step-{step}.safetensors", kind.folder()));
        }
    }
    parts
}

/// Stores `arm` in `folder`, in place of any record that is there. Its tensors are copied.
pub fn write(arm: &ArmRecord, id: &str, folder: &Path) -> io::Result<()> {
    // With every field named, a new one cannot be left out unnoticed.
    let ArmRecord { measured, observed, declared, repeat, updated, samples, gradient_norms } = arm;
    let Record {
        curve,
        resolution,
        digests,
        probes,
        replicas,
        traces,
        token_means,
        lost_in_resume,
        median_step_seconds,
    } = measured;
    clear(folder)?;

    let mut metrics = RecordWriter::create(folder)?;
    for (index, (&step, &loss)) in curve.steps.iter().zip(&curve.loss).enumerate() {
        metrics.step(step, loss, curve.grad_norm.get(index).copied().flatten())?;
    }
    write_json(&folder.join(DIGESTS), digests)?;
    if let Some(replicas) = replicas {
        write_json(&folder.join(REPLICAS), replicas)?;
    }
    if !gradient_norms.is_empty() {
        let path = folder.join(GRADIENT_NORMS);
        let text = gradient_norms::to_text(gradient_norms)?;
        std::fs::write(&path, text).map_err(unwritten(&path))?;
    }
    let mut audits = BTreeMap::new();
    for (&step, probe) in probes {
        copy_probe(probe, step, folder)?;
        if let Some(audit) = &probe.audit {
            audits.insert(step, audit.clone());
        }
    }
    for (kind, by_step) in [(UPDATED, updated), (SAMPLES, samples)] {
        for (&step, files) in by_step {
            copy_tensors(files, kind, step, folder)?;
        }
    }
    if let Some(repeat) = repeat {
        write(&ArmRecord::new(repeat.clone()), id, &folder.join(REPEAT))?;
    }

    let by_step = |values: &[f64]| curve.steps.iter().copied().zip(values.to_vec()).collect();
    let details = Details {
        format: FORMAT,
        id: id.to_owned(),
        contents: contents(measured),
        norm_count: norm_count(arm),
        declared: *declared,
        observed: observed.clone(),
        loss_resolution: by_step(&resolution.loss),
        grad_norm_resolution: by_step(&resolution.grad_norm),
        token_means: by_step(token_means),
        audits,
        traces: traces.clone(),
        lost_in_resume: lost_in_resume.clone(),
        median_step_seconds: *median_step_seconds,
    };
    // Last, so that a folder whose writing was cut off is never taken for a whole record.
    write_json(&folder.join(DETAILS), &details)
}

/// Copies a probe's tensors into `folder`. Returns the probe with the copies' paths from there.
pub fn copy_probe(probe: &Probe, step: i64, folder: &Path) -> io::Result<Probe> {
    let mut copied = probe.clone();
    for kind in TensorKind::ALL {
        *kind.files_mut(&mut copied) =
            copy_tensors(kind.files(probe), kind.folder(), step, folder)?;
    }
    Ok(copied)
}

/// Copies one step's files into `folder`'s own folder for their `kind`. Returns the copies' paths
/// from `folder`.
pub fn copy_tensors(
    files: &[PathBuf],
    kind: &str,
    step: i64,
    folder: &Path,
) -> io::Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for (index, file) in files.iter().enumerate() {
        let part = if files.len() > 1 { format!(".part{index:05}") } else { String::new() };
        let name = Path::new(kind).join(format!("step-{step}{part}.safetensors"));
        let copy = folder.join(&name);
        std::fs::create_dir_all(folder.join(kind)).map_err(unwritten(&copy))?;
        std::fs::copy(file, &copy).map_err(unwritten(&copy))?;
        names.push(name);
    }
    Ok(names)
}

/// The names of all the folders of tensors in a record folder.
pub fn tensor_folders() -> impl Iterator<Item = &'static str> {
    TensorKind::ALL.iter().map(|kind| kind.folder()).chain([UPDATED, SAMPLES])
}

/// Removes an earlier record, whose probes may be at other steps. Other files stay.
fn clear(folder: &Path) -> io::Result<()> {
    let mut stale: Vec<PathBuf> = FILES.iter().map(|name| folder.join(name)).collect();
    for kind in tensor_folders() {
        for entry in folder.join(kind).read_dir().into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with("step-") {
                stale.push(entry.path());
            }
        }
    }
    for path in stale.iter().filter(|path| path.exists()) {
        std::fs::remove_file(path).map_err(unwritten(path))?;
    }
    let repeat = folder.join(REPEAT);
    if repeat.is_dir() { clear(&repeat) } else { Ok(()) }
}

fn write_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let text = serde_json::to_string_pretty(value)?;
    std::fs::write(path, text + "\n").map_err(unwritten(path))
}
