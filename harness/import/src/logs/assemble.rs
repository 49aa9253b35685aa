//! Turns the chosen columns into a curve, and accounts for what did not make it in.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::mem;

use parity_schema::record::{Curve, Resolution};
use parity_schema::words::counted;

use super::collector::{Collector, Column, MissingValue};
use super::error::{LogErrorKind, Problem, on_line};
use super::names::StepKey;
use super::series::Point;
use super::{Log, WholeLog, choose, precision};

pub(super) fn assemble(mut log: Collector, format: &'static str) -> Result<WholeLog, Problem> {
    let loss = choose::loss(&mut log)?;
    let (key, points) = loss_points(&mut log.columns[loss], &mut log.warnings)?;
    let exact = log.exact;
    let units = |points: &[Point]| if exact { Vec::new() } else { precision::resolution(points) };
    let mut resolution = Resolution { loss: units(&points), grad_norm: Vec::new() };
    let mut curve = Curve {
        steps: points.iter().map(|point| point.step).collect(),
        loss: points.iter().map(|point| point.value).collect(),
        grad_norm: Vec::new(),
    };
    let blank_steps = blank_steps(&log.columns[loss], key, &points);
    drop(points);
    if let Some(norm) = choose::grad_norm(&mut log, loss) {
        let points = norm_points(&mut log.columns[norm], key, &mut log.warnings);
        join_norms(&points, &units(&points), &mut curve, &mut resolution);
    }
    let metric = format!("{}{}", log.columns[loss].name, log.request.selector.suffix());
    let log = Log { curve, resolution, format, metric, warnings: log.warnings };
    Ok(WholeLog { log, blank_steps })
}

/// The steps that have a line, and no loss on it.
fn blank_steps(column: &Column, key: StepKey, points: &[Point]) -> Vec<i64> {
    if let (StepKey::Order, Some(first), Some(last)) = (key, points.first(), points.last()) {
        // Values that are numbered in order leave no hole, so the run was longer by as many.
        let blanks = column.empty.iter().filter(|blank| blank.line > first.line);
        return (last.step + 1..).take(blanks.count()).collect();
    }
    let is_unfilled = |step: &i64| points.binary_search_by_key(step, |point| point.step).is_err();
    let steps = column.empty.iter().filter_map(|blank| blank.step).filter(is_unfilled);
    Vec::from_iter(BTreeSet::from_iter(steps))
}

fn loss_points(
    column: &mut Column,
    warnings: &mut Vec<String>,
) -> Result<(StepKey, Vec<Point>), Problem> {
    let mut all = mem::take(&mut column.series);
    let name = &column.name;
    all.sort_by_key(|(key, series)| (series.count, Reverse(*key)));
    let Some((key, series)) = all.pop() else {
        let message = format!("`{name}` is no series of numbers; pass another --metric");
        return Err(Problem::new(LogErrorKind::UnknownMetric, message));
    };
    let points = series.finish(name, warnings)?;

    // Another rank's line may stand in for one that was garbled.
    let is_unfilled = |missing: &&MissingValue| {
        missing
            .step
            .is_none_or(|step| points.binary_search_by_key(&step, |point| point.step).is_err())
    };
    if let Some(missing) = column.unreadable.iter().find(is_unfilled) {
        return Err(missing.refusal(name));
    }
    warn_of_unreadable(column, warnings);
    if let Some(first) = column.empty.iter().find(is_unfilled) {
        warnings.push(format!(
            "left out {} with no `{name}`{}; some programs write NaN that way",
            counted(column.empty.iter().filter(is_unfilled).count(), "step"),
            on_line(first.line)
        ));
    }
    let without_step =
        column.unnumbered.count + all.iter().map(|(_, series)| series.count).sum::<usize>();
    if without_step > 0 {
        warnings.push(format!(
            "left out {} of `{name}` with no step, or with another kind of step{}",
            counted(without_step, "value"),
            on_line(column.unnumbered.first_line)
        ));
    }
    let counting = match key {
        StepKey::Order => "its values are numbered from 1, whatever the logging interval",
        StepKey::Epoch => "its epochs stand for steps",
        StepKey::ProgressBar => "a progress bar's count stands for it, and bars skip and round",
        _ => return Ok((key, points)),
    };
    warnings.push(format!("`{name}` is read with no step: {counting}"));
    Ok((key, points))
}

/// Ambiguous norms do not keep the loss from being compared.
fn norm_points(column: &mut Column, key: StepKey, warnings: &mut Vec<String>) -> Vec<Point> {
    warn_of_unreadable(column, warnings);
    let series = mem::take(&mut column.series).into_iter().find(|(known, _)| *known == key);
    let points = series.and_then(|(_, series)| series.finish(&column.name, warnings).ok());
    if points.is_none() {
        warnings.push(format!("left out `{}`, which does not have one value a step", column.name));
    }
    points.unwrap_or_default()
}

fn warn_of_unreadable(column: &Column, warnings: &mut Vec<String>) {
    if let Some(first) = column.unreadable.first() {
        warnings.push(format!(
            "left out {} of `{}`, such as `{}`{}",
            counted(column.unreadable.len(), "unreadable value"),
            column.name,
            first.text,
            on_line(first.line)
        ));
    }
}

/// `units` is empty, or as long as `norms`.
fn join_norms(norms: &[Point], units: &[f64], curve: &mut Curve, resolution: &mut Resolution) {
    let mut next = 0;
    for &step in &curve.steps {
        while norms.get(next).is_some_and(|norm| norm.step < step) {
            next += 1;
        }
        let norm = norms.get(next).filter(|norm| norm.step == step);
        curve.grad_norm.push(norm.map(|norm| norm.value));
        if !units.is_empty() {
            resolution.grad_norm.push(if norm.is_some() { units[next] } else { 0.0 });
        }
    }
    if curve.grad_norm.iter().all(Option::is_none) {
        curve.grad_norm = Vec::new();
        resolution.grad_norm = Vec::new();
    }
}
