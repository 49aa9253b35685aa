//! Launches attention: on tensor cores in bf16, in tiles for fp32's backward, and else with a thread
//! for each token.

use cubecl::prelude::CubeCount;

use super::products::is_aligned;
use super::{block, element, floats, input, output, per_unit};
use crate::backend::Heads;
use crate::cuda::raw::launch;
use crate::cuda::tensor_core::{self, SIDE};
use crate::cuda::{Cuda, Runtime, attention, matmul, tiled_attention};
use crate::{DType, MaskedAttention, Out, Tensor};

fn sizes_of(spec: &MaskedAttention, sizes: Heads) -> attention::SizesLaunch<Runtime> {
    let Heads { queries, keys, .. } = sizes;
    let has_first_keys = spec.first_keys.is_some();
    attention::SizesLaunch::new(
        queries,
        keys,
        spec.heads,
        spec.kv_heads,
        spec.scale,
        has_first_keys,
    )
}

/// What the kernels take as `positions`: those of a sequence's queries, and then any first keys.
fn positions_of(spec: &MaskedAttention) -> Tensor {
    match &spec.first_keys {
        Some(first_keys) => Tensor::join_rows(&[spec.positions.clone(), first_keys.clone()]),
        None => spec.positions.clone(),
    }
}

fn grid(across: usize, length: usize, each: usize) -> CubeCount {
    CubeCount::Static(across as u32, length.div_ceil(each) as u32, 1)
}

impl Cuda {
    /// This depends on the model alone, so every layout of it takes the same kernels.
    fn attends_on_cores(&self, dtype: DType, sizes: Heads) -> bool {
        let fits =
            |width: usize| width.is_multiple_of(SIDE) && width <= tensor_core::attention::MAX_WIDTH;
        self.has_tensor_cores
            && dtype == DType::Bf16
            && fits(sizes.key_dim)
            && fits(sizes.value_dim)
    }

    /// Tiles change no bit.
    fn attends_in_tiles(&self, operands: [&Tensor; 4], sizes: Heads) -> bool {
        let Heads { key_dim, value_dim, .. } = sizes;
        let room = self.client.properties().hardware.max_shared_memory_size;
        operands.into_iter().all(|it| it.dtype() == DType::F32 && is_aligned(it))
            && [key_dim, value_dim].iter().all(|width| width.is_multiple_of(tiled_attention::TILE))
            && tiled_attention::shared_bytes(key_dim, value_dim) <= room
    }

    pub(super) fn launch_attention(
        &self,
        [out, log_sums]: &[Out; 2],
        qkv: [&Tensor; 3],
        spec: &MaskedAttention,
    ) {
        let sizes @ Heads { key_dim, value_dim, .. } = spec.sizes(qkv);
        let [queries, keys, values] = qkv.map(input);
        let heads = spec.sequences * spec.heads;
        let positions = input(&positions_of(spec));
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
        spec: &MaskedAttention,
        piece: usize,
    ) {
        let sizes @ Heads { key_dim, value_dim, .. } = spec.sizes(qkv);
        let by_head = [log_sums.len(), value_dim];
        let sum = key_grad.dtype;
        let mean_slopes = out.reshape(by_head).row_dots(&grad.reshape(by_head));
        let positions = positions_of(spec);
        let arrays =
            || [qkv[0], qkv[1], qkv[2], grad, log_sums, &mean_slopes, &positions].map(input);
        let heads = spec.heads * spec.sequences;
        let kv_heads = spec.kv_heads * spec.sequences;
        let on_cores = self.attends_on_cores(grad.dtype(), sizes);
        let in_tiles = self.attends_in_tiles([qkv[0], qkv[1], qkv[2], grad], sizes);

        let [queries, keys, values, upstream, log_sums, slopes, positions] = arrays();
        if in_tiles {
            launch!(tiled_attention::backward_queries(
                &self.client,
                grid(heads, sizes.queries, tiled_attention::TILE),
                block(tiled_attention::THREADS),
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
        } else if on_cores {
            assert!(is_aligned(grad));
            launch!(tensor_core::attention::backward_queries(
                &self.client,
                grid(heads, sizes.queries, tensor_core::attention::OWNED),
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
        if in_tiles && !sum.is_grid() {
            return launch!(tiled_attention::backward_keys(
                &self.client,
                grid(kv_heads, sizes.keys, tiled_attention::TILE),
                block(tiled_attention::THREADS),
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
        if on_cores && !sum.is_grid() {
            return launch!(tensor_core::attention::backward_keys(
                &self.client,
                grid(kv_heads, sizes.keys, tensor_core::attention::OWNED),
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
