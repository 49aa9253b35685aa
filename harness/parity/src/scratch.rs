//! A folder for one run's tensors, which goes when it is dropped.

use std::path::Path;
use std::sync::Arc;

use parity_spec::HeldFile;
use rayon::prelude::*;
use tempfile::TempDir;

use crate::listing::sorted_entries;
use crate::{Error, Result};

pub(crate) struct Scratch {
    folder: TempDir,
    /// Those of its files that are in memory.
    held: Vec<Arc<HeldFile>>,
}

impl Scratch {
    pub(crate) fn new_in(parent: &Path) -> Result<Self> {
        let folder = tempfile::tempdir_in(parent).map_err(Error::writing(parent))?;
        Ok(Self { folder, held: Vec::new() })
    }

    pub(crate) fn holding(mut self, files: Vec<Arc<HeldFile>>) -> Self {
        self.held.extend(files);
        self
    }

    pub(crate) fn path(&self) -> &Path {
        self.folder.path()
    }
}

impl Drop for Scratch {
    /// One core takes seconds to free the pages of gigabytes.
    fn drop(&mut self) {
        remove_files(self.path());
    }
}

/// It follows no link. What it cannot remove is left for the [`TempDir`].
fn remove_files(path: &Path) {
    if path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
        sorted_entries(path).par_iter().for_each(|entry| remove_files(entry));
    } else {
        let _ = std::fs::remove_file(path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_goes_whole_and_takes_nothing_that_it_only_links_to() {
        let parent = tempfile::tempdir().unwrap();
        let kept = parent.path().join("kept");
        std::fs::create_dir(&kept).unwrap();
        std::fs::write(kept.join("file"), "text").unwrap();

        let scratch = Scratch::new_in(parent.path()).unwrap();
        std::fs::create_dir(scratch.path().join("grads")).unwrap();
        std::fs::write(scratch.path().join("grads/step-1"), "text").unwrap();
        std::os::unix::fs::symlink(&kept, scratch.path().join("link")).unwrap();
        drop(scratch);

        assert!(kept.join("file").exists());
        assert_eq!(sorted_entries(parent.path()), [kept]);
    }
}
