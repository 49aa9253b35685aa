//! A checkpoint to resume from: whole weights and moments, which fit any layout.

use std::path::{Path, PathBuf};

use parity_nn::Failure;
use parity_schema::FORMAT;
use parity_schema::optimizer::{AdamWState, StateSlot};
use parity_spec::{TensorSet, read_text};
use serde::{Deserialize, Serialize};

use crate::scaler::Scaler;

const HEADER: &str = "state.json";

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    step: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    scaler: Option<Scaler>,
}

#[derive(Debug)]
pub(crate) struct Saved {
    pub(crate) tensors: AdamWState<TensorSet>,
    /// Present in fp16.
    pub(crate) scaler: Option<Scaler>,
}

pub(crate) fn folder(job_folder: &Path) -> PathBuf {
    job_folder.join("resume")
}

pub(crate) fn file_name(slot: StateSlot) -> &'static str {
    match slot {
        StateSlot::Weight => "model.safetensors",
        StateSlot::ExpAvg => "exp_avg.safetensors",
        StateSlot::ExpAvgSq => "exp_avg_sq.safetensors",
    }
}

/// What a finding calls the slot.
pub(crate) fn words(slot: StateSlot) -> &'static str {
    match slot {
        StateSlot::Weight => "weight",
        StateSlot::ExpAvg => "first moment",
        StateSlot::ExpAvgSq => "second moment",
    }
}

/// Marks the files in `folder` as whole.
pub(crate) fn seal(folder: &Path, step: usize, scaler: Option<Scaler>) -> Result<(), Failure> {
    let path = folder.join(HEADER);
    let header = serde_json::json!(Header { format: FORMAT, step, scaler });
    std::fs::write(&path, format!("{header}\n"))
        .map_err(|error| Failure(format!("cannot write {}: {error}", path.display())))
}

pub(crate) fn open(folder: &Path, step: usize) -> Result<Saved, Failure> {
    let path = folder.join(HEADER);
    let refuse = |problem: String| Failure(format!("{}: {problem}", path.display()));
    let text = read_text(&path, 1 << 20)?;
    let header: Header = serde_json::from_str(&text).map_err(|error| refuse(error.to_string()))?;
    if header.format > FORMAT {
        return Err(refuse(parity_schema::StoredError::Newer(header.format).to_string()));
    }
    if header.step != step {
        return Err(refuse(format!("it was saved after step {}, not {step}", header.step)));
    }
    let open_slot = |slot: StateSlot| TensorSet::open(&[folder.join(file_name(slot))]);
    let tensors = AdamWState {
        weight: open_slot(StateSlot::Weight)?,
        exp_avg: open_slot(StateSlot::ExpAvg)?,
        exp_avg_sq: open_slot(StateSlot::ExpAvgSq)?,
    };
    Ok(Saved { tensors, scaler: header.scaler })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_of_format_1_opens_whole() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/format-1/resume");
        let state = open(&folder, 1).unwrap().tensors;
        for &slot in StateSlot::ALL {
            let norm = state.slot(slot).read("model.norm.weight").unwrap().values;
            assert!(norm.len() == 8 && norm.iter().all(|value| *value != 0.0));
        }
    }

    #[test]
    fn a_newer_format_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(HEADER), r#"{"format": 99, "step": 1}"#).unwrap();
        assert!(open(folder.path(), 1).unwrap_err().0.contains("upgrade parity"));
    }
}
