//! A pair's figure: both losses above their gap, and beside them the same for the gradient norm.

use parity_schema::judged::JudgedPair;
use parity_schema::result::Expected;

use super::figure::{Figure, Swatch};
use super::palette::{BASELINE, CANDIDATE, GAP, Pen};
use super::panel::{Panel, Scale, Series};
use crate::outcome::{Outcome, arm_label};
use crate::steps::{StepRow, judged_rows};

pub(crate) fn pair_figure(pair: &JudgedPair) -> Figure {
    let rows = judged_rows(pair);
    let mut columns = vec![loss_column(pair, &rows)];
    if rows.iter().any(|row| row.grad_norm.iter().any(Option::is_some)) {
        columns.push(grad_norm_column(pair, &rows));
    }

    let role = if pair.shadow.is_some() { "baseline's shadow" } else { "baseline" };
    let mut legend = vec![
        (Swatch::Line(BASELINE), format!("{role}: {}", arm_label(&pair.baseline))),
        (Swatch::Line(CANDIDATE), format!("candidate: {}", arm_label(&pair.candidate))),
    ];
    if pair.band.is_some() {
        let name = match pair.expected {
            Expected::Tolerance => "tolerance",
            Expected::Printed => "printed precision",
            Expected::Bitwise | Expected::Noise | Expected::Diverge => "noise band",
        };
        legend.push((Swatch::Band, name.to_owned()));
    }
    if let Some(step) = pair.judged_through_step {
        legend.push((Swatch::Marker, format!("judged through step {step}")));
    }

    let outcome = Outcome::of(pair).label();
    let title =
        format!("{}: {} · {outcome}, {}", pair.scenario, pair.name, pair.verdict_in_words());
    Figure { title, legend, columns }
}

fn loss_column(pair: &JudgedPair, rows: &[StepRow]) -> [Panel; 2] {
    let curves = Panel {
        heading: "Loss",
        series: vec![
            series(rows, BASELINE, |row| row.loss[0]),
            series(rows, CANDIDATE, |row| row.loss[1]),
        ],
        ..Panel::default()
    };
    let gap = Panel {
        heading: "Loss gap, log scale",
        scale: Scale::Log,
        series: vec![series(rows, GAP, StepRow::loss_gap)],
        band: pair.band.as_ref().map(|it| by_step(&it.steps, &it.loss)).unwrap_or_default(),
        marked_step: pair.judged_through_step,
    };
    [curves, gap]
}

fn grad_norm_column(pair: &JudgedPair, rows: &[StepRow]) -> [Panel; 2] {
    let curves = Panel {
        heading: "Gradient norm",
        series: vec![
            series(rows, BASELINE, |row| row.grad_norm[0]),
            series(rows, CANDIDATE, |row| row.grad_norm[1]),
        ],
        ..Panel::default()
    };
    let gap = Panel {
        heading: "Relative gap in gradient norm, log scale",
        scale: Scale::Log,
        series: vec![series(rows, GAP, StepRow::grad_norm_gap)],
        band: pair.band.as_ref().map(|it| by_step(&it.steps, &it.grad_norm)).unwrap_or_default(),
        marked_step: None,
    };
    [curves, gap]
}

/// The steps at which `value` gives one.
pub(super) fn series(rows: &[StepRow], pen: Pen, value: fn(&StepRow) -> Option<f64>) -> Series {
    let points = rows.iter().filter_map(|row| Some((row.step, value(row)?))).collect();
    Series { points, pen, letter: None }
}

fn by_step(steps: &[i64], values: &[f64]) -> Vec<(i64, f64)> {
    steps.iter().copied().zip(values.iter().copied()).collect()
}
