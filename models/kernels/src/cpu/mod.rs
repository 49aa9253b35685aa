//! The kernels on `burn-flex` tensors.

mod accumulator;
mod attention;
mod audit;
mod layers;
mod matmul;
mod movement;
mod real;
mod simd;
mod training;
mod wide;

use std::sync::atomic::{AtomicBool, Ordering};

use burn_flex::FlexTensor;
use burn_tensor::TensorData;
use half::{bf16, f16};
use rayon::prelude::*;

use self::accumulator::{Units, in_accumulator};
use self::real::in_compute_type;
use crate::backend::{Fill, Fineness, Kernels, PIECE, RowGroups, Visit};
use crate::tensor::Storage;
use crate::{
    AdamW, DType, DeviceError, MaskedAttention, Operand, Out, Positions, Reduce, Residuals,
    Rotation, Tensor, UpdateAudit,
};

const WIDE_COLUMNS: usize = 48;

#[derive(Default)]
pub(crate) struct Cpu {
    overflow: AtomicBool,
}

impl Kernels for Cpu {
    // The matrix product counts on these zeros.
    fn allocate(&self, len: usize, dtype: DType) -> Storage {
        self.zeros(len, dtype)
    }

    fn zeros(&self, len: usize, dtype: DType) -> Storage {
        let data = match dtype {
            DType::Bf16 => TensorData::new(simd::zeros::<bf16>(len), [len]),
            DType::F16 => TensorData::new(simd::zeros::<f16>(len), [len]),
            DType::F32 => TensorData::new(simd::zeros::<f32>(len), [len]),
            DType::F64 => TensorData::new(simd::zeros::<f64>(len), [len]),
            DType::I64 | DType::Grid { .. } => TensorData::new(simd::zeros::<i64>(len), [len]),
        };
        Storage::Cpu(FlexTensor::from_data(data))
    }

    fn upload(&self, bytes: &[u8], dtype: DType) -> Storage {
        let len = bytes.len() / dtype.size();
        let mut storage = self.zeros(len, dtype);
        if len > 0 {
            real::slice_mut(Out { storage: &mut storage, offset: 0, shape: [1, len], dtype })
                .copy_from_slice(bytes);
        }
        storage
    }

    fn download(&self, from: &Tensor, to: &mut [u8]) -> Result<(), DeviceError> {
        to.copy_from_slice(real::bytes(from));
        Ok(())
    }

    fn fill(&self, out: Out, fill: &Fill) -> Result<(), DeviceError> {
        let pieces = real::slice_mut(out).par_chunks_mut(PIECE);
        pieces.enumerate().for_each(|(index, piece)| fill(index * PIECE, piece));
        Ok(())
    }

    fn visit(&self, x: &Tensor, visit: &Visit) -> Result<(), DeviceError> {
        let pieces = real::slice(x).par_chunks(PIECE);
        pieces.enumerate().for_each(|(index, piece)| visit(index * PIECE, piece));
        Ok(())
    }

    fn overflowed(&self) -> Result<bool, DeviceError> {
        Ok(self.overflow.load(Ordering::Relaxed))
    }

    fn convert(&self, out: Out, x: &Tensor, scale: f64) {
        movement::convert(out, x, scale);
    }

    fn round_to_bf16(&self, out: Out) {
        movement::round_to_bf16(out);
    }

    fn combine(&self, out: Out, a: &Tensor, b: &Tensor, reduce: Reduce) {
        movement::combine(out, [a, b], reduce);
    }

    fn copy_columns(&self, out: Out, to: usize, x: &Tensor, from: usize, width: usize) {
        movement::copy_columns(out, to, x, from, width);
    }

    fn gather_rows(&self, out: Out, x: &Tensor, rows: &[i64]) {
        movement::gather_rows(out, x, rows);
    }

    fn sum_rows(&self, out: Out, x: &Tensor, groups: &RowGroups) {
        in_accumulator!(out.dtype, 1, movement::sum_rows(out, x, groups, &self.overflow));
    }

    fn scale_rows(&self, out: Out, x: &Tensor, factors: &Tensor) {
        in_compute_type!(x.dtype(), movement::scale_rows(out, x, factors));
    }

    fn row_dots(&self, out: Out, a: &Tensor, b: &Tensor) {
        in_compute_type!(a.dtype(), movement::row_dots(out, a, b));
    }

    fn matmul(&self, out: Out, a: Operand, b: Operand, piece: usize, _add: bool) {
        use matmul::matmul;
        // Each tile fills the registers. A narrow product would leave most of a wide one unused.
        let is_wide = wide::is_available() && b.shape()[1] >= WIDE_COLUMNS;
        let multiply = match (out.dtype, is_wide) {
            (DType::F64, true) => matmul::<f64, f64, 6, 32>,
            (DType::F64, false) => matmul::<f64, f64, 2, 16>,
            (DType::Grid { .. }, _) if wide::is_available() => matmul::<f32, Units, 8, 16>,
            (DType::Grid { .. }, _) => matmul::<f32, Units, 6, 16>,
            (_, true) => matmul::<f32, f32, 6, 64>,
            (_, false) => matmul::<f32, f32, 6, 16>,
        };
        multiply(out, a, b, piece, &self.overflow);
    }

    fn rms_norm(&self, out: Out, x: &Tensor, weight: &Tensor, eps: f64) {
        in_compute_type!(x.dtype(), layers::rms_norm(out, x, weight, eps));
    }

    fn rms_norm_backward(
        &self,
        outs: [Out; 2],
        grad: &Tensor,
        x: &Tensor,
        weight: &Tensor,
        eps: f64,
    ) {
        in_compute_type!(x.dtype(), layers::rms_norm_backward(outs, grad, x, weight, eps));
    }

    fn rope(&self, out: Out, x: &Tensor, table: &Tensor, positions: &Tensor, rotation: Rotation) {
        in_compute_type!(x.dtype(), layers::rope(out, x, table, positions, rotation));
    }

    fn swiglu(&self, out: Out, gate: &Tensor, up: &Tensor) {
        in_compute_type!(up.dtype(), layers::swiglu(out, gate, up));
    }

    fn swiglu_backward(&self, outs: [Out; 2], grad: &Tensor, gate: &Tensor, up: &Tensor) {
        in_compute_type!(up.dtype(), layers::swiglu_backward(outs, grad, gate, up));
    }

    fn attention(&self, outs: [Out; 2], qkv: [&Tensor; 3], spec: &MaskedAttention) {
        match qkv[0].dtype() {
            DType::F64 => attention::forward::<f64, 2>(outs, qkv, spec),
            _ if wide::is_available() => attention::forward::<f32, 8>(outs, qkv, spec),
            _ => attention::forward::<f32, 4>(outs, qkv, spec),
        }
    }

    fn attention_backward(
        &self,
        outs: [Out; 3],
        qkv: [&Tensor; 3],
        saved: [&Tensor; 3],
        spec: &MaskedAttention,
        piece: usize,
    ) {
        let dtype = outs[1].dtype;
        let overflow = &self.overflow;
        if wide::is_available() {
            in_accumulator!(dtype, 8, attention::backward(outs, qkv, saved, spec, piece, overflow));
        } else {
            in_accumulator!(dtype, 4, attention::backward(outs, qkv, saved, spec, piece, overflow));
        }
    }

    fn logit_shifts(&self, out: Out, logits: &Tensor) {
        in_compute_type!(logits.dtype(), training::logit_shifts(out, logits));
    }

    fn softmax_sums(&self, out: Out, logits: &Tensor, shifts: &Tensor, targets: &Tensor) {
        in_compute_type!(logits.dtype(), training::softmax_sums(out, logits, shifts, targets));
    }

    fn cross_entropy_backward(&self, out: Out, logits: &Tensor, stats: [&Tensor; 3], scale: f64) {
        in_compute_type!(
            logits.dtype(),
            training::cross_entropy_backward(out, logits, stats, scale)
        );
    }

    fn max_abs(&self, tensors: &[Tensor]) -> Result<f64, DeviceError> {
        let widest = |x: &Tensor| in_compute_type!(x.dtype(), training::max_abs(x));
        Ok(tensors.iter().map(widest).fold(0.0, f64::max))
    }

    fn square_sums(&self, tensors: &[Tensor], scale: f64) -> Result<Vec<[i64; 2]>, DeviceError> {
        let limbs = |x: &Tensor| in_compute_type!(x.dtype(), training::square_sum(x, scale));
        Ok(tensors.iter().map(limbs).collect())
    }

    fn adamw(&self, state: [Out; 3], grad: &Tensor, step: &AdamW) {
        in_compute_type!(grad.dtype(), training::adamw(state, grad, step));
    }

    fn residuals(
        &self,
        audit: &UpdateAudit,
        gradient: &Tensor,
        states: [[Tensor; 3]; 2],
    ) -> Result<Residuals, DeviceError> {
        Ok(audit::residuals(audit, gradient, &states))
    }

    fn digests(&self, shards: &[(Tensor, Positions)]) -> Result<Vec<u64>, DeviceError> {
        Ok(shards.iter().map(|(shard, at)| audit::digest(shard, *at)).collect())
    }

    fn is_cast(&self, cast: &Tensor, master: &Tensor) -> Result<bool, DeviceError> {
        Ok(in_compute_type!(master.dtype(), audit::is_cast(cast, master)))
    }

    fn fineness(&self, x: &Tensor) -> Result<Fineness, DeviceError> {
        Ok(audit::fineness(x))
    }

    fn perturb(&self, out: Out, at: Positions, key: u64, relative: f64) {
        audit::perturb(out, at, key, relative);
    }
}
