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

pub(super) fn nccl_library() -> Result<PathBuf, DeviceError> {
    let names = ["libnccl.so.2", "libnccl.so"].map(String::from);
    let missing = "NCCL was not found (libnccl.so.2); install libnccl2 or `pip install \
                   nvidia-nccl-cu13`, or set PARITY_NCCL to the library";
    find_library("PARITY_NCCL", &names, &["nccl"])?.ok_or_else(|| DeviceError(missing.into()))
}

/// One that a driver for this major version of CUDA can run.
pub(super) fn cublas_library(driver: i32) -> Result<PathBuf, DeviceError> {
    let names = Vec::from_iter((12..=driver).rev().map(|major| format!("libcublasLt.so.{major}")));
    let missing = "cuBLAS was not found (libcublasLt.so); install the CUDA toolkit or `pip install \
                   nvidia-cublas`, or set PARITY_CUBLAS to the library";
    let found = find_library("PARITY_CUBLAS", &names, &["cu13", "cublas"])?;
    found.ok_or_else(|| DeviceError(missing.into()))
}

/// Looks where `variable` says, or else on the loader's path, and then in these `packages` of
/// NVIDIA's in the active Python environment.
fn find_library(
    variable: &str,
    names: &[String],
    packages: &[&str],
) -> Result<Option<PathBuf>, DeviceError> {
    if let Some(path) = std::env::var_os(variable) {
        let problem = format!("{variable} is {}, which is not a file", path.display());
        return Path::new(&path).canonicalize().map(Some).map_err(|_| DeviceError(problem));
    }
    let paths = |name| {
        std::env::split_paths(&std::env::var_os(name).unwrap_or_default()).collect::<Vec<_>>()
    };
    let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let system = [&multiarch, "/usr/lib64", "/usr/lib", "/usr/local/lib", "/usr/local/cuda/lib64"]
        .map(PathBuf::from);
    let toolkit = cubecl::cuda::install::cuda_path().map(|path| path.join("lib64"));
    let environments =
        paths("PATH").into_iter().filter_map(|bin| bin.parent()?.join("lib").read_dir().ok());
    let wheels = environments.flatten().flatten().flat_map(|python| {
        let nvidia = python.path().join("site-packages/nvidia");
        packages.iter().map(move |package| nvidia.join(package).join("lib"))
    });
    let folders = paths("LD_LIBRARY_PATH").into_iter().chain(system).chain(toolkit).chain(wheels);
    let mut files = folders.flat_map(|folder| names.iter().map(move |name| folder.join(name)));
    Ok(files.find_map(|file| file.canonicalize().ok()))
}
