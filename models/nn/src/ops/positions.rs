//! Where a microbatch's tokens stand: the angles that RoPE turns them by, and the keys that they see.

use parity_kernels::{Device, Tensor};
use parity_spec::Rope;

use crate::Numerics;

pub(crate) struct Positions {
    /// `[seq_len, width]`: RoPE's cosines, then its sines.
    pub(super) angles: Tensor,
    /// Of each token.
    pub(super) in_sequence: Tensor,
    on_host: Vec<usize>,
}

impl Positions {
    pub(crate) fn new(
        rope: &Rope,
        device: &Device,
        numerics: Numerics,
        positions: &[usize],
    ) -> Self {
        let length = positions.iter().max().map_or(0, |last| last + 1);
        let mut angles = Vec::new();
        for position in 0..length {
            for wave in [f64::cos, f64::sin] {
                for frequency in &rope.frequencies {
                    angles.push(rope.magnitude * wave(position as f64 * frequency));
                }
            }
        }
        let shape = [length, 2 * rope.frequencies.len()];
        Self {
            angles: device.from_f64(&angles, shape, numerics.activations.compute()),
            in_sequence: column(device, positions.iter().copied()),
            on_host: positions.to_vec(),
        }
    }

    /// Each token's position, counted from where its document `starts`.
    pub(super) fn in_documents(&self, starts: Option<&[usize]>) -> Tensor {
        let Some(starts) = starts else { return self.in_sequence.clone() };
        let positions = self.on_host.iter().zip(starts).map(|(position, start)| position - start);
        column(self.in_sequence.device(), positions)
    }

    /// The first key that each token sees. `None` with neither documents nor a window.
    pub(super) fn first_keys(
        &self,
        starts: Option<&[usize]>,
        window: Option<usize>,
    ) -> Option<Tensor> {
        let first_key = |(token, &position): (usize, &usize)| {
            let in_window = window.map_or(0, |window| (position + 1).saturating_sub(window));
            in_window.max(starts.map_or(0, |starts| starts[token]))
        };
        let first_keys = self.on_host.iter().enumerate().map(first_key);
        let is_masked = starts.is_some() || window.is_some();
        is_masked.then(|| column(self.in_sequence.device(), first_keys))
    }
}

fn column(device: &Device, values: impl Iterator<Item = usize>) -> Tensor {
    device.from_i64(&Vec::from_iter(values.map(|value| value as i64)))
}
