//! The matrix product's inner loop in AVX-512, where a register holds all of [`LANES`]. The
//! compiler turns the plain loop into gathers there, which are ten times slower. The sums and their
//! order are the plain loop's, and so are the bits.

use super::simd::{LANES, Lanes};

/// The rows of a tile that keep both multiply-add units busy.
pub(super) const ROWS: usize = 8;

pub(super) fn is_available() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// `out[i][j] = sum over k of a(k, i) * b[k][j]`. `None` on other processors.
#[allow(unsafe_code, unused_variables)]
#[inline(always)]
pub(super) fn tile(
    a: impl Fn(usize, usize) -> f32,
    b: &[Lanes<f32>],
) -> Option<[Lanes<f32>; ROWS]> {
    #[cfg(target_arch = "x86_64")]
    if is_available() {
        // SAFETY: the processor has AVX-512.
        return Some(unsafe { in_registers(a, b) });
    }
    None
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
#[allow(unsafe_code)]
fn in_registers(a: impl Fn(usize, usize) -> f32, b: &[Lanes<f32>]) -> [Lanes<f32>; ROWS] {
    use std::arch::x86_64::{__m512, _mm512_fmadd_ps, _mm512_set1_ps, _mm512_setzero_ps};
    use std::mem::transmute;

    let mut tile = [_mm512_setzero_ps(); ROWS];
    for (k, &b) in b.iter().enumerate() {
        // SAFETY: both types are 16 floats, and any bits are valid.
        let b = unsafe { transmute::<[f32; LANES], __m512>(b) };
        for (row, sum) in tile.iter_mut().enumerate() {
            *sum = _mm512_fmadd_ps(_mm512_set1_ps(a(k, row)), b, *sum);
        }
    }
    // SAFETY: as above.
    unsafe { transmute::<[__m512; ROWS], [Lanes<f32>; ROWS]>(tile) }
}
