//! What a folder holds, in an order that does not depend on the file system.

use std::path::{Path, PathBuf};

/// Empty for a file, and for a folder that is missing or cannot be read.
pub(crate) fn sorted_entries(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
