//! Holds a device to the CPU, kernel by kernel, on odd shapes.

use std::sync::{Mutex, PoisonError};

use crate::backend::PIECE;
use crate::{
    AdamW, Attention, DType, Device, DeviceError, NO_ROW, Positions, Reduce, Rotation, SquareSum,
    Tensor, UpdateAudit,
};

const GRID: DType = DType::Grid { bits: 32 };
/// In relative L2.
const BOUNDS: [(DType, f64); 4] =
    [(DType::F32, 3e-6), (DType::Bf16, 1e-2), (DType::F16, 2e-3), (DType::F64, 1e-10)];

impl Device {
    /// Runs every kernel here and on the CPU. Returns how many results agreed.
    pub fn self_test(&self) -> Result<usize, DeviceError> {
        let mut agreed = 0;
        let mut wrong = Vec::new();
        for (dtype, bound) in BOUNDS {
            let expected = exercise(&Self::cpu(), dtype)?;
            for ((name, seen), (_, expected)) in exercise(self, dtype)?.into_iter().zip(expected) {
                let square =
                    |values: &mut dyn Iterator<Item = f64>| values.map(|x| x * x).sum::<f64>();
                let mut gaps = seen.iter().zip(&expected).map(|(a, b)| a - b);
                match (square(&mut gaps) / square(&mut expected.iter().copied())).sqrt() {
                    gap if gap <= bound => agreed += 1,
                    gap => wrong.push(format!("{name} in {dtype:?} by {gap:.1e}")),
                }
            }
        }
        match wrong[..] {
            [] if !self.overflowed()? => Ok(agreed),
            [] => Err(DeviceError("a sum that fits its grid was taken to overflow".into())),
            _ => Err(DeviceError(format!(
                "these kernels differ from the CPU's: {}",
                wrong.join(", ")
            ))),
        }
    }
}

type Results = Vec<(&'static str, Vec<f64>)>;

fn exercise(device: &Device, dtype: DType) -> Result<Results, DeviceError> {
    let mut count = 0.0f64;
    let mut draw = |shape: [usize; 2], dtype| {
        let values = std::iter::repeat_with(|| {
            count += 1.0;
            (count * count * 0.618).sin()
        });
        device.from_f64(&values.take(shape[0] * shape[1]).collect::<Vec<_>>(), shape, dtype)
    };
    let compute = dtype.compute();
    let mut results = Vec::new();
    let mut keep =
        |name, tensors: &[Tensor]| results.extend(tensors.iter().map(|it| (name, it.clone())));

    let x = draw([71, 90], dtype).row_range(1..71);
    let y = draw([71, 90], dtype).row_range(1..71);
    let long = draw([1100, 21], dtype);
    let weight = draw([1, 90], dtype);
    let rows: Vec<i64> =
        (0..70).map(|row| if row % 9 == 0 { NO_ROW } else { row * 5 % 13 }).collect();
    keep(
        "movement",
        &[
            x.plus(&y).scaled(0.3).cast(compute),
            Tensor::join_columns(&[x.columns(3..8), y.gather_rows(&rows)]),
        ],
    );
    keep("row products", &[x.scale_rows(&x.row_dots(&y), dtype)]);
    keep(
        "matmul",
        &[x.plain().times(y.transposed(), dtype), long.transposed().times(long.plain(), compute)],
    );
    keep("rms norm", &[x.rms_norm(&weight, 1e-5)]);
    keep("rms norm backward", &x.rms_norm_backward(&weight, 1e-5, &y));
    keep("swiglu", &[x.swiglu(&y)]);
    keep("swiglu backward", &x.swiglu_backward(&y, &y));
    let places = device.from_i64(&(0..70).map(|row| row % 7).collect::<Vec<_>>());
    for interleaved in [false, true] {
        let rotation = Rotation { head_dim: 10, interleaved, inverse: interleaved };
        keep("rope", &[x.rope(&draw([7, 6], compute), &places, rotation)]);
    }

    let positions = device.from_i64(&(35..105).collect::<Vec<_>>());
    let attention = Attention { sequences: 2, heads: 4, kv_heads: 2, scale: 0.4, positions };
    let queries = draw([140, 40], dtype);
    let keys = draw([280, 20], dtype);
    let values = draw([280, 12], dtype);
    let grad = draw([140, 24], dtype);
    let attended = attention.forward([&queries, &keys, &values]);
    keep("attention", &attended);
    for accumulator in if dtype == DType::F64 { vec![compute] } else { vec![compute, GRID] } {
        let mut sums = device.zeros([70, 90], accumulator);
        x.add_rows_to(sums.out(), &rows);
        x.columns(0..70).plain().add_product_to(y.plain(), sums.out(), 7);
        long.transposed().add_product_to(long.plain(), sums.window_mut(5, [21, 21]), 20);
        keep("accumulated sums", &[sums]);
        keep(
            "attention backward",
            &attention.backward(
                [&queries, &keys, &values],
                attended.each_ref(),
                &grad,
                accumulator,
                7,
            ),
        );
    }

    // Widths that tensor cores take, with lengths that fill no tile.
    let wide = draw([150, 264], dtype);
    let deep = draw([1100, 264], dtype);
    let products = [
        wide.plain().times(deep.transposed(), dtype),
        wide.plain().times(deep.row_range(3..267).plain(), dtype),
        deep.transposed().times(deep.plain(), compute),
        wide.columns(0..259).plain().times(deep.columns(2..261).transposed(), dtype),
    ];
    keep("large matmul", &products);
    let positions = device.from_i64(&(10..80).chain(90..160).collect::<Vec<_>>());
    let attention = Attention { positions, scale: 0.2, ..attention };
    let queries = draw([280, 128], dtype);
    let keys = draw([340, 64], dtype);
    let values = draw([340, 32], dtype);
    let grad = draw([280, 64], dtype);
    let attended = attention.forward([&queries, &keys, &values]);
    keep("wide attention", &attended);
    keep(
        "wide attention backward",
        &attention.backward([&queries, &keys, &values], attended.each_ref(), &grad, compute, 1),
    );

    // Heads that fp32's tiles take, with more queries than one piece of a sum has.
    let positions = device.from_i64(&(30..560).collect::<Vec<_>>());
    let attention = Attention { sequences: 1, heads: 2, kv_heads: 1, scale: 0.1, positions };
    let [queries, grad] = [(); 2].map(|()| draw([530, 128], dtype));
    let [keys, values] = [(); 2].map(|()| draw([570, 64], dtype));
    let attended = attention.forward([&queries, &keys, &values]);
    keep(
        "long attention backward",
        &attention.backward([&queries, &keys, &values], attended.each_ref(), &grad, compute, 1),
    );

    // Windows and documents, in each of the three kinds of kernel. Some begin several tiles in.
    let held = || (10..80).chain(190..260);
    let first_key =
        |(sequence, place): (i64, i64)| (place - 75).max(place - place % (50 + sequence));
    let first_keys = (0..2).flat_map(|sequence| held().map(move |place| (sequence, place)));
    let first_keys = device.from_i64(&Vec::from_iter(first_keys.map(first_key)));
    let positions = device.from_i64(&Vec::from_iter(held()));
    let masked = Attention { sequences: 2, positions, ..attention }.within(Some(first_keys));
    for width in [10, 64] {
        let [queries, grad] = [(); 2].map(|()| draw([280, 2 * width], dtype));
        let [keys, values] = [(); 2].map(|()| draw([520, width], dtype));
        let qkv = [&queries, &keys, &values];
        let attended = masked.forward(qkv);
        keep("masked attention", &attended);
        let grads = masked.backward(qkv, attended.each_ref(), &grad, compute, 1);
        keep("masked attention backward", &grads);
    }

    // Rows of the second are loaded as vectors.
    for x in [x.clone(), x.columns(0..88)] {
        let logits = x.scaled(8.0);
        let targets = device.from_i64(&rows);
        let shifts = logits.logit_shifts().combine(&places, Reduce::Max);
        let sums = logits.softmax_sums(&shifts, &targets);
        keep(
            "cross-entropy",
            &[logits.cross_entropy_backward(&shifts, &sums, &targets, 0.1), shifts, sums],
        );
    }
    keep("swiglu in vectors", &[wide.swiglu(&wide.scaled(0.5)).plus(&wide).columns(8..200)]);
    keep("swiglu backward in vectors", &wide.swiglu_backward(&wide.scaled(0.5), &wide));
    let mut sums = draw([265, 264], compute);
    let unaligned = deep.window(1, [1099, 264]);
    for at in [0, 3] {
        unaligned.transposed().add_product_to(
            unaligned.plain(),
            sums.window_mut(at, [264, 264]),
            1,
        );
    }
    keep("large accumulated sums", &[sums]);

    let gradient = draw([9, 300], compute);
    let mut state =
        [draw([9, 300], compute), draw([9, 300], compute), device.zeros([9, 300], compute)];
    let step =
        AdamW { step: 2, lr: 0.01, betas: [0.9, 0.95], eps: 1e-3, weight_decay: 0.1, clip: 0.5 };
    step.apply(state.each_mut().map(Tensor::out), &gradient);
    keep("adamw", &state);
    let largest = Tensor::max_abs(&state)?;
    let norm = SquareSum::below(largest).norm(SquareSum::below(largest).limbs(&state)?);
    keep("gradient norm", &[device.from_f64(&[largest, norm], [1, 2], DType::F64)]);

    let read = |(name, tensor): (_, Tensor)| Ok((name, tensor.to_f64()?));
    results.into_iter().map(read).chain(audits(device, dtype)?.into_iter().map(Ok)).collect()
}

/// What watches a run. Each answer is the same to the bit on any device, but for the residuals.
fn audits(device: &Device, dtype: DType) -> Result<Results, DeviceError> {
    let column = |len: usize, seed: usize| {
        device.from_pieces(len, |start, piece| {
            for (index, value) in (start..).zip(piece) {
                *value = ((index + seed) * 7919 % 2003) as f32 / 1001.0 - 1.0;
            }
            Ok::<_, DeviceError>(())
        })
    };
    let mut results = Results::new();

    let len = PIECE + 77;
    let at = Positions { first: 1 << 33, skip: 45, width: 19, stride: 50 };
    let mut moved = column(len, 0)?;
    moved.perturb(3..len, at, u64::MAX - 5, 1e-3);
    let rounded = moved.clone().rounded_to(DType::Bf16);
    let shards = [(moved.row_range(1..len), at), (rounded.clone(), Positions::WHOLE)];
    let digests = Tensor::digests(&shards)?;
    let quarters: &[u16] = bytemuck::cast_slice(&digests);
    results.push(("digests", quarters.iter().map(|&it| it.into()).collect()));

    let seen = Mutex::new(vec![0.0; len]);
    moved.visit_pieces(|start, piece| {
        let mut seen = seen.lock().unwrap_or_else(PoisonError::into_inner);
        seen[start..].iter_mut().zip(piece).for_each(|(to, &value)| *to = value.into());
        Ok::<_, DeviceError>(())
    })?;
    results.push(("copies", seen.into_inner().unwrap_or_else(PoisonError::into_inner)));

    let master = moved.cast(dtype.compute());
    let mut stale = master.cast(dtype);
    device.zeros([1, 1], dtype).copy_to(stale.window_mut(len - 1, [1, 1]));
    let answers = [
        master.cast(dtype).is_cast_of(&master)?,
        stale.is_cast_of(&master)?,
        rounded.holds_only_bf16()?,
        moved.holds_only_bf16()?,
        device.zeros([5, 1], dtype).holds_only_bf16()?,
    ];
    results.push(("audits of casts", answers.map(f64::from).into()));

    let audit = UpdateAudit {
        clip: 0.5,
        betas: [0.9, 0.95],
        corrections: [0.19, 0.0975],
        lr: 0.01,
        eps: 1e-3,
        decay: 0.9,
        weight_error: 0.3,
        change_error: 1.2,
        mean_error: 0.6,
        square_error: 0.01,
        least_error: 0.1,
    };
    let state: Vec<Tensor> =
        (1..=7).map(|seed| column(999, seed * seed)).collect::<Result<_, _>>()?;
    let [before, after] = [1, 4].map(|first| [0, 1, 2].map(|slot| &state[first + slot]));
    let worst = audit.residuals(&state[0], before, after)?;
    for residual in [worst.weight, worst.weight_if_undecayed, worst.moments] {
        results.push(("the audit of an update", vec![residual]));
    }
    Ok(results)
}
