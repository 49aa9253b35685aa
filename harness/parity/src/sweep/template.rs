//! A scenario without its pairs, and how to write it out with a pair for each of some layouts.

use std::collections::BTreeSet;
use std::path::Path;

use parity_engine::Fault;
use parity_schema::arm::Precision;
use parity_schema::layout::Layout;
use toml::{Table, Value};

use crate::{Error, Result};

/// The keys that hold a path, by their table.
const PATH_KEYS: [(&str, &str); 4] =
    [("model", "checkpoint"), ("model", "config"), ("data", "tokens"), ("data", "text")];

pub(super) struct Template {
    pub(super) head: Table,
    pub(super) trainer: Option<String>,
    pub(super) fault: Option<Fault>,
    /// The layouts that the fault is planted in.
    pub(super) faulty: BTreeSet<Layout>,
}

impl Template {
    pub(super) fn text(&self, layouts: &[Layout], precisions: &[Precision]) -> String {
        let candidates: Vec<Value> = layouts.iter().map(|layout| self.candidate(layout)).collect();
        let precisions: Vec<&str> = precisions.iter().map(|precision| precision.name()).collect();
        let mut pair = Table::new();
        pair.insert("baseline".into(), "single".into());
        pair.insert("candidate".into(), candidates.into());
        pair.insert("precision".into(), precisions.into());
        if let Some(trainer) = &self.trainer {
            pair.insert("trainer".into(), trainer.as_str().into());
        }
        let pairs = Table::from_iter([("pair".into(), vec![pair].into())]);
        format!("{}\n{pairs}", self.head)
    }

    fn candidate(&self, layout: &Layout) -> Value {
        match self.fault {
            Some(fault) if self.faulty.contains(layout) => {
                let mut arm = Table::new();
                arm.insert("layout".into(), layout.to_string().into());
                arm.insert("fault".into(), fault.name().into());
                arm.into()
            }
            _ => layout.to_string().into(),
        }
    }
}

/// The tables of a scenario in `folder` but for its pairs, with paths that hold wherever it is saved.
pub(super) fn head(text: &str, folder: &Path, is_exact: bool) -> Result<Table> {
    let mut head: Table = text.parse().map_err(Error::bad_input)?;
    head.remove("pair");
    let absolute = |path: &str| Value::from(folder.join(path).display().to_string());
    for (section, key) in PATH_KEYS {
        if let Some(value) = head.get_mut(section).and_then(|section| section.get_mut(key)) {
            *value = absolute(value.as_str().unwrap_or_default());
        }
    }
    let trainers = head.get_mut("trainer").and_then(Value::as_table_mut).into_iter().flatten();
    for trainer in trainers.filter_map(|(_, trainer)| trainer.as_table_mut()) {
        let cwd = trainer.entry("cwd").or_insert(".".into());
        // One that starts with a placeholder is absolute once that is filled.
        if let Some(relative) = cwd.as_str().filter(|cwd| !cwd.starts_with('{')) {
            *cwd = absolute(relative);
        }
    }
    if is_exact && let Some(train) = head.get_mut("train").and_then(Value::as_table_mut) {
        train.insert("arithmetic".into(), "exact".into());
    }
    Ok(head)
}
