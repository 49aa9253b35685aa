//! A step's sample of what passes between modules, with the same tokens in every arm.

use std::path::Path;

use parity_spec::sampling::{Key, MOST_CHANNELS, folded};
use parity_spec::{HostTensor, write_tensors};

use crate::error::Result;

/// Those with the lowest keys are kept, so two arms have them in common.
const MOST_TOKENS: usize = 128;

#[derive(Clone, PartialEq)]
pub(crate) struct Site {
    pub(crate) module: String,
    /// Tells apart what one module does several times in a pass.
    pub(crate) occurrence: usize,
    /// Before folding.
    pub(crate) width: usize,
    pub(crate) is_gradient: bool,
}

/// Some rows of one site.
pub(crate) struct Excerpt {
    site: Site,
    rows: Vec<(Key, [f32; MOST_CHANNELS])>,
}

/// The keys to sample, each with its index.
pub(crate) fn lowest(keys: &[Key]) -> Vec<(Key, usize)> {
    let mut chosen = Vec::from_iter(keys.iter().copied().zip(0..));
    chosen.sort_unstable();
    chosen.truncate(MOST_TOKENS);
    chosen
}

impl Excerpt {
    /// `values` has a row for each of the `chosen`.
    pub(crate) fn new(site: Site, chosen: &[(Key, usize)], values: &[f32]) -> Self {
        let rows = values.chunks(site.width.max(1)).map(|row| folded(row, 0));
        Self { rows: chosen.iter().map(|&(key, _)| key).zip(rows).collect(), site }
    }

    fn table(&self) -> HostTensor {
        let channels = self.site.width.min(MOST_CHANNELS);
        let mut values = Vec::new();
        for (key, row) in &self.rows {
            values.extend(key.columns());
            values.extend_from_slice(&row[..channels]);
        }
        HostTensor { shape: vec![self.rows.len(), 2 + channels], values }
    }
}

/// Sites keep the order in which they were first met.
#[derive(Default)]
pub(crate) struct Samples(Vec<Excerpt>);

impl Samples {
    pub(crate) fn add(&mut self, excerpt: Excerpt) {
        let Some(known) = self.0.iter_mut().find(|known| known.site == excerpt.site) else {
            return self.0.push(excerpt);
        };
        known.rows.extend(excerpt.rows);
        known.rows.sort_by_key(|&(key, _)| key);
        known.rows.truncate(MOST_TOKENS);
    }

    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        let named = |(order, excerpt): (usize, &Excerpt)| {
            let Site { module, occurrence, width, is_gradient } = &excerpt.site;
            let kind = if *is_gradient { "gradient" } else { "output" };
            (format!("0|{order}|{kind}|{width}|{occurrence}|{module}"), excerpt.table())
        };
        let tables = Vec::from_iter(self.0.iter().enumerate().map(named));
        if !tables.is_empty() {
            write_tensors(path, &tables)?;
        }
        Ok(())
    }
}
