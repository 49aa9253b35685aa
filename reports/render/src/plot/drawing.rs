//! Shapes in pixels, and painting them with plotters.

use std::fmt::Display;
use std::sync::LazyLock;

use plotters::prelude::{BitMapBackend, DrawingBackend, SVGBackend};
use plotters::style::text_anchor::{HPos, Pos, VPos};
use plotters::style::{Color, FontDesc, FontFamily, FontStyle, RGBColor, WHITE, register_font};

use super::palette::Pen;
use crate::RenderError;

pub(super) type Point = (i32, i32);

const FONT: &[u8] = include_bytes!("../../fonts/DejaVuSans-Latin.ttf");
/// plotters keeps one table of fonts for the process.
static FONT_IS_REGISTERED: LazyLock<bool> =
    LazyLock::new(|| register_font("sans-serif", FontStyle::Normal, FONT).is_ok());

pub(super) enum Shape {
    Line { points: Vec<Point>, pen: Pen },
    Area { outline: Vec<Point>, colour: RGBColor },
    Dot { at: Point, radius: u32, colour: RGBColor },
    Text { at: Point, text: String, size: f64, colour: RGBColor, align: HPos },
}

#[derive(Clone, Copy, PartialEq)]
enum Medium {
    Vector,
    Bitmap,
}

pub(crate) struct Drawing {
    pub(super) size: (u32, u32),
    pub(super) shapes: Vec<Shape>,
}

impl Drawing {
    pub(super) fn line(&mut self, points: Vec<Point>, pen: Pen) {
        self.shapes.push(Shape::Line { points, pen });
    }

    pub(super) fn label(&mut self, at: Point, text: &str, colour: RGBColor, align: HPos) {
        self.shapes.push(Shape::Text { at, text: text.to_owned(), size: 12.0, colour, align });
    }

    pub(super) fn cross(&mut self, (x, y): Point, colour: RGBColor) {
        let pen = Pen { colour, width: 2 };
        self.line(vec![(x - 4, y - 4), (x + 4, y + 4)], pen);
        self.line(vec![(x - 4, y + 4), (x + 4, y - 4)], pen);
    }

    pub(super) fn vertical_dashes(&mut self, x: i32, top: i32, bottom: i32, pen: Pen) {
        for y in (top..bottom).step_by(12) {
            self.line(vec![(x, y), (x, bottom.min(y + 6))], pen);
        }
    }

    pub(crate) fn svg(&self) -> Result<String, RenderError> {
        let mut svg = String::new();
        self.paint(SVGBackend::with_string(&mut svg, self.size), Medium::Vector)?;
        // plotters repeats these on every element. Quotes in text are escaped, so no name matches.
        let font = r#" font-family="sans-serif""#;
        let root = format!(r#"<svg role="img" stroke-linejoin="round"{font}"#);
        Ok(svg.replace(r#" opacity="1""#, "").replace(font, "").replacen("<svg", &root, 1))
    }

    pub(crate) fn png(&self) -> Result<Vec<u8>, RenderError> {
        if !*FONT_IS_REGISTERED {
            return Err(failed("the embedded font is damaged"));
        }
        let (width, height) = self.size;
        let mut pixels = vec![0_u8; width as usize * height as usize * 3];
        self.paint(BitMapBackend::with_buffer(&mut pixels, self.size), Medium::Bitmap)?;

        let mut bytes: Vec<u8> = Vec::new();
        let mut encoder = png::Encoder::new(&mut bytes, width, height);
        encoder.set_color(png::ColorType::Rgb);
        encoder.set_depth(png::BitDepth::Eight);
        encoder.set_compression(png::Compression::Fast);
        let mut writer = encoder.write_header().map_err(failed)?;
        writer.write_image_data(&pixels).map_err(failed)?;
        writer.finish().map_err(failed)?;
        Ok(bytes)
    }

    fn paint(&self, mut backend: impl DrawingBackend, medium: Medium) -> Result<(), RenderError> {
        let corner = (self.size.0 as i32, self.size.1 as i32);
        backend.draw_rect((0, 0), corner, &WHITE.filled(), true).map_err(failed)?;
        for shape in &self.shapes {
            let painted = match shape {
                Shape::Line { points, pen } if medium == Medium::Vector => {
                    backend.draw_path(points.iter().copied(), &pen.colour.stroke_width(pen.width))
                }
                // plotters' wide bitmap lines tear at sharp turns; thin ones side by side do not.
                Shape::Line { points, pen } => brush(pen.width).try_for_each(|(dx, dy)| {
                    let shifted = points.iter().map(|&(x, y)| (x + dx, y + dy));
                    backend.draw_path(shifted, &pen.colour.stroke_width(1))
                }),
                Shape::Area { outline, colour } => {
                    backend.fill_polygon(outline.iter().copied(), &colour.filled())
                }
                Shape::Dot { at, radius, colour } => {
                    backend.draw_circle(*at, *radius, &colour.filled(), true)
                }
                Shape::Text { at, text, size, colour, align } => {
                    // The two backends scale and place a font differently; this evens them out.
                    let (size, lowered_by) = match medium {
                        Medium::Vector => (size * 1.24, 0),
                        Medium::Bitmap => ((size * 7.0 / 6.0).round(), 2),
                    };
                    let font = FontDesc::new(FontFamily::SansSerif, size, FontStyle::Normal);
                    let style = font.color(colour).pos(Pos::new(*align, VPos::Center));
                    backend.draw_text(text, &style, (at.0, at.1 + lowered_by))
                }
            };
            painted.map_err(failed)?;
        }
        backend.present().map_err(failed)
    }
}

/// The offsets of a cross-shaped brush.
fn brush(width: u32) -> impl Iterator<Item = Point> {
    let width = width as i32;
    let offsets = (0..width).map(move |index| index - width / 2).filter(|&offset| offset != 0);
    offsets.flat_map(|offset| [(offset, 0), (0, offset)]).chain([(0, 0)])
}

fn failed(cause: impl Display) -> RenderError {
    RenderError::encoding("a plot", cause)
}
