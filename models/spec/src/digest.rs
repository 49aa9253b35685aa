//! Digests that do not depend on how a tensor is split.
//!
//! A digest is the wrapping sum of a hash of each element's position and bits, so ranks digest
//! their own shards and add the results. It detects accidents; it is not cryptographic.

/// The SplitMix64 finaliser.
pub fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// One element's share of a digest.
pub fn element(position: usize, bits: u32) -> u64 {
    mix((position as u64 + 1).rotate_left(32) ^ u64::from(bits))
}

/// Digests consecutive elements, the first of which is at `start` in the whole tensor.
pub fn of_floats(start: usize, values: &[f32]) -> u64 {
    // Adding zero turns -0 into 0: a sum across ranks does not keep the sign of a zero.
    let shares = (start..).zip(values).map(|(at, value)| element(at, (value + 0.0).to_bits()));
    shares.fold(0, u64::wrapping_add)
}

/// Digests consecutive token ids, the first of which is at `start`.
pub fn of_ids(start: usize, ids: &[u32]) -> u64 {
    (start..).zip(ids).map(|(at, &id)| element(at, id)).fold(0, u64::wrapping_add)
}

/// Digests a batch from the digests of its sequences' inputs. Order and repeats do not count, so
/// that every rank may report all that it saw.
pub fn of_batch(sequences: impl IntoIterator<Item = u64>) -> u64 {
    let distinct: std::collections::BTreeSet<u64> = sequences.into_iter().collect();
    distinct.into_iter().map(mix).fold(0, u64::wrapping_add)
}

/// One digest for an ordered list of them.
pub fn of_list(digests: impl IntoIterator<Item = u64>) -> u64 {
    digests.into_iter().fold(0, |all, one| mix(all.wrapping_add(1)) ^ one)
}

/// The XXH3 hash of the text's bytes, the same on every platform.
pub fn of_text(text: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(text.as_bytes())
}

/// Sixteen lowercase digits, as digests are written in files.
pub fn hex(digest: u64) -> String {
    format!("{digest:016x}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_add_up_and_any_change_shows() {
        let values = [0.0, 1.5, -2.0, 0.0];
        let whole = of_floats(0, &values);
        assert_eq!(of_floats(0, &values[..1]).wrapping_add(of_floats(1, &values[1..])), whole);
        assert_ne!(of_floats(0, &[1.5, 0.0, -2.0, 0.0]), whole);
        assert_ne!(of_floats(0, &[0.0, 1.5f32.next_up(), -2.0, 0.0]), whole);
        assert_ne!(of_floats(0, &values[..3]), whole);
    }
}
