//! Stands in for the `cuda` module in a build without that feature: nothing here can be opened.

use std::path::PathBuf;
use std::sync::Arc;

use crate::backend::Kernels;
use crate::{DeviceError, Reduce, Tensor};

fn absent() -> DeviceError {
    DeviceError(
        "this parity was built without the `cuda` feature; build it with default features".into(),
    )
}

pub(crate) fn open(_: usize) -> Result<Arc<dyn Kernels>, DeviceError> {
    Err(absent())
}

#[derive(Clone, Debug)]
pub struct Gpus {
    pub names: Vec<String>,
    /// The first one's, in bytes.
    pub memory: usize,
    pub driver: String,
    pub nvrtc: String,
}

impl Gpus {
    pub fn find() -> Result<Self, DeviceError> {
        Err(absent())
    }
}

pub enum Nccl {}

impl Nccl {
    pub fn locate() -> Result<PathBuf, DeviceError> {
        Err(absent())
    }
    pub fn open(_: usize) -> Result<Self, DeviceError> {
        Err(absent())
    }
    pub fn version(&self) -> Result<String, DeviceError> {
        match *self {}
    }
    pub fn unique_id(&self) -> Result<Vec<u8>, DeviceError> {
        match *self {}
    }
    pub fn join(&self, _: &[u8], _: usize, _: usize) -> Result<Communicator, DeviceError> {
        match *self {}
    }
}

pub enum Communicator {}

impl Communicator {
    pub fn all_reduce(&self, _: &Tensor, _: Reduce) -> Result<Tensor, DeviceError> {
        match *self {}
    }
    pub fn all_gather(&self, _: &Tensor) -> Result<Tensor, DeviceError> {
        match *self {}
    }
    pub fn reduce_scatter(&self, _: &Tensor) -> Result<Tensor, DeviceError> {
        match *self {}
    }
    pub fn broadcast(&self, _: &Tensor, _: usize) -> Result<Tensor, DeviceError> {
        match *self {}
    }
    pub fn all_to_all(&self, _: &Tensor, _: &[usize], _: &[usize]) -> Result<Tensor, DeviceError> {
        match *self {}
    }
}
