//! RMS norm, RoPE and SwiGLU.

use super::real::{Real, dot, read, rounded, slice, write};
use super::simd::{ELEMENT_WORK, over_rows};
use crate::{Out, Rotation, Tensor};

#[inline(always)]
fn inverse_rms<R: Real>(row: &[R], eps: f64) -> R {
    R::ONE / (dot(row, row) / R::of(row.len() as f64) + R::of(eps)).root()
}

pub(super) fn rms_norm<R: Real>(out: Out, x: &Tensor, weight: &Tensor, eps: f64) {
    let width = x.cols();
    let dtype = x.dtype();
    let [values, weight] = [x, weight].map(read::<R>);
    write([out], |outs: [&mut [R]; 1]| {
        over_rows(
            outs,
            x.rows(),
            x.len() * ELEMENT_WORK,
            #[inline(always)]
            |first, [out]| {
                for (out, row) in out.chunks_mut(width).zip(values[first * width..].chunks(width)) {
                    let inverse = inverse_rms(row, eps);
                    for ((out, &value), &weight) in out.iter_mut().zip(row).zip(&*weight) {
                        *out = weight * rounded(value * inverse, dtype);
                    }
                }
            },
        );
    });
}

pub(super) fn rms_norm_backward<R: Real>(
    outs: [Out; 2],
    grad: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    eps: f64,
) {
    let width = x.cols();
    let [grad, values, weight] = [grad, x, weight].map(read::<R>);
    write(outs, |outs: [&mut [R]; 2]| {
        over_rows(
            outs,
            x.rows(),
            x.len() * ELEMENT_WORK,
            #[inline(always)]
            |first, [x_grad, terms]| {
                for ((row, x_grad), terms) in
                    (first..).zip(x_grad.chunks_mut(width)).zip(terms.chunks_mut(width))
                {
                    let grad = &grad[row * width..][..width];
                    let values = &values[row * width..][..width];
                    let inverse = inverse_rms(values, eps);
                    for ((term, &grad), &value) in terms.iter_mut().zip(grad).zip(values) {
                        *term = grad * (value * inverse);
                    }
                    let along = dot(terms, &weight) / R::of(width as f64);
                    for (((out, &grad), &value), &weight) in
                        x_grad.iter_mut().zip(grad).zip(values).zip(&*weight)
                    {
                        *out = inverse * (grad * weight - value * inverse * along);
                    }
                }
            },
        );
    });
}

pub(super) fn rope<R: Real>(
    out: Out,
    x: &Tensor,
    table: &Tensor,
    positions: &Tensor,
    rotation: Rotation,
) {
    let width = x.cols();
    let pairs = table.cols() / 2;
    let values = read::<R>(x);
    let table = slice::<R>(table);
    let positions = slice::<i64>(positions);
    let sign = if rotation.inverse { -R::ONE } else { R::ONE };
    // This many columns at the start of each head do not turn.
    let still = rotation.head_dim - 2 * pairs;
    write([out], |outs: [&mut [R]; 1]| {
        over_rows(
            outs,
            x.rows(),
            x.len() * ELEMENT_WORK,
            #[inline(always)]
            |first, [out]| {
                out.copy_from_slice(&values[first * width..][..out.len()]);
                for (row, &position) in out.chunks_mut(width).zip(&positions[first..]) {
                    let table_row = &table[position as usize * 2 * pairs..][..2 * pairs];
                    let (cosines, sines) = table_row.split_at(pairs);
                    let turn = |a: &mut R, b: &mut R, cos: R, sin: R| {
                        // Both read the pair as it was, so neither is stored until both are known.
                        let turned_a = *a * cos - *b * (sign * sin);
                        let turned_b = *b * cos + *a * (sign * sin);
                        *a = turned_a;
                        *b = turned_b;
                    };
                    for head in row.chunks_mut(rotation.head_dim) {
                        let angles = cosines.iter().zip(sines);
                        if rotation.interleaved {
                            for ([a, b], (&cos, &sin)) in
                                head[still..].as_chunks_mut().0.iter_mut().zip(angles)
                            {
                                turn(a, b, cos, sin);
                            }
                        } else {
                            let (firsts, seconds) = head[still..].split_at_mut(pairs);
                            for ((a, b), (&cos, &sin)) in firsts.iter_mut().zip(seconds).zip(angles)
                            {
                                turn(a, b, cos, sin);
                            }
                        }
                    }
                }
            },
        );
    });
}

#[inline(always)]
fn sigmoid<R: Real>(x: R) -> R {
    R::ONE / (R::ONE + (-x).exp())
}

pub(super) fn swiglu<R: Real>(out: Out, gate: &Tensor, up: &Tensor) {
    let [gate, up] = [gate, up].map(read::<R>);
    write([out], |outs: [&mut [R]; 1]| {
        over_rows(
            outs,
            up.len(),
            up.len() * ELEMENT_WORK,
            #[inline(always)]
            |first, [out]| {
                for ((out, &gate), &up) in out.iter_mut().zip(&gate[first..]).zip(&up[first..]) {
                    *out = gate * sigmoid(gate) * up;
                }
            },
        );
    });
}

pub(super) fn swiglu_backward<R: Real>(outs: [Out; 2], grad: &Tensor, gate: &Tensor, up: &Tensor) {
    let [grad, gate, up] = [grad, gate, up].map(read::<R>);
    write(outs, |outs: [&mut [R]; 2]| {
        over_rows(
            outs,
            up.len(),
            up.len() * ELEMENT_WORK,
            #[inline(always)]
            |first, [gate_grad, up_grad]| {
                let inputs = grad[first..].iter().zip(&gate[first..]).zip(&up[first..]);
                for ((gate_grad, up_grad), ((&grad, &gate), &up)) in
                    gate_grad.iter_mut().zip(up_grad).zip(inputs)
                {
                    let open = sigmoid(gate);
                    *gate_grad = grad * up * open * (R::ONE + gate * (R::ONE - open));
                    *up_grad = grad * gate * open;
                }
            },
        );
    });
}
