//! A title, a legend and columns of panels, laid out on a page.

use plotters::style::text_anchor::HPos;

use super::axis::Axis;
use super::drawing::{Drawing, Point, Shape};
use super::palette::{BAND, BAND_EDGE, INK, MARKER, MUTED, Pen};
use super::panel::{Frame, Panel};
use crate::text::{printable, shorten};

const WIDTH: i32 = 1000;
const MARGIN: i32 = 20;
/// Room for the labels of the vertical axis.
const GUTTER: i32 = 72;
const PANEL_HEIGHT: i32 = 180;
const PANEL_SPACING: i32 = 58;
const LEGEND_LINE: i32 = 20;
/// A generous average, since an SVG is shown in whatever font its reader has.
const CHARACTER_WIDTH: i32 = 7;

#[derive(Clone, Copy)]
pub(super) enum Swatch {
    Line(Pen),
    Band,
    Marker,
    Cross,
}

pub(crate) struct Figure {
    pub(super) title: String,
    pub(super) legend: Vec<(Swatch, String)>,
    /// Each column has curves above their gap, on the same steps.
    pub(super) columns: Vec<[Panel; 2]>,
}

impl Figure {
    pub(crate) fn draw(&self) -> Drawing {
        let mut drawing = Drawing { size: (0, 0), shapes: Vec::new() };
        let text = shorten(&printable(&self.title), 110);
        let title =
            Shape::Text { at: (MARGIN, 24), text, size: 15.0, colour: INK, align: HPos::Left };
        drawing.shapes.push(title);

        let top = self.draw_legend(&mut drawing, 52) + 46;
        let bottom = top + 2 * PANEL_HEIGHT + PANEL_SPACING;
        let steps = Axis::steps(self.points().map(|point| point.0));
        let column_width = (WIDTH - MARGIN) / self.columns.len().max(1) as i32;
        for (index, [upper, lower]) in self.columns.iter().enumerate() {
            let start = index as i32 * column_width;
            let left = start + GUTTER;
            let right = start + column_width - 8;
            upper.draw(&mut drawing, Frame { left, right, top, bottom: top + PANEL_HEIGHT }, steps);
            lower.draw(
                &mut drawing,
                Frame { left, right, top: bottom - PANEL_HEIGHT, bottom },
                steps,
            );
            drawing.label(((left + right) / 2, bottom + 34), "step", MUTED, HPos::Center);
        }
        drawing.size = (WIDTH as u32, (bottom + 50) as u32);
        drawing
    }

    fn points(&self) -> impl Iterator<Item = (i64, f64)> {
        self.columns.iter().flatten().flat_map(|panel| panel.points())
    }

    /// Returns how far down its last line is.
    fn draw_legend(&self, drawing: &mut Drawing, top: i32) -> i32 {
        let mut entries = self.legend.clone();
        if self.points().any(|point| !point.1.is_finite()) {
            entries.push((Swatch::Cross, "NaN or infinite".to_owned()));
        }
        let mut x = MARGIN;
        let mut y = top;
        for (swatch, text) in entries {
            let text = shorten(&printable(&text), 64);
            let width = 28 + CHARACTER_WIDTH * text.chars().count() as i32;
            if x + width > WIDTH - MARGIN {
                x = MARGIN;
                y += LEGEND_LINE;
            }
            draw_swatch(drawing, swatch, (x, y));
            drawing.label((x + 28, y), &text, MUTED, HPos::Left);
            x += width + 14;
        }
        y
    }
}

fn draw_swatch(drawing: &mut Drawing, swatch: Swatch, (x, y): Point) {
    let end = x + 20;
    match swatch {
        Swatch::Line(pen) => drawing.line(vec![(x, y), (end, y)], pen),
        Swatch::Band => {
            let outline = vec![(x, y - 5), (end, y - 5), (end, y + 5), (x, y + 5)];
            drawing.shapes.push(Shape::Area { outline, colour: BAND });
            drawing.line(vec![(x, y - 5), (end, y - 5)], BAND_EDGE);
        }
        Swatch::Marker => drawing.vertical_dashes(x + 16, y - 9, y + 9, MARKER),
        Swatch::Cross => drawing.cross((x + 14, y), INK),
    }
}
