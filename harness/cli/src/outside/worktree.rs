//! The source that a trainer runs from: the user's checkout, or a temporary worktree of a commit.

use std::path::{Path, PathBuf};

use crate::provenance::git;

pub(super) struct Source {
    pub(super) root: PathBuf,
    pub(super) commit: Option<String>,
    pub(super) dirty: Option<bool>,
    /// A worktree's repository, and the folder that holds it.
    temporary: Option<(PathBuf, tempfile::TempDir)>,
}

/// The commit that `rev` names in the repository around `folder`.
pub(super) fn resolve(folder: &Path, rev: &str) -> Result<String, String> {
    git(folder, &["rev-parse", "--verify", "--end-of-options", &format!("{rev}^{{commit}}")])
        .map_err(|complaint| {
            format!(
                "`{rev}` is no commit of the repository at {} ({complaint}); fetch it first",
                folder.display()
            )
        })
}

impl Source {
    pub(super) fn open(folder: &Path, rev: Option<String>) -> Result<Self, String> {
        let Some(rev) = rev else {
            let root = git(folder, &["rev-parse", "--show-toplevel"])
                .map_or_else(|_| folder.to_owned(), PathBuf::from);
            let changes = git(folder, &["status", "--porcelain", "--untracked-files=no"]).ok();
            let (commit, dirty) =
                (resolve(folder, "HEAD").ok(), changes.map(|changes| !changes.is_empty()));
            return Ok(Self { root, commit, dirty, temporary: None });
        };
        let commit = resolve(folder, &rev)?;
        let parent =
            tempfile::tempdir().map_err(|error| format!("cannot make a worktree: {error}"))?;
        let root = parent.path().join("src");
        let add = [
            "-c",
            "core.hooksPath=/dev/null",
            "worktree",
            "add",
            "--detach",
            &root.to_string_lossy(),
            &commit,
        ];
        git(folder, &add)
            .map_err(|complaint| format!("cannot make a worktree of `{rev}`: {complaint}"))?;
        Ok(Self {
            root,
            commit: Some(commit),
            dirty: Some(false),
            temporary: Some((folder.to_owned(), parent)),
        })
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        if let Some((repository, _)) = &self.temporary {
            // If this fails, the folder still goes, and git prunes its entry in time.
            let _ =
                git(repository, &["worktree", "remove", "--force", &self.root.to_string_lossy()]);
        }
    }
}
