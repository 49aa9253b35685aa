//! A GPU's primary context, which burn shares: its pool of memory, and copies to and from the host.

use std::ptr;

use cudarc::driver::{DriverError, result as driver, sys as cuda};
use libloading::Library;

use crate::DeviceError;
use crate::backend::PIECE;

/// It is never released.
#[derive(Clone, Copy)]
pub(in crate::cuda) struct Context {
    handle: cuda::CUcontext,
    pool: cuda::CUmemoryPool,
}

// SAFETY: the driver lets any thread use a context and a pool.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// From here on the pool keeps what is freed, since getting it back takes milliseconds.
    pub(in crate::cuda) fn open(gpu: usize) -> Result<Self, DriverError> {
        let device = driver::device::get(gpu as i32)?;
        let mut pool = ptr::null_mut();
        let mut keep = u64::MAX;
        let threshold = cuda::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: `device` is valid, each pointer is to a live value, and a pool that was found is.
        unsafe {
            let handle = driver::primary_ctx::retain(device)?;
            driver::ctx::set_current(handle)?;
            // On a GPU with no pool, CubeCL allocates directly.
            if cuda::cuDeviceGetDefaultMemPool(&mut pool, device).result().is_ok() {
                cuda::cuMemPoolSetAttribute(pool, threshold, (&raw mut keep).cast()).result()?;
            }
            Ok(Self { handle, pool })
        }
    }

    pub(super) fn enter(self) -> Result<(), DriverError> {
        // SAFETY: the context is live.
        unsafe { driver::ctx::set_current(self.handle) }
    }

    /// Waits for the work of every stream.
    pub(in crate::cuda) fn wait(self) -> Result<(), DriverError> {
        self.enter()?;
        driver::ctx::synchronize()
    }

    /// Hands back what the pool has and nothing uses.
    pub(in crate::cuda) fn trim(self) -> Result<(), DriverError> {
        self.wait()?;
        if self.pool.is_null() {
            return Ok(());
        }
        // SAFETY: the default pool lives as long as the device.
        unsafe { cuda::cuMemPoolTrimTo(self.pool, 0).result() }
    }
}

type ContextCall = unsafe extern "C" fn(cuda::CUcontext, cuda::CUevent) -> cuda::CUresult;

/// The driver's calls that order work against a whole context. cudarc has them only if the machine
/// that builds it has CUDA 12.5, or no CUDA at all.
pub(super) struct ContextOrder {
    record: ContextCall,
    wait: ContextCall,
    _driver: Library,
}

impl ContextOrder {
    pub(super) fn load() -> Result<Self, DeviceError> {
        // SAFETY: the file is NVIDIA's driver, and both functions have that type in its header.
        let loaded = unsafe {
            Library::new("libcuda.so.1").and_then(|driver| {
                let record = *driver.get("cuCtxRecordEvent")?;
                let wait = *driver.get("cuCtxWaitEvent")?;
                Ok(Self { record, wait, _driver: driver })
            })
        };
        let problem = "cuBLAS is used only with a driver for CUDA 12.5 or later; update it";
        loaded.map_err(|_| DeviceError(problem.into()))
    }

    /// Has a live `event` stand for all the context's work so far.
    pub(super) unsafe fn record(
        &self,
        context: Context,
        event: cuda::CUevent,
    ) -> Result<(), DriverError> {
        // SAFETY: the caller vouches for the event.
        unsafe { (self.record)(context.handle, event).result() }
    }

    /// Has all its later work wait for a live `event`.
    pub(super) unsafe fn wait(
        &self,
        context: Context,
        event: cuda::CUevent,
    ) -> Result<(), DriverError> {
        // SAFETY: as above.
        unsafe { (self.wait)(context.handle, event).result() }
    }
}

/// One piece of page-locked memory, with a stream for its copies. It lives as long as the process.
pub(in crate::cuda) struct Staging {
    context: Context,
    stream: cuda::CUstream,
    values: &'static mut [f32],
}

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for Staging {}

impl Staging {
    pub(in crate::cuda) fn new(context: Context) -> Result<Self, DriverError> {
        context.enter()?;
        let stream = driver::stream::create(driver::stream::StreamKind::NonBlocking)?;
        // SAFETY: the allocation holds `PIECE` floats, which are set before use, and is never freed.
        let values = unsafe {
            let start = driver::malloc_host(PIECE * size_of::<f32>(), 0)?.cast::<f32>();
            start.write_bytes(0, PIECE);
            std::slice::from_raw_parts_mut(start, PIECE)
        };
        Ok(Self { context, stream, values })
    }

    /// Has `fill` make `len` floats, and copies them to `address`, which no kernel may be using.
    pub(in crate::cuda) fn upload(
        &mut self,
        address: u64,
        len: usize,
        fill: impl FnOnce(&mut [f32]),
    ) -> Result<(), DriverError> {
        fill(&mut self.values[..len]);
        self.context.enter()?;
        // SAFETY: the caller holds a buffer with that room, and the copy ends before this returns.
        unsafe {
            driver::memcpy_htod_async(address, &self.values[..len], self.stream)?;
            driver::stream::synchronize(self.stream)
        }
    }

    /// The `len` floats at `address`, which no kernel may be writing.
    pub(in crate::cuda) fn download(
        &mut self,
        address: u64,
        len: usize,
    ) -> Result<&[f32], DriverError> {
        self.context.enter()?;
        // SAFETY: as in `upload`.
        unsafe {
            driver::memcpy_dtoh_async(&mut self.values[..len], address, self.stream)?;
            driver::stream::synchronize(self.stream)?;
        }
        Ok(&self.values[..len])
    }
}
