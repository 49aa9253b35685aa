//! What a sum is kept in: a float, or a count of grid units.

use std::ops::AddAssign;

use super::real::Real;
use crate::DType;
use crate::backend::GRID_LIMIT;

/// Rounds floats to a grid, and remembers whether one did not fit.
#[derive(Clone, Copy)]
pub(super) struct Rounder {
    /// Adding this to a float leaves its count of units in the low bits.
    offset: f64,
    /// The or of every count plus the limit: below twice the limit if all were in range.
    seen: u64,
}

impl Rounder {
    pub(super) fn new(dtype: DType) -> Self {
        Self { offset: (3u64 << 51) as f64 * dtype.unit(), seen: 0 }
    }

    #[inline(always)]
    pub(super) fn units(&self, value: f64) -> i64 {
        (value + self.offset).to_bits().wrapping_sub(self.offset.to_bits()) as i64
    }

    #[inline(always)]
    pub(super) fn watch(&mut self, units: i64) -> i64 {
        self.seen |= units.wrapping_add(GRID_LIMIT) as u64;
        units
    }

    pub(super) fn overflowed(&self) -> bool {
        self.seen >= 2 * GRID_LIMIT as u64
    }
}

pub(super) trait Accumulator<R>: bytemuck::Pod + Send + Sync {
    const EXACT: bool;
    fn add_piece(&mut self, piece: R, rounder: &mut Rounder);
    fn add_sum(&mut self, sum: Self, rounder: &mut Rounder);

    /// Adds a piece to a sum that may have many, and so must be watched too.
    #[inline(always)]
    fn add_watched(&mut self, piece: R, rounder: &mut Rounder) {
        self.add_piece(piece, rounder);
        if Self::EXACT {
            self.add_sum(Self::zeroed(), rounder);
        }
    }
}

impl<R: Real> Accumulator<R> for R {
    const EXACT: bool = false;

    #[inline(always)]
    fn add_piece(&mut self, piece: R, _: &mut Rounder) {
        *self += piece;
    }
    #[inline(always)]
    fn add_sum(&mut self, sum: R, _: &mut Rounder) {
        *self += sum;
    }
}

/// A count of grid units.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(super) struct Units(i64);

impl AddAssign for Units {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        self.0 = self.0.wrapping_add(other.0);
    }
}

impl Accumulator<f32> for Units {
    const EXACT: bool = true;

    #[inline(always)]
    fn add_piece(&mut self, piece: f32, rounder: &mut Rounder) {
        *self += Self(rounder.watch(rounder.units(piece.into())));
    }
    #[inline(always)]
    fn add_sum(&mut self, sum: Self, rounder: &mut Rounder) {
        *self += sum;
        rounder.watch(self.0);
    }
}

/// Calls a function generic over a compute type, its accumulator and a tile's height, as an
/// accumulator's [`DType`] calls for. `$rows` is the height that fills the registers in f32.
macro_rules! in_accumulator {
    ($dtype:expr, $rows:literal, $($function:ident)::+ ($($argument:expr),*)) => {
        match $dtype {
            $crate::DType::F64 => $($function)::+::<f64, f64, 2>($($argument),*),
            $crate::DType::Grid { .. } => $($function)::+::<f32, accumulator::Units, $rows>($($argument),*),
            _ => $($function)::+::<f32, f32, $rows>($($argument),*),
        }
    };
}
pub(super) use in_accumulator;
