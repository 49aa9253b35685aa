//! What a backend really computes in.

use burn_core::tensor::backend::Backend;
use burn_core::tensor::{DType, Tensor, TensorData};

use crate::params::to_host;

/// Large enough for tensor cores to be chosen.
const PROBE_SIZE: usize = 256;
/// fp32 has this value, and TF32 rounds it to 1.
const BELOW_TF32: f32 = 1.0 + 1.0 / (1 << 14) as f32;

/// PyTorch's, which records use.
pub(crate) fn dtype_name(dtype: DType) -> &'static str {
    match dtype {
        DType::F64 => "float64",
        DType::F32 => "float32",
        DType::F16 => "float16",
        DType::Flex32 => "tfloat32",
        _ => "bfloat16",
    }
}

/// The nearest value that a weight of this dtype can have.
pub(crate) fn rounded(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::F16 => half::f16::from_f32(value).into(),
        DType::BF16 => half::bf16::from_f32(value).into(),
        _ => value,
    }
}

/// Whether a product of fp32 matrices loses its inputs' low bits. burn has no setting that says.
pub(crate) fn multiplies_in_tf32<B: Backend>(device: &B::Device) -> bool {
    let matrix = |value: fn(usize) -> f32| {
        let values = Vec::from_iter((0..PROBE_SIZE * PROBE_SIZE).map(value));
        Tensor::<B, 2>::from_data(TensorData::new(values, [PROBE_SIZE; 2]), (device, DType::F32))
    };
    let identity = matrix(|index| f32::from(index % (PROBE_SIZE + 1) == 0));
    let product = to_host(matrix(|_| BELOW_TF32).matmul(identity));
    product.values.iter().any(|&value| value != BELOW_TF32)
}
