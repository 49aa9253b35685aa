//! Holds a device to the CPU, kernel by kernel, on odd shapes.

use crate::{
    AdamW, Attention, DType, Device, DeviceError, NO_ROW, Reduce, Rotation, SquareSum, Tensor,
};

const GRID: DType = DType::Grid { bits: 32 };

impl Device {
    /// Runs every kernel here and on the CPU. Returns how many results agreed.
    pub fn self_test(&self) -> Result<usize, DeviceError> {
        let mut agreed = 0;
        let mut wrong = Vec::new();
        for (dtype, bound) in [(DType::F32, 3e-6), (DType::Bf16, 1e-2), (DType::F64, 1e-10)] {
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

    let logits = x.scaled(8.0);
    let targets = device.from_i64(&rows);
    let shifts = logits.logit_shifts().combine(&places, Reduce::Max);
    let sums = logits.softmax_sums(&shifts, &targets);
    keep(
        "cross-entropy",
        &[logits.cross_entropy_backward(&shifts, &sums, &targets, 0.1), shifts, sums],
    );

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

    results.into_iter().map(|(name, tensor)| Ok((name, tensor.to_f64()?))).collect()
}
