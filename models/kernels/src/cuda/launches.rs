//! How each kernel is laid out over the GPU.

use cubecl::prelude::{ArrayArg, CubeCount, CubeDim, StorageType};

use super::layers::WARP;
use super::raw::{self, launch};
use super::{Cuda, Runtime, layers, movement, training, window};
use crate::backend::{Kernels, RowGroups};
use crate::tensor::Storage;
use crate::{AdamW, Attention, DType, DeviceError, Operand, Out, Reduce, Rotation, Tensor};

const BLOCK: usize = 256;
/// The warps that share one tensor's maximum or sum of squares.
const REDUCING_WARPS: usize = 512;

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

mod products;

impl Cuda {
    fn indices(&self, values: &[i64]) -> ArrayArg<Runtime> {
        raw::array(self.client.create_from_slice(bytemuck::cast_slice(values)), values.len())
    }

    fn overflow_flag(&self) -> ArrayArg<Runtime> {
        raw::array(self.overflow.clone(), 1)
    }

    /// Has `kernel` leave `each` results for every tensor, and reads them all at once.
    fn reduce_each<T: bytemuck::Pod>(
        &self,
        tensors: &[Tensor],
        (each, dtype): (usize, DType),
        kernel: impl Fn(ArrayArg<Runtime>, &Tensor),
    ) -> Result<Vec<T>, DeviceError> {
        let results = self.allocate(tensors.len() * each, dtype);
        for (index, tensor) in tensors.iter().enumerate() {
            kernel(raw::array(window(&results, index * each, each), each), tensor);
        }
        self.read(window(&results, 0, tensors.len() * each))
    }
}

impl Kernels for Cuda {
    fn allocate(&self, len: usize, dtype: DType) -> Storage {
        assert!(len < 1 << 32, "a GPU tensor of {len} elements is past the limit of 2^32");
        self.wrap(self.client.empty(len.max(1) * dtype.size()), len, dtype)
    }

    fn zeros(&self, len: usize, dtype: DType) -> Storage {
        let storage = self.allocate(len, dtype);
        if len > 0 {
            over!(
                self,
                len,
                movement::clear(raw::array(window(&storage, 0, len), len), element(dtype))
            );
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

    fn overflowed(&self) -> Result<bool, DeviceError> {
        Ok(self.read::<i64>(self.overflow.clone())?[0] != 0)
    }

    fn convert(&self, out: Out, x: &Tensor, scale: f64) {
        let through =
            if x.dtype().size() == 8 || out.dtype.size() == 8 { DType::F64 } else { DType::F32 };
        let scale = scale * x.dtype().unit() / out.dtype.unit();
        let types = [x.dtype(), through, out.dtype].map(element);
        over!(self, x.len(), movement::convert(output(&out), input(x), scale, types));
    }

    fn combine(&self, out: Out, a: &Tensor, b: &Tensor, reduce: Reduce) {
        over!(
            self,
            a.len(),
            movement::combine(
                output(&out),
                input(a),
                input(b),
                reduce == Reduce::Max,
                element(a.dtype())
            )
        );
    }

    fn copy_columns(&self, out: Out, to: usize, x: &Tensor, from: usize, width: usize) {
        let count = x.rows() * width;
        let dtype = element(x.dtype());
        over!(
            self,
            count,
            movement::copy_columns(
                output(&out),
                input(x),
                count,
                width,
                out.shape[1],
                to,
                x.cols(),
                from,
                dtype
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
        self.launch_matmul(&out, a, b, piece, add);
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
        over!(
            self,
            up.len(),
            layers::swiglu(output(&out), input(gate), input(up), floats(up.dtype()))
        );
    }

    fn swiglu_backward(
        &self,
        [gate_grad, up_grad]: [Out; 2],
        grad: &Tensor,
        gate: &Tensor,
        up: &Tensor,
    ) {
        over!(
            self,
            up.len(),
            layers::swiglu_backward(
                output(&gate_grad),
                output(&up_grad),
                input(grad),
                input(gate),
                input(up),
                floats(up.dtype()),
            )
        );
    }

    fn attention(&self, outs: [Out; 2], qkv: [&Tensor; 3], spec: &Attention) {
        self.launch_attention(&outs, qkv, spec);
    }

    fn attention_backward(
        &self,
        outs: [Out; 3],
        qkv: [&Tensor; 3],
        saved: [&Tensor; 3],
        spec: &Attention,
        piece: usize,
    ) {
        self.launch_attention_backward(&outs, qkv, saved, spec, piece);
    }

    fn logit_shifts(&self, out: Out, logits: &Tensor) {
        over!(
            self,
            logits.rows() * WARP,
            training::logit_shifts(
                output(&out),
                input(logits),
                logits.cols(),
                element(logits.dtype())
            )
        );
    }

    fn softmax_sums(&self, out: Out, logits: &Tensor, shifts: &Tensor, targets: &Tensor) {
        over!(
            self,
            logits.rows() * WARP,
            training::softmax_sums(
                output(&out),
                input(logits),
                input(shifts),
                input(targets),
                logits.cols(),
                floats(logits.dtype()),
            )
        );
    }

    fn cross_entropy_backward(&self, out: Out, logits: &Tensor, stats: [&Tensor; 3], scale: f64) {
        let [shifts, sums, targets] = stats.map(input);
        over!(
            self,
            logits.rows() * WARP,
            training::cross_entropy_backward(
                output(&out),
                input(logits),
                shifts,
                sums,
                targets,
                logits.cols(),
                scale,
                floats(logits.dtype()),
            )
        );
    }

    fn max_abs(&self, tensors: &[Tensor]) -> Result<f64, DeviceError> {
        let maxima = self.reduce_each::<f32>(tensors, (REDUCING_WARPS, DType::F32), |out, x| {
            over!(
                self,
                REDUCING_WARPS * WARP,
                training::max_abs(out, input(x), element(x.dtype()))
            );
        })?;
        let widest = maxima.into_iter().fold(0.0, f32::max);
        Ok(if widest < training::LARGEST { widest.into() } else { f64::INFINITY })
    }

    fn square_sum(&self, tensors: &[Tensor], scale: f64) -> Result<[i64; 2], DeviceError> {
        let limbs =
            self.reduce_each::<[i64; 2]>(tensors, (2 * REDUCING_WARPS, DType::I64), |out, x| {
                over!(
                    self,
                    REDUCING_WARPS * WARP,
                    training::square_sum(out, input(x), scale, element(x.dtype()))
                );
            })?;
        Ok([0, 1].map(|limb| limbs.iter().map(|limbs| limbs[limb]).sum()))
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
}
