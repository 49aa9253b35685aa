//! The rules that span several keys of a table, with refusals that name their line.

use std::path::{Path, PathBuf};

use super::location::Source;
use super::shapes::Located;
use super::values::Text;
use crate::Result;

/// Turns the tables of one file into a scenario.
pub(super) struct Reader<'a> {
    pub(super) source: &'a Source<'a>,
    /// Absolute. The file's paths start from here.
    pub(super) folder: &'a Path,
}

/// A key that the file gives.
#[derive(Clone, Copy)]
pub(super) struct Key {
    name: &'static str,
    pub(super) offset: usize,
}

/// `None` if the file does not give it.
pub(super) fn key<T>(name: &'static str, value: &Option<Located<T>>) -> Option<Key> {
    value.as_ref().map(|value| Key { name, offset: value.offset })
}

impl Reader<'_> {
    /// Backslashes, as Windows writes them, separate too.
    pub(super) fn path(&self, Text(text): &Text) -> PathBuf {
        let as_written = self.folder.join(text);
        if as_written.exists() { as_written } else { self.folder.join(text.replace('\\', "/")) }
    }

    /// Whichever of `keys` is there. They exclude each other.
    pub(super) fn at_most_one(&self, keys: &[Option<Key>]) -> Result<Option<Key>> {
        let mut given = keys.iter().flatten();
        match (given.next(), given.next()) {
            (Some(one), Some(other)) => {
                let problem = format!("give `{}` or `{}`, not both", one.name, other.name);
                Err(self.source.refuse(other.offset, problem))
            }
            (one, _) => Ok(one.copied()),
        }
    }

    /// Refuses any of `keys`, which have no meaning in `what`.
    pub(super) fn forbid(&self, keys: &[Option<Key>], what: &str) -> Result<()> {
        let Some(Key { name, offset }) = keys.iter().flatten().next() else { return Ok(()) };
        Err(self.source.refuse(*offset, format!("`{name}` does not apply to {what}; remove it")))
    }
}
