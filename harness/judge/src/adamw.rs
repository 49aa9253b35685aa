//! How far fp32 rounding can move the results of one step of AdamW.
//!
//! A rank works the step out again in f64 where its tensors are, and records how much of each
//! allowance it has used.

/// The largest relative error of one fp32 operation.
pub(crate) const FP32_ROUNDOFF: f64 = f32::EPSILON as f64 / 2.0;

/// Below this a device may flush a result to zero.
pub const LEAST_ERROR: f64 = 1e-37;
/// A weight is rounded in its decay factor, in the product with it, and in the subtraction.
pub const WEIGHT_ERROR: f64 = 3.0 * FP32_ROUNDOFF;
/// Its change is rounded in the rate, both bias corrections, the root, `eps` and the quotients.
pub const CHANGE_ERROR: f64 = 12.0 * FP32_ROUNDOFF;
/// The running mean is rounded in clipping, in both of its factors and products, and in the sum.
pub const MEAN_ERROR: f64 = 6.0 * FP32_ROUNDOFF;
/// The running square has those, and squaring doubles the error of clipping.
pub const SQUARE_ERROR: f64 = 10.0 * FP32_ROUNDOFF;

/// The error that the audit lets pass, relative to a weight and its change, or to a moment.
pub(crate) const AUDIT_SENSITIVITY: f64 = CHANGE_ERROR;
