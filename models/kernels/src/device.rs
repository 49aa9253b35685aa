//! Where tensors live and kernels run.

use std::sync::Arc;

use half::{bf16, f16};

use crate::backend::Kernels;
use crate::{DType, Tensor, cpu, cuda};

/// A device that is missing or has failed, explained in words for the user.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(pub(crate) String);

/// A handle on the CPU or on one GPU. Its clones share one record of overflow.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<dyn Kernels>);

impl Device {
    /// The host's cores, which every build can use.
    pub fn cpu() -> Self {
        Self(Arc::new(cpu::Cpu::default()))
    }

    /// The visible GPU of this index. The error says what is missing, such as the driver or the
    /// `cuda` feature.
    pub fn cuda(index: usize) -> Result<Self, DeviceError> {
        cuda::open(index, false).map(Self)
    }

    /// As [`Self::cuda`], where cuBLAS makes the large products that are not on a grid.
    pub fn cublas(index: usize) -> Result<Self, DeviceError> {
        cuda::open(index, true).map(Self)
    }

    /// Hands the GPU memory that no tensor of this process holds back, for other processes.
    pub fn release_spare_memory() {
        cuda::release_spare_memory();
    }

    /// Whether a sum on a grid has left its range, or met a NaN, since this handle was opened.
    pub fn overflowed(&self) -> Result<bool, DeviceError> {
        self.0.overflowed()
    }

    /// A tensor that a kernel is about to fill.
    pub(crate) fn empty(&self, shape: [usize; 2], dtype: DType) -> Tensor {
        Tensor::new(self.clone(), self.0.allocate(shape[0] * shape[1], dtype), shape, dtype)
    }

    /// A `[rows, cols]` tensor that sums can be added to.
    pub fn zeros(&self, shape: [usize; 2], dtype: DType) -> Tensor {
        Tensor::new(self.clone(), self.0.zeros(shape[0] * shape[1], dtype), shape, dtype)
    }

    /// The inverse of [`Tensor::to_bytes`].
    pub fn from_bytes(&self, bytes: &[u8], shape: [usize; 2], dtype: DType) -> Tensor {
        assert_eq!(bytes.len(), shape[0] * shape[1] * dtype.size());
        Tensor::new(self.clone(), self.0.upload(bytes, dtype), shape, dtype)
    }

    /// An fp32 tensor of `values`, which are row-major and must fill `shape`.
    pub fn from_f32(&self, values: &[f32], shape: [usize; 2]) -> Tensor {
        self.from_bytes(bytemuck::cast_slice(values), shape, DType::F32)
    }

    /// Rounds `values` to a float `dtype`.
    pub fn from_f64(&self, values: &[f64], shape: [usize; 2], dtype: DType) -> Tensor {
        let singles = values.iter().map(|&value| value as f32);
        match dtype {
            DType::F32 => self.from_f32(&singles.collect::<Vec<_>>(), shape),
            DType::Bf16 => {
                let halves: Vec<bf16> = singles.map(bf16::from_f32).collect();
                self.from_bytes(bytemuck::cast_slice(&halves), shape, dtype)
            }
            DType::F16 => {
                let halves: Vec<f16> = singles.map(f16::from_f32).collect();
                self.from_bytes(bytemuck::cast_slice(&halves), shape, dtype)
            }
            _ => self.from_bytes(bytemuck::cast_slice(values), shape, DType::F64),
        }
    }

    /// A column of integers.
    pub fn from_i64(&self, values: &[i64]) -> Tensor {
        self.from_bytes(bytemuck::cast_slice(values), [values.len(), 1], DType::I64)
    }
}
