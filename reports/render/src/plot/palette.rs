//! Colours, after Okabe and Ito's set for colour-blind readers. Lines also differ in width or carry
//! a letter, so that colour is never the only cue.

use plotters::style::RGBColor;

#[derive(Clone, Copy)]
pub(super) struct Pen {
    pub(super) colour: RGBColor,
    pub(super) width: u32,
}

pub(super) const INK: RGBColor = RGBColor(0x1f, 0x29, 0x33);
pub(super) const MUTED: RGBColor = RGBColor(0x5b, 0x66, 0x72);
pub(super) const BAND: RGBColor = RGBColor(0xdc, 0xee, 0xe8);

pub(super) const GRID: Pen = Pen { colour: RGBColor(0xe3, 0xe7, 0xeb), width: 1 };
pub(super) const FRAME: Pen = Pen { colour: RGBColor(0x9a, 0xa5, 0xb1), width: 1 };
pub(super) const MARKER: Pen = Pen { colour: MUTED, width: 1 };
pub(super) const BAND_EDGE: Pen = Pen { colour: RGBColor(0x5f, 0xb3, 0x9a), width: 1 };
/// Wide and pale, so that it still shows under a candidate that equals it.
pub(super) const BASELINE: Pen = Pen { colour: RGBColor(0x8e, 0xcb, 0xf0), width: 6 };
pub(super) const CANDIDATE: Pen = Pen { colour: RGBColor(0xb8, 0x4a, 0x00), width: 2 };
pub(super) const GAP: Pen = Pen { colour: INK, width: 2 };
pub(super) const CROWD: Pen = Pen { colour: RGBColor(0xb4, 0xbc, 0xc5), width: 1 };

/// For the candidates that an overlay names.
pub(super) const LETTERED: [(char, RGBColor); 6] = [
    ('A', RGBColor(0xd5, 0x5e, 0x00)),
    ('B', RGBColor(0x00, 0x72, 0xb2)),
    ('C', RGBColor(0x00, 0x9e, 0x73)),
    ('D', RGBColor(0xcc, 0x79, 0xa7)),
    ('E', RGBColor(0xe6, 0x9f, 0x00)),
    ('F', INK),
];
