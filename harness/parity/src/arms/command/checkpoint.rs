//! The seed checkpoint as one command sees it.

use std::io;
use std::path::Path;

use parity_judge::Perturbation;
use tempfile::TempDir;

use crate::plan::Seed;
use crate::{Error, Result};

/// Configs and tokenizers are smaller. What is larger is weights in some other format.
const MAX_COPIED_BYTES: u64 = 64 << 20;

/// A copy of the seed's folder with no safetensors file but its own. The weights are links, unless
/// they are perturbed.
pub(super) fn view(
    seed: &Seed,
    perturbation: Option<Perturbation>,
    scratch: &Path,
) -> Result<TempDir> {
    let failed = |error| Error::Machine(format!("cannot copy the seed checkpoint: {error}"));
    let view = tempfile::tempdir_in(scratch).map_err(failed)?;
    // Perturbed weights are one file, which an index of the seed's shards would hide.
    copy_small_files(&seed.folder, view.path(), perturbation.is_none()).map_err(failed)?;
    match perturbation {
        Some(by) => {
            let weights = view.path().join("model.safetensors");
            parity_spec::write_perturbed(&seed.files, &weights, by.seed, by.relative)?;
        }
        None => link_weights(seed, view.path()).map_err(failed)?,
    }
    Ok(view)
}

fn copy_small_files(from: &Path, to: &Path, with_index: bool) -> io::Result<()> {
    for entry in from.read_dir()?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_left_out =
            name.ends_with(".safetensors") || !with_index && name.ends_with(".index.json");
        let metadata = entry.path().metadata();
        let is_small = metadata.is_ok_and(|file| file.is_file() && file.len() <= MAX_COPIED_BYTES);
        if is_small && !is_left_out {
            std::fs::copy(entry.path(), to.join(name))?;
        }
    }
    Ok(())
}

fn link_weights(seed: &Seed, view: &Path) -> io::Result<()> {
    for file in &seed.files {
        let link = view.join(file.strip_prefix(&seed.folder).unwrap_or(file));
        std::fs::create_dir_all(link.parent().unwrap_or(view))?;
        std::os::unix::fs::symlink(file, link)?;
    }
    Ok(())
}
