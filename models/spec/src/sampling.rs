//! How a sample of activations is taken, so that any two arms' samples line up. `samples.py` takes
//! them in the same way.

use crate::digest::mix;

/// A wider row is folded to this width, with random signs, which keeps its distances.
pub const MOST_CHANNELS: usize = 128;
/// A key is stored as two fp32 values, each of which holds so many bits exactly.
const HALF_KEY_BITS: u32 = 24;

/// Names a token, or a row that is not of tokens. Those with the lowest keys are kept.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct Key(u64);

impl Key {
    /// From the [digest](crate::digest) of its values.
    pub fn of_row(row: u64) -> Self {
        Self(mix(row) % (1 << (2 * HALF_KEY_BITS)))
    }

    /// From the digest of its document's ids, and its place there.
    pub fn of_token(document: u64, position: usize) -> Self {
        Self::of_row(mix(position as u64 + 1) ^ mix(document))
    }

    /// The values that its row of a sample begins with.
    pub fn columns(self) -> [f32; 2] {
        [self.0 >> HALF_KEY_BITS, self.0 % (1 << HALF_KEY_BITS)].map(|half| half as f32)
    }
}

/// The part of a row that begins at `first_column`, folded. Values that are not finite are left out.
pub fn folded(values: &[f32], first_column: usize) -> [f32; MOST_CHANNELS] {
    let mut sums = [0.0; MOST_CHANNELS];
    for (column, value) in (first_column..).zip(values).filter(|(_, value)| value.is_finite()) {
        let sign = if mix(column as u64 + 1) & 1 == 1 { 1.0 } else { -1.0 };
        sums[column % MOST_CHANNELS] += sign * value;
    }
    sums
}
