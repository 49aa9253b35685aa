//! Each kernel against the same maths in plain burn tensor code, whose gradients are burn's
//! autodiff's, on odd shapes.

use burn_autodiff::Autodiff;
use burn_flex::Flex;
use burn_tensor::TensorData;
use burn_tensor::activation::{log_softmax, silu, softmax};
use parity_kernels::{Attention, DType, Device, Rotation, SquareSum, Tensor};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

type Plain = burn_tensor::Tensor<Autodiff<Flex>, 2>;
const GRID: DType = DType::Grid { bits: 32 };

fn draw<const N: usize>(seed: u64, shapes: [[usize; 2]; N]) -> [Tensor; N] {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    shapes.map(|shape| {
        let values: Vec<f32> =
            (0..shape[0] * shape[1]).map(|_| random.random_range(-2.0..2.0)).collect();
        Device::cpu().from_f32(&values, shape)
    })
}

fn plain(x: &Tensor) -> Plain {
    Plain::from_data(TensorData::new(x.to_f32().unwrap(), x.shape()), &Default::default())
}

#[track_caller]
fn assert_close(seen: &Tensor, due: TensorData) {
    let seen = seen.to_f32().unwrap();
    let due = due.to_vec::<f32>().unwrap();
    let size = due.iter().fold(1.0, |size, value| value.abs().max(size));
    approx::assert_abs_diff_eq!(&seen[..], &due[..], epsilon = 2e-5 * size);
}

/// Holds an op's output, and its inputs' gradients for the output gradient `grad`, to `reference`.
#[track_caller]
fn assert_op<const N: usize>(
    (inputs, grad): ([&Tensor; N], &Tensor),
    (output, gradients): (&Tensor, [Tensor; N]),
    reference: impl Fn([Plain; N]) -> Plain,
) {
    let inputs = inputs.map(|input| plain(input).require_grad());
    let due = reference(inputs.clone());
    assert_close(output, due.to_data());
    let all = (due * plain(grad)).sum().backward();
    for (input, gradient) in inputs.iter().zip(gradients) {
        assert_close(&gradient, input.grad(&all).unwrap().into_data());
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), cases: 24, failure_persistence: None, ..Default::default() })]

    #[test]
    fn products_match_in_every_orientation(seed: u64, rows in 1..40usize, depth in 1..600usize, cols in 1..290usize) {
        let [a, b, a_turned, b_turned] = draw(seed, [[rows, depth], [depth, cols], [depth, rows], [cols, depth]]);
        for (left, due_left) in [(a.plain(), plain(&a)), (a_turned.transposed(), plain(&a_turned).transpose())] {
            for (right, due_right) in [(b.plain(), plain(&b)), (b_turned.transposed(), plain(&b_turned).transpose())] {
                let due = due_left.clone().matmul(due_right).into_data();
                let mut exact = Device::cpu().zeros([rows, cols], GRID);
                left.add_product_to(right, exact.out(), 7);
                assert_close(&left.times(right, DType::F32), due.clone());
                assert_close(&exact, due);
            }
        }
    }

    #[test]
    fn a_sum_on_a_grid_does_not_depend_on_where_it_is_cut(seed: u64, piece in 1..9usize, pieces in 2..40usize) {
        let depth = piece * pieces;
        let cut = piece * (1 + seed as usize % (pieces - 1));
        let [a, b] = draw(seed, [[depth, 5], [depth, 19]]);
        let sum = |rows: std::ops::Range<usize>| {
            let mut sum = Device::cpu().zeros([5, 19], GRID);
            a.row_range(rows.clone()).transposed().add_product_to(b.row_range(rows).plain(), sum.out(), piece);
            sum
        };
        prop_assert_eq!(sum(cut..depth).plus(&sum(0..cut)).to_bytes().unwrap(), sum(0..depth).to_bytes().unwrap());
    }

    #[test]
    fn rms_norm_matches(seed: u64, rows in 1..20usize, cols in 2..70usize) {
        let [x, weight, grad] = draw(seed, [[rows, cols], [1, cols], [rows, cols]]);
        let [x_grad, terms] = x.rms_norm_backward(&weight, 1e-2, &grad);
        let mut weight_grad = Device::cpu().zeros([1, cols], DType::F32);
        terms.add_rows_to(weight_grad.out(), &vec![0; rows]);
        assert_op(([&x, &weight], &grad), (&x.rms_norm(&weight, 1e-2), [x_grad, weight_grad]), |[x, weight]| {
            x.clone() / ((x.clone() * x).mean_dim(1) + 1e-2).sqrt() * weight
        });
    }

    #[test]
    fn swiglu_matches(seed: u64, rows in 1..20usize, cols in 1..70usize) {
        let [gate, up, grad] = draw(seed, [[rows, cols]; 3]);
        let seen = (&gate.swiglu(&up), gate.swiglu_backward(&up, &grad));
        assert_op(([&gate, &up], &grad), seen, |[gate, up]| silu(gate) * up);
    }

    #[test]
    fn rope_matches(seed: u64, rows in 1..9usize, pairs in 1..11usize) {
        let [x, table, grad] = draw(seed, [[rows, 2 * pairs]; 3]);
        let positions = Device::cpu().from_i64(&(0..rows as i64).collect::<Vec<_>>());
        let turn = |x: &Tensor, inverse| x.rope(&table, &positions, Rotation { head_dim: 2 * pairs, interleaved: false, inverse });
        assert_op(([&x], &grad), (&turn(&x, false), [turn(&grad, true)]), |[x]| {
            let halves = |x: Plain| [0, pairs].map(|start| x.clone().narrow(1, start, pairs));
            let [first, second] = halves(x);
let [cos, sin] = halves(plain(&table));
            Plain::cat(vec![first.clone() * cos.clone() - second.clone() * sin.clone(), second * cos + first * sin], 1)
        });
    }

    #[test]
    fn attention_matches(
        seed: u64, length in 1..45usize, kv_heads in 1..3usize, group in 1..4usize, key_dim in 1..22usize, value_dim in 1..22usize,
        window in proptest::option::of(1..30usize),
    ) {
        let heads = kv_heads * group;
        let tokens = 2 * length;
        let widths = [heads * key_dim, kv_heads * key_dim, kv_heads * value_dim, heads * value_dim];
        let [queries, keys, values, grad] = draw(seed, widths.map(|width| [tokens, width]));
        let positions = Device::cpu().from_i64(&(0..length as i64).collect::<Vec<_>>());
        let first_key = |token: usize| window.map_or(0, |it| (token % length).saturating_sub(it + token / length));
        let first_keys = window.map(|_| Device::cpu().from_i64(&Vec::from_iter((0..tokens).map(|it| first_key(it) as i64))));
        let attention = Attention { sequences: 2, heads, kv_heads, scale: 0.3, positions }.within(first_keys);
        let qkv = [&queries, &keys, &values];
        let saved = attention.forward(qkv);
        let hidden = |at: usize| at % tokens > at / tokens || at % tokens / length != at / tokens / length
            || at % tokens % length < first_key(at / tokens);
        let mask: Vec<f32> = (0..tokens * tokens).map(|at| if hidden(at) { -1e9 } else { 0.0 }).collect();
        let mask = plain(&Device::cpu().from_f32(&mask, [tokens, tokens]));
        for accumulator in [DType::F32, GRID] {
            let gradients = attention.backward(qkv, saved.each_ref(), &grad, accumulator, 3);
            assert_op((qkv, &grad), (&saved[0], gradients), |[queries, keys, values]| {
                let head = |index: usize| {
                    let part = |x: &Plain, index: usize, width| x.clone().narrow(1, index * width, width);
                    let scores = part(&queries, index, key_dim).matmul(part(&keys, index / group, key_dim).transpose());
                    softmax(scores * 0.3 + mask.clone(), 1).matmul(part(&values, index / group, value_dim))
                };
                Plain::cat((0..heads).map(head).collect(), 1)
            });
        }
    }

    #[test]
    fn cross_entropy_has_the_gradient_of_log_softmax(seed: u64, rows in 1..9usize, cols in 1..300usize) {
        let [logits] = draw(seed, [[rows, cols]]);
        let device = Device::cpu();
        let ids: Vec<i64> = (0..rows).map(|row| (row * 7 % cols) as i64).collect();
        let targets = device.from_i64(&ids);
        let shifts = logits.logit_shifts();
        let seen = logits.cross_entropy_backward(&shifts, &logits.softmax_sums(&shifts, &targets), &targets, 0.5);
        let weights: Vec<f32> = (0..rows * cols).map(|at| if ids[at / cols] as usize == at % cols { -0.5 } else { 0.0 }).collect();
        let logits = plain(&logits).require_grad();
        let all = (log_softmax(logits.clone(), 1) * plain(&device.from_f32(&weights, [rows, cols]))).sum().backward();
        assert_close(&seen, logits.grad(&all).unwrap().into_data());
    }

    #[test]
    fn the_norm_is_right_and_does_not_depend_on_the_split(seed: u64, rows in 2..500usize, exponent in -20..20i32) {
        let x = draw(seed, [[rows, 1]])[0].scaled(10f64.powi(exponent));
        let whole = [x.clone()];
        let parts = [x.row_range(rows / 2..rows), x.row_range(0..rows / 2)];
        let squares = SquareSum::below(Tensor::max_abs(&parts).unwrap());
        prop_assert_eq!(squares.limbs(&whole).unwrap(), squares.limbs(&parts).unwrap());
        let due = x.to_f64().unwrap().iter().map(|value| value * value).sum::<f64>().sqrt();
        approx::assert_relative_eq!(squares.norm(squares.limbs(&whole).unwrap()), due, max_relative = 1e-12, epsilon = 0.0);
    }
}

#[test]
fn many_ones_do_not_stall_in_bf16() {
    let ones = Device::cpu().from_f64(&[1.0; 4096], [4096, 1], DType::Bf16);
    let mut sum = Device::cpu().zeros([1, 1], DType::F32);
    ones.add_rows_to(sum.out(), &[0; 4096]);
    assert_eq!(sum.to_f32().unwrap(), [4096.0]);
}

#[test]
fn the_self_test_exercises_every_kernel() {
    assert!(Device::cpu().self_test().unwrap() > 100);
}
