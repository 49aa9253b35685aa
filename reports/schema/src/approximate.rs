//! `approx`'s comparisons of two curves. Their steps must be equal, and so must the steps that have a
//! norm.

use approx::{AbsDiffEq, RelativeEq, UlpsEq};

use crate::record::Curve;

fn agree(one: &Curve, other: &Curve, are_near: impl Fn(&f64, &f64) -> bool) -> bool {
    let norms_agree = |norms: (&Option<f64>, &Option<f64>)| match norms {
        (Some(one), Some(other)) => are_near(one, other),
        (one, other) => one == other,
    };
    one.steps == other.steps
        && one.loss.len() == other.loss.len()
        && one.grad_norm.len() == other.grad_norm.len()
        && one.loss.iter().zip(&other.loss).all(|(one, other)| are_near(one, other))
        && one.grad_norm.iter().zip(&other.grad_norm).all(norms_agree)
}

impl AbsDiffEq for Curve {
    type Epsilon = f64;

    /// fp32's, since that is what a loss is computed in.
    fn default_epsilon() -> f64 {
        f32::EPSILON.into()
    }

    fn abs_diff_eq(&self, other: &Self, epsilon: f64) -> bool {
        agree(self, other, |one, other| one.abs_diff_eq(other, epsilon))
    }
}

impl RelativeEq for Curve {
    fn default_max_relative() -> f64 {
        f32::EPSILON.into()
    }

    fn relative_eq(&self, other: &Self, epsilon: f64, max_relative: f64) -> bool {
        agree(self, other, |one, other| one.relative_eq(other, epsilon, max_relative))
    }
}

/// Units in the last place are fp32's too.
impl UlpsEq for Curve {
    fn default_max_ulps() -> u32 {
        f32::default_max_ulps()
    }

    fn ulps_eq(&self, other: &Self, epsilon: f64, max_ulps: u32) -> bool {
        agree(self, other, |&one, &other| {
            (one as f32).ulps_eq(&(other as f32), epsilon as f32, max_ulps)
        })
    }
}
