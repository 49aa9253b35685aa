//! RMS norm, RoPE and SwiGLU. A sum along a row takes one warp, whose shuffles have a fixed order.

use cubecl::prelude::*;

pub(super) const WARP: usize = 32;

#[cube]
pub(super) fn warp_row() -> usize {
    ABSOLUTE_POS / WARP
}

#[cube]
pub(super) fn lane() -> usize {
    ABSOLUTE_POS % WARP
}

#[cube]
fn row_dot<E: Float, C: Float>(a: &Array<E>, b: &Array<E>, start: usize, width: usize) -> C {
    let mut sum = C::from_int(0);
    for col in range_stepped(lane(), width, WARP) {
        sum += C::cast_from(a[start + col]) * C::cast_from(b[start + col]);
    }
    plane_sum(sum)
}

#[cube]
fn inverse_rms<E: Float, C: Float>(x: &Array<E>, start: usize, width: usize, eps: f64) -> C {
    C::from_int(1)
        / C::sqrt(row_dot::<E, C>(x, x, start, width) / C::cast_from(width) + C::cast_from(eps))
}

#[cube(launch_unchecked)]
pub(super) fn row_dots<E: Float, C: Float>(
    out: &mut Array<C>,
    a: &Array<E>,
    b: &Array<E>,
    width: usize,
    #[define(E, C)] _types: [StorageType; 2],
) {
    if warp_row() < out.len() {
        let sum = row_dot::<E, C>(a, b, warp_row() * width, width);
        if lane() == 0 {
            out[warp_row()] = sum;
        }
    }
}

#[cube(launch_unchecked)]
pub(super) fn rms_norm<E: Float, C: Float>(
    out: &mut Array<E>,
    x: &Array<E>,
    weight: &Array<E>,
    eps: f64,
    #[define(E, C)] _types: [StorageType; 2],
) {
    let width = weight.len();
    let start = warp_row() * width;
    if start < x.len() {
        let inverse = inverse_rms::<E, C>(x, start, width, eps);
        for col in range_stepped(lane(), width, WARP) {
            let unit = E::cast_from(C::cast_from(x[start + col]) * inverse);
            out[start + col] = E::cast_from(C::cast_from(unit) * C::cast_from(weight[col]));
        }
    }
}

#[cube(launch_unchecked)]
pub(super) fn rms_norm_backward<E: Float, C: Float>(
    x_grad: &mut Array<E>,
    terms: &mut Array<C>,
    grad: &Array<E>,
    x: &Array<E>,
    weight: &Array<E>,
    eps: f64,
    #[define(E, C)] _types: [StorageType; 2],
) {
    let width = weight.len();
    let start = warp_row() * width;
    if start < x.len() {
        let inverse = inverse_rms::<E, C>(x, start, width, eps);
        let mut partial = C::from_int(0);
        for col in range_stepped(lane(), width, WARP) {
            let term = C::cast_from(grad[start + col]) * (C::cast_from(x[start + col]) * inverse);
            terms[start + col] = term;
            partial += term * C::cast_from(weight[col]);
        }
        let along = plane_sum(partial) / C::cast_from(width);
        for col in range_stepped(lane(), width, WARP) {
            let weighted = C::cast_from(grad[start + col]) * C::cast_from(weight[col]);
            x_grad[start + col] =
                E::cast_from(inverse * (weighted - C::cast_from(x[start + col]) * inverse * along));
        }
    }
}

/// A pair's columns are `apart` from each other: 1 if they are interleaved, else `pairs`.
#[cube(launch_unchecked)]
pub(super) fn rope<E: Float, C: Float>(
    out: &mut Array<E>,
    x: &Array<E>,
    table: &Array<C>,
    positions: &Array<i64>,
    width: usize,
    head_dim: usize,
    pairs: usize,
    apart: usize,
    sign: f32,
    #[define(E, C)] _types: [StorageType; 2],
) {
    let at = ABSOLUTE_POS;
    if at < out.len() {
        let still = head_dim - 2 * pairs;
        let mut value = C::cast_from(x[at]);
        if at % head_dim >= still {
            let col = at % head_dim - still;
            let pair = col / (2 * apart) * apart + col % apart;
            let angles = usize::cast_from(positions[at / width]) * 2 * pairs + pair;
            let sine = table[angles + pairs] * C::cast_from(sign);
            if col % (2 * apart) < apart {
                value = value * table[angles] - C::cast_from(x[at + apart]) * sine;
            } else {
                value = value * table[angles] + C::cast_from(x[at - apart]) * sine;
            }
        }
        out[at] = E::cast_from(value);
    }
}

#[cube]
fn sigmoid<C: Float>(x: C) -> C {
    C::from_int(1) / (C::from_int(1) + C::exp(C::from_int(0) - x))
}

#[cube(launch_unchecked)]
pub(super) fn swiglu<E: Float, C: Float, N: Size>(
    out: &mut Array<Vector<E, N>>,
    gate: &Array<Vector<E, N>>,
    up: &Array<Vector<E, N>>,
    #[define(E, C)] _types: [StorageType; 2],
) {
    let at = ABSOLUTE_POS;
    if at < out.len() {
        let gates = gate[at];
        let ups = up[at];
        let mut products = Vector::<E, N>::empty();
        #[unroll]
        for i in 0..up.vector_size().comptime() {
            let gate = C::cast_from(gates[i]);
            products[i] = E::cast_from(gate * sigmoid::<C>(gate) * C::cast_from(ups[i]));
        }
        out[at] = products;
    }
}

#[cube(launch_unchecked)]
pub(super) fn swiglu_backward<E: Float, C: Float, N: Size>(
    gate_grad: &mut Array<Vector<E, N>>,
    up_grad: &mut Array<Vector<E, N>>,
    grad: &Array<Vector<E, N>>,
    gate: &Array<Vector<E, N>>,
    up: &Array<Vector<E, N>>,
    #[define(E, C)] _types: [StorageType; 2],
) {
    let at = ABSOLUTE_POS;
    if at < grad.len() {
        let grads = grad[at];
        let gates = gate[at];
        let ups = up[at];
        let mut of_gates = Vector::<E, N>::empty();
        let mut of_ups = Vector::<E, N>::empty();
        #[unroll]
        for i in 0..up.vector_size().comptime() {
            let grad = C::cast_from(grads[i]);
            let gate = C::cast_from(gates[i]);
            let one = C::from_int(1);
            let open = sigmoid::<C>(gate);
            of_gates[i] =
                E::cast_from(grad * C::cast_from(ups[i]) * open * (one + gate * (one - open)));
            of_ups[i] = E::cast_from(grad * gate * open);
        }
        gate_grad[at] = of_gates;
        up_grad[at] = of_ups;
    }
}
