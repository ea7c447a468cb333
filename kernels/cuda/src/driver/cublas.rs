//! Multiplies bfloat16 matrices through cuBLASLt, with algorithms that never split a sum. Names and numbers are those
//! of `cublasLt.h`.
//!
//! cuBLASLt is column-major, so Baton's `output = input * weights^T` is its `D = A^T * B`, with the weights as A.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use baton_kernels::{Error, Result};
use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::libraries::{self, LibraryKind};
use super::{CudaContext, CudaStream, DeviceAddress, DeviceAllocation, DriverHandle, profile};

const CUDA_R_32F: c_int = 0;
const CUDA_R_16BF: c_int = 14;
const COMPUTE_32F: c_int = 68;
const OP_T: i32 = 1;
const DESC_TRANSA: c_int = 3;
const PREF_MAX_WORKSPACE_BYTES: c_int = 1;
const PREF_REDUCTION_SCHEME_MASK: c_int = 3;
const PREF_MIN_ALIGNMENT_BYTES: [c_int; 4] = [5, 6, 7, 8];
const ALGO_CONFIG_SPLITK_NUM: c_int = 2;
const REDUCTION_SCHEME_NONE: u32 = 0;
const STATUS_INVALID_VALUE: c_int = 7;
const STATUS_NOT_SUPPORTED: c_int = 15;

/// Every operand's rows are aligned to this many bytes.
const ALIGNMENT_BYTES: u32 = 16;
/// cuBLASLt is asked to suggest this many algorithms.
const SUGGESTIONS: usize = 8;

type CublasObject = *mut c_void;
type Destroy = unsafe extern "C" fn(CublasObject) -> c_int;
type SetAttribute = unsafe extern "C" fn(CublasObject, c_int, *const c_void, usize) -> c_int;
type Suggest = unsafe extern "C" fn(
    CublasObject,
    CublasObject,
    CublasObject,
    CublasObject,
    CublasObject,
    CublasObject,
    CublasObject,
    c_int,
    *mut Suggestion,
    *mut c_int,
) -> c_int;
#[rustfmt::skip]
type Matmul = unsafe extern "C" fn(
    CublasObject, CublasObject, *const f32, u64, CublasObject, u64, CublasObject, *const f32, u64, CublasObject, u64, CublasObject,
    *const Algorithm, u64, usize, CUstream,
) -> c_int;

/// A configured kernel. The header allows it to be stored, for the same version of the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub(crate) struct Algorithm([u64; 8]);

impl Algorithm {
    pub fn name(self) -> String {
        format!("{}-{}", CublasLt::NAME, &blake3::hash(bytemuck::bytes_of(&self)).to_hex()[..8])
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Suggestion {
    algorithm: Algorithm,
    workspace_bytes: u64,
    status: c_int,
    waves: f32,
    reserved: [c_int; 4],
}

/// Row-major operands. Strides count elements.
#[derive(Clone, Copy)]
pub(crate) struct Gemm {
    pub weights: DeviceAddress,
    pub weight_stride: usize,
    pub input: DeviceAddress,
    pub input_stride: usize,
    pub output: DeviceAddress,
    pub output_stride: usize,
    pub rows: usize,
    pub outputs: usize,
    pub inputs: usize,
    /// If this is not set, the output is float32.
    pub is_bf16: bool,
    pub accumulate: bool,
}

/// All that decides whether cuBLASLt takes a product. Of the weights' address, that is only its alignment.
type GemmForm = [u64; 18];

impl Gemm {
    pub fn form(&self, algorithm: Algorithm) -> GemmForm {
        let Self { weights, weight_stride, input, input_stride, output, output_stride, rows, outputs, inputs, .. } =
            *self;
        let flags = usize::from(self.is_bf16) + 2 * usize::from(self.accumulate);
        let sizes = [weight_stride, input_stride, output_stride, rows, outputs, inputs, flags].map(|size| size as u64);
        let mut words = algorithm.0.into_iter().chain(sizes).chain([weights.0 % 256, input.0, output.0]);
        std::array::from_fn(|_| words.next().expect("the form has as many words"))
    }
}

struct CublasCalls {
    status_string: unsafe extern "C" fn(c_int) -> *const c_char,
    create: unsafe extern "C" fn(*mut CublasObject) -> c_int,
    destroy: Destroy,
    create_operation: unsafe extern "C" fn(*mut CublasObject, c_int, c_int) -> c_int,
    set_operation: SetAttribute,
    destroy_operation: Destroy,
    create_layout: unsafe extern "C" fn(*mut CublasObject, c_int, u64, u64, i64) -> c_int,
    destroy_layout: Destroy,
    create_preference: unsafe extern "C" fn(*mut CublasObject) -> c_int,
    set_preference: SetAttribute,
    destroy_preference: Destroy,
    suggest: Suggest,
    get_config: unsafe extern "C" fn(*const Algorithm, c_int, *mut c_void, usize, *mut usize) -> c_int,
    matmul: Matmul,
}

impl CublasCalls {
    fn find(library: &'static libloading::Library) -> Result<Self, libloading::Error> {
        // SAFETY: the types are those in cublasLt.h, and the library is never unloaded.
        unsafe {
            Ok(Self {
                status_string: *library.get(b"cublasLtGetStatusString")?,
                create: *library.get(b"cublasLtCreate")?,
                destroy: *library.get(b"cublasLtDestroy")?,
                create_operation: *library.get(b"cublasLtMatmulDescCreate")?,
                set_operation: *library.get(b"cublasLtMatmulDescSetAttribute")?,
                destroy_operation: *library.get(b"cublasLtMatmulDescDestroy")?,
                create_layout: *library.get(b"cublasLtMatrixLayoutCreate")?,
                destroy_layout: *library.get(b"cublasLtMatrixLayoutDestroy")?,
                create_preference: *library.get(b"cublasLtMatmulPreferenceCreate")?,
                set_preference: *library.get(b"cublasLtMatmulPreferenceSetAttribute")?,
                destroy_preference: *library.get(b"cublasLtMatmulPreferenceDestroy")?,
                suggest: *library.get(b"cublasLtMatmulAlgoGetHeuristic")?,
                get_config: *library.get(b"cublasLtMatmulAlgoConfigGetAttribute")?,
                matmul: *library.get(b"cublasLtMatmul")?,
            })
        }
    }

    fn check(&self, status: c_int, what: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the library returns a static string for any status.
        let reason = unsafe { CStr::from_ptr((self.status_string)(status)) }.to_string_lossy();
        Err(Error::Device(format!("cuBLASLt cannot {what}: {reason}")))
    }

    /// `create` writes an object that `destroy` frees.
    fn own(&self, destroy: Destroy, create: impl FnOnce(*mut CublasObject) -> c_int) -> Result<CublasOwned> {
        let mut object = null_mut();
        self.check(create(&mut object), "start or describe a product")?;
        Ok(CublasOwned { handle: DriverHandle(object), destroy })
    }

    /// # Safety
    /// `set` belongs to the object's type, and `T` is the attribute's.
    unsafe fn set<T>(&self, set: SetAttribute, object: &CublasOwned, attribute: c_int, value: T) -> Result<()> {
        // SAFETY: the caller promises that the types match, and the value is copied.
        self.check(
            unsafe { set(object.handle.0, attribute, (&raw const value).cast(), size_of::<T>()) },
            "take a setting",
        )
    }
}

struct CublasOwned {
    handle: DriverHandle<c_void>,
    destroy: Destroy,
}

impl Drop for CublasOwned {
    fn drop(&mut self) {
        // SAFETY: the object is freed once, by the call that belongs to it.
        unsafe { (self.destroy)(self.handle.0) };
    }
}

pub(crate) struct CublasLt {
    calls: CublasCalls,
    handle: CublasOwned,
    operation: CublasOwned,
    workspace: DeviceAllocation,
    /// Whether it took the products of recorded steps. They have a few forms for each number of rows.
    answers: Mutex<FxHashMap<GemmForm, bool>>,
}

impl CublasLt {
    /// The names of its algorithms begin with this.
    pub const NAME: &str = "cublaslt";

    /// Returns the installed version, or why there is none.
    pub fn version() -> Result<&'static str> {
        libraries::open(LibraryKind::CublasLt).map(|loaded| loaded.version.as_str())
    }

    pub fn open(context: &Arc<CudaContext>, workspace_bytes: usize) -> Result<Self> {
        let calls = CublasCalls::find(&libraries::open(LibraryKind::CublasLt)?.library)
            .map_err(|error| Error::Unsupported(format!("cuBLASLt lacks a call: {}", libraries::cause(&error))))?;
        let workspace = DeviceAllocation::new(context, workspace_bytes, "cuBLASLt")?;
        // SAFETY: each call writes one object, the first for the context that the allocation has made current. The
        // attribute is an `int32_t`.
        unsafe {
            let handle = calls.own(calls.destroy, |object| (calls.create)(object))?;
            let operation = calls
                .own(calls.destroy_operation, |object| (calls.create_operation)(object, COMPUTE_32F, CUDA_R_32F))?;
            calls.set(calls.set_operation, &operation, DESC_TRANSA, OP_T)?;
            Ok(Self { calls, handle, operation, workspace, answers: Mutex::default() })
        }
    }

    /// Describes the weights, the input and the output to cuBLASLt.
    fn layouts(&self, gemm: &Gemm) -> Result<[CublasOwned; 3]> {
        let layout = |kind, width: usize, count: usize, stride: usize| {
            // SAFETY: the call writes one object.
            let create =
                |object| unsafe { (self.calls.create_layout)(object, kind, width as u64, count as u64, stride as i64) };
            self.calls.own(self.calls.destroy_layout, create)
        };
        Ok([
            layout(CUDA_R_16BF, gemm.inputs, gemm.outputs, gemm.weight_stride)?,
            layout(CUDA_R_16BF, gemm.inputs, gemm.rows, gemm.input_stride)?,
            layout(if gemm.is_bf16 { CUDA_R_16BF } else { CUDA_R_32F }, gemm.outputs, gemm.rows, gemm.output_stride)?,
        ])
    }

    /// Returns the algorithms that it expects to be fastest, best first, of those that do not split the inputs.
    pub fn suggest(&self, gemm: &Gemm, stream: &CudaStream) -> Result<Vec<Algorithm>> {
        let (calls, layouts) = (&self.calls, self.layouts(gemm)?);
        let [a, b, d] = layouts.each_ref().map(|layout| layout.handle.0);
        let (mut suggestions, mut count) = ([Suggestion::zeroed(); SUGGESTIONS], 0);
        stream.bind()?;
        // SAFETY: the attributes have these types, the objects are alive, and the list is as long as the call is told.
        let status = unsafe {
            let preference = calls.own(calls.destroy_preference, |object| (calls.create_preference)(object))?;
            calls.set(calls.set_preference, &preference, PREF_MAX_WORKSPACE_BYTES, self.workspace.bytes() as u64)?;
            calls.set(calls.set_preference, &preference, PREF_REDUCTION_SCHEME_MASK, REDUCTION_SCHEME_NONE)?;
            for attribute in PREF_MIN_ALIGNMENT_BYTES {
                calls.set(calls.set_preference, &preference, attribute, ALIGNMENT_BYTES)?;
            }
            let (handle, operation, list) = (self.handle.handle.0, self.operation.handle.0, suggestions.as_mut_ptr());
            (calls.suggest)(handle, operation, a, b, d, d, preference.handle.0, SUGGESTIONS as c_int, list, &mut count)
        };
        if status == STATUS_NOT_SUPPORTED {
            return Ok(Vec::new());
        }
        calls.check(status, "suggest algorithms")?;
        let usable = suggestions.iter().take(count as usize).filter(|suggestion| suggestion.status == 0);
        Ok(usable.map(|suggestion| suggestion.algorithm).filter(|algorithm| !self.splits_inputs(algorithm)).collect())
    }

    /// Tells whether an algorithm splits its sums. One that does not say is left to the self-test.
    fn splits_inputs(&self, algorithm: &Algorithm) -> bool {
        let (mut splits, mut written) = (1i32, 0);
        // SAFETY: the attribute is an `int32_t`, and the call also writes one size.
        unsafe {
            (self.calls.get_config)(algorithm, ALGO_CONFIG_SPLITK_NUM, (&raw mut splits).cast(), 4, &mut written)
        };
        !(0..=1).contains(&splits)
    }

    /// Tells whether it would take a product, if it has been given one of this form to remember.
    pub fn took(&self, algorithm: Algorithm, gemm: &Gemm) -> Option<bool> {
        self.answers.lock().get(&gemm.form(algorithm)).copied()
    }

    pub fn multiply_and_remember(&self, algorithm: Algorithm, gemm: &Gemm, stream: &CudaStream) -> Result<bool> {
        self.multiply(algorithm, gemm, stream)
            .inspect(|&took| _ = self.answers.lock().insert(gemm.form(algorithm), took))
    }

    /// Returns false, with nothing queued, if the algorithm does not support these operands.
    pub fn multiply(&self, algorithm: Algorithm, gemm: &Gemm, stream: &CudaStream) -> Result<bool> {
        let layouts = self.layouts(gemm)?;
        let [a, b, d] = layouts.each_ref().map(|layout| layout.handle.0);
        let (alpha, beta, raw_stream) = (1.0, f32::from(gemm.accumulate), stream.bind()?);
        let Gemm { weights, input, output, .. } = *gemm;
        #[rustfmt::skip]
        // SAFETY: the objects are alive, the two factors are read before the call returns, and the rest is device memory.
        let call = || Ok(unsafe {
            (self.calls.matmul)(
                self.handle.handle.0, self.operation.handle.0, &alpha, weights.0, a, input.0, b, &beta, output.0, d,
                output.0, d, &algorithm, self.workspace.address().0, self.workspace.bytes(), raw_stream,
            )
        });
        match profile::launch(stream, Self::NAME, call)? {
            // cuBLASLt reports an invalid value when an algorithm needs more workspace for these operands.
            STATUS_INVALID_VALUE | STATUS_NOT_SUPPORTED => Ok(false),
            status => self.calls.check(status, "multiply").map(|()| true),
        }
    }
}
