//! How far honest rounding moves what passes between a model's modules.

use std::collections::BTreeMap;
use std::path::PathBuf;

use parity_schema::float;
use serde::{Deserialize, Serialize};

use super::patterns::Spread;
use crate::format::Format;
use crate::samples::{Compared, Kind, Site};
use crate::tensors::{Distance, median, root_mean_square};

/// A site may be off by this many times its noise, in each statistic.
const FACTOR: f64 = 6.0;
/// In fp32 the gradients see all that matters, and this leaves room for another kernel's sums.
const FINE_WIDENING: f64 = 8.0;
/// Where the usual token has under this share of the noise, the arms round almost alike. A token
/// may then be off by this share of what it could otherwise.
const ALIKE_SHARE: f64 = 0.1;
const ALIKE_TOKEN_SHARE: f64 = 1.0 / 3.0;
/// In last digits: how far one rounded constant moves a site's slope, and that of the losses.
const SITE_BIAS: f64 = 0.5;
const LOSS_BIAS: f64 = 0.05;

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

/// One statistic of a site, against its noise.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strain {
    /// In words that its value follows.
    pub(crate) statistic: &'static str,
    pub(crate) seen: f64,
    pub(crate) noise: f64,
    /// The share of its bound. Above 1 it is off.
    pub(crate) used: f64,
}

impl SiteBound {
    /// The statistic that uses most of its bound.
    pub(crate) fn strain(&self, compared: &Compared) -> Strain {
        let Distance { gap, scale, rows, .. } = compared.distance;
        let strain = |statistic, seen: f64, bound: f64| Strain {
            statistic,
            seen,
            noise: bound * self.noise / self.gap,
            used: if gap.is_nan() { f64::INFINITY } else { seen / bound },
        };
        let mut token = strain("a token's gap of", rows.worst, self.token);
        let rounds_alike = compared.usual_gap < ALIKE_SHARE * self.noise;
        if rounds_alike && token.used > ALIKE_TOKEN_SHARE {
            token.used /= ALIKE_TOKEN_SHARE;
        }
        let slope = strain("a slope that is off by", (scale - 1.0).abs(), self.slope);
        let worse = |one: Strain, other: Strain| if other.used > one.used { other } else { one };
        [slope, token].into_iter().fold(strain("a gap of", gap, self.gap), worse)
    }

    /// The noisiest step counts for all, since a near tie flips at some steps and not at others.
    fn of(honest: &[&Compared], format: Format, widening: f64) -> Self {
        let spreads: Vec<Spread> = honest.iter().map(|it| Spread::from(&it.distance)).collect();
        let largest = |values: &mut dyn Iterator<Item = f64>| {
            values.filter(|value| value.is_finite()).fold(0.0, f64::max)
        };
        let row = format.row();
        // A loss is computed from the logits' differences, and mostly in fp32.
        let is_loss = format.is_coarse() && honest.iter().all(|it| it.site.kind == Kind::Loss);
        let (floor, bias) =
            if is_loss { (row.loss_floor, LOSS_BIAS) } else { (row.tensor_floor, SITE_BIAS) };
        let gap = largest(&mut spreads.iter().map(|it| it.gap)).max(floor);
        let token = largest(&mut spreads.iter().map(|it| it.worst_row)).max(gap);
        let share = root_mean_square(spreads.iter().filter_map(Spread::share));
        let least_share =
            largest(&mut spreads.iter().map(|it| (it.elements as f64).sqrt().recip()));
        let slope = if format.is_coarse() { share.max(least_share) * gap } else { gap };
        Self {
            noise: gap,
            gap: widening * FACTOR * gap,
            slope: widening * (FACTOR * slope).hypot(bias * row.epsilon),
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

    /// For an arm whose backward pass rounds `factor` times as much as was measured.
    pub(super) fn widen_backward(&mut self, factor: f64) {
        let is_backward = |name| Site::parse(name).is_some_and(|site| site.kind == Kind::Gradient);
        for (_, bound) in self.bounds.iter_mut().filter(|(name, _)| is_backward(name)) {
            bound.gap *= factor;
            bound.slope *= factor;
            bound.token *= factor;
        }
    }
}
