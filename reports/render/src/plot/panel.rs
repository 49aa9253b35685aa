//! One set of axes, with its curves.

use plotters::style::text_anchor::HPos;

use super::axis::Axis;
use super::decimate::decimate;
use super::drawing::{Drawing, Point, Shape};
use super::palette::{BAND, BAND_EDGE, FRAME, GRID, INK, MARKER, MUTED, Pen};

/// Closer than this, the crosses that mark NaN would merge.
const CROSS_SPACING: i32 = 12;

pub(super) struct Series {
    pub(super) points: Vec<(i64, f64)>,
    pub(super) pen: Pen,
    /// Written beside the line, so that it can be found without its colour.
    pub(super) letter: Option<char>,
}

#[derive(Clone, Copy, Default)]
pub(super) enum Scale {
    #[default]
    Linear,
    Log,
}

#[derive(Default)]
pub(super) struct Panel {
    pub(super) heading: &'static str,
    pub(super) scale: Scale,
    /// Later ones are drawn on top.
    pub(super) series: Vec<Series>,
    /// The largest value allowed at each step, shaded from below.
    pub(super) band: Vec<(i64, f64)>,
    pub(super) marked_step: Option<i64>,
}

/// Where a panel's axes lie, in pixels.
#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub(super) left: i32,
    pub(super) right: i32,
    pub(super) top: i32,
    pub(super) bottom: i32,
}

impl Frame {
    fn x(self, fraction: f64) -> i32 {
        self.left + (fraction * f64::from(self.right - self.left)).round() as i32
    }

    fn y(self, fraction: f64) -> i32 {
        self.bottom - (fraction * f64::from(self.bottom - self.top)).round() as i32
    }
}

impl Panel {
    pub(super) fn points(&self) -> impl Iterator<Item = (i64, f64)> {
        self.series.iter().flat_map(|series| series.points.iter().copied())
    }

    pub(super) fn draw(&self, drawing: &mut Drawing, frame: Frame, steps: Axis) {
        let values = self.points().chain(self.band.iter().copied()).map(|point| point.1);
        let axis = match self.scale {
            Scale::Linear => Axis::linear(values),
            Scale::Log => Axis::log(values),
        };
        let x = |step: i64| frame.x(steps.fraction(step as f64));
        let y = |value: f64| value.is_finite().then(|| frame.y(axis.fraction(value)));
        let to_pixels = |points: &[(i64, f64)]| -> Vec<(i32, Option<i32>)> {
            points.iter().map(|&(step, value)| (x(step), y(value))).collect()
        };

        for segment in decimate(&to_pixels(&self.band)) {
            draw_band(drawing, frame, &segment);
        }
        draw_axes(drawing, frame, steps, axis);
        drawing.label((frame.left, frame.top - 14), self.heading, INK, HPos::Left);
        if let Some(step) = self.marked_step {
            drawing.vertical_dashes(x(step), frame.top, frame.bottom, MARKER);
        }
        for series in &self.series {
            draw_series(drawing, frame, series, &to_pixels(&series.points));
        }
        if let Some(remark) = self.remark() {
            drawing.label((frame.x(0.5), frame.y(0.5)), remark, MUTED, HPos::Center);
        }
    }

    /// Words for a panel that would otherwise look empty.
    fn remark(&self) -> Option<&'static str> {
        let is_gap = matches!(self.scale, Scale::Log);
        if self.points().next().is_none() {
            Some(if is_gap { "no step that both arms have" } else { "no steps" })
        } else if self.points().all(|point| !point.1.is_finite()) {
            Some("no finite value at any step")
        } else if is_gap && self.points().all(|point| point.1 == 0.0) {
            Some("the gap is exactly 0 at every step")
        } else {
            None
        }
    }
}

fn draw_axes(drawing: &mut Drawing, frame: Frame, steps: Axis, values: Axis) {
    let Frame { left, right, top, bottom } = frame;
    for (fraction, label) in values.ticks() {
        let y = frame.y(fraction);
        drawing.line(vec![(left, y), (right, y)], GRID);
        drawing.label((left - 8, y), &label, MUTED, HPos::Right);
    }
    // One path draws both axes and the ticks, which keeps a page of many plots small.
    let mut outline = vec![(left, top), (left, bottom)];
    for (fraction, label) in steps.ticks() {
        let x = frame.x(fraction);
        outline.extend([(x, bottom), (x, bottom + 4), (x, bottom)]);
        drawing.label((x, bottom + 15), &label, MUTED, HPos::Center);
    }
    outline.push((right, bottom));
    drawing.line(outline, FRAME);
}

fn draw_band(drawing: &mut Drawing, frame: Frame, segment: &[Point]) {
    let columns = segment.chunk_by(|one, next| one.0 == next.0);
    let mut edge: Vec<Point> = columns.filter_map(|column| column.iter().copied().min()).collect();
    if let [(x, y)] = edge[..] {
        edge = vec![(x - 6, y), (x + 6, y)];
    }
    let (Some(first), Some(last)) = (edge.first(), edge.last()) else { return };
    let mut outline = edge.clone();
    outline.extend([(last.0, frame.bottom), (first.0, frame.bottom)]);
    drawing.shapes.push(Shape::Area { outline, colour: BAND });
    drawing.line(edge, BAND_EDGE);
}

fn draw_series(
    drawing: &mut Drawing,
    frame: Frame,
    series: &Series,
    placed: &[(i32, Option<i32>)],
) {
    let Pen { colour, width } = series.pen;
    for segment in decimate(placed) {
        match segment[..] {
            [at] => drawing.shapes.push(Shape::Dot { at, radius: width / 2 + 2, colour }),
            _ => drawing.line(segment, series.pen),
        }
    }

    // The wide baseline's crosses go in a row of their own, or the candidate's would hide them.
    let row = frame.top + if width > 2 { 19 } else { 7 };
    let mut free_from = i32::MIN;
    for &(x, y) in placed {
        if y.is_none() && x >= free_from {
            drawing.cross((x, row), colour);
            free_from = x + CROSS_SPACING;
        }
    }

    if let Some(letter) = series.letter {
        // Each letter sits further along than the one before, so that they do not pile up.
        let eighths = 2 + (letter as usize).saturating_sub('A' as usize);
        if let Some(&(x, Some(y))) = placed.get(placed.len() * eighths / 8) {
            drawing.shapes.push(Shape::Dot { at: (x, y), radius: 4, colour });
            drawing.label((x, y - 13), &letter.to_string(), INK, HPos::Center);
        }
    }
}
