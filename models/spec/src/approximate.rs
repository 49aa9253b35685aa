//! `approx`'s comparisons of two tensors, element by element. Their shapes must be equal.

use approx::{AbsDiffEq, RelativeEq, UlpsEq};

use crate::HostTensor;

impl AbsDiffEq for HostTensor {
    type Epsilon = f32;

    fn default_epsilon() -> f32 {
        f32::default_epsilon()
    }

    fn abs_diff_eq(&self, other: &Self, epsilon: f32) -> bool {
        self.shape == other.shape && self.values[..].abs_diff_eq(&other.values[..], epsilon)
    }
}

impl RelativeEq for HostTensor {
    fn default_max_relative() -> f32 {
        f32::default_max_relative()
    }

    fn relative_eq(&self, other: &Self, epsilon: f32, max_relative: f32) -> bool {
        self.shape == other.shape
            && self.values[..].relative_eq(&other.values[..], epsilon, max_relative)
    }
}

impl UlpsEq for HostTensor {
    fn default_max_ulps() -> u32 {
        f32::default_max_ulps()
    }

    fn ulps_eq(&self, other: &Self, epsilon: f32, max_ulps: u32) -> bool {
        self.shape == other.shape && self.values[..].ulps_eq(&other.values[..], epsilon, max_ulps)
    }
}
