//! What a recorder keeps of its whole tensors.

use parity_schema::recording::RecordedTensor;
use parity_spec::HostTensor;

use crate::tensors::{DistanceSums, gap_squares, row_width};

/// Tensors are stored in fp32 at most.
const ELEMENT_BYTES: u64 = 4;
/// Of the whole model: the baseline's, the candidate's, and that of the run which repeats a failure.
const STARTING_COPIES: u64 = 3;
/// Of the trained weights, at each step: gradients and new weights, in the candidate and the shadow.
const STEP_COPIES: u64 = 4;
/// Each has a row in the result for every tensor.
const MOST_KEPT_STEPS: u64 = 200;

/// How many steps' tensors fit in `budget` bytes. At least one, or there would be nothing to judge.
pub fn kept_steps(tensors: &[RecordedTensor], budget: u64) -> usize {
    let bytes = |is_wanted: fn(bool) -> bool| -> u64 {
        let wanted = tensors.iter().filter(|tensor| is_wanted(tensor.is_trained));
        ELEMENT_BYTES * wanted.map(|tensor| tensor.elements).sum::<u64>()
    };
    let room = budget.saturating_sub(STARTING_COPIES * bytes(|_| true));
    let step_bytes = STEP_COPIES * bytes(|is_trained| is_trained);
    (room / step_bytes.max(1)).clamp(1, MOST_KEPT_STEPS) as usize
}

/// What a later shadow keeps in place of a tensor: how far it is from the first shadow's.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ShadowGap {
    /// In L2.
    pub distance: f64,
    /// The share of the gap that lies along the first shadow's tensor.
    pub slope: f64,
    /// The largest gap of one row, relative to that row.
    pub worst_row: f64,
}

impl ShadowGap {
    /// `None` if their shapes differ.
    pub fn between(first: &HostTensor, later: &HostTensor) -> Option<Self> {
        if first.shape != later.shape {
            return None;
        }
        let mut sums = DistanceSums::by_rows(row_width(&first.shape));
        sums.add(&first.values, &later.values);
        let found = sums.distance();
        Some(Self {
            distance: gap_squares(&first.values, &later.values).sqrt(),
            slope: if found.baseline.norm == 0.0 { 0.0 } else { found.scale - 1.0 },
            worst_row: found.rows.worst,
        })
    }
}
