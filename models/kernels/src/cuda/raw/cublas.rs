//! Matrix products by cuBLASLt, with the same bits at every call.
//!
//! NVIDIA promises that for one version of the library on one model of GPU, given a workspace of
//! the caller's own. The algorithm is the first that its heuristic names for a shape, which times
//! nothing, and partial sums are added in the compute type by a kernel of their own.
//!
//! cudarc's bindings look for the library on the loader's path alone, where pip does not put it.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::{result as driver, sys as cuda};
use libloading::Library;

use super::context::ContextOrder;
use super::{Context, driver_code, failed};
use crate::cuda::probe;
use crate::{DType, DeviceError};

/// What NVIDIA advises for its largest GPUs. Another size may change the algorithm.
const WORKSPACE_BYTES: usize = 32 << 20;
/// Experts' shapes change at every step, so plans are forgotten when there are so many.
const MOST_PLANS: usize = 4096;

// From cublasLt.h.
const DESC_TRANSPOSED: [c_int; 2] = [3, 4];
const PREF_WORKSPACE_BYTES: c_int = 1;
const PREF_REDUCTION_SCHEMES: c_int = 3;
const PREF_ALIGNMENTS: [c_int; 4] = [5, 6, 7, 8];
const REDUCE_IN_COMPUTE_TYPE: u32 = 2;
const COMPUTE_32F: c_int = 68;
/// No variable of the environment can turn this into TF32, or an emulation in bf16.
const COMPUTE_32F_PEDANTIC: c_int = 69;
const COMPUTE_64F: c_int = 70;
const NOT_SUPPORTED: c_int = 15;

type Opaque = *mut c_void;
type SetAttribute = unsafe extern "C" fn(Opaque, c_int, *const c_void, usize) -> c_int;
type Destroy = unsafe extern "C" fn(Opaque) -> c_int;

/// `cublasLtMatmulHeuristicResult_t`.
#[derive(Default)]
#[repr(C)]
struct Suggestion {
    algorithm: [u64; 8],
    workspace_bytes: usize,
    state: c_int,
    waves: f32,
    reserved: [c_int; 4],
}

/// NVIDIA's library of matrix products.
pub struct Cublas {
    version: unsafe extern "C" fn() -> usize,
    create: unsafe extern "C" fn(*mut Opaque) -> c_int,
    create_operation: unsafe extern "C" fn(*mut Opaque, c_int, c_int) -> c_int,
    set_operation: SetAttribute,
    destroy_operation: Destroy,
    create_layout: unsafe extern "C" fn(*mut Opaque, c_int, u64, u64, i64) -> c_int,
    destroy_layout: Destroy,
    create_preference: unsafe extern "C" fn(*mut Opaque) -> c_int,
    set_preference: SetAttribute,
    suggest: Suggest,
    multiply: Multiply,
    order: ContextOrder,
    _library: Library,
}

type Suggest = unsafe extern "C" fn(
    handle: Opaque,
    operation: Opaque,
    a: Opaque,
    b: Opaque,
    c: Opaque,
    d: Opaque,
    preference: Opaque,
    wanted: c_int,
    suggestions: *mut Suggestion,
    found: *mut c_int,
) -> c_int;

type Multiply = unsafe extern "C" fn(
    handle: Opaque,
    operation: Opaque,
    alpha: *const c_void,
    a: u64,
    a_layout: Opaque,
    b: u64,
    b_layout: Opaque,
    beta: *const c_void,
    c: u64,
    c_layout: Opaque,
    d: u64,
    d_layout: Opaque,
    algorithm: *const [u64; 8],
    workspace: u64,
    workspace_bytes: usize,
    stream: cuda::CUstream,
) -> c_int;

impl Cublas {
    /// As `major.minor.patch`. The error says what is missing, and how to get it.
    pub fn version() -> Result<String, DeviceError> {
        // SAFETY: it takes nothing.
        let code = unsafe { (Self::loaded()?.version)() };
        Ok(format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
    }

    fn loaded() -> Result<&'static Self, DeviceError> {
        static LOADED: OnceLock<Result<Cublas, DeviceError>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self, DeviceError> {
        probe::Gpus::find()?;
        let order = ContextOrder::load()?;
        let path = probe::cublas_library(driver_code() / 1000)?;
        let unusable = |error: libloading::Error| {
            DeviceError(format!("{} did not load as cuBLASLt: {error}", path.display()))
        };
        // SAFETY: the file is NVIDIA's library, and each type above is that of its header.
        unsafe { Library::new(&path).and_then(|library| Self::bind(library, order)) }
            .map_err(unusable)
    }

    unsafe fn bind(library: Library, order: ContextOrder) -> Result<Self, libloading::Error> {
        // SAFETY: the caller vouches for the library.
        unsafe {
            Ok(Self {
                version: *library.get("cublasLtGetVersion")?,
                create: *library.get("cublasLtCreate")?,
                create_operation: *library.get("cublasLtMatmulDescCreate")?,
                set_operation: *library.get("cublasLtMatmulDescSetAttribute")?,
                destroy_operation: *library.get("cublasLtMatmulDescDestroy")?,
                create_layout: *library.get("cublasLtMatrixLayoutCreate")?,
                destroy_layout: *library.get("cublasLtMatrixLayoutDestroy")?,
                create_preference: *library.get("cublasLtMatmulPreferenceCreate")?,
                set_preference: *library.get("cublasLtMatmulPreferenceSetAttribute")?,
                suggest: *library.get("cublasLtMatmulAlgoGetHeuristic")?,
                multiply: *library.get("cublasLtMatmul")?,
                order,
                _library: library,
            })
        }
    }
}

fn check(status: c_int) -> Result<(), DeviceError> {
    match status {
        0 => Ok(()),
        _ => Err(DeviceError(format!(
            "cuBLAS failed with status {status}; to do without it, set `kernels = \"own\"` under \
             [train]"
        ))),
    }
}

/// Sets one attribute of a live object, whose type must be `T`.
unsafe fn set<T>(
    setter: SetAttribute,
    of: Opaque,
    name: c_int,
    value: T,
) -> Result<(), DeviceError> {
    // SAFETY: the library copies the value.
    check(unsafe { setter(of, name, (&raw const value).cast(), size_of::<T>()) })
}

/// The shape and types of a product of packed, row-major matrices.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::cuda) struct Gemm {
    pub(in crate::cuda) rows: usize,
    pub(in crate::cuda) cols: usize,
    pub(in crate::cuda) depth: usize,
    /// Of the left factor, and of the right.
    pub(in crate::cuda) transposed: [bool; 2],
    pub(in crate::cuda) input: DType,
    pub(in crate::cuda) output: DType,
}

impl Gemm {
    /// In bytes, of every matrix's start.
    pub(in crate::cuda) const ALIGNMENT: usize = 16;
}

fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::F32 => 0,
        DType::F64 => 1,
        DType::F16 => 2,
        DType::Bf16 => 14,
        DType::I64 | DType::Grid { .. } => unreachable!("cuBLAS gets only floats"),
    }
}

/// cuBLAS is column-major, so it multiplies the right factor by the left.
struct Plan {
    library: &'static Cublas,
    operation: Opaque,
    /// Of the right factor, the left one and the product.
    layouts: [Opaque; 3],
    /// `None` if the library has none for this product.
    algorithm: Option<[u64; 8]>,
}

impl Drop for Plan {
    fn drop(&mut self) {
        // SAFETY: each is live or null, and a launch has copied what it needs of them.
        unsafe {
            (self.library.destroy_operation)(self.operation);
            for layout in self.layouts {
                (self.library.destroy_layout)(layout);
            }
        }
    }
}

/// cuBLAS on one GPU. It lives as long as the process.
pub(in crate::cuda) struct Multiplier {
    library: &'static Cublas,
    context: Context,
    handle: Opaque,
    preference: Opaque,
    workspace: u64,
    stream: cuda::CUstream,
    before: cuda::CUevent,
    after: cuda::CUevent,
    plans: HashMap<Gemm, Plan>,
}

// SAFETY: neither the driver nor the library ties these objects to a thread.
unsafe impl Send for Multiplier {}

impl Multiplier {
    pub(in crate::cuda) fn open(context: Context) -> Result<Self, DeviceError> {
        let library = Cublas::loaded()?;
        let unready = failed("preparing for cuBLAS");
        context.enter().map_err(&unready)?;
        let event = || driver::event::create(cuda::CUevent_flags::CU_EVENT_DISABLE_TIMING);
        let stream = driver::stream::create(driver::stream::StreamKind::NonBlocking);
        let mut handle = ptr::null_mut();
        let mut preference = ptr::null_mut();
        // SAFETY: the context is current, and each attribute has the type that the header gives it.
        let workspace = unsafe {
            check((library.create)(&mut handle))?;
            check((library.create_preference)(&mut preference))?;
            let setter = library.set_preference;
            set(setter, preference, PREF_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
            set(setter, preference, PREF_REDUCTION_SCHEMES, REDUCE_IN_COMPUTE_TYPE)?;
            for name in PREF_ALIGNMENTS {
                set(setter, preference, name, Gemm::ALIGNMENT as u32)?;
            }
            driver::malloc_sync(WORKSPACE_BYTES).map_err(&unready)?
        };
        Ok(Self {
            library,
            context,
            handle,
            preference,
            workspace,
            stream: stream.map_err(&unready)?,
            before: event().map_err(&unready)?,
            after: event().map_err(&unready)?,
            plans: HashMap::new(),
        })
    }

    fn plan(&self, gemm: Gemm) -> Result<Plan, DeviceError> {
        let library = self.library;
        let Gemm { rows, cols, depth, transposed: [left, right], input, output } = gemm;
        let compute = match input {
            DType::F64 => COMPUTE_64F,
            DType::F32 => COMPUTE_32F_PEDANTIC,
            _ => COMPUTE_32F,
        };
        // Each matrix as it is stored: the length of a row, and then the number of rows.
        let stored = [
            (input, if right { [depth, cols] } else { [cols, depth] }),
            (input, if left { [rows, depth] } else { [depth, rows] }),
            (output, [cols, rows]),
        ];
        let mut plan = Plan {
            library,
            operation: ptr::null_mut(),
            layouts: [ptr::null_mut(); 3],
            algorithm: None,
        };
        let mut suggestion = Suggestion::default();
        let mut found = 0;
        // SAFETY: every object is made before it is used, and there is room for one suggestion.
        let status = unsafe {
            let scale = data_type(input.compute());
            check((library.create_operation)(&mut plan.operation, compute, scale))?;
            for (name, is_transposed) in DESC_TRANSPOSED.into_iter().zip([right, left]) {
                set(library.set_operation, plan.operation, name, c_int::from(is_transposed))?;
            }
            for (layout, (dtype, sizes)) in plan.layouts.iter_mut().zip(stored) {
                let [length, count] = sizes.map(|size| size as u64);
                let dtype = data_type(dtype);
                check((library.create_layout)(layout, dtype, length, count, length as i64))?;
            }
            let [right, left, out] = plan.layouts;
            (library.suggest)(
                self.handle,
                plan.operation,
                right,
                left,
                out,
                out,
                self.preference,
                1,
                &mut suggestion,
                &mut found,
            )
        };
        if status != NOT_SUPPORTED {
            check(status)?;
            plan.algorithm = (found == 1).then_some(suggestion.algorithm);
        }
        Ok(plan)
    }

    /// Queues the product after all the context's work so far, and before all that follows: CubeCL
    /// does not show its stream. Returns whether the library has an algorithm for it.
    pub(in crate::cuda) fn multiply(
        &mut self,
        gemm: Gemm,
        [left, right, out]: [u64; 3],
        add: bool,
    ) -> Result<bool, DeviceError> {
        let unordered = failed("ordering a product");
        self.context.enter().map_err(&unordered)?;
        if !self.plans.contains_key(&gemm) {
            if self.plans.len() == MOST_PLANS {
                self.plans.clear();
            }
            self.plans.insert(gemm, self.plan(gemm)?);
        }
        let plan = &self.plans[&gemm];
        let Some(algorithm) = &plan.algorithm else { return Ok(false) };
        let doubles = [1.0, f64::from(add)];
        let singles = [1.0, f32::from(add)];
        let [alpha, beta]: [*const c_void; 2] = match gemm.input {
            DType::F64 => doubles.each_ref().map(|factor| ptr::from_ref(factor).cast()),
            _ => singles.each_ref().map(|factor| ptr::from_ref(factor).cast()),
        };
        let [right_layout, left_layout, out_layout] = plan.layouts;
        let order = &self.library.order;
        let wait = cuda::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the addresses are of live buffers of the plan's shapes. Whatever frees or reuses
        // one is later work of the context, and so waits for the product.
        unsafe {
            order.record(self.context, self.before).map_err(&unordered)?;
            driver::stream::wait_event(self.stream, self.before, wait).map_err(&unordered)?;
            check((self.library.multiply)(
                self.handle,
                plan.operation,
                alpha,
                right,
                right_layout,
                left,
                left_layout,
                beta,
                out,
                out_layout,
                out,
                out_layout,
                algorithm,
                self.workspace,
                WORKSPACE_BYTES,
                self.stream,
            ))?;
            driver::event::record(self.after, self.stream).map_err(&unordered)?;
            order.wait(self.context, self.after).map_err(&unordered)?;
        }
        Ok(true)
    }
}
