//! Finding out what is installed. cudarc and CubeCL panic on a missing library, so ask first.

use std::path::{Path, PathBuf};

use cudarc::driver::result as driver;

use super::raw;
use crate::DeviceError;

/// The NVIDIA GPUs that this process can see, and the software that drives them.
#[derive(Clone, Debug)]
pub struct Gpus {
    /// Each one's model, in the order of their indices.
    pub names: Vec<String>,
    /// The first one's, in bytes.
    pub memory: usize,
    /// The newest CUDA that the driver supports.
    pub driver: String,
    /// The version of NVRTC, which compiles the kernels at first use.
    pub nvrtc: String,
}

impl Gpus {
    /// The visible GPUs, if there is one and kernels can be compiled for it.
    pub fn find() -> Result<Self, DeviceError> {
        let refuse = |problem: &str| Err(DeviceError(problem.to_owned()));
        if !raw::has_driver() {
            return refuse(
                "no NVIDIA driver was found (libcuda.so.1); install one from nvidia.com/drivers",
            );
        }
        let count = driver::init().and_then(|()| driver::device::get_count()).unwrap_or(0);
        if count == 0 {
            return refuse(
                "the NVIDIA driver sees no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
            );
        }
        let Some(nvrtc) = raw::nvrtc_version() else {
            return refuse(
                "NVRTC was not found (libnvrtc.so); install the CUDA toolkit and put its lib64 on LD_LIBRARY_PATH",
            );
        };
        if !cubecl::cuda::install::cuda_path()
            .is_some_and(|path| path.join("include/cuda_runtime.h").exists())
        {
            return refuse(
                "the CUDA headers were not found; install the CUDA toolkit, or set CUDA_PATH to it",
            );
        }
        let name = |index| driver::device::get(index).and_then(driver::device::get_name);
        let names = (0..count)
            .map(name)
            .collect::<Result<_, _>>()
            .map_err(raw::failed("naming the GPU"))?;
        Ok(Self {
            names,
            memory: raw::total_memory().map_err(raw::failed("sizing the GPU"))?,
            driver: raw::driver_version(),
            nvrtc,
        })
    }
}

/// Where NCCL is: at `PARITY_NCCL`, on the loader's path, or in the active Python environment.
pub(super) fn nccl_library() -> Result<PathBuf, DeviceError> {
    if let Some(path) = std::env::var_os("PARITY_NCCL") {
        let problem = format!("PARITY_NCCL is {}, which is not a file", path.display());
        return Path::new(&path).canonicalize().map_err(|_| DeviceError(problem));
    }
    let paths = |name| {
        std::env::split_paths(&std::env::var_os(name).unwrap_or_default()).collect::<Vec<_>>()
    };
    let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let system = [&multiarch, "/usr/lib64", "/usr/lib", "/usr/local/lib", "/usr/local/cuda/lib64"]
        .map(PathBuf::from);
    let environments =
        paths("PATH").into_iter().filter_map(|bin| bin.parent()?.join("lib").read_dir().ok());
    let wheels = environments
        .flatten()
        .flatten()
        .map(|python| python.path().join("site-packages/nvidia/nccl/lib"));
    let folders = paths("LD_LIBRARY_PATH").into_iter().chain(system).chain(wheels);
    let mut files =
        folders.flat_map(|folder| ["libnccl.so.2", "libnccl.so"].map(|name| folder.join(name)));
    files.find_map(|file| file.canonicalize().ok()).ok_or_else(|| {
        let problem = "NCCL was not found (libnccl.so.2); install libnccl2 or `pip install \
                       nvidia-nccl-cu13`, or set PARITY_NCCL to the library";
        DeviceError(problem.into())
    })
}
