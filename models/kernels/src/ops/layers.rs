//! The arithmetic of a transformer's layers.

use crate::{Attention, DType, MaskedAttention, Out, Rotation, Tensor};

/// A matrix, or its transpose.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub(crate) tensor: &'a Tensor,
    pub(crate) transposed: bool,
}

impl Operand<'_> {
    pub(crate) fn shape(self) -> [usize; 2] {
        let [rows, cols] = self.tensor.shape();
        if self.transposed { [cols, rows] } else { [rows, cols] }
    }

    fn product_shape(self, other: Self) -> [usize; 2] {
        assert_eq!(
            (self.shape()[1], self.tensor.dtype()),
            (other.shape()[0], other.tensor.dtype())
        );
        [self.shape()[0], other.shape()[1]]
    }

    /// Accumulates in the compute type, and rounds once to the float `dtype`.
    pub fn times(self, other: Operand, dtype: DType) -> Tensor {
        let shape = self.product_shape(other);
        if self.shape()[1] == 0 {
            return self.tensor.device.zeros(shape, dtype);
        }
        self.tensor.produce(shape, dtype, |kernels, out| kernels.matmul(out, self, other, 1, false))
    }

    /// Adds the product to an accumulator in the compute type or on a grid. On a grid, each run
    /// of `piece` terms is summed in order and rounded once; otherwise `piece` is not used.
    pub fn add_product_to(self, other: Operand, out: Out, piece: usize) {
        assert_eq!(self.product_shape(other), out.shape);
        assert!(out.dtype.is_grid() || out.dtype == self.tensor.dtype().compute());
        if !self.tensor.is_empty() && !other.tensor.is_empty() {
            self.tensor.device.0.matmul(out, self, other, piece, true);
        }
    }
}

impl Tensor {
    /// This matrix as it stands, as a factor of a product.
    pub fn plain(&self) -> Operand<'_> {
        Operand { tensor: self, transposed: false }
    }

    /// Its transpose as a factor of a product. Nothing is copied.
    pub fn transposed(&self) -> Operand<'_> {
        Operand { tensor: self, transposed: true }
    }

    /// As in transformers, the normalised row is rounded to this type before it is weighted.
    pub fn rms_norm(&self, weight: &Self, eps: f64) -> Self {
        assert_eq!((weight.len(), weight.dtype()), (self.cols(), self.dtype()));
        self.produce(self.shape(), self.dtype(), |kernels, out| {
            kernels.rms_norm(out, self, weight, eps)
        })
    }

    /// The input's gradient, and each row's term of the weight's gradient.
    pub fn rms_norm_backward(&self, weight: &Self, eps: f64, grad: &Self) -> [Self; 2] {
        self.assert_like(grad);
        assert_eq!((weight.len(), weight.dtype()), (self.cols(), self.dtype()));
        let outs = [(self.shape(), self.dtype()), (self.shape(), self.dtype().compute())];
        self.produce_all(outs, |kernels, outs| {
            kernels.rms_norm_backward(outs, grad, self, weight, eps)
        })
    }

    /// Turns each row by the row of `table` (cosines, then sines) that `positions` names.
    pub fn rope(&self, table: &Self, positions: &Self, rotation: Rotation) -> Self {
        assert_eq!((positions.len(), table.dtype()), (self.rows(), self.dtype().compute()));
        assert!(table.cols() <= rotation.head_dim && self.cols().is_multiple_of(rotation.head_dim));
        self.produce(self.shape(), self.dtype(), |kernels, out| {
            kernels.rope(out, self, table, positions, rotation)
        })
    }

    /// `silu(self) * up`.
    pub fn swiglu(&self, up: &Self) -> Self {
        self.assert_like(up);
        self.produce(self.shape(), self.dtype(), |kernels, out| kernels.swiglu(out, self, up))
    }

    /// The gradients of this gate and of `up`.
    pub fn swiglu_backward(&self, up: &Self, grad: &Self) -> [Self; 2] {
        self.assert_like(up);
        self.assert_like(grad);
        self.produce_all([(self.shape(), self.dtype()); 2], |kernels, outs| {
            kernels.swiglu_backward(outs, grad, self, up)
        })
    }
}

impl Attention {
    /// With `first_keys`, each query of each sequence sees no key before its entry there, as in a
    /// sliding window or a packed document. None may lie past its query.
    pub fn within(self, first_keys: Option<Tensor>) -> MaskedAttention {
        let queries = self.sequences * self.positions.len();
        assert!(first_keys.as_ref().is_none_or(|it| it.shape() == [queries, 1]));
        MaskedAttention { causal: self, first_keys }
    }

    /// As [`MaskedAttention::forward`].
    pub fn forward(&self, qkv: [&Tensor; 3]) -> [Tensor; 2] {
        self.clone().within(None).forward(qkv)
    }

    /// As [`MaskedAttention::backward`].
    pub fn backward(
        &self,
        qkv: [&Tensor; 3],
        saved: [&Tensor; 2],
        grad: &Tensor,
        accumulator: DType,
        piece: usize,
    ) -> [Tensor; 3] {
        self.clone().within(None).backward(qkv, saved, grad, accumulator, piece)
    }
}

impl MaskedAttention {
    /// The output and each head's log-sum-exp. The matrix of scores is never built.
    pub fn forward(&self, qkv: [&Tensor; 3]) -> [Tensor; 2] {
        let [queries, keys, values] = qkv;
        let sizes = self.sizes(qkv);
        assert_eq!(
            queries.shape(),
            [self.sequences * self.positions.len(), self.heads * sizes.key_dim]
        );
        assert_eq!(keys.rows(), values.rows());
        let output = ([queries.rows(), self.heads * sizes.value_dim], queries.dtype());
        let log_sums = ([queries.rows(), self.heads], queries.dtype().compute());
        queries.produce_all([output, log_sums], |kernels, outs| kernels.attention(outs, qkv, self))
    }

    /// The gradients of the queries, keys and values. The last two are sums over queries, and
    /// come in `accumulator`; on a grid, no piece crosses a multiple of `piece` queries.
    pub fn backward(
        &self,
        qkv: [&Tensor; 3],
        [output, log_sums]: [&Tensor; 2],
        grad: &Tensor,
        accumulator: DType,
        piece: usize,
    ) -> [Tensor; 3] {
        output.assert_like(grad);
        let [queries, keys, values] = qkv;
        let device = &grad.device;
        let mut grads = [
            device.empty(queries.shape(), queries.dtype()),
            device.zeros(keys.shape(), accumulator),
            device.zeros(values.shape(), accumulator),
        ];
        let outs = grads.each_mut().map(Tensor::out);
        device.0.attention_backward(outs, qkv, [output, log_sums, grad], self, piece);
        grads
    }
}
