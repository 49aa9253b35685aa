//! Launches matrix products and attention: on tensor cores in bf16, and else on plain threads.
//! Where cuBLAS is asked for, it takes the large products.

use cubecl::prelude::{ArrayArg, CubeCount};

use super::{BLOCK, block, blocks, element, floats, input, output, per_unit};
use crate::backend::Heads;
use crate::cuda::raw::{Gemm, launch};
use crate::cuda::tensor_core::{self, CHUNK, SIDE};
use crate::cuda::{Cuda, Runtime, attention, matmul, window};
use crate::{Attention, DType, Operand, Out, Tensor};

/// With fewer blocks than this, a product shares its terms among more.
const BUSY_BLOCKS: usize = 256;

/// Smaller products gain less on tensor cores than their kernels take to compile.
const LARGE_PRODUCT: usize = 1 << 24;
const LARGE_DEPTH: usize = 256;

fn is_aligned(tensor: &Tensor) -> bool {
    tensor.offset.is_multiple_of(CHUNK) && tensor.cols().is_multiple_of(CHUNK)
}

fn sizes_of(spec: &Attention, sizes: Heads) -> attention::SizesLaunch<Runtime> {
    attention::SizesLaunch::new(sizes.queries, sizes.keys, spec.heads, spec.kv_heads, spec.scale)
}

fn grid(across: usize, length: usize, each: usize) -> CubeCount {
    CubeCount::Static(across as u32, length.div_ceil(each) as u32, 1)
}

impl Cuda {
    /// Whether cuBLAS has taken the product. That depends on shapes and offsets alone, which arms
    /// that owe equal bits have in common.
    pub(super) fn multiplies_in_cublas(
        &self,
        out: &Out,
        a: Operand,
        b: Operand,
        add: bool,
    ) -> bool {
        let [rows, depth] = a.shape();
        let cols = b.shape()[1];
        let dtype = a.tensor.dtype();
        let starts = [(a.tensor.offset, dtype), (b.tensor.offset, dtype), (out.offset, out.dtype)];
        let is_aligned = |(offset, dtype): (usize, DType)| {
            (offset * dtype.size()).is_multiple_of(Gemm::ALIGNMENT)
        };
        let is_wanted = self.uses_cublas && !out.dtype.is_grid();
        if !is_wanted || rows * cols * depth < LARGE_PRODUCT || !starts.into_iter().all(is_aligned)
        {
            return false;
        }
        let transposed = [a.transposed, b.transposed];
        let gemm = Gemm { rows, cols, depth, transposed, input: dtype, output: out.dtype };
        let [a, b] = [a.tensor, b.tensor].map(|it| window(&it.storage, it.offset, it.len()));
        self.gpu.multiply(gemm, [a, b, window(out.storage, out.offset, out.len())], add)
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

    /// This depends on the model alone, so every layout of it takes the same kernels.
    fn attends_on_cores(&self, dtype: DType, sizes: Heads) -> bool {
        let fits =
            |width: usize| width.is_multiple_of(SIDE) && width <= tensor_core::attention::MAX_WIDTH;
        self.has_tensor_cores
            && dtype == DType::Bf16
            && fits(sizes.key_dim)
            && fits(sizes.value_dim)
    }

    pub(super) fn launch_attention(
        &self,
        [out, log_sums]: &[Out; 2],
        qkv: [&Tensor; 3],
        spec: &Attention,
    ) {
        let sizes @ Heads { key_dim, value_dim, .. } = spec.sizes(qkv);
        let [queries, keys, values] = qkv.map(input);
        let heads = spec.sequences * spec.heads;
        let positions = input(&spec.positions);
        if self.attends_on_cores(out.dtype, sizes) {
            assert!(qkv.into_iter().all(is_aligned));
            return launch!(tensor_core::attention::forward(
                &self.client,
                grid(heads, sizes.queries, tensor_core::attention::OWNED),
                block(tensor_core::THREADS),
                output(out),
                output(log_sums),
                queries,
                keys,
                values,
                positions,
                sizes_of(spec, sizes),
                key_dim,
                value_dim,
            ));
        }
        launch!(attention::forward(
            &self.client,
            grid(heads, sizes.queries, attention::THREADS),
            block(attention::THREADS),
            output(out),
            output(log_sums),
            queries,
            keys,
            values,
            positions,
            sizes_of(spec, sizes),
            key_dim,
            value_dim,
            floats(out.dtype),
        ));
    }

    pub(super) fn launch_attention_backward(
        &self,
        [query_grad, key_grad, value_grad]: &[Out; 3],
        qkv: [&Tensor; 3],
        [out, log_sums, grad]: [&Tensor; 3],
        spec: &Attention,
        piece: usize,
    ) {
        let sizes @ Heads { key_dim, value_dim, .. } = spec.sizes(qkv);
        let by_head = [log_sums.len(), value_dim];
        let sum = key_grad.dtype;
        let mean_slopes = out.reshape(by_head).row_dots(&grad.reshape(by_head));
        let arrays =
            || [qkv[0], qkv[1], qkv[2], grad, log_sums, &mean_slopes, &spec.positions].map(input);
        let heads = spec.heads * spec.sequences;
        let kv_heads = spec.kv_heads * spec.sequences;
        let owned = tensor_core::attention::OWNED;
        let on_cores = self.attends_on_cores(grad.dtype(), sizes);

        let [queries, keys, values, upstream, log_sums, slopes, positions] = arrays();
        if on_cores {
            assert!(is_aligned(grad));
            launch!(tensor_core::attention::backward_queries(
                &self.client,
                grid(heads, sizes.queries, owned),
                block(tensor_core::THREADS),
                output(query_grad),
                queries,
                keys,
                values,
                upstream,
                log_sums,
                slopes,
                positions,
                sizes_of(spec, sizes),
                key_dim,
                value_dim,
            ));
        } else {
            launch!(attention::backward_queries(
                &self.client,
                grid(heads, sizes.queries, attention::THREADS),
                block(attention::THREADS),
                output(query_grad),
                queries,
                keys,
                values,
                upstream,
                log_sums,
                slopes,
                positions,
                sizes_of(spec, sizes),
                key_dim,
                value_dim,
                floats(grad.dtype()),
            ));
        }

        let [queries, keys, values, upstream, log_sums, slopes, positions] = arrays();
        if on_cores && !sum.is_grid() {
            return launch!(tensor_core::attention::backward_keys(
                &self.client,
                grid(kv_heads, sizes.keys, owned),
                block(tensor_core::THREADS),
                output(key_grad),
                output(value_grad),
                queries,
                keys,
                values,
                upstream,
                log_sums,
                slopes,
                positions,
                sizes_of(spec, sizes),
                key_dim,
                value_dim,
            ));
        }
        launch!(attention::backward_keys(
            &self.client,
            grid(kv_heads, sizes.keys, attention::THREADS),
            block(attention::THREADS),
            output(key_grad),
            output(value_grad),
            queries,
            keys,
            values,
            upstream,
            log_sums,
            slopes,
            positions,
            self.overflow_flag(),
            sizes_of(spec, sizes),
            if sum.is_grid() { piece } else { matmul::FLOAT_PIECE },
            per_unit(sum),
            sum.is_grid(),
            key_dim,
            value_dim,
            [grad.dtype(), grad.dtype().compute(), sum].map(element),
        ));
    }
}
