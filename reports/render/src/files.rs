//! Naming files safely, and writing them so that a reader never sees half of one.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;

use crate::RenderError;

const READABLE_LENGTH: usize = 60;

/// A short, readable file name for any text, without dots.
///
/// Distinct texts give distinct stems, even where the file system ignores case: a text that had to
/// change gets `--` and a hash, and an unchanged one never holds `--`.
pub fn file_stem(text: &str) -> String {
    let lowercase = text.to_ascii_lowercase();
    let words: Vec<&str> = lowercase
        .split(|c: char| !(c.is_ascii_alphanumeric() || c == '_' || c == '+'))
        .filter(|word| !word.is_empty())
        .collect();
    let shortened: String = words.join("-").chars().take(READABLE_LENGTH).collect();
    let readable = match shortened.trim_end_matches('-') {
        "" => "unnamed",
        trimmed => trimmed,
    };
    if readable == text && !is_windows_device(text) {
        return text.to_owned();
    }
    format!("{readable}--{:012x}", xxh3_64(text.as_bytes()) >> 16)
}

/// Reports are downloaded onto Windows too, which opens no file by these names.
fn is_windows_device(name: &str) -> bool {
    let letters = name.trim_end_matches(|c: char| c.is_ascii_digit());
    matches!(name, "con" | "prn" | "aux" | "nul")
        || (name.len() == 4 && matches!(letters, "com" | "lpt"))
}

/// Replaces `path` in one step, making its folder if need be. On failure the old file stays whole.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    fs::create_dir_all(folder)?;
    let mut builder = tempfile::Builder::new();
    builder.prefix(".parity-");
    // A temporary file is private by default; leave that choice to the umask.
    #[cfg(unix)]
    {
        use std::os::unix::fs::PermissionsExt;
        builder.permissions(fs::Permissions::from_mode(0o666));
    }
    let mut file = builder.tempfile_in(folder)?;
    file.as_file_mut().write_all(bytes)?;
    file.persist(path).map_err(|failure| failure.error)?;
    Ok(())
}

/// An output folder that remembers what was written to it.
pub(crate) struct Folder<'a> {
    root: &'a Path,
    written: Vec<PathBuf>,
}

impl<'a> Folder<'a> {
    pub(crate) fn new(root: &'a Path) -> Self {
        Self { root, written: Vec::new() }
    }

    pub(crate) fn write(&mut self, name: &str, bytes: &[u8]) -> Result<(), RenderError> {
        let path = self.root.join(name);
        write_atomically(&path, bytes).map_err(|cause| RenderError::Write { path, cause })?;
        self.written.push(PathBuf::from(name));
        Ok(())
    }

    pub(crate) fn into_written(self) -> Vec<PathBuf> {
        self.written
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_safe_name_is_kept_and_any_other_stays_readable() {
        assert_eq!(file_stem("ddp2+tp2"), "ddp2+tp2");
        assert!(file_stem("fsdp2 vs ddp2 (bf16)").starts_with("fsdp2-vs-ddp2-bf16--"));
        assert!(file_stem("nul").starts_with("nul--"));
    }

    #[test]
    fn distinct_texts_get_distinct_safe_stems() {
        let long = "x".repeat(500);
        let hashed = file_stem("a b");
        let short = ["", "unnamed", "..", "../x", "-rf", "a b", "a-b", "A-b", "a/b", "é", "\0"];
        let texts = [&short[..], &[&long[..], &long[1..], &hashed[..]]].concat();
        let stems: BTreeSet<String> = texts.iter().copied().map(file_stem).collect();
        assert_eq!(stems.len(), texts.len());
        for stem in stems {
            assert!(stem.len() <= 74 && !stem.starts_with('-'), "{stem}");
            assert!(stem.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-')), "{stem}");
        }
    }

    #[test]
    fn a_file_is_replaced_with_ordinary_permissions_and_no_litter() {
        let folder = tempfile::tempdir().unwrap();
        let plain = folder.path().join("plain");
        let atomic = folder.path().join("atomic");
        fs::write(&plain, "").unwrap();
        write_atomically(&atomic, b"old").unwrap();
        write_atomically(&atomic, b"new").unwrap();
        assert_eq!(fs::read_to_string(&atomic).unwrap(), "new");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
        let permissions = |path: &Path| fs::metadata(path).unwrap().permissions();
        assert_eq!(permissions(&atomic), permissions(&plain));
    }
}
