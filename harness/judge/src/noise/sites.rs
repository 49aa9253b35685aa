//! How far honest rounding moves what passes between a model's modules.

use std::collections::BTreeMap;
use std::path::PathBuf;

use parity_schema::float;
use serde::{Deserialize, Serialize};

use super::patterns::Spread;
use crate::format::Format;
use crate::samples::Compared;
use crate::tensors::{Distance, median, root_mean_square};

/// A site may be off by this many times its noise, in each statistic.
const FACTOR: f64 = 6.0;
/// In fp32 the gradients see all that matters, and this leaves room for another kernel's sums.
const FINE_WIDENING: f64 = 8.0;

/// What the candidate's samples are held to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SiteNoise {
    /// By step, the baseline's samples from the candidate's weights.
    pub(crate) replays: BTreeMap<i64, Vec<PathBuf>>,
    /// By the name of a site, for every step.
    pub(crate) bounds: BTreeMap<String, SiteBound>,
}

/// What rounding explains at one site.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct SiteBound {
    /// What honest runs differ by, in relative L2.
    #[serde(with = "float")]
    pub(crate) noise: f64,
    /// In relative L2.
    #[serde(with = "float")]
    pub(crate) gap: f64,
    #[serde(with = "float")]
    slope: f64,
    /// The relative gap of one token.
    #[serde(with = "float")]
    token: f64,
    /// How far apart two scores may be, and still change places.
    #[serde(with = "float")]
    pub(crate) margin: f64,
}

impl SiteBound {
    /// The largest share of a bound that `distance` uses. Above 1 it is off.
    pub(crate) fn used(&self, distance: &Distance) -> f64 {
        if distance.gap.is_nan() {
            return f64::INFINITY;
        }
        let slope = (distance.scale - 1.0).abs() / self.slope;
        (distance.gap / self.gap).max(slope).max(distance.rows.worst / self.token)
    }

    /// The noisiest step counts for all, since a near tie flips at some steps and not at others.
    fn of(honest: &[&Compared], format: Format, widening: f64) -> Self {
        let spreads: Vec<Spread> = honest.iter().map(|it| Spread::from(&it.distance)).collect();
        let largest = |values: &mut dyn Iterator<Item = f64>| {
            values.filter(|value| value.is_finite()).fold(0.0, f64::max)
        };
        let row = format.row();
        let gap = largest(&mut spreads.iter().map(|it| it.gap)).max(row.tensor_floor);
        let token = largest(&mut spreads.iter().map(|it| it.worst_row)).max(gap);
        let share = root_mean_square(spreads.iter().filter_map(Spread::share));
        let least_share =
            largest(&mut spreads.iter().map(|it| (it.elements as f64).sqrt().recip()));
        let slope = if format.is_coarse() { share.max(least_share) * gap } else { gap };
        Self {
            noise: gap,
            gap: widening * FACTOR * gap,
            slope: widening * (FACTOR * slope).hypot(row.epsilon / 2.0),
            token: widening * FACTOR * token,
            margin: widening * FACTOR * median(honest.iter().map(|it| it.largest_gap).collect()),
        }
    }
}

impl SiteNoise {
    /// `honest` has each site of each replay, against a run that differs from it by rounding.
    pub(super) fn measure(
        replays: BTreeMap<i64, Vec<PathBuf>>,
        honest: &[Compared],
        format: Format,
        widening: f64,
    ) -> Option<Self> {
        let widening = if format.is_coarse() { widening } else { FINE_WIDENING };
        let mut by_site: BTreeMap<&String, Vec<&Compared>> = BTreeMap::new();
        for compared in honest {
            by_site.entry(&compared.site.name).or_default().push(compared);
        }
        let bound = |(name, all): (&String, Vec<&Compared>)| {
            (name.clone(), SiteBound::of(&all, format, widening))
        };
        let bounds = by_site.into_iter().map(bound).collect();
        (!honest.is_empty()).then_some(Self { replays, bounds })
    }
}
