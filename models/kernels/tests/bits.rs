//! What the CPU's kernels give to the bit, on any processor and with any number of cores.

use parity_kernels::{DType, Device, Tensor};

/// The terms that are added in one chain, before their sum joins the rest.
const BLOCK: usize = 256;

fn matrix(shape: [usize; 2], dtype: DType) -> Tensor {
    let values =
        (0..shape[0] * shape[1]).map(|index| (index as f64 * 0.37 + shape[0] as f64).sin());
    Device::cpu().from_f64(&values.collect::<Vec<_>>(), shape, dtype)
}

fn turned(x: &Tensor) -> Tensor {
    let [rows, cols] = x.shape();
    let values = x.to_f64().unwrap();
    let turned = (0..x.len()).map(|index| values[index % rows * cols + index / rows]);
    x.device().from_f64(&turned.collect::<Vec<_>>(), [cols, rows], x.dtype())
}

fn plain_product(a: &Tensor, b: &Tensor) -> Vec<f64> {
    let is_single = a.dtype() == DType::F32;
    let fused = |a: f64, b: f64, sum: f64| match is_single {
        true => (a as f32).mul_add(b as f32, sum as f32).into(),
        false => a.mul_add(b, sum),
    };
    let [rows, columns] = [a.to_f64().unwrap(), turned(b).to_f64().unwrap()];
    let mut product = Vec::new();
    for row in rows.chunks(a.cols()) {
        for column in columns.chunks(a.cols()) {
            let mut total = 0.0;
            for (left, right) in row.chunks(BLOCK).zip(column.chunks(BLOCK)) {
                let chain = left.iter().zip(right).fold(0.0, |sum, (&a, &b)| fused(a, b, sum));
                total = fused(chain, 1.0, total);
            }
            product.push(total);
        }
    }
    product
}

#[test]
fn a_product_adds_its_terms_in_order_whatever_its_shape() {
    for dtype in [DType::F32, DType::F64] {
        for [rows, depth, cols] in [[1, 5, 3], [7, 300, 47], [31, 531, 333], [301, 275, 70]] {
            let [a, b] = [matrix([rows, depth], dtype), matrix([depth, cols], dtype)];
            let due = plain_product(&a, &b);
            let [a_turned, b_turned] = [&a, &b].map(turned);
            for left in [a.plain(), a_turned.transposed()] {
                for right in [b.plain(), b_turned.transposed()] {
                    let seen = left.times(right, dtype).to_f64().unwrap();
                    assert!(seen == due, "{rows} x {depth} x {cols} in {dtype:?}");
                }
            }
        }
    }
}

#[test]
fn one_element_of_many_decides_an_audit() {
    const LEN: usize = 300_001;
    let master = matrix([LEN, 1], DType::F32);
    let rounded = master.clone().rounded_to(DType::Bf16);
    assert_eq!(rounded.to_f32().unwrap(), master.cast(DType::Bf16).to_f32().unwrap());
    assert!(rounded.holds_only_bf16().unwrap());
    assert!(!Device::cpu().zeros([LEN, 1], DType::F32).holds_only_bf16().unwrap());
    for at in [0, 140_000, LEN - 1] {
        let with = |x: &Tensor, value: f32| {
            let mut changed = x.clone();
            Device::cpu().from_f32(&[value], [1, 1]).copy_to(changed.window_mut(at, [1, 1]));
            changed
        };
        assert!(!with(&rounded, 1.001).holds_only_bf16().unwrap());
        assert!(!with(&rounded, f32::NAN).holds_only_bf16().unwrap());
        for dtype in [DType::Bf16, DType::F32] {
            let cast = master.cast(dtype);
            assert!(cast.is_cast_of(&master).unwrap());
            assert!(cast.is_cast_of(&with(&master, f32::NAN)).unwrap());
            assert!(!cast.is_cast_of(&with(&master, 2.0)).unwrap());
            assert!(!with(&master, f32::NAN).cast(dtype).is_cast_of(&master).unwrap());
        }
    }
}
