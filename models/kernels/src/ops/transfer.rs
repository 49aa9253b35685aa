//! Large tensors on their way to and from the host. Every core takes some pieces, so no whole copy
//! is made.

use std::sync::Mutex;

use crate::{DType, Device, DeviceError, Tensor};

/// Keeps the first error of many threads. After it, they do no more work.
struct FirstError<E>(Mutex<Option<E>>);

impl<E> FirstError<E> {
    fn attempt(&self, work: impl FnOnce() -> Result<(), E>) {
        let has_failed = self.0.lock().is_ok_and(|first| first.is_some());
        if !has_failed
            && let Err(error) = work()
            && let Ok(mut first) = self.0.lock()
        {
            first.get_or_insert(error);
        }
    }

    fn finish(self) -> Result<(), E> {
        self.0.into_inner().ok().flatten().map_or(Ok(()), Err)
    }
}

impl Device {
    /// An fp32 column. `fill` gets each piece with the index of its first element, in no order, and
    /// must write all of it.
    pub fn from_pieces<E: From<DeviceError> + Send>(
        &self,
        len: usize,
        fill: impl Fn(usize, &mut [f32]) -> Result<(), E> + Sync,
    ) -> Result<Tensor, E> {
        let mut tensor = self.empty([len, 1], DType::F32);
        let first = FirstError(Mutex::new(None));
        if len > 0 {
            self.0.fill(tensor.out(), &|start, piece| first.attempt(|| fill(start, piece)))?;
        }
        first.finish().map(|()| tensor)
    }
}

impl Tensor {
    /// Gives `visit` each piece as fp32, with the index of its first element, in no order.
    pub fn visit_pieces<E: From<DeviceError> + Send>(
        &self,
        visit: impl Fn(usize, &[f32]) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let first = FirstError(Mutex::new(None));
        if !self.is_empty() {
            let attempt = |start, piece: &[f32]| first.attempt(|| visit(start, piece));
            self.device.0.visit(&self.cast(DType::F32), &attempt)?;
        }
        first.finish()
    }
}
