//! Sums that take their terms as they happen to come, as atomics do. The order is drawn afresh for
//! each sum from the system's entropy, so no two runs share one.

use std::hash::{BuildHasher, RandomState};

use parity_kernels::{Reduce, Tensor};
use parity_nn::{Collective, Failure, Place};
use parity_spec::digest::mix;

fn draw() -> u64 {
    RandomState::new().hash_one(())
}

fn add_shuffled(terms: &[Tensor], seed: u64) -> Tensor {
    let mut order = Vec::from_iter(0..terms.len());
    order.sort_by_key(|&index| mix(seed.wrapping_add(index as u64)));
    order[1..].iter().fold(terms[order[0]].clone(), |sum, &index| sum.plus(&terms[index]))
}

/// Of terms that one rank has.
pub(crate) fn add(terms: &[Tensor]) -> Tensor {
    add_shuffled(terms, draw())
}

/// An all-reduce or a reduce-scatter, made of the collectives that `run` does. Every member takes
/// the same order.
pub(super) fn reduce(
    collective: &Collective,
    place: Place,
    x: Tensor,
    run: impl Fn(&Collective, Tensor) -> Result<Tensor, Failure>,
) -> Result<Tensor, Failure> {
    let own_seed = x.device().from_i64(&[draw() as i64]);
    let seed = run(&Collective::AllReduce(Reduce::Max), own_seed)?.to_i64()?[0];
    let rows = x.rows();
    let all = run(&Collective::AllGather, x)?;
    let terms = (0..place.size).map(|member| all.row_range(member * rows..(member + 1) * rows));
    let sum = add_shuffled(&Vec::from_iter(terms), seed as u64);
    if *collective != Collective::ReduceScatter {
        return Ok(sum);
    }
    let share = rows / place.size;
    Ok(sum.row_range(place.index * share..(place.index + 1) * share))
}
