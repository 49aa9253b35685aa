//! Typed reading of a TOML document, where every refusal names its file and line.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::exit::{Problem, Result, bad_input};

const EXCERPT_CHARS: usize = 120;

/// A line of a scenario.
#[derive(Clone)]
pub(crate) struct Place {
    path: PathBuf,
    line: usize,
    excerpt: String,
}

impl Place {
    pub(crate) fn refuse(&self, problem: impl Display) -> Problem {
        let Self { path, line, excerpt } = self;
        bad_input(format!("{}:{line}: {problem}\n  line {line} | {excerpt}", path.display()))
    }
}

/// Fingerprints digest the debug form, and where a thing is written makes no difference to it.
impl std::fmt::Debug for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("_")
    }
}

struct Source<'a> {
    path: &'a Path,
    text: &'a str,
    line_starts: Vec<usize>,
}

impl Source<'_> {
    fn place(&self, offset: usize) -> Place {
        let line = self.line_starts.partition_point(|&start| start <= offset);
        let rest = self.text[self.line_starts[line - 1]..].chars();
        let excerpt = rest.take_while(|&c| c != '\n').take(EXCERPT_CHARS).collect();
        Place { path: self.path.to_owned(), line, excerpt }
    }
}

pub(super) struct Document<'a> {
    source: Source<'a>,
    root: Spanned<DeValue<'a>>,
}

impl<'a> Document<'a> {
    pub(super) fn parse(text: &'a str, path: &'a Path) -> Result<Self> {
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1));
        let source = Source { path, text, line_starts: line_starts.collect() };
        let table = DeTable::parse(text).map_err(|error| {
            let place = source.place(error.span().map_or(0, |span| span.start));
            place.refuse(format!("this is not valid TOML: {}", error.message()))
        })?;
        Ok(Self { source, root: Spanned::new(0..0, DeValue::Table(table.into_inner())) })
    }

    pub(super) fn root(&self) -> Item<'_> {
        Item { source: &self.source, key: "the scenario", value: &self.root }
    }
}

/// A value, and the key that it stands under.
#[derive(Clone, Copy)]
pub(super) struct Item<'a> {
    source: &'a Source<'a>,
    key: &'a str,
    value: &'a Spanned<DeValue<'a>>,
}

/// A table whose keys are all known.
pub(super) struct Fields<'a> {
    pub(super) item: Item<'a>,
    entries: Vec<Item<'a>>,
}

impl<'a> Item<'a> {
    pub(super) fn place(self) -> Place {
        self.source.place(self.value.span().start)
    }

    pub(super) fn key(self) -> &'a str {
        self.key
    }

    pub(super) fn refuse(self, problem: impl Display) -> Problem {
        self.place().refuse(problem)
    }

    pub(super) fn must_be(self, due: impl Display) -> Problem {
        self.refuse(format!("`{}` must be {due}", self.key))
    }

    pub(super) fn is_table(self) -> bool {
        self.value.get_ref().is_table()
    }

    pub(super) fn text(self) -> Result<&'a str> {
        let text = self.value.get_ref().as_str().filter(|text| !text.contains('\0'));
        text.ok_or_else(|| self.must_be("a string in quotes"))
    }

    pub(super) fn string(self) -> Result<String> {
        self.text().map(str::to_owned)
    }

    /// A path from `folder`. Backslashes, as Windows writes them, separate too.
    pub(super) fn path(self, folder: &Path) -> Result<PathBuf> {
        let (text, as_written) = (self.text()?, folder.join(self.text()?));
        Ok(if as_written.exists() { as_written } else { folder.join(text.replace('\\', "/")) })
    }

    pub(super) fn parsed<T: FromStr<Err = String>>(self) -> Result<T> {
        self.text()?.parse().map_err(|problem| self.refuse(format!("`{}`: {problem}", self.key)))
    }

    pub(super) fn one_of(self, words: &[&str]) -> Result<&'a str> {
        let word = self.text().ok().filter(|word| words.contains(word));
        word.ok_or_else(|| self.must_be(format!("one of: \"{}\"", words.join("\", \""))))
    }

    pub(super) fn flag(self) -> Result<bool> {
        self.value.get_ref().as_bool().ok_or_else(|| self.must_be("true or false"))
    }

    fn as_integer(self) -> Option<i64> {
        let integer = self.value.get_ref().as_integer()?;
        i64::from_str_radix(integer.as_str(), integer.radix()).ok()
    }

    pub(super) fn integer(self, range: RangeInclusive<i64>) -> Result<i64> {
        let due =
            || self.must_be(format!("a whole number from {} to {}", range.start(), range.end()));
        self.as_integer().filter(|value| range.contains(value)).ok_or_else(due)
    }

    pub(super) fn count(self, most: usize) -> Result<usize> {
        Ok(self.integer(1..=most as i64)? as usize)
    }

    /// `due` says in words what `holds` asks.
    pub(super) fn number(self, holds: impl Fn(f64) -> bool, due: &str) -> Result<f64> {
        let float = self.value.get_ref().as_float().and_then(|float| float.as_str().parse().ok());
        let value = float.or(self.as_integer().map(|value| value as f64));
        value.filter(|&value| holds(value)).ok_or_else(|| self.must_be(format!("a number {due}")))
    }

    pub(super) fn list(self) -> Result<Vec<Self>> {
        let list =
            self.value.get_ref().as_array().ok_or_else(|| self.must_be("a list in brackets"))?;
        Ok(list.iter().map(|value| Self { value, ..self }).collect())
    }

    pub(super) fn one_or_many(self) -> Vec<Self> {
        self.list().unwrap_or_else(|_| vec![self])
    }

    pub(super) fn one_or_more(self) -> Result<Vec<Self>> {
        Some(self.one_or_many())
            .filter(|it| !it.is_empty())
            .ok_or_else(|| self.must_be("more than an empty list"))
    }

    pub(super) fn strings(self) -> Result<Vec<String>> {
        self.list()?.into_iter().map(Self::string).collect()
    }

    /// A table with keys of the user's choosing.
    pub(super) fn entries(self) -> Result<Vec<Self>> {
        let table = self.value.get_ref().as_table().ok_or_else(|| self.must_be("a table"))?;
        Ok(table.iter().map(|(key, value)| Self { key: key.get_ref(), value, ..self }).collect())
    }

    pub(super) fn table(self, known: &[&str]) -> Result<Fields<'a>> {
        let entries = self.entries()?;
        let Some(unknown) = entries.iter().find(|entry| !known.contains(&entry.key)) else {
            return Ok(Fields { item: self, entries });
        };
        let advice = match parity_spec::closest(unknown.key, known.iter().copied()) {
            Some(guess) => format!("did you mean `{guess}`?"),
            None => format!("the keys here are {}", known.join(", ")),
        };
        Err(unknown.refuse(format!("unknown key `{}`; {advice}", unknown.key)))
    }
}

impl<'a> Fields<'a> {
    pub(super) fn get(&self, key: &str) -> Option<Item<'a>> {
        self.entries.iter().copied().find(|entry| entry.key == key)
    }

    pub(super) fn need(&self, key: &str) -> Result<Item<'a>> {
        self.get(key).ok_or_else(|| {
            self.item.refuse(format!("`{}` needs the key `{key}`; add it", self.item.key))
        })
    }

    pub(super) fn optional<T>(
        &self,
        key: &str,
        read: impl FnOnce(Item<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    /// Overwrites `value` if the key is there.
    pub(super) fn update<T>(
        &self,
        key: &str,
        value: &mut T,
        read: impl FnOnce(Item<'a>) -> Result<T>,
    ) -> Result<()> {
        self.optional(key, read).map(|new| new.into_iter().for_each(|new| *value = new))
    }

    /// Whichever of `keys` is there. They exclude each other.
    pub(super) fn at_most_one(&self, keys: &[&str]) -> Result<Option<Item<'a>>> {
        let mut given = keys.iter().filter_map(|key| self.get(key));
        match (given.next(), given.next()) {
            (Some(one), Some(other)) => {
                Err(other.refuse(format!("give `{}` or `{}`, not both", one.key, other.key)))
            }
            (one, _) => Ok(one),
        }
    }

    /// Refuses any of `keys`, which have no meaning in `what`.
    pub(super) fn forbid(&self, keys: &[&str], what: &str) -> Result<()> {
        let found = keys.iter().find_map(|key| self.get(key));
        found.map_or(Ok(()), |item| {
            Err(item.refuse(format!("`{}` does not apply to {what}; remove it", item.key)))
        })
    }
}
