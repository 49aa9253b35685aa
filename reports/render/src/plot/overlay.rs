//! Many candidates against the one control that they share.

use parity_schema::judged::JudgedPair;
use parity_schema::words::counted;

use super::figure::{Figure, Swatch};
use super::pair::series;
use super::palette::{BASELINE, CROWD, LETTERED, Pen};
use super::panel::{Panel, Scale, Series};
use crate::numbers::nan_as_infinite;
use crate::outcome::{Outcome, arm_label, grouped};
use crate::steps::{StepRow, first_difference, step_rows};

const FEWEST_PAIRS: usize = 3;

pub(crate) struct SharedBaseline<'a> {
    pub(crate) scenario: &'a str,
    pub(crate) control: String,
    /// Failures first, then by falling loss gap.
    pairs: Vec<&'a JudgedPair>,
}

pub(crate) fn shared_baselines(pairs: &[JudgedPair]) -> Vec<SharedBaseline<'_>> {
    let trained = pairs.iter().filter(|pair| {
        !pair.baseline.curve.steps.is_empty() && !pair.candidate.curve.steps.is_empty()
    });
    let keyed = trained.map(|pair| ((pair.scenario.as_str(), arm_label(&pair.baseline)), pair));
    let gap = |pair: &JudgedPair| pair.max_loss_gap.map_or(0.0, nan_as_infinite);

    let mut groups = Vec::new();
    for ((scenario, control), mut pairs) in grouped(keyed) {
        // Two logs can have one name, so the curves must agree too.
        let Some(&first) = pairs.first() else { continue };
        pairs.retain(|it| first_difference(&first.baseline.curve, &it.baseline.curve).is_none());
        if pairs.len() >= FEWEST_PAIRS {
            pairs.sort_by(|a, b| {
                Outcome::of(a).cmp(&Outcome::of(b)).then(gap(b).total_cmp(&gap(a)))
            });
            groups.push(SharedBaseline { scenario, control, pairs });
        }
    }
    groups
}

impl SharedBaseline<'_> {
    pub(crate) fn figure(&self) -> Figure {
        let mut losses = Panel { heading: "Loss", ..Panel::default() };
        let heading = "Loss gap to the control, log scale";
        let mut gaps = Panel { heading, scale: Scale::Log, ..Panel::default() };
        let mut legend = vec![(Swatch::Line(BASELINE), format!("control: {}", self.control))];

        for (index, &pair) in self.pairs.iter().enumerate() {
            let (letter, pen) = match LETTERED.get(index) {
                Some(&(letter, colour)) => (Some(letter), Pen { colour, width: 2 }),
                None => (None, CROWD),
            };
            let rows = step_rows(pair);
            losses.series.push(series(&rows, pen, |row| row.loss[1]));
            gaps.series.push(Series { letter, ..series(&rows, pen, StepRow::loss_gap) });
            if let Some(letter) = letter {
                let name = arm_label(&pair.candidate);
                let outcome = Outcome::of(pair).label();
                legend.push((Swatch::Line(pen), format!("{letter}: {name}, {outcome}")));
            }
        }
        if self.pairs.len() > LETTERED.len() {
            legend.push((Swatch::Line(CROWD), counted(self.pairs.len() - LETTERED.len(), "other")));
        }
        if let Some(pair) = self.pairs.first() {
            losses.series.push(series(&step_rows(pair), BASELINE, |row| row.loss[0]));
        }
        // The control goes underneath, and the worst candidate on top.
        losses.series.reverse();
        gaps.series.reverse();

        let count = self.pairs.len();
        let title = format!("{}: {count} candidates against {}", self.scenario, self.control);
        Figure { title, legend, columns: vec![[losses, gaps]] }
    }
}
