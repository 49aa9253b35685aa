//! From identical weights, what passes between the modules agrees. Where it does not, this names the
//! module that adds the gap, and not those that inherit it.

mod backward;
mod blame;
mod routers;
mod settings;

use std::collections::{BTreeMap, BTreeSet};

use parity_schema::judged::SiteGap;
use parity_schema::result::Check;
use parity_spec::SpecError;
use rayon::prelude::*;

use self::blame::{Held, blame, in_one_form};
pub(super) use self::settings::LOG_SOFTMAX;
use crate::case::Case;
use crate::coverage::{Seen, widest};
use crate::findings::Findings;
use crate::noise::SiteNoise;
use crate::samples::{Kind, Samples};

/// Each step's sites, in the order of forward and backward.
type Steps = BTreeMap<i64, Vec<Held>>;

/// Runs after the gradients' check, whose findings it places.
pub(super) fn check(case: &Case, findings: &mut Findings) -> Result<(), SpecError> {
    settings::check(case, findings);
    let Some(noise) = case.sites else {
        let why = "the arms' modules were not both watched from the same weights";
        findings.claim(Check::Activations).not_run(why);
        routers::check(case, &Steps::new(), findings);
        return Ok(());
    };
    let steps = hold(case, noise)?;
    let parted = findings.first_step(Check::Gradients);
    let is_placed = match failing_step(&steps, parted) {
        Some((step, sites)) => blame(step, &sites, findings),
        None => false,
    };
    if let Some((&step, sites)) = parted.and_then(|step| steps.get_key_value(&step))
        && !is_placed
    {
        backward::blame(case, step, sites, findings);
    }
    routers::check(case, &steps, findings);
    claim(&steps, findings);

    let shown = findings.first_step(Check::Activations).or(parted);
    let shown = shown.and_then(|step| steps.get_key_value(&step)).or(steps.first_key_value());
    findings.result.activations = shown.map_or_else(Vec::new, |(&step, sites)| gaps(step, sites));
    Ok(())
}

fn hold(case: &Case, noise: &SiteNoise) -> Result<Steps, SpecError> {
    let both = |(step, due)| Some((step, due, case.candidate.samples.get(step)?));
    let steps = noise.replays.par_iter().filter_map(both).map(|(&step, due, seen)| {
        let compared = Samples::open(due)?.compare(&Samples::open(seen)?);
        let held = compared.into_iter().filter_map(|it| Held::new(it, &noise.bounds));
        Ok((step, in_one_form(held.collect())))
    });
    steps.collect()
}

/// A step whose forward pass is off, with its sites.
///
/// Where the gradients agree, a site counts only if it is off at most steps, and slightly. A near
/// tie flips now and then, and a gross gap that spares the gradients is of two different things.
fn failing_step(steps: &Steps, parted: Option<i64>) -> Option<(i64, Vec<&Held>)> {
    let mut tally: BTreeMap<&str, [usize; 2]> = BTreeMap::new();
    for held in steps.values().flatten().filter(|held| held.is_forward()) {
        let [off, all] = tally.entry(&held.compared.site.name).or_default();
        *off += usize::from(held.is_off() && !held.is_gross());
        *all += 1;
    }
    let is_lasting = |held: &Held| {
        tally.get(held.compared.site.name.as_str()).is_some_and(|[off, all]| 2 * off > *all)
    };
    steps.iter().find_map(|(&step, sites)| {
        let counts = |held: &&Held| parted == Some(step) || !held.is_off() || is_lasting(held);
        let forward = Vec::from_iter(sites.iter().filter(|it| it.is_forward()).filter(counts));
        let shows = |held: &&Held| held.is_off() || (parted == Some(step) && held.is_telling());
        forward.iter().any(shows).then_some((step, forward))
    })
}

fn claim(steps: &Steps, findings: &mut Findings) {
    let mut seen = Seen::default();
    let mut gross = BTreeSet::new();
    for sites in steps.values() {
        let outputs = || sites.iter().filter(|it| it.compared.site.kind == Kind::Output);
        gross.extend(outputs().filter(|it| it.is_gross()).map(|it| &it.compared.site.module));
        let bounds = outputs().map(|it| if it.is_gross() { f64::INFINITY } else { it.bound.gap });
        widest(bounds).into_iter().for_each(|bound| seen.add(bound));
    }
    let has_failed = findings.has_failed(Check::Activations);
    let unseen = (!gross.is_empty() && !has_failed).then(|| {
        format!("{} of the modules, whose outputs have another form in each arm", gross.len())
    });
    let why_not = "no module has a row for each token in both arms";
    findings.claim(Check::Activations).saw(seen, why_not).unseen(unseen);
}

fn gaps(step: i64, sites: &[Held]) -> Vec<SiteGap> {
    let gap = |held: &Held| {
        let Held { compared, bound, .. } = held;
        let mut gap = SiteGap::default();
        gap.step = step;
        gap.module = compared.site.module.clone();
        gap.kind = compared.site.kind.name().to_owned();
        gap.gap = compared.distance.gap;
        gap.bound = bound.gap;
        gap.used = held.used();
        gap
    };
    sites.iter().map(gap).collect()
}
