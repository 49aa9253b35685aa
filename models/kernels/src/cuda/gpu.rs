//! What every handle on one GPU shares: its memory, its ways to the host, and cuBLAS.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use burn_cuda::CudaDevice;
use cubecl::Runtime as _;
use cubecl::server::Handle;
use cudarc::driver::DriverError;
use rayon::prelude::*;

use super::raw::{self, Context, Gemm, Multiplier, Staging, failed};
use super::{Client, Runtime, check_no_kernel_was_lost};
use crate::DeviceError;
use crate::backend::{Fill, PIECE, Visit};

/// CubeCL keeps a freed buffer for its own size alone. Each time that so many bytes have been
/// reserved, such buffers go to the driver's pool, which serves any size.
const SWEEP_BYTES: usize = 1 << 30;

/// By index. A GPU stays open, as CubeCL's own client does.
static OPEN: Mutex<BTreeMap<usize, Arc<Gpu>>> = Mutex::new(BTreeMap::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct Gpu {
    pub(super) client: Client,
    context: Context,
    reserved_bytes: AtomicUsize,
    /// Those that no thread is using.
    staging: Mutex<Vec<Staging>>,
    cublas: OnceLock<Result<Mutex<Multiplier>, DeviceError>>,
    /// Why some work was not done. Nothing that is read after that can be trusted.
    lost_work: OnceLock<DeviceError>,
}

pub(crate) fn release_spare_memory() {
    for gpu in lock(&OPEN).values() {
        gpu.client.memory_cleanup();
        // Flushing takes the errors of other threads' launches, which they must still hear of.
        let flushed = gpu.client.flush().map_err(failed("a GPU kernel"));
        if let Err(error) =
            flushed.and_then(|()| gpu.context.trim().map_err(failed("a GPU kernel")))
        {
            gpu.lost_work.get_or_init(|| error);
        }
    }
}

impl Gpu {
    pub(super) fn open(device: &CudaDevice) -> Result<Arc<Self>, DeviceError> {
        let mut open = lock(&OPEN);
        let vacant = match open.entry(device.index) {
            Entry::Occupied(known) => return Ok(known.get().clone()),
            Entry::Vacant(vacant) => vacant,
        };
        let context = Context::open(device.index).map_err(failed("opening the GPU"))?;
        let mut client = Runtime::client(device);
        raw::use_one_stream(&mut client);
        let gpu = Self {
            client,
            context,
            reserved_bytes: 0.into(),
            staging: Mutex::default(),
            cublas: OnceLock::new(),
            lost_work: OnceLock::new(),
        };
        Ok(vacant.insert(Arc::new(gpu)).clone())
    }

    pub(super) fn reserve(&self, bytes: usize) -> Handle {
        let before = self.reserved_bytes.fetch_add(bytes, Ordering::Relaxed);
        if before % SWEEP_BYTES + bytes >= SWEEP_BYTES {
            self.client.memory_cleanup();
        }
        self.client.empty(bytes)
    }

    /// Fails if any work so far was skipped.
    pub(super) fn check(&self) -> Result<(), DeviceError> {
        check_no_kernel_was_lost()?;
        self.lost_work.get().cloned().map_or(Ok(()), Err)
    }

    fn address(&self, handle: &Handle) -> Result<u64, DeviceError> {
        let resource = self.client.get_resource(handle.clone());
        self.check()?;
        Ok(resource.map_err(failed("finding a GPU buffer"))?.resource().ptr)
    }

    /// Returns whether cuBLAS has taken the product of the first two buffers into the third.
    pub(super) fn multiply(&self, gemm: Gemm, buffers: [Handle; 3], add: bool) -> bool {
        let launch = || {
            let cublas = self.cublas.get_or_init(|| Multiplier::open(self.context).map(Mutex::new));
            let [left, right, out] = buffers.each_ref().map(|handle| self.address(handle));
            lock(cublas.as_ref().map_err(Clone::clone)?).multiply(gemm, [left?, right?, out?], add)
        };
        // On CubeCL's own thread, every kernel before this one has been launched.
        let launched = self.client.exclusive(launch).map_err(failed("a product")).flatten();
        launched.unwrap_or_else(|error| {
            self.lost_work.get_or_init(|| error);
            true
        })
    }

    pub(super) fn fill(&self, buffer: Handle, len: usize, fill: &Fill) -> Result<(), DeviceError> {
        self.for_each_piece(&buffer, len, |staging, address, piece| {
            staging.upload(address, piece.len(), |values| fill(piece.start, values))
        })
    }

    pub(super) fn visit(
        &self,
        buffer: Handle,
        len: usize,
        visit: &Visit,
    ) -> Result<(), DeviceError> {
        self.for_each_piece(&buffer, len, |staging, address, piece| {
            visit(piece.start, staging.download(address, piece.len())?);
            Ok(())
        })
    }

    /// Waits for the GPU. Then gives `copy` the address of each piece of a buffer of `len` floats.
    fn for_each_piece(
        &self,
        buffer: &Handle,
        len: usize,
        copy: impl Fn(&mut Staging, u64, Range<usize>) -> Result<(), DriverError> + Sync,
    ) -> Result<(), DeviceError> {
        self.client.flush().map_err(failed("a GPU kernel"))?;
        self.check()?;
        let start = self.address(buffer)?;
        self.context.wait().map_err(failed("a GPU kernel"))?;
        let copied = (0..len).into_par_iter().step_by(PIECE).try_for_each(|first| {
            let spare = lock(&self.staging).pop();
            let mut staging = spare.map_or_else(|| Staging::new(self.context), Ok)?;
            let address = start + (first * size_of::<f32>()) as u64;
            let copied = copy(&mut staging, address, first..len.min(first + PIECE));
            lock(&self.staging).push(staging);
            copied
        });
        copied.map_err(failed("a copy between the GPU and the host"))
    }
}
