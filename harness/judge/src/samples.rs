//! Samples of what passes between a model's modules, aligned between two runs by their tokens.
//!
//! docs/your-trainer.md gives the format of their files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use parity_spec::{SpecError, TensorSet};

use crate::tensors::{Distance, DistanceSums, gap_squares, median, square_sum};

/// A row begins with its token's key, in so many values.
const KEY_COLUMNS: usize = 2;
/// Fewer tokens in common are no sample.
const LEAST_TOKENS: usize = 2;

/// The bits of a token's key, which sort as it does.
type Key = [u32; KEY_COLUMNS];

/// What a site holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Input,
    Output,
    /// What a router chooses by.
    Scores,
    /// Each token's cross-entropy.
    Loss,
    /// What reaches a module's output in backward.
    Gradient,
}

impl Kind {
    const ALL: [Self; 5] = [Self::Input, Self::Output, Self::Scores, Self::Loss, Self::Gradient];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::Output => "output",
            Self::Scores => "scores",
            Self::Loss => "loss",
            Self::Gradient => "gradient",
        }
    }
}

/// A place in a step.
#[derive(Clone, Debug)]
pub(crate) struct Site {
    /// Equal in two runs that have this place in the same form.
    pub(crate) name: String,
    pub(crate) kind: Kind,
    /// Empty for the model itself.
    pub(crate) module: String,
}

impl Site {
    /// From `KIND|WIDTH|OCCURRENCE|MODULE`.
    pub(crate) fn parse(name: &str) -> Option<Self> {
        let [kind, _, _, module] = name.splitn(4, '|').collect::<Vec<_>>().try_into().ok()?;
        let kind = Kind::ALL.into_iter().find(|it| it.name() == kind)?;
        Some(Self { name: name.to_owned(), kind, module: module.to_owned() })
    }
}

/// One rank's rows at one site.
struct Table {
    site: Site,
    rank: usize,
    /// The site's place among those of its rank.
    order: usize,
    columns: usize,
    values: Vec<f32>,
}

impl Table {
    /// `None` for a tensor that is no sample.
    fn read(tensors: &TensorSet, name: &str) -> Result<Option<Self>, SpecError> {
        let parse = || {
            let [rank, order, site] = name.splitn(3, '|').collect::<Vec<_>>().try_into().ok()?;
            let site = Site::parse(site)?;
            let &[_, columns] = tensors.shape(name)? else { return None };
            let (rank, order) = (rank.parse().ok()?, order.parse().ok()?);
            (columns > KEY_COLUMNS).then_some(Self {
                site,
                rank,
                order,
                columns,
                values: Vec::new(),
            })
        };
        let Some(table) = parse() else { return Ok(None) };
        Ok(Some(Self { values: tensors.read(name)?.values, ..table }))
    }

    fn rows(&self) -> impl Iterator<Item = (Key, &[f32])> {
        let rows = self.values.chunks_exact(self.columns);
        rows.map(|row| ([row[0].to_bits(), row[1].to_bits()], &row[KEY_COLUMNS..]))
    }
}

/// One run's, at one step.
pub(crate) struct Samples {
    /// By the name of their site.
    tables: BTreeMap<String, Vec<Table>>,
    /// By module, the name of the site of its gradient.
    gradients: BTreeMap<String, String>,
}

/// Two runs at one site.
#[derive(Clone, Debug)]
pub(crate) struct Compared {
    pub(crate) site: Site,
    /// Its rows are tokens.
    pub(crate) distance: Distance,
    /// Of one element, and not relative.
    pub(crate) largest_gap: f64,
    /// The relative gap of the median token.
    pub(crate) usual_gap: f64,
    /// How much the first run's tokens differ from each other, relative to them.
    pub(crate) variation: f64,
    /// The relative gap on each of the other run's ranks.
    pub(crate) by_rank: BTreeMap<usize, f64>,
}

impl Samples {
    pub(crate) fn open(files: &[PathBuf]) -> Result<Self, SpecError> {
        let tensors = TensorSet::open(files)?;
        let mut tables: BTreeMap<String, Vec<Table>> = BTreeMap::new();
        for name in tensors.names() {
            if let Some(table) = Table::read(&tensors, name)? {
                tables.entry(table.site.name.clone()).or_default().push(table);
            }
        }
        let sites = tables.values().map(|it| &it[0].site).filter(|it| it.kind == Kind::Gradient);
        let gradients = sites.map(|site| (site.module.clone(), site.name.clone())).collect();
        Ok(Self { tables, gradients })
    }

    /// Those that get no gradient at this site's module, as padding does. They may hold anything.
    fn idle_tokens(&self, site: &Site) -> BTreeSet<Key> {
        if matches!(site.kind, Kind::Loss | Kind::Gradient) {
            return BTreeSet::new();
        }
        let tables = self.gradients.get(&site.module).and_then(|name| self.tables.get(name));
        let rows = tables.into_iter().flatten().flat_map(Table::rows);
        rows.filter(|(_, row)| row.iter().all(|&it| it == 0.0)).map(|(key, _)| key).collect()
    }

    /// Every site at which both have some of the same tokens: forward, the loss, then backward.
    pub(crate) fn compare(&self, other: &Self) -> Vec<Compared> {
        let mut sites: Vec<&Vec<Table>> = self.tables.values().collect();
        sites.sort_by_key(|tables| {
            let kind = tables[0].site.kind;
            let place = tables.iter().map(|table| (table.rank, table.order)).min();
            (kind == Kind::Gradient, kind == Kind::Loss, place)
        });
        let mut compared = Vec::new();
        // Ranks, microbatches and scalers each scale backward in their own way. Its first site says how.
        let mut backward_scale = None;
        for due in sites {
            let Some(seen) = other.tables.get(&due[0].site.name) else { continue };
            let idle = self.idle_tokens(&due[0].site);
            let mut divisor = 1.0;
            if due[0].site.kind == Kind::Gradient {
                let fitted =
                    || compare_site(due, seen, &idle, 1.0).map(|it| it.distance.scale as f32);
                backward_scale = backward_scale.or_else(|| fitted().filter(|it| it.is_normal()));
                divisor = backward_scale.unwrap_or(1.0);
            }
            compared.extend(compare_site(due, seen, &idle, divisor));
        }
        compared
    }
}

/// By key, but for the `idle` tokens and those that a key does not tell apart.
fn known_rows<'a>(tables: &'a [Table], idle: &BTreeSet<Key>) -> BTreeMap<Key, &'a [f32]> {
    let mut known = BTreeMap::new();
    let mut unclear = Vec::new();
    for (key, row) in tables.iter().flat_map(Table::rows) {
        if known.insert(key, row).is_some_and(|twin| twin != row) {
            unclear.push(key);
        }
    }
    // The highest key's twin may have been cut from the sample.
    if !unclear.is_empty() {
        known.pop_last();
    }
    for key in idle.iter().chain(&unclear) {
        known.remove(key);
    }
    known
}

/// How far these rows are from their mean, relative to them.
fn variation(rows: &BTreeMap<Key, &[f32]>, width: usize) -> f64 {
    let mut mean = vec![0.0; width];
    for row in rows.values() {
        mean.iter_mut().zip(*row).for_each(|(sum, value)| *sum += value / rows.len() as f32);
    }
    let squares: f64 = rows.values().map(|row| square_sum(row)).sum();
    (rows.values().map(|row| gap_squares(row, &mean)).sum::<f64>() / squares).sqrt()
}

/// The values of `seen` are first divided by `divisor`.
fn compare_site(
    due: &[Table],
    seen: &[Table],
    idle: &BTreeSet<Key>,
    divisor: f32,
) -> Option<Compared> {
    let known = known_rows(due, idle);
    let width = due[0].columns - KEY_COLUMNS;
    let mut sums = DistanceSums::by_rows(width);
    let mut by_rank = BTreeMap::new();
    let mut largest_gap = 0.0_f32;
    let mut token_gaps = Vec::new();
    for table in seen {
        let mut baseline = Vec::new();
        let mut candidate = Vec::new();
        for (key, row) in table.rows() {
            if let Some(theirs) = known.get(&key).filter(|it| [it.len(), row.len()] == [width; 2]) {
                baseline.extend_from_slice(theirs);
                candidate.extend(row.iter().map(|value| value / divisor));
            }
        }
        let gaps = baseline.iter().zip(&candidate).map(|(due, seen)| (due - seen).abs());
        largest_gap = gaps.fold(largest_gap, f32::max);
        for (due, seen) in baseline.chunks(width).zip(candidate.chunks(width)) {
            token_gaps.push((gap_squares(due, seen) / square_sum(due)).sqrt());
        }
        sums.add(&baseline, &candidate);
        if !baseline.is_empty() {
            by_rank.insert(table.rank, Distance::between(&baseline, &candidate).gap);
        }
    }
    let distance = sums.distance();
    let site = due[0].site.clone();
    (distance.elements >= LEAST_TOKENS * width).then_some(Compared {
        site,
        distance,
        largest_gap: largest_gap.into(),
        usual_gap: median(token_gaps.into_iter().filter(|gap| gap.is_finite()).collect()),
        variation: variation(&known, width),
        by_rank,
    })
}
