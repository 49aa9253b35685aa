//! Deterministic kernels on burn's tensors: `burn-flex` on the CPU, CubeCL on `burn-cuda`.
//!
//! Every sum has a fixed order that depends on neither the number of cores nor an element's
//! position in its tensor. A sum into a [`DType::Grid`] tensor does not depend on order at all.
//! Under [`Device::cublas`], a large product's order is fixed by its shape.

mod backend;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(not(feature = "cuda"))]
#[path = "no_cuda.rs"]
mod cuda;
mod device;
mod ops;
mod positions;
mod self_test;
mod tensor;

pub use backend::{AdamW, Attention, MaskedAttention, Reduce, Rotation};
pub use cuda::{Communicator, Cublas, Gpus, Nccl};
pub use device::{Device, DeviceError};
use ops::NOT_FINITE;
pub use ops::{LOSS_GRID_BITS, NO_ROW, Operand, Residuals, SquareSum, UpdateAudit};
pub use positions::Positions;
pub use tensor::{DType, Out, Tensor};
