//! Finds the module that adds a gap, among those that inherit it.

use std::collections::BTreeMap;

use parity_schema::words::listed;

use crate::findings::{Findings, Symptom};
use crate::noise::{SiteBound, Strain};
use crate::samples::{Compared, Kind, Site};

/// From this gap on, two tensors may be different things, as a partial sum and a whole are.
const GROSS_GAP: f64 = 0.3;
/// So may two that are this far apart, as a share of how their tokens differ from each other.
const OTHER_TOKENS: f64 = 0.7;
/// A site that uses less of its bound has inherited nothing.
const QUIET_USE: f64 = 0.25;
/// Once the gradients have failed, a site that uses this share of its bound says where.
const TELLING_USE: f64 = 0.45;
/// About the share of its bound that an honest site uses.
const HONEST_USE: f64 = 0.15;
/// A site adds a gap if it uses this many times more of its bound than any before it.
const LEAST_JUMP: f64 = 2.5;
/// A rank is spared if its gap is below this share of the worst rank's.
const SPARED_SHARE: f64 = 0.1;
/// A gap is of a few tokens if the usual one has less than this share of it.
const FEW_TOKENS: f64 = 0.1;
/// A slope is all of a gap if it leaves less than this share.
const MOST_RESIDUAL: f64 = 0.5;

/// One site against its bound.
pub(super) struct Held {
    pub(super) compared: Compared,
    pub(super) bound: SiteBound,
    strain: Strain,
}

impl Held {
    /// `None` if its noise is not known.
    pub(super) fn new(compared: Compared, bounds: &BTreeMap<String, SiteBound>) -> Option<Self> {
        let bound = *bounds.get(&compared.site.name)?;
        Some(Self { strain: bound.strain(&compared), compared, bound })
    }

    pub(super) fn used(&self) -> f64 {
        self.strain.used
    }

    pub(super) fn is_off(&self) -> bool {
        self.strain.used > 1.0
    }

    pub(super) fn is_telling(&self) -> bool {
        self.strain.used > TELLING_USE
    }

    pub(super) fn is_gross(&self) -> bool {
        let Compared { distance, variation, .. } = &self.compared;
        let is_of_other_tokens = distance.residual >= OTHER_TOKENS * variation;
        self.is_off()
            && (distance.gap >= GROSS_GAP || is_of_other_tokens || self.strain.used.is_infinite())
    }

    pub(super) fn is_forward(&self) -> bool {
        self.site().kind != Kind::Gradient
    }

    pub(super) fn is_scaled(&self) -> bool {
        self.compared.distance.residual < MOST_RESIDUAL * self.compared.distance.gap
    }

    pub(super) fn site(&self) -> &Site {
        &self.compared.site
    }

    /// Such as `is off on rank 1 (a gap of …)`.
    pub(super) fn words(&self) -> String {
        let Compared { distance, by_rank, .. } = &self.compared;
        let mut words = if self.is_scaled() {
            format!("scaled by {:.4}", distance.scale)
        } else {
            "off".into()
        };
        let worst = by_rank.values().copied().fold(0.0, f64::max);
        let ranks = by_rank.iter().filter(|(_, gap)| **gap >= SPARED_SHARE * worst);
        let ranks = Vec::from_iter(ranks.map(|(rank, _)| rank.to_string()));
        match ranks.len() {
            _ if by_rank.len() == 1 => {}
            count if count == by_rank.len() => words += " on every rank",
            1 => words += &format!(" on rank {}", ranks[0]),
            _ => words += &format!(" on ranks {}", listed(&ranks)),
        }
        let Strain { statistic, seen, noise, .. } = self.strain;
        format!("{words} ({statistic} {seen:.1e}, where its noise is {noise:.1e})")
    }
}

pub(super) fn encloses(outer: &str, module: &str) -> bool {
    let rest = module.strip_prefix(outer);
    rest.is_some_and(|rest| rest.starts_with('.') || (outer.is_empty() && !rest.is_empty()))
}

/// Without the sites whose gap is gone in the module around them. One arm may leave a partial sum
/// there, order the tokens otherwise, or add a bias later.
pub(super) fn in_one_form(sites: Vec<Held>) -> Vec<Held> {
    // From the last to the first, so that a gap which is only handed on is gone already.
    let mut kept: Vec<Held> = Vec::new();
    let mut healed = Vec::new();
    for held in sites.into_iter().rev() {
        if held.is_off() && held.is_forward() && is_gone(&held, &kept) {
            healed.push(held.site().module.clone());
        } else {
            kept.push(held);
        }
    }
    kept.retain(|held| held.is_forward() || !healed.contains(&held.site().module));
    kept.reverse();
    kept
}

/// `later` has the sites that follow, the last first.
fn is_gone(held: &Held, later: &[Held]) -> bool {
    let outputs = Vec::from_iter(later.iter().rev().filter(|it| it.site().kind == Kind::Output));
    let around = outputs.iter().position(|it| encloses(&it.site().module, &held.site().module));
    let inside = &outputs[..around.map_or(outputs.len(), |index| index + 1)];
    match inside.last() {
        Some(outer) if held.is_gross() => !outer.is_off(),
        // Pinning takes a router's gap away, and a later norm a factor. Neither was meant.
        Some(_) if held.site().kind == Kind::Scores || held.is_scaled() => false,
        Some(_) => inside.iter().all(|it| it.strain.used < QUIET_USE),
        None => false,
    }
}

pub(super) enum Source<'a> {
    /// The gap jumps here.
    Jump(&'a Held),
    /// It grows by degrees, and is first beyond rounding here.
    Drift(&'a Held),
}

/// Looks as far as the first site that is off, or else at all.
pub(super) fn source<'a>(sites: &[&'a Held]) -> Option<Source<'a>> {
    let first_off = sites.iter().position(|held| held.is_off());
    let mut inherited = HONEST_USE;
    let mut best = None;
    let mut largest = LEAST_JUMP;
    for &held in &sites[..first_off.map_or(sites.len(), |first| first + 1)] {
        if held.is_telling() && held.strain.used / inherited >= largest {
            largest = held.strain.used / inherited;
            best = Some(held);
        }
        inherited = inherited.max(held.strain.used);
    }
    best.map(Source::Jump).or(first_off.map(|first| Source::Drift(sites[first])))
}

/// The module that calls this one. A list of layers calls none.
fn parent(module: &str) -> &str {
    let (outer, own) = module.rsplit_once('.').unwrap_or(("", module));
    if own.parse::<usize>().is_ok() { parent(outer) } else { outer }
}

pub(super) fn named(module: &str) -> &str {
    if module.is_empty() { "the model" } else { module }
}

/// Names where forward parts. Returns whether it does.
pub(super) fn blame(step: i64, sites: &[&Held], findings: &mut Findings) -> bool {
    let held = match source(sites) {
        None => return false,
        Some(Source::Jump(held)) => held,
        Some(Source::Drift(first)) => {
            let message = format!(
                "at step {step} the activations part by degrees, and no one module adds most of \
                 the gap; by {} they are {}",
                named(&first.site().module),
                first.words()
            );
            findings.fail(Symptom::Activations, Some(step), None, message);
            return true;
        }
    };
    let Site { kind, module, .. } = held.site();
    let Compared { usual_gap, distance, .. } = &held.compared;
    // Every token has its loss kept, and the few that are off may be in no module's sample.
    if *kind == Kind::Loss && *usual_gap < FEW_TOKENS * distance.gap {
        let message = format!("at step {step} the losses of some tokens are {}", held.words());
        findings.fail(Symptom::Activations, Some(step), None, message);
        return true;
    }
    let around = parent(module);
    let (symptom, culprit, what) = match kind {
        Kind::Input => {
            (Symptom::Activations, around, format!("what it gives {} is", named(module)))
        }
        Kind::Scores => {
            (Symptom::Routing, module.as_str(), "the scores that choose experts are".into())
        }
        Kind::Loss => (Symptom::Activations, "", "the tokens' losses are".into()),
        // They take their router's weights too, which are not sampled.
        Kind::Output if module.ends_with(".experts") => {
            (Symptom::Activations, around, "its experts' weighted sum is".into())
        }
        Kind::Output | Kind::Gradient => {
            (Symptom::Activations, module.as_str(), "its output is".into())
        }
    };
    let place = if *kind == Kind::Loss { "the loss" } else { named(culprit) };
    let message = format!("at step {step} the arms first part in {place}: {what} {}", held.words());
    findings.fail_in(symptom, Some(step), culprit, message);
    true
}
