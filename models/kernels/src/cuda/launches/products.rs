//! Launches matrix products: on tensor cores in bf16, and else on plain threads. Where cuBLAS is
//! asked for, it takes the large ones.

use cubecl::prelude::{ArrayArg, CubeCount};

use super::{BLOCK, block, blocks, element, input, output, per_unit};
use crate::cuda::raw::{Gemm, launch};
use crate::cuda::tensor_core::{self, CHUNK};
use crate::cuda::{Cuda, Runtime, matmul, movement, window};
use crate::{DType, Operand, Out, Tensor};

/// With fewer blocks than this, a product shares its terms among more.
const BUSY_BLOCKS: usize = 256;

/// Smaller products gain less on tensor cores than their kernels take to compile.
const LARGE_PRODUCT: usize = 1 << 24;
const LARGE_DEPTH: usize = 256;

pub(super) fn is_aligned(tensor: &Tensor) -> bool {
    tensor.offset.is_multiple_of(CHUNK) && tensor.cols().is_multiple_of(CHUNK)
}

impl Cuda {
    /// Whether cuBLAS has taken the product. That depends on shapes alone, which arms that owe equal
    /// bits have in common.
    pub(super) fn multiplies_in_cublas(
        &self,
        out: &Out,
        a: Operand,
        b: Operand,
        add: bool,
    ) -> bool {
        let [rows, depth] = a.shape();
        let cols = b.shape()[1];
        if !self.uses_cublas || out.dtype.is_grid() || rows * cols * depth < LARGE_PRODUCT {
            return false;
        }
        let transposed = [a.transposed, b.transposed];
        let gemm =
            Gemm { rows, cols, depth, transposed, input: a.tensor.dtype(), output: out.dtype };
        // Where a weight lies in its unit differs by layout, so one that is not aligned is copied.
        let suits =
            |offset: usize, dtype: DType| (offset * dtype.size()).is_multiple_of(Gemm::ALIGNMENT);
        let aligned = |x: &Tensor| if suits(x.offset, x.dtype()) { x.clone() } else { x.copy() };
        let whole = |x: &Tensor| window(&x.storage, x.offset, x.len());
        let [left, right] = [a.tensor, b.tensor].map(|x| whole(&aligned(x)));
        if suits(out.offset, out.dtype) {
            return self.gpu.multiply(
                gemm,
                [left, right, window(out.storage, out.offset, out.len())],
                add,
            );
        }
        let spare = a.tensor.device.empty(out.shape, out.dtype);
        let len = out.len();
        let copy = |to, from| {
            over!(
                self,
                len,
                movement::copy_columns(1, to, from, len, len, len, 0, len, 0, element(out.dtype))
            );
        };
        copy(input(&spare), output(out));
        let is_taken = self.gpu.multiply(gemm, [left, right, whole(&spare)], add);
        copy(output(out), input(&spare));
        is_taken
    }

    pub(super) fn launch_matmul(&self, out: &Out, a: Operand, b: Operand, piece: usize, add: bool) {
        let [rows, depth] = a.shape();
        let cols = b.shape()[1];
        let dtype = a.tensor.dtype();
        let exact = out.dtype.is_grid();
        // A layout changes a product's rows and columns. Under exact arithmetic that must not
        // change its kernel, and only sums over tokens, which go on a grid there, may ask.
        let is_large =
            if a.transposed { rows * cols * depth >= LARGE_PRODUCT } else { depth >= LARGE_DEPTH };
        let on_cores = self.has_tensor_cores && dtype == DType::Bf16 && !exact && is_large;
        let sum = if exact { out.dtype } else { dtype.compute() };
        let piece = if exact { piece } else { matmul::FLOAT_PIECE };
        let tile = if on_cores { tensor_core::matmul::TILE } else { matmul::TILE };
        let down = rows.div_ceil(tile);
        let across = cols.div_ceil(tile);
        let has_few_blocks = down * across < BUSY_BLOCKS;
        // On tensor cores sharing changes the bits, so likewise only sums over tokens are shared.
        let span = if has_few_blocks && !on_cores {
            piece * (matmul::FLOAT_PIECE / piece).max(1)
        } else if has_few_blocks && a.transposed {
            (depth * down * across / BUSY_BLOCKS).max(1).next_multiple_of(piece)
        } else {
            depth
        };
        let parts = depth.div_ceil(span);
        let count = || CubeCount::Static(down as u32, across as u32, parts as u32);
        let a_stride = a.tensor.cols();
        let b_stride = b.tensor.cols();
        let a_by_lines = !a.transposed;
        let b_by_lines = b.transposed;
        let multiply = |into: ArrayArg<Runtime>, stored: DType, add: bool| {
            let a_array = input(a.tensor);
            let b_array = input(b.tensor);
            if on_cores {
                let load = if is_aligned(a.tensor) && is_aligned(b.tensor) { CHUNK } else { 1 };
                return launch!(tensor_core::matmul::matmul(
                    &self.client,
                    count(),
                    block(tensor_core::THREADS),
                    load,
                    into,
                    a_array,
                    b_array,
                    rows,
                    cols,
                    depth,
                    a_stride,
                    b_stride,
                    span,
                    add.into(),
                    a_by_lines,
                    b_by_lines,
                    element(stored),
                ));
            }
            let steps =
                |by_lines: bool, stride: usize| if by_lines { [stride, 1] } else { [1, stride] };
            let [a_line, a_term] = steps(a_by_lines, a_stride);
            let [b_line, b_term] = steps(b_by_lines, b_stride);
            launch!(matmul::matmul(
                &self.client,
                count(),
                block(matmul::THREADS),
                into,
                a_array,
                b_array,
                self.overflow_flag(),
                rows,
                cols,
                depth,
                a_line,
                a_term,
                b_line,
                b_term,
                span,
                piece,
                add.into(),
                per_unit(sum),
                exact,
                [dtype, dtype.compute(), sum, stored].map(element),
            ));
        };
        if parts == 1 {
            return multiply(output(out), out.dtype, add);
        }
        let partials = a.tensor.device.empty([parts, out.len()], sum);
        multiply(input(&partials), sum, false);
        over!(
            self,
            out.len(),
            matmul::fold(output(out), input(&partials), add.into(), [sum, out.dtype].map(element))
        );
    }
}
