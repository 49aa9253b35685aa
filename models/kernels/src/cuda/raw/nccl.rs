//! Collectives on burn's buffers.

use std::ffi::{c_char, c_void};
use std::path::PathBuf;
use std::ptr;

use cudarc::driver::{result as driver, sys as cuda};
use cudarc::nccl::{result as nccl, sys};

use super::failed;
use crate::cuda::{CudaTensor, probe, window};
use crate::tensor::Storage;
use crate::{DType, DeviceError, Reduce, Tensor};

/// NCCL, bound to one GPU and to the thread that opened it.
pub struct Nccl {
    stream: cuda::CUstream,
}

impl Nccl {
    /// The library's file. cudarc loads it only as `libnccl.so`, from the loader's path.
    pub fn locate() -> Result<PathBuf, DeviceError> {
        probe::nccl_library()
    }

    /// Makes this GPU's context current on the calling thread, with a stream for NCCL's calls.
    pub fn open(gpu: usize) -> Result<Self, DeviceError> {
        // SAFETY: this only tries to load NVIDIA's library.
        if !unsafe { sys::is_culib_present() } {
            return Err(DeviceError("libnccl.so did not load; run `parity doctor`".into()));
        }
        let device = driver::init()
            .and_then(|()| driver::device::get(gpu as i32))
            .map_err(failed("opening the GPU"))?;
        // SAFETY: `device` is valid, and its primary context, which burn shares, is never released.
        unsafe {
            driver::primary_ctx::retain(device)
                .and_then(|context| driver::ctx::set_current(context))
        }
        .map_err(failed("entering the GPU's context"))?;
        let stream = driver::stream::create(driver::stream::StreamKind::NonBlocking);
        Ok(Self { stream: stream.map_err(failed("creating a stream"))? })
    }

    /// The loaded library's, as `major.minor.patch`.
    pub fn version(&self) -> Result<String, DeviceError> {
        let code = nccl::get_nccl_version().map_err(failed("ncclGetVersion"))?;
        Ok(format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
    }

    /// What the members of a new communicator meet by.
    pub fn unique_id(&self) -> Result<Vec<u8>, DeviceError> {
        Ok(bytemuck::cast_slice(&nccl::get_uniqueid().map_err(failed("ncclGetUniqueId"))?.internal)
            .to_vec())
    }

    /// Blocks until all `size` members have joined.
    pub fn join(&self, id: &[u8], index: usize, size: usize) -> Result<Communicator, DeviceError> {
        let internal = bytemuck::cast_slice::<u8, c_char>(id)
            .try_into()
            .map_err(failed("reading NCCL's id"))?;
        let mut comm = ptr::null_mut();
        // SAFETY: `comm` is valid to write, and this thread's context is current.
        unsafe {
            nccl::comm_init_rank(
                &mut comm,
                size as i32,
                sys::ncclUniqueId { internal },
                index as i32,
            )
        }
        .map_err(failed("ncclCommInitRank"))?;
        Ok(Communicator { comm, stream: self.stream.cast(), size })
    }
}

/// A group of ranks. It lives as long as its process.
pub struct Communicator {
    comm: sys::ncclComm_t,
    stream: sys::cudaStream_t,
    size: usize,
}

type Outcome = Result<nccl::NcclStatus, nccl::NcclError>;

// SAFETY, for each call below: `run` passes live buffers of the shapes given to it, and keeps them
// until the stream is idle. No count reaches past those shapes.
impl Communicator {
    /// Every member's input, combined element by element. Like each call here, it blocks until it
    /// is done.
    pub fn all_reduce(&self, input: &Tensor, reduce: Reduce) -> Result<Tensor, DeviceError> {
        let op = match reduce {
            Reduce::Sum => sys::ncclRedOp_t::ncclSum,
            Reduce::Max => sys::ncclRedOp_t::ncclMax,
        };
        self.run(input, input.rows(), |from, to, dtype| unsafe {
            nccl::all_reduce(from, to, input.len(), dtype, op, self.comm, self.stream)
        })
    }

    /// Every member's rows, stacked in the order of the members.
    pub fn all_gather(&self, input: &Tensor) -> Result<Tensor, DeviceError> {
        self.run(input, input.rows() * self.size, |from, to, dtype| unsafe {
            nccl::all_gather(from, to, input.len(), dtype, self.comm, self.stream)
        })
    }

    /// This member's rows of the sum. The number of members must divide the rows.
    pub fn reduce_scatter(&self, input: &Tensor) -> Result<Tensor, DeviceError> {
        assert!(input.rows().is_multiple_of(self.size));
        self.run(input, input.rows() / self.size, |from, to, dtype| unsafe {
            let sum = sys::ncclRedOp_t::ncclSum;
            nccl::reduce_scatter(
                from,
                to,
                input.len() / self.size,
                dtype,
                sum,
                self.comm,
                self.stream,
            )
        })
    }

    /// The input of member `root`. The others' inputs give only the shape and type.
    pub fn broadcast(&self, input: &Tensor, root: usize) -> Result<Tensor, DeviceError> {
        self.run(input, input.rows(), |from, to, dtype| unsafe {
            nccl::broadcast(from, to, input.len(), dtype, root as i32, self.comm, self.stream)
        })
    }

    /// Sends `sent[i]` rows to member `i` and receives `received[i]` from it, as one group.
    pub fn all_to_all(
        &self,
        input: &Tensor,
        sent: &[usize],
        received: &[usize],
    ) -> Result<Tensor, DeviceError> {
        assert_eq!(sent.iter().sum::<usize>(), input.rows());
        let cols = input.cols();
        let size = input.dtype().size();
        self.run(input, received.iter().sum(), |mut from, mut to, dtype| unsafe {
            nccl::group_start()?;
            for (peer, (&sent, &received)) in (0..).zip(sent.iter().zip(received)) {
                if sent > 0 {
                    nccl::send(from, sent * cols, dtype, peer, self.comm, self.stream)?;
                }
                if received > 0 {
                    nccl::recv(to, received * cols, dtype, peer, self.comm, self.stream)?;
                }
                from = from.wrapping_byte_add(sent * cols * size);
                to = to.wrapping_byte_add(received * cols * size);
            }
            nccl::group_end()
        })
    }

    /// Runs `call` from `input` into a new tensor of `rows` rows, between two synchronisations.
    fn run(
        &self,
        input: &Tensor,
        rows: usize,
        call: impl FnOnce(*const c_void, *mut c_void, sys::ncclDataType_t) -> Outcome,
    ) -> Result<Tensor, DeviceError> {
        let output = input.device().empty([rows, input.cols()], input.dtype());
        if input.is_empty() && output.is_empty() {
            return Ok(output);
        }
        let Storage::Cuda(storage) = &input.storage else {
            return Err(DeviceError("NCCL needs tensors on a GPU".into()));
        };
        let CudaTensor { client, .. } = &**storage;
        let resource = |tensor: &Tensor| {
            let handle = window(&tensor.storage, tensor.offset, tensor.len());
            client.get_resource(handle).map_err(failed("finding a GPU buffer"))
        };
        let from = resource(input)?;
        let to = resource(&output)?;
        cubecl::future::block_on(client.sync()).map_err(failed("a GPU kernel"))?;
        let dtype = match input.dtype() {
            DType::Bf16 => sys::ncclDataType_t::ncclBfloat16,
            DType::F16 => sys::ncclDataType_t::ncclFloat16,
            DType::F32 => sys::ncclDataType_t::ncclFloat32,
            DType::F64 => sys::ncclDataType_t::ncclFloat64,
            DType::I64 | DType::Grid { .. } => sys::ncclDataType_t::ncclInt64,
        };
        call(from.resource().ptr as _, to.resource().ptr as _, dtype)
            .map_err(failed("an NCCL call"))?;
        // SAFETY: the stream is never destroyed.
        unsafe { driver::stream::synchronize(self.stream.cast()) }
            .map_err(failed("waiting for NCCL"))?;
        Ok(output)
    }
}
