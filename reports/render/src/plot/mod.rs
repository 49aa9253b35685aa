//! Plots. A [`Figure`] says what to show, a drawing says where in pixels, and plotters paints that
//! as SVG or PNG.
//!
//! The axes are our own: plotters' never return on some of the ranges that matter most here, such
//! as a log scale over a gap that is always zero.

mod axis;
mod decimate;
mod drawing;
mod figure;
mod overlay;
mod pair;
mod palette;
mod panel;

pub(crate) use figure::Figure;
pub(crate) use overlay::shared_baselines;
pub(crate) use pair::pair_figure;
