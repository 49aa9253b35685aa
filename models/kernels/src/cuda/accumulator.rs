//! Adding a piece to a float sum, or to a count of grid units.

use cubecl::prelude::*;

use crate::backend::GRID_LIMIT;

/// With `exact`, `A` is `i64` and `per_unit` is the number of grid units in 1.
#[cube]
pub(super) fn add_piece<C: Float, A: Numeric>(
    sum: A,
    piece: C,
    per_unit: f32,
    overflow: &mut Array<i64>,
    #[comptime] exact: bool,
) -> A {
    if exact {
        let units = f32::round(f32::cast_from(piece) * per_unit);
        let total = i64::cast_from(sum) + i64::cast_from(units);
        let limit = comptime!(GRID_LIMIT as f32);
        let fits = f32::abs(units) < limit && f32::abs(f32::cast_from(total)) < limit;
        if !fits {
            overflow[0] = 1i64;
        }
        A::cast_from(total)
    } else {
        sum + A::cast_from(piece)
    }
}
