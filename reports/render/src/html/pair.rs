//! One pair's part of the page.

use parity_schema::judged::JudgedPair;

use super::collectives::due_and_seen;
use super::depth::gap_by_depth;
use super::facts;
use super::gradient_map::gradient_maps;
use super::step_table::step_table;
use super::table::{Section, outcome_class};
use crate::numbers::percent;
use crate::outcome::{Outcome, arms, bounds_used, expected_in_words, problems, remarks};
use crate::text::{printable, printable_lines};

const FINDINGS_SHOWN: usize = 50;

pub(super) struct PairView<'a> {
    pub(super) id: String,
    pub(super) unfolded: bool,
    pub(super) label: &'static str,
    pub(super) class: &'static str,
    pub(super) name: String,
    pub(super) subtitle: String,
    pub(super) problems: Vec<String>,
    pub(super) remarks: Vec<String>,
    pub(super) rerun: String,
    /// Inline SVG, or empty if neither arm has a step.
    pub(super) plot: &'a str,
    pub(super) meters: Vec<Meter>,
    pub(super) sections: Vec<Section>,
    /// Tables that start folded.
    pub(super) appendices: Vec<Section>,
}

/// How much of one bound was used.
pub(super) struct Meter {
    pub(super) name: &'static str,
    pub(super) reading: String,
    pub(super) filled_percent: u32,
    pub(super) exceeded: bool,
}

impl<'a> PairView<'a> {
    pub(super) fn new(pair: &JudgedPair, id: String, plot: &'a str, unfolded: bool) -> Self {
        let outcome = Outcome::of(pair);
        let subtitle = format!(
            "{} · expected {} · {}",
            pair.scenario,
            expected_in_words(pair),
            pair.verdict_in_words()
        );
        let has_steps = arms(pair).iter().any(|(_, arm)| !arm.curve.steps.is_empty());
        let meters = bounds_used(pair).into_iter().map(|(check, share)| Meter {
            name: check.name(),
            reading: percent(share),
            filled_percent: (share.clamp(0.0, 1.0) * 100.0).ceil() as u32,
            exceeded: share > 1.0,
        });
        // A page of many passes stays small.
        let depth = unfolded.then(|| gap_by_depth(pair)).flatten();
        let appendices = [facts::of_checks(pair), step_table(pair), Some(facts::of_arms(pair))];
        Self {
            id,
            unfolded,
            label: outcome.label(),
            class: outcome_class(outcome),
            name: printable(&pair.name),
            subtitle: printable(&subtitle),
            problems: all_printable(&problems(pair, FINDINGS_SHOWN)),
            remarks: all_printable(&remarks(pair)),
            rerun: printable(&pair.rerun),
            plot: if has_steps { plot } else { "" },
            meters: meters.collect(),
            sections: gradient_maps(pair)
                .into_iter()
                .chain(depth)
                .chain(due_and_seen(pair))
                .collect(),
            appendices: appendices.into_iter().flatten().collect(),
        }
    }
}

fn all_printable(texts: &[String]) -> Vec<String> {
    texts.iter().map(String::as_str).map(printable_lines).collect()
}
