//! Turns honest runs into bounds: a `Rounding` for the tensors of one step, and a `Band` for the
//! curves. docs/verdicts.md gives the method, and how its constants were chosen.

mod band;
mod rounding;

use parity_schema::arm::Precision;

pub use self::band::Band;
pub(crate) use self::band::norm_gap;
pub use self::rounding::Rounding;
pub(crate) use self::rounding::score_gaps;

/// The least noise that a precision is granted.
struct Floors {
    tensor: f64,
    loss: f64,
    grad_norm: f64,
}

fn floors(precision: Precision) -> Floors {
    match precision {
        Precision::Bf16 => Floors { tensor: 2e-3, loss: 5e-4, grad_norm: 2.5e-3 },
        Precision::Fp32 | Precision::Fp64 => Floors { tensor: 1e-7, loss: 1e-6, grad_norm: 2e-6 },
    }
}
