//! A checkpoint to resume from: whole weights and moments, which fit any layout.

use std::path::{Path, PathBuf};

use parity_nn::Failure;
use parity_schema::FORMAT;
use parity_spec::{TensorSet, read_text};
use serde::{Deserialize, Serialize};

/// The file of each part of the state, and the part in words.
pub(crate) const PARTS: [(&str, &str); 3] = [
    ("model.safetensors", "weight"),
    ("exp_avg.safetensors", "first moment"),
    ("exp_avg_sq.safetensors", "second moment"),
];
const HEADER: &str = "state.json";

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    step: usize,
}

pub(crate) fn folder(job_folder: &Path) -> PathBuf {
    job_folder.join("resume")
}

/// Marks the parts in `folder` as whole.
pub(crate) fn seal(folder: &Path, step: usize) -> Result<(), Failure> {
    let path = folder.join(HEADER);
    let header = serde_json::json!(Header { format: FORMAT, step });
    std::fs::write(&path, format!("{header}\n"))
        .map_err(|error| Failure(format!("cannot write {}: {error}", path.display())))
}

pub(crate) fn open(folder: &Path, step: usize) -> Result<Vec<TensorSet>, Failure> {
    let path = folder.join(HEADER);
    let refuse = |problem: String| Failure(format!("{}: {problem}", path.display()));
    let header: Header =
        serde_json::from_str(&read_text(&path, 1 << 20)?).map_err(|it| refuse(it.to_string()))?;
    if header.format > FORMAT {
        return Err(refuse(parity_schema::StoredError::Newer(header.format).to_string()));
    }
    if header.step != step {
        return Err(refuse(format!("it was saved after step {}, not {step}", header.step)));
    }
    PARTS.iter().map(|(file, _)| Ok(TensorSet::open(&[folder.join(file)])?)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_of_format_1_opens_whole() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/format-1/resume");
        let parts = open(&folder, 1).unwrap();
        for part in &parts {
            let norm = part.read("model.norm.weight").unwrap().values;
            assert!(norm.len() == 8 && norm.iter().all(|value| *value != 0.0));
        }
        assert_eq!(parts.len(), 3);
    }

    #[test]
    fn a_newer_format_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(HEADER), r#"{"format": 99, "step": 1}"#).unwrap();
        assert!(open(folder.path(), 1).unwrap_err().0.contains("upgrade parity"));
    }
}
