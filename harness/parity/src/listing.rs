//! What a folder holds, in an order that does not depend on the file system.

use std::collections::BTreeSet;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Serialize;

/// A walk ends here, well past any source tree, so that a link to a data set cannot hold a run up.
const MOST_ENTRIES: usize = 200_000;
/// The same, for a slow network file system.
const MOST_TIME: Duration = Duration::from_secs(5);

/// Empty for a file, and for a folder that is missing or cannot be read.
pub(crate) fn sorted_entries(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Changes whenever a file's contents do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Stamp {
    pub(crate) file: FileId,
    pub(crate) bytes: u64,
    /// In seconds and nanoseconds.
    pub(crate) modified: (i64, i64),
    /// The same for its inode, which no program can set back.
    changed: (i64, i64),
}

/// The same for all of a file's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct FileId {
    /// Left out of what is stored: a network file system has another on each machine.
    #[serde(skip)]
    device: u64,
    inode: u64,
}

impl Stamp {
    pub(crate) fn new(metadata: &Metadata) -> Self {
        Self {
            file: FileId { device: metadata.dev(), inode: metadata.ino() },
            bytes: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    /// Of what the path leads to. `None` if that is nothing.
    pub(crate) fn of(path: &Path) -> Option<Self> {
        path.metadata().ok().map(|metadata| Self::new(&metadata))
    }
}

/// The regular files under a folder.
pub(crate) struct Walk {
    pub(crate) files: Vec<(PathBuf, Stamp)>,
    /// False if there were too many to look at.
    pub(crate) is_whole: bool,
}

/// Follows links. It leaves out Python's bytecode, git's own files and whatever `is_left_out`.
/// A `root` that is a file gives itself.
pub(crate) fn files_under(root: &Path, is_left_out: &dyn Fn(&Path) -> bool) -> Walk {
    let started = Instant::now();
    let mut files = Vec::new();
    let mut visited = BTreeSet::new();
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        if files.len() + visited.len() + pending.len() > MOST_ENTRIES
            || started.elapsed() > MOST_TIME
        {
            return Walk { files, is_whole: false };
        }
        let Ok(metadata) = path.metadata() else { continue };
        let stamp = Stamp::new(&metadata);
        if metadata.is_file() {
            files.push((path, stamp));
        } else if metadata.is_dir() && !is_generated(&path) && visited.insert(stamp.file) {
            pending.extend(sorted_entries(&path).into_iter().filter(|entry| !is_left_out(entry)));
        }
    }
    Walk { files, is_whole: true }
}

fn is_generated(folder: &Path) -> bool {
    [".git", "__pycache__"].iter().any(|name| folder.ends_with(name))
}
