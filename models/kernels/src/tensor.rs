//! A packed, row-major matrix: a window on a one-dimensional burn tensor.

use std::ops::Range;

use burn_flex::FlexTensor;
use half::{bf16, f16};

use crate::{Device, DeviceError};

/// How a tensor's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    /// bfloat16. Arithmetic on it is done in fp32.
    Bf16,
    /// IEEE single precision, never TF32.
    F32,
    /// IEEE double precision, for reference runs.
    F64,
    /// Plain integers, such as positions, targets and counts.
    I64,
    /// A 64-bit integer count of `2^-bits`. Adding these is exact, and so has no order.
    Grid {
        /// How many of the 64 bits lie after the binary point.
        bits: u8,
    },
    /// IEEE half precision. Arithmetic on it is done in fp32.
    F16,
}

impl DType {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        self.burn().size()
    }

    /// The type that arithmetic on this float type is done in.
    pub fn compute(self) -> Self {
        if self == Self::F64 { Self::F64 } else { Self::F32 }
    }

    /// What one stored unit is worth.
    pub(crate) fn unit(self) -> f64 {
        match self {
            Self::Grid { bits } => 1.0 / (1u64 << bits) as f64,
            _ => 1.0,
        }
    }

    /// Whether it is a float of 16 bits.
    pub(crate) fn is_half(self) -> bool {
        matches!(self, Self::Bf16 | Self::F16)
    }

    pub(crate) fn is_grid(self) -> bool {
        matches!(self, Self::Grid { .. })
    }

    pub(crate) fn burn(self) -> burn_tensor::DType {
        match self {
            Self::Bf16 => burn_tensor::DType::BF16,
            Self::F16 => burn_tensor::DType::F16,
            Self::F32 => burn_tensor::DType::F32,
            Self::F64 => burn_tensor::DType::F64,
            Self::I64 | Self::Grid { .. } => burn_tensor::DType::I64,
        }
    }
}

#[derive(Clone)]
pub(crate) enum Storage {
    Cpu(FlexTensor),
    #[cfg(feature = "cuda")]
    Cuda(std::sync::Arc<crate::cuda::CudaTensor>),
}

impl Storage {
    fn is_shared(&self) -> bool {
        match self {
            Self::Cpu(tensor) => !tensor.is_unique(),
            #[cfg(feature = "cuda")]
            Self::Cuda(tensor) => std::sync::Arc::strong_count(tensor) > 1,
        }
    }
}

/// Clones and windows share storage, which is copied before it is written to.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) device: Device,
    pub(crate) storage: Storage,
    pub(crate) offset: usize,
    shape: [usize; 2],
    dtype: DType,
    capacity: usize,
}

/// A writable window on a tensor.
pub struct Out<'a> {
    pub(crate) storage: &'a mut Storage,
    pub(crate) offset: usize,
    pub(crate) shape: [usize; 2],
    pub(crate) dtype: DType,
}

impl Out<'_> {
    pub(crate) fn len(&self) -> usize {
        self.shape[0] * self.shape[1]
    }
}

impl Tensor {
    pub(crate) fn new(device: Device, storage: Storage, shape: [usize; 2], dtype: DType) -> Self {
        Self { device, storage, offset: 0, shape, dtype, capacity: shape[0] * shape[1] }
    }

    /// Where its storage is, and where ops on it run.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// How its elements are stored.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// `[rows, cols]`.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The length of the outer axis, which in an activation counts tokens.
    pub fn rows(&self) -> usize {
        self.shape[0]
    }

    /// The length of a row, whose elements are adjacent in storage.
    pub fn cols(&self) -> usize {
        self.shape[1]
    }

    /// The number of elements in this window. [`Self::held_bytes`] counts the whole storage.
    pub fn len(&self) -> usize {
        self.rows() * self.cols()
    }

    /// Whether it has no rows or no columns, as a rank's shard may.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of the whole allocation that this tensor keeps alive.
    pub fn held_bytes(&self) -> usize {
        self.capacity * self.dtype.size()
    }

    /// The matrix that starts `at` elements into this one.
    pub fn window(&self, at: usize, shape: [usize; 2]) -> Self {
        assert!(at + shape[0] * shape[1] <= self.len());
        Self { offset: self.offset + at, shape, ..self.clone() }
    }

    /// The same elements in another shape. Shares storage.
    pub fn reshape(&self, shape: [usize; 2]) -> Self {
        assert_eq!(shape[0] * shape[1], self.len());
        self.window(0, shape)
    }

    /// A window on consecutive rows. Shares storage.
    pub fn row_range(&self, rows: Range<usize>) -> Self {
        self.window(rows.start * self.cols(), [rows.len(), self.cols()])
    }

    /// As [`Self::window`], for writing. Shared storage is copied first.
    pub fn window_mut(&mut self, at: usize, shape: [usize; 2]) -> Out<'_> {
        assert!(at + shape[0] * shape[1] <= self.len());
        if self.storage.is_shared() {
            *self = self.copy();
        }
        Out { storage: &mut self.storage, offset: self.offset + at, shape, dtype: self.dtype }
    }

    /// The whole tensor, for writing. Shared storage is copied first.
    pub fn out(&mut self) -> Out<'_> {
        self.window_mut(0, self.shape)
    }

    /// Waits for the device, and copies the elements to the host in its byte order.
    pub fn to_bytes(&self) -> Result<Vec<u8>, DeviceError> {
        self.download()
    }

    /// The elements of a float tensor, rounded if they are wider.
    pub fn to_f32(&self) -> Result<Vec<f32>, DeviceError> {
        match self.dtype {
            DType::Bf16 => Ok(self.download()?.into_iter().map(bf16::to_f32).collect()),
            DType::F16 => Ok(self.download()?.into_iter().map(f16::to_f32).collect()),
            _ => self.cast(DType::F32).download(),
        }
    }

    /// Waits for the device, and copies the elements to the host. A float loses nothing.
    pub fn to_f64(&self) -> Result<Vec<f64>, DeviceError> {
        match self.dtype {
            DType::Bf16 | DType::F16 | DType::F32 => {
                Ok(self.to_f32()?.into_iter().map(f64::from).collect())
            }
            _ => self.cast(DType::F64).download(),
        }
    }

    /// Waits for the device, and copies the elements to the host. Panics unless they are
    /// [`DType::I64`].
    pub fn to_i64(&self) -> Result<Vec<i64>, DeviceError> {
        assert_eq!(self.dtype, DType::I64);
        self.download()
    }

    fn download<T: bytemuck::Pod>(&self) -> Result<Vec<T>, DeviceError> {
        let mut values = vec![T::zeroed(); self.len() * self.dtype.size() / size_of::<T>()];
        if !values.is_empty() {
            self.device.0.download(self, bytemuck::cast_slice_mut(&mut values))?;
        }
        Ok(values)
    }
}
