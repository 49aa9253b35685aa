//! The matrix product's inner loops in AVX-512. The compiler turns the plain loops into gathers
//! there, which are ten times slower. The sums and their order are the plain loop's, and so are the
//! bits.

use super::real::Real;

/// A register's size. A tile's row fills at most [`MOST_REGISTERS`] of them.
pub(super) const BYTES: usize = 64;
const MOST_REGISTERS: usize = 4;

#[inline(always)]
pub(super) fn is_available() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// `out[i][j] = sum over k of a(k, i) * b[k][j]`. `None` on other processors.
#[allow(unsafe_code, unused_variables)]
#[inline(always)]
pub(super) fn tile<R: Real, const M: usize, const W: usize>(
    a: impl Fn(usize, usize) -> R,
    b: &[[R; W]],
) -> Option<[[R; W]; M]> {
    const { assert!(size_of::<[R; W]>().is_multiple_of(BYTES)) };
    const { assert!(size_of::<[R; W]>() <= MOST_REGISTERS * BYTES) };
    #[cfg(target_arch = "x86_64")]
    if is_available() {
        // SAFETY: the processor has AVX-512.
        return Some(unsafe { avx512::tile(a, b) });
    }
    None
}

/// Sets `panel[k][j]` to `lines[j][k]`, for as many terms as fill whole registers. Returns how many
/// that is, and 0 on other processors.
#[allow(unsafe_code, unused_variables)]
#[inline(always)]
pub(super) fn transpose<R: Real, const W: usize>(lines: &[&[R]; W], panel: &mut [[R; W]]) -> usize {
    #[cfg(target_arch = "x86_64")]
    if size_of::<[R; W]>().is_multiple_of(BYTES) && is_available() {
        // SAFETY: the processor has AVX-512.
        return unsafe { avx512::transpose(lines, panel) };
    }
    0
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx512 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{BYTES, MOST_REGISTERS, Real};

    /// A register holds f32 or f64 values, as `R` says.
    const fn is_single<R>() -> bool {
        size_of::<R>() == size_of::<f32>()
    }

    #[inline(always)]
    fn load<R: Real>(values: &[R], register: usize) -> __m512 {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        // SAFETY: both types are 64 bytes, and any bits are valid.
        unsafe { transmute::<[u8; BYTES], __m512>(bytes.as_chunks().0[register]) }
    }

    #[inline(always)]
    fn store<R: Real>(values: &mut [R], register: usize, from: __m512) {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(values);
        // SAFETY: as above.
        bytes.as_chunks_mut().0[register] = unsafe { transmute::<__m512, [u8; BYTES]>(from) };
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn multiply_add<R: Real>(a: R, b: __m512, sum: __m512) -> __m512 {
        if is_single::<R>() {
            return _mm512_fmadd_ps(_mm512_set1_ps(bytemuck::cast(a)), b, sum);
        }
        let [b, sum] = [_mm512_castps_pd(b), _mm512_castps_pd(sum)];
        _mm512_castpd_ps(_mm512_fmadd_pd(_mm512_set1_pd(bytemuck::cast(a)), b, sum))
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    pub(super) fn tile<R: Real, const M: usize, const W: usize>(
        a: impl Fn(usize, usize) -> R,
        b: &[[R; W]],
    ) -> [[R; W]; M] {
        let registers = size_of::<[R; W]>() / BYTES;
        let mut sums = [[_mm512_setzero_ps(); MOST_REGISTERS]; M];
        for (k, b) in b.iter().enumerate() {
            for (row, sums) in sums.iter_mut().enumerate() {
                for (register, sum) in sums[..registers].iter_mut().enumerate() {
                    *sum = multiply_add(a(k, row), load(b, register), *sum);
                }
            }
        }
        let mut tile = [[R::ZERO; W]; M];
        for (row, sums) in tile.iter_mut().zip(&sums) {
            for (register, &sum) in sums[..registers].iter().enumerate() {
                store(row, register, sum);
            }
        }
        tile
    }

    /// The indices that take values from two registers in turn, starting at the 32-bit lane `first`.
    const fn interleaving<R>(first: usize) -> __m512i {
        let lanes_each = size_of::<R>() / size_of::<f32>();
        let mut indices = [0i32; 16];
        let mut lane = 0;
        while lane < 16 {
            let value = lane / lanes_each;
            let source = first + value / 2 * lanes_each + lane % lanes_each;
            indices[lane] = (source + value % 2 * 16) as i32;
            lane += 1;
        }
        // SAFETY: both types are 64 bytes, and any bits are valid.
        unsafe { transmute::<[i32; 16], __m512i>(indices) }
    }

    /// Interleaving each line of a square with the one half a square on, once for each bit of its
    /// side, transposes it.
    #[inline]
    #[target_feature(enable = "avx512f")]
    pub(super) fn transpose<R: Real, const W: usize>(
        lines: &[&[R]; W],
        panel: &mut [[R; W]],
    ) -> usize {
        let side = BYTES / size_of::<R>();
        let [low, high] = const { [interleaving::<R>(0), interleaving::<R>(8)] };
        for (across, lines) in lines.chunks_exact(side).enumerate() {
            for (down, terms) in panel.chunks_exact_mut(side).enumerate() {
                let mut square = [_mm512_setzero_ps(); 16];
                for line in 0..side {
                    square[line] = load(lines[line], down);
                }
                for _ in 0..side.ilog2() {
                    let before = square;
                    for line in 0..side / 2 {
                        let [one, other] = [before[line], before[line + side / 2]];
                        square[2 * line] = _mm512_permutex2var_ps(one, low, other);
                        square[2 * line + 1] = _mm512_permutex2var_ps(one, high, other);
                    }
                }
                for term in 0..side {
                    store(&mut terms[term], across, square[term]);
                }
            }
        }
        panel.len() / side * side
    }
}
