//! The two types that the CPU computes in, and access to tensors as slices of them.

use std::borrow::Cow;
use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub};

use burn_flex::FlexTensor;
use burn_tensor::Element;
use half::{bf16, f16};

use super::simd::{LANES, vectorised};
use crate::tensor::Storage;
use crate::{DType, Out, Tensor};

pub(super) trait Real:
    Element
    + bytemuck::Pod
    + PartialOrd
    + AddAssign
    + Neg<Output = Self>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    const ZERO: Self;
    const ONE: Self;
    fn of(value: f64) -> Self;
    fn wide(self) -> f64;
    fn fma(self, factor: Self, term: Self) -> Self;
    fn root(self) -> Self;
    /// Built from IEEE operations alone, so it vectorises and has the same bits on any processor.
    fn exp(self) -> Self;
}

macro_rules! real {
    ($float:ty, $bits:ty, degree $degree:literal, ln2 $high:literal + $low:literal, range $range:literal) => {
        impl Real for $float {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;

            #[inline(always)]
            fn of(value: f64) -> Self {
                value as Self
            }
            #[inline(always)]
            fn wide(self) -> f64 {
                self.into()
            }
            #[inline(always)]
            fn fma(self, factor: Self, term: Self) -> Self {
                self.mul_add(factor, term)
            }
            #[inline(always)]
            fn root(self) -> Self {
                self.sqrt()
            }
            #[inline(always)]
            fn exp(self) -> Self {
                const FRACTION_BITS: u32 = <$float>::MANTISSA_DIGITS - 1;
                // Adding this leaves the nearest integer in the low bits.
                const ROUND: $float = (3u64 << (FRACTION_BITS - 1)) as $float;
                const TAYLOR: [$float; $degree + 1] = {
                    let mut terms = [1.0; $degree + 1];
                    let mut power = 1;
                    let mut term = 1.0f64;
                    while power <= $degree {
                        term /= power as f64;
                        terms[$degree - power] = term as $float;
                        power += 1;
                    }
                    terms
                };
                let x = if self > $range { $range } else { self };
                let shifted = x.mul_add(std::f64::consts::LOG2_E as Self, ROUND);
                let twos = shifted - ROUND;
                let rest = twos.mul_add(-$low, twos.mul_add(-$high, x));
                let mut series = TAYLOR[0];
                for term in &TAYLOR[1..] {
                    series = series.mul_add(rest, *term);
                }
                let power: $bits =
                    (shifted.to_bits() << FRACTION_BITS).wrapping_add(Self::ONE.to_bits());
                if self < -$range { 0.0 } else { series * Self::from_bits(power) }
            }
        }
    };
}

// The ranges stop well short of subnormal results, which are slow to compute with.
real!(f32, u32, degree 7, ln2 0.693_359_4 + -2.121_944_4e-4, range 60.0);
real!(f64, u64, degree 12, ln2 0.693_145_751_953_125 + 1.428_606_820_309_417_3e-6, range 300.0);

/// Calls a function that is generic over [`Real`] with the compute type of a [`DType`].
macro_rules! in_compute_type {
    ($dtype:expr, $($function:ident)::+ ($($argument:expr),*)) => {
        match $dtype {
            $crate::DType::F64 => $($function)::+::<f64>($($argument),*),
            _ => $($function)::+::<f32>($($argument),*),
        }
    };
}
pub(super) use in_compute_type;

fn flex(storage: &Storage) -> &FlexTensor {
    match storage {
        Storage::Cpu(tensor) => tensor,
        #[cfg(feature = "cuda")]
        Storage::Cuda(_) => unreachable!("an op's tensors share a device"),
    }
}

pub(super) fn bytes(tensor: &Tensor) -> &[u8] {
    let size = tensor.dtype().size();
    &flex(&tensor.storage).bytes()[tensor.offset * size..][..tensor.len() * size]
}

pub(super) fn slice<E: bytemuck::Pod>(tensor: &Tensor) -> &[E] {
    bytemuck::cast_slice(bytes(tensor))
}

pub(super) fn slice_mut<'a, E: bytemuck::Pod>(out: Out<'a>) -> &'a mut [E] {
    let range = out.offset..out.offset + out.len();
    let tensor = match out.storage {
        Storage::Cpu(tensor) => tensor,
        #[cfg(feature = "cuda")]
        Storage::Cuda(_) => unreachable!("an op's tensors share a device"),
    };
    match out.dtype {
        DType::Bf16 => bytemuck::cast_slice_mut(&mut tensor.storage_mut::<bf16>()[range]),
        DType::F16 => bytemuck::cast_slice_mut(&mut tensor.storage_mut::<f16>()[range]),
        DType::F32 => bytemuck::cast_slice_mut(&mut tensor.storage_mut::<f32>()[range]),
        DType::F64 => bytemuck::cast_slice_mut(&mut tensor.storage_mut::<f64>()[range]),
        DType::I64 | DType::Grid { .. } => {
            bytemuck::cast_slice_mut(&mut tensor.storage_mut::<i64>()[range])
        }
    }
}

/// The elements in their compute type.
pub(super) fn read<R: Real>(tensor: &Tensor) -> Cow<'_, [R]> {
    if tensor.dtype() == DType::F16 {
        return slice::<f16>(tensor).iter().map(|half| R::of(half.to_f32().into())).collect();
    }
    if tensor.dtype() != DType::Bf16 {
        return Cow::Borrowed(slice(tensor));
    }
    let mut wide = vec![R::ZERO; tensor.len()];
    vectorised(
        #[inline(always)]
        || {
            for (wide, &bits) in wide.iter_mut().zip(slice::<u16>(tensor)) {
                *wide = R::of(widen(bits).into());
            }
        },
    );
    Cow::Owned(wide)
}

/// Lets `fill` compute the outputs in the compute type, and rounds those that have 16 bits.
pub(super) fn write<R: Real, const N: usize>(outs: [Out; N], fill: impl FnOnce([&mut [R]; N])) {
    let mut targets = outs.map(|out| {
        let staged = out.dtype.is_half().then(|| vec![R::ZERO; out.len()]);
        (staged, out.dtype, slice_mut::<u8>(out))
    });
    fill(targets.each_mut().map(|(staged, _, target)| match staged {
        Some(staged) => &mut staged[..],
        None => bytemuck::cast_slice_mut(target),
    }));
    for (staged, dtype, target) in targets {
        let Some(staged) = staged else { continue };
        let halves = bytemuck::cast_slice_mut::<u8, u16>(target).iter_mut().zip(&staged);
        if dtype == DType::F16 {
            halves.for_each(|(bits, value)| *bits = f16::from_f32(value.wide() as f32).to_bits());
            continue;
        }
        vectorised(
            #[inline(always)]
            || {
                for (bits, value) in halves {
                    *bits = narrow(value.wide() as f32);
                }
            },
        );
    }
}

/// The nearest value that `dtype` has.
#[inline(always)]
pub(super) fn rounded<R: Real>(value: R, dtype: DType) -> R {
    match dtype {
        DType::Bf16 => R::of(widen(narrow(value.wide() as f32)).into()),
        DType::F16 => R::of(f16::from_f32(value.wide() as f32).to_f32().into()),
        _ => value,
    }
}

#[inline(always)]
pub(super) fn widen(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Rounds to the nearest bf16, ties to even, without a branch.
#[inline(always)]
pub(super) fn narrow(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16;
    (if value.is_nan() { 0x7fc0 } else { rounded }) as u16
}

/// A dot product in a fixed order that vectorises.
#[inline(always)]
pub(super) fn dot<R: Real>(a: &[R], b: &[R]) -> R {
    let mut lanes = [R::ZERO; LANES];
    let (a_chunks, a_rest) = a.as_chunks::<LANES>();
    let (b_chunks, b_rest) = b.as_chunks::<LANES>();
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..LANES {
            lanes[lane] = a[lane].fma(b[lane], lanes[lane]);
        }
    }
    let mut sum = R::ZERO;
    for lane in 0..LANES / 4 {
        sum += (lanes[lane] + lanes[lane + 8]) + (lanes[lane + 4] + lanes[lane + 12]);
    }
    for (&a, &b) in a_rest.iter().zip(b_rest) {
        sum = a.fma(b, sum);
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_right_to_the_last_place_or_two() {
        for x in (-5900..5900).map(|step| step as f32 / 100.0) {
            let truth = f64::from(x).exp();
            approx::assert_relative_eq!(
                f64::from(Real::exp(x)),
                truth,
                max_relative = 1.3e-7,
                epsilon = 0.0
            );
            approx::assert_relative_eq!(
                Real::exp(f64::from(x)),
                truth,
                max_relative = 1e-15,
                epsilon = 0.0
            );
        }
        assert_eq!(Real::exp(f32::NEG_INFINITY), 0.0);
        assert!(Real::exp(f32::NAN).is_nan());
    }

    #[test]
    fn narrowing_matches_the_half_crate() {
        for value in
            (0..u32::MAX).step_by(32_768).map(f32::from_bits).filter(|value| !value.is_nan())
        {
            assert_eq!(narrow(value), bf16::from_f32(value).to_bits());
        }
    }
}
