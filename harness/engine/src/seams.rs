//! The places where a rank can be made to misbehave. Each default is the honest behaviour.

use parity_kernels::{AdamW, DType, Tensor};
use parity_nn::Failure;
use parity_schema::optimizer::StateSlot;
use parity_spec::Param;

use crate::call::Call;
use crate::transport::Endpoint;
use crate::units::{ParamShard, Unit};

/// Changes a whole tensor.
pub(crate) type Alteration<'a> = Box<dyn FnOnce(&mut [f32]) + 'a>;

pub(crate) trait Seams {
    fn begin_step(&self, _step: usize) {}

    /// What happens to a tensor on its way in.
    fn load<'a>(&'a self, _param: &'a Param, _slot: StateSlot) -> Option<Alteration<'a>> {
        None
    }

    fn collective(&self, endpoint: &Endpoint, call: &Call, x: Tensor) -> Result<Tensor, Failure> {
        endpoint.issue_and_wait(call, x)
    }

    /// The shard of weights that this rank gives to a gather.
    fn cast_weights(&self, _unit: &Unit, master: &Tensor, dtype: DType) -> Tensor {
        master.cast(dtype)
    }

    fn frees_after_forward(&self) -> bool {
        true
    }

    fn routing_bias(&self, bias: Vec<f32>) -> Vec<f32> {
        bias
    }

    /// Multiplies the losses of a rank that has `own` of `all` the counted targets.
    fn loss_factor(&self, _own: usize, _all: usize) -> f64 {
        1.0
    }

    /// The same for a microbatch that has `own` of its rank's counted targets.
    fn microbatch_factor(&self, _own: usize, _of_rank: usize) -> f64 {
        1.0
    }

    fn aux_loss_coef(&self, coef: f64) -> f64 {
        coef
    }

    fn masks_documents(&self) -> bool {
        true
    }

    fn accumulate(&self, _unit: &Unit, _microbatch: usize, sum: Tensor, fresh: Tensor) -> Tensor {
        sum.plus(&fresh)
    }

    /// Sees a shard of the gradient once every reduction is done.
    fn reduced(&self, _unit: &Unit, gradient: Tensor) -> Result<Tensor, Failure> {
        Ok(gradient)
    }

    fn counts_in_norm(&self, shard: &ParamShard) -> bool {
        shard.leads
    }

    /// What gradients are multiplied by, once they are known not to have overflowed.
    fn unscaling(&self, loss_scale: f64) -> f64 {
        loss_scale.recip()
    }

    fn skips_overflow(&self) -> bool {
        true
    }

    fn optimizer(&self, settings: AdamW) -> AdamW {
        settings
    }
}

pub(crate) struct Honest;

impl Seams for Honest {}
