//! How each kernel is laid out over the GPU.

use cubecl::prelude::{ArrayArg, CubeCount, CubeDim, StorageType};

use super::layers::WARP;
use super::raw::{self, launch};
use super::{Cuda, Runtime, audit, layers, movement, training, window};
use crate::backend::{Fill, Fineness, Kernels, RowGroups, Visit};
use crate::tensor::Storage;
use crate::{
    AdamW, DType, DeviceError, MaskedAttention, Operand, Out, Positions, Reduce, Residuals,
    Rotation, Tensor, UpdateAudit,
};

const BLOCK: usize = 256;
/// The elements that a thread loads at once, where they are aligned.
const VECTOR: usize = 4;

fn input(tensor: &Tensor) -> ArrayArg<Runtime> {
    raw::array(window(&tensor.storage, tensor.offset, tensor.len()), tensor.len())
}

fn output(out: &Out) -> ArrayArg<Runtime> {
    raw::array(window(out.storage, out.offset, out.len()), out.len())
}

fn element(dtype: DType) -> StorageType {
    dtype.burn().into()
}

/// A float type, and the type that its arithmetic is done in.
fn floats(dtype: DType) -> [StorageType; 2] {
    [dtype, dtype.compute()].map(element)
}

fn per_unit(dtype: DType) -> f32 {
    dtype.unit().recip() as f32
}

/// The size of vector that every one of these offsets and lengths is a multiple of.
fn vector(sizes: &[usize]) -> usize {
    if sizes.iter().all(|size| size.is_multiple_of(VECTOR)) { VECTOR } else { 1 }
}

fn columns(at: Positions) -> audit::ColumnsLaunch<Runtime> {
    let first = at.first + at.skip / at.width * at.stride;
    audit::ColumnsLaunch::new(first as u64, at.skip % at.width, at.width, at.stride as u64)
}

fn blocks(threads: usize) -> CubeCount {
    CubeCount::Static(threads.div_ceil(BLOCK) as u32, 1, 1)
}

fn block(threads: usize) -> CubeDim {
    CubeDim::new_1d(threads as u32)
}

/// Launches a kernel over a line of `$threads` threads.
macro_rules! over {
    ($cuda:expr, $threads:expr, $($kernel:ident)::+ ($($argument:expr),* $(,)?)) => {
        launch!($($kernel)::+(&$cuda.client, blocks($threads), block(BLOCK), $($argument),*))
    };
}

mod attending;
mod products;
mod reductions;

impl Cuda {
    fn indices(&self, values: &[i64]) -> ArrayArg<Runtime> {
        raw::array(self.client.create_from_slice(bytemuck::cast_slice(values)), values.len())
    }

    fn overflow_flag(&self) -> ArrayArg<Runtime> {
        raw::array(self.overflow.clone(), 1)
    }
}

impl Kernels for Cuda {
    fn allocate(&self, len: usize, dtype: DType) -> Storage {
        assert!(len < 1 << 32, "a GPU tensor of {len} elements is past the limit of 2^32");
        self.wrap(self.gpu.reserve(len.max(1) * dtype.size()), len, dtype)
    }

    fn zeros(&self, len: usize, dtype: DType) -> Storage {
        let storage = self.allocate(len, dtype);
        if len > 0 {
            let size = vector(&[len]);
            let out = raw::array(window(&storage, 0, len), len);
            over!(self, len / size, movement::clear(size, out, element(dtype)));
        }
        storage
    }

    fn upload(&self, bytes: &[u8], dtype: DType) -> Storage {
        match bytes.len() / dtype.size() {
            0 => self.allocate(0, dtype),
            len => self.wrap(self.client.create_from_slice(bytes), len, dtype),
        }
    }

    fn download(&self, from: &Tensor, to: &mut [u8]) -> Result<(), DeviceError> {
        let handle = window(&from.storage, from.offset, from.len());
        to.copy_from_slice(&self.read_bytes(handle)?);
        Ok(())
    }

    fn fill(&self, out: Out, fill: &Fill) -> Result<(), DeviceError> {
        self.gpu.fill(window(out.storage, out.offset, out.len()), out.len(), fill)
    }

    fn visit(&self, x: &Tensor, visit: &Visit) -> Result<(), DeviceError> {
        self.gpu.visit(window(&x.storage, x.offset, x.len()), x.len(), visit)
    }

    fn overflowed(&self) -> Result<bool, DeviceError> {
        Ok(self.read::<i64>(self.overflow.clone())?[0] != 0)
    }

    fn convert(&self, out: Out, x: &Tensor, scale: f64) {
        let through =
            if x.dtype().size() == 8 || out.dtype.size() == 8 { DType::F64 } else { DType::F32 };
        let scale = scale * x.dtype().unit() / out.dtype.unit();
        let types = [x.dtype(), through, out.dtype].map(element);
        let size = vector(&[out.offset, x.offset, x.len()]);
        over!(self, x.len() / size, movement::convert(size, output(&out), input(x), scale, types));
    }

    fn round_to_bf16(&self, out: Out) {
        let size = vector(&[out.offset, out.len()]);
        over!(self, out.len() / size, movement::round_to_bf16(size, output(&out)));
    }

    fn combine(&self, out: Out, a: &Tensor, b: &Tensor, reduce: Reduce) {
        let size = vector(&[out.offset, a.offset, b.offset, a.len()]);
        over!(
            self,
            a.len() / size,
            movement::combine(
                size,
                output(&out),
                input(a),
                input(b),
                reduce == Reduce::Max,
                element(a.dtype())
            )
        );
    }

    fn copy_columns(&self, out: Out, to: usize, x: &Tensor, from: usize, width: usize) {
        let size = vector(&[out.offset, out.shape[1], to, x.offset, x.cols(), from, width]);
        let count = x.rows() * width / size;
        over!(
            self,
            count,
            movement::copy_columns(
                size,
                output(&out),
                input(x),
                count,
                width / size,
                out.shape[1] / size,
                to / size,
                x.cols() / size,
                from / size,
                element(x.dtype())
            )
        );
    }

    fn gather_rows(&self, out: Out, x: &Tensor, rows: &[i64]) {
        over!(
            self,
            out.len(),
            movement::gather_rows(
                output(&out),
                input(x),
                self.indices(rows),
                x.cols(),
                element(x.dtype())
            )
        );
    }

    fn sum_rows(&self, out: Out, x: &Tensor, RowGroups { targets, starts, sources }: &RowGroups) {
        let groups = self.indices(&[&targets[..], starts, sources].concat());
        let sum = out.dtype;
        let types = [x.dtype(), x.dtype().compute(), sum].map(element);
        over!(
            self,
            targets.len() * x.cols(),
            movement::sum_rows(
                output(&out),
                input(x),
                groups,
                self.overflow_flag(),
                targets.len(),
                x.cols(),
                per_unit(sum),
                sum.is_grid(),
                types,
            )
        );
    }

    fn scale_rows(&self, out: Out, x: &Tensor, factors: &Tensor) {
        let types = [x.dtype(), factors.dtype(), out.dtype].map(element);
        over!(
            self,
            x.len(),
            movement::scale_rows(output(&out), input(x), input(factors), x.cols(), types)
        );
    }

    fn row_dots(&self, out: Out, a: &Tensor, b: &Tensor) {
        over!(
            self,
            a.rows() * WARP,
            layers::row_dots(output(&out), input(a), input(b), a.cols(), floats(a.dtype()))
        );
    }

    fn matmul(&self, out: Out, a: Operand, b: Operand, piece: usize, add: bool) {
        if !self.multiplies_in_cublas(&out, a, b, add) {
            self.launch_matmul(&out, a, b, piece, add);
        }
    }

    fn rms_norm(&self, out: Out, x: &Tensor, weight: &Tensor, eps: f64) {
        over!(
            self,
            x.rows() * WARP,
            layers::rms_norm(output(&out), input(x), input(weight), eps, floats(x.dtype()))
        );
    }

    fn rms_norm_backward(
        &self,
        [x_grad, terms]: [Out; 2],
        grad: &Tensor,
        x: &Tensor,
        weight: &Tensor,
        eps: f64,
    ) {
        over!(
            self,
            x.rows() * WARP,
            layers::rms_norm_backward(
                output(&x_grad),
                output(&terms),
                input(grad),
                input(x),
                input(weight),
                eps,
                floats(x.dtype()),
            )
        );
    }

    fn rope(&self, out: Out, x: &Tensor, table: &Tensor, positions: &Tensor, rotation: Rotation) {
        let pairs = table.cols() / 2;
        let sign = if rotation.inverse { -1.0 } else { 1.0 };
        let apart = if rotation.interleaved { 1 } else { pairs };
        over!(
            self,
            x.len(),
            layers::rope(
                output(&out),
                input(x),
                input(table),
                input(positions),
                x.cols(),
                rotation.head_dim,
                pairs,
                apart,
                sign,
                floats(x.dtype()),
            )
        );
    }

    fn swiglu(&self, out: Out, gate: &Tensor, up: &Tensor) {
        let size = vector(&[out.offset, gate.offset, up.offset, up.len()]);
        over!(
            self,
            up.len() / size,
            layers::swiglu(size, output(&out), input(gate), input(up), floats(up.dtype()))
        );
    }

    fn swiglu_backward(
        &self,
        [gate_grad, up_grad]: [Out; 2],
        grad: &Tensor,
        gate: &Tensor,
        up: &Tensor,
    ) {
        let size = vector(&[grad.offset, gate.offset, up.offset, up.len()]);
        over!(
            self,
            up.len() / size,
            layers::swiglu_backward(
                size,
                output(&gate_grad),
                output(&up_grad),
                input(grad),
                input(gate),
                input(up),
                floats(up.dtype()),
            )
        );
    }

    fn attention(&self, outs: [Out; 2], qkv: [&Tensor; 3], spec: &MaskedAttention) {
        self.launch_attention(&outs, qkv, spec);
    }

    fn attention_backward(
        &self,
        outs: [Out; 3],
        qkv: [&Tensor; 3],
        saved: [&Tensor; 3],
        spec: &MaskedAttention,
        piece: usize,
    ) {
        self.launch_attention_backward(&outs, qkv, saved, spec, piece);
    }

    fn logit_shifts(&self, out: Out, logits: &Tensor) {
        let size = vector(&[logits.offset, logits.cols()]);
        over!(
            self,
            logits.rows() * WARP,
            training::logit_shifts(
                size,
                output(&out),
                input(logits),
                logits.cols() / size,
                element(logits.dtype())
            )
        );
    }

    fn softmax_sums(&self, out: Out, logits: &Tensor, shifts: &Tensor, targets: &Tensor) {
        let size = vector(&[logits.offset, logits.cols()]);
        over!(
            self,
            logits.rows() * WARP,
            training::softmax_sums(
                size,
                output(&out),
                input(logits),
                input(shifts),
                input(targets),
                logits.cols() / size,
                floats(logits.dtype()),
            )
        );
    }

    fn cross_entropy_backward(&self, out: Out, logits: &Tensor, stats: [&Tensor; 3], scale: f64) {
        let [shifts, sums, targets] = stats.map(input);
        let size = vector(&[logits.offset, logits.cols()]);
        over!(
            self,
            logits.rows() * WARP,
            training::cross_entropy_backward(
                size,
                output(&out),
                input(logits),
                shifts,
                sums,
                targets,
                logits.cols() / size,
                scale,
                floats(logits.dtype()),
            )
        );
    }

    fn max_abs(&self, tensors: &[Tensor]) -> Result<f64, DeviceError> {
        let maxima = self.reduce_each::<f32>(tensors, DType::F32, |warps, out, index| {
            let x = &tensors[index];
            let size = vector(&[x.offset, x.len()]);
            over!(self, warps * WARP, training::max_abs(size, out, input(x), element(x.dtype())));
        })?;
        let widest = maxima.into_iter().flatten().fold(0.0, f32::max);
        Ok(if widest < training::LARGEST { widest.into() } else { f64::INFINITY })
    }

    fn square_sums(&self, tensors: &[Tensor], scale: f64) -> Result<Vec<[i64; 2]>, DeviceError> {
        let limbs = self.reduce_each::<[i64; 2]>(tensors, DType::I64, |warps, out, index| {
            let x = &tensors[index];
            let size = vector(&[x.offset, x.len()]);
            let dtype = element(x.dtype());
            over!(self, warps * WARP, training::square_sum(size, out, input(x), scale, dtype));
        })?;
        let total = |limbs: Vec<[i64; 2]>| [0, 1].map(|limb| limbs.iter().map(|it| it[limb]).sum());
        Ok(limbs.into_iter().map(total).collect())
    }

    fn adamw(&self, state: [Out; 3], grad: &Tensor, step: &AdamW) {
        let rates = grad.device.from_f64(&step.coefficients(), [1, 8], grad.dtype());
        let [weights, means, squares] = state.each_ref().map(output);
        over!(
            self,
            grad.len(),
            training::adamw(
                weights,
                means,
                squares,
                input(grad),
                input(&rates),
                element(grad.dtype())
            )
        );
    }

    fn residuals(
        &self,
        audit: &UpdateAudit,
        gradient: &Tensor,
        states: [[Tensor; 3]; 2],
    ) -> Result<Residuals, DeviceError> {
        self.launch_residuals(audit, gradient, &states)
    }

    fn digests(&self, shards: &[(Tensor, Positions)]) -> Result<Vec<u64>, DeviceError> {
        let tensors = shards.iter().map(|(shard, _)| shard);
        let sums = self.reduce_each::<u64>(tensors, DType::I64, |warps, out, index| {
            let (shard, at) = &shards[index];
            over!(self, warps * WARP, audit::digest(out, input(shard), columns(*at)));
        })?;
        Ok(sums.into_iter().map(|sums| sums.into_iter().fold(0, u64::wrapping_add)).collect())
    }

    fn is_cast(&self, cast: &Tensor, master: &Tensor) -> Result<bool, DeviceError> {
        let is_bf16 = cast.dtype() == DType::Bf16;
        let differ = self.reduce_each::<u32>([cast], DType::F32, |warps, out, _| {
            let types = floats(cast.dtype());
            over!(
                self,
                warps * WARP,
                audit::uncast(out, input(cast), input(master), is_bf16, types)
            );
        })?;
        Ok(differ[0].iter().all(|&differs| differs == 0))
    }

    fn fineness(&self, x: &Tensor) -> Result<Fineness, DeviceError> {
        let ranks = self.reduce_each::<u32>([x], DType::F32, |warps, out, _| {
            over!(self, warps * WARP, audit::fineness(out, input(x)));
        })?;
        Ok(Fineness::ranked(ranks[0].iter().copied().max().unwrap_or(0)))
    }

    fn perturb(&self, out: Out, at: Positions, key: u64, relative: f64) {
        let [up, down] = [1.0 + relative, 1.0 - relative];
        over!(self, out.len(), audit::perturb(output(&out), columns(at), key, up, down));
    }
}
