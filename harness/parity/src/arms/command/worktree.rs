//! The source that a trainer runs from: the user's checkout, or a temporary worktree of a commit.

use std::path::{Path, PathBuf};

use crate::git::git;
use crate::{Error, Result};

pub(super) struct SourceTree {
    pub(super) root: PathBuf,
    pub(super) commit: Option<String>,
    pub(super) dirty: Option<bool>,
    temporary: Option<Temporary>,
}

struct Temporary {
    /// A folder of the repository that knows the worktree.
    repository: PathBuf,
    _parent: tempfile::TempDir,
}

/// The commit that `rev` names in the repository around `folder`.
pub(super) fn resolve(folder: &Path, rev: &str) -> Result<String> {
    let commit = format!("{rev}^{{commit}}");
    git(folder, &["rev-parse", "--verify", "--end-of-options", &commit]).map_err(|complaint| {
        Error::BadInput(format!(
            "`{rev}` is no commit of the repository at {} ({complaint}); fetch it first",
            folder.display()
        ))
    })
}

impl SourceTree {
    /// The repository around `folder`, or else that folder.
    pub(super) fn checkout(folder: &Path) -> Self {
        let root = git(folder, &["rev-parse", "--show-toplevel"]);
        let changes = git(folder, &["status", "--porcelain", "--untracked-files=no"]);
        Self {
            root: root.map_or_else(|_| folder.to_owned(), PathBuf::from),
            commit: resolve(folder, "HEAD").ok(),
            dirty: changes.ok().map(|changes| !changes.is_empty()),
            temporary: None,
        }
    }

    pub(super) fn worktree(folder: &Path, rev: &str) -> Result<Self> {
        let commit = resolve(folder, rev)?;
        let parent = tempfile::tempdir()
            .map_err(|error| Error::Machine(format!("cannot make a worktree: {error}")))?;
        let root = parent.path().join("src");
        let path = root.to_string_lossy();
        let add = ["-c", "core.hooksPath=/dev/null", "worktree", "add", "--detach", &path, &commit];
        git(folder, &add).map_err(|complaint| {
            Error::Machine(format!("cannot make a worktree of `{rev}`: {complaint}"))
        })?;
        let temporary = Some(Temporary { repository: folder.to_owned(), _parent: parent });
        Ok(Self { root, commit: Some(commit), dirty: Some(false), temporary })
    }
}

impl Drop for SourceTree {
    fn drop(&mut self) {
        if let Some(Temporary { repository, .. }) = &self.temporary {
            // If this fails, the folder still goes, and git prunes its entry in time.
            let _ =
                git(repository, &["worktree", "remove", "--force", &self.root.to_string_lossy()]);
        }
    }
}
