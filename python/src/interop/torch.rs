//! torch tensors, in both directions, through DLPack and torch's own interfaces. Nothing here links to torch.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;

use opdock_host::adapter::dlpack::{Descriptor, MAJOR_VERSION, Versioned, export};
use opdock_host::linux::loader::Library;
use opdock_host::{Access, CallOptions, DType, Device, Error, ErrorKind, Format, Tensor, TensorSpec};
use opdock_libtorch::{Autograd, Handle, Inspector, Storage, TorchThreads};
use pyo3::types::{PyBool, PyCapsule, PyDict, PyTuple, PyType};
use pyo3::{ffi, intern, prelude::*};
use smallvec::SmallVec;

use super::callables::{Property, call_one};
use super::{Dense, Described, dlpack};
use crate::error::{Refusal, raise};
use crate::package::python_module;

/// The start of `DLPackExchangeAPI`, a table that passes tensors with no capsule.
#[repr(C)]
struct Exchange {
    version: [u32; 2],
    _unused: [usize; 3],
    wrap: unsafe extern "C" fn(*mut Versioned, *mut *mut ffi::PyObject) -> c_int,
    describe: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut Descriptor) -> c_int>,
}

/// What `opdock._torch_tensors` exports.
#[derive(FromPyObject)]
struct Bridge {
    tensor_type: Py<PyType>,
    parameter_type: Py<PyType>,
    strided: Py<PyAny>,
    sparse_coo: Py<PyAny>,
    sparse_csr: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    a_tensor: Py<PyAny>,
    a_tensor_impl: usize,
    bump_versions: Py<PyAny>,
    forward_ad_state: Py<PyDict>,
    no_forward_ad_level: Py<PyAny>,
    dispatch_state: Py<PyDict>,
    has_tangent: Py<PyAny>,
    to_dlpack: Py<PyAny>,
    from_dlpack: Py<PyAny>,
    empty: Py<PyAny>,
    current_stream: Py<PyAny>,
    exchange_api: Option<Py<PyCapsule>>,
    library_path: std::path::PathBuf,
    has_known_internals: bool,
}

/// The torch that the program has imported.
pub struct Torch {
    bridge: Bridge,
    requires_grad: Property,
    /// Where a Python tensor holds its `at::Tensor`, in words.
    field: usize,
    inspector: Inspector,
    /// Older versions of torch have neither.
    exchange: Option<&'static Exchange>,
    threads: Option<TorchThreads>,
    /// Without it, Python is asked.
    autograd: Option<Autograd>,
}

static TORCH: OnceLock<Torch> = OnceLock::new();

impl Torch {
    /// torch, if a call has met it before.
    #[inline]
    pub fn known() -> Option<&'static Self> {
        TORCH.get()
    }

    /// torch, if `object` is one of its tensors. This never imports it.
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Option<&'static Self>> {
        let Some(torch) = TORCH.get() else { return Self::discover(object) };
        let is_tensor =
            torch.is_plain(object) || object.get_type().is_subclass(torch.bridge.tensor_type.bind(object.py()))?;
        Ok(is_tensor.then_some(torch))
    }

    #[cold]
    fn discover(object: &Bound<'_, PyAny>) -> PyResult<Option<&'static Self>> {
        let py = object.py();
        let is_tensor = python_module!(py, "_arrays")?.call_method1(intern!(py, "is_torch"), (object,))?.is_truthy()?;
        is_tensor.then(|| Self::import(py)).transpose()
    }

    pub fn import(py: Python<'_>) -> PyResult<&'static Self> {
        if let Some(torch) = TORCH.get() {
            return Ok(torch);
        }
        let bridge: Bridge = python_module!(py, "_torch_tensors")?.extract()?;
        let table =
            bridge.exchange_api.as_ref().map(|table| table.bind(py).pointer_checked(Some(c"dlpack_exchange_api")));
        // SAFETY: a capsule with this name holds a table that lasts as long as the process. Every version of the table
        // starts with its major version, and in ours it goes on as `Exchange` does.
        let exchange = table.transpose()?.and_then(|table| unsafe {
            (table.cast::<u32>().read() == MAJOR_VERSION).then(|| table.cast::<Exchange>().as_ref())
        });
        let requires_grad = Property::of(bridge.tensor_type.bind(py), "requires_grad")?;
        let (field, inspector, threads) = Self::find_c_interface(py, &bridge)?;
        let libraries = bridge.has_known_internals.then(|| Library::find(&bridge.library_path)).flatten();
        // SAFETY: the flag is set only for versions of torch whose declarations were compared with ours.
        let autograd = libraries.and_then(|libraries| unsafe { Autograd::find(&libraries) });
        let torch = Self { bridge, requires_grad, field, inspector, exchange, threads, autograd };
        Ok(TORCH.get_or_init(|| torch))
    }

    fn find_c_interface(py: Python<'_>, bridge: &Bridge) -> PyResult<(usize, Inspector, Option<TorchThreads>)> {
        let found = Library::find(&bridge.library_path);
        let sample = bridge.a_tensor.bind(py);
        let basic_size = sample.get_type().getattr("__basicsize__")?.extract::<usize>()?;
        // The field has moved between versions, and torch's own function for this allocates, and came only in 2.14.
        // SAFETY: an object has at least its type's basic size.
        let holds_it =
            |&word: &usize| unsafe { sample.as_ptr().cast::<usize>().add(word).read() } == bridge.a_tensor_impl;
        let field = (0..basic_size / size_of::<usize>()).find(holds_it);
        let found =
            found.and_then(|libraries| Some((field?, Inspector::find(&libraries)?, TorchThreads::find(&libraries))));
        let missing = "this build of torch lacks the C interface through which its tensors are checked";
        found.ok_or_else(|| raise(py, &Error::new(ErrorKind::Unsupported, missing)))
    }

    /// Whether `object` is a tensor, and of no subclass that might give it another meaning.
    #[inline]
    pub fn is_plain(&self, object: &Bound<'_, PyAny>) -> bool {
        let class = object.get_type_ptr().cast();
        class == self.bridge.tensor_type.as_ptr() || class == self.bridge.parameter_type.as_ptr()
    }

    #[inline(always)]
    fn handle<'a>(&self, object: &'a Bound<'_, PyAny>) -> Option<Handle<'a>> {
        // SAFETY: it is a `torch.Tensor`, and each of those has the field where the sample had it.
        self.is_plain(object)
            .then(|| unsafe { Handle::from_ptr(object.as_ptr().cast::<*const c_void>().add(self.field)) })
    }

    #[inline]
    pub fn is_strided(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        Ok(tensor.getattr(intern!(tensor.py(), "layout"))?.is(&self.bridge.strided))
    }

    /// Gives `None` unless a tensor is COO or CSR.
    pub fn sparse_format(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Option<Format>> {
        let layout = tensor.getattr(intern!(tensor.py(), "layout"))?;
        let formats = [(&self.bridge.sparse_coo, Format::Coo), (&self.bridge.sparse_csr, Format::Csr)];
        Ok(formats.into_iter().find(|(known, _)| layout.is(*known)).map(|(_, format)| format))
    }

    /// Whether a tensor's memory holds the negatives of its values, which DLPack cannot say.
    #[inline(always)]
    pub fn is_negated(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        match self.handle(tensor).and_then(|handle| self.inspector.is_negated(handle)) {
            Some(is_negated) => Ok(is_negated),
            None => tensor.call_method0(intern!(tensor.py(), "is_neg"))?.is_truthy(),
        }
    }

    #[inline]
    pub fn requires_grad(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        let flag = if self.is_plain(tensor) {
            self.requires_grad.get(tensor)
        } else {
            tensor.getattr(intern!(tensor.py(), "requires_grad"))
        };
        Ok(is_true(&flag?))
    }

    /// Whether autograd would record an operation on this tensor for a backward pass.
    #[inline]
    fn needs_gradient(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        Ok(self.requires_grad(tensor)? && is_true(&self.bridge.is_grad_enabled.bind(tensor.py()).call0()?))
    }

    /// False if no tensor can have a forward-mode derivative now.
    #[inline]
    fn is_in_forward_mode(&self, py: Python<'_>) -> PyResult<bool> {
        let level = self.bridge.forward_ad_state.bind(py).get_item(intern!(py, "_current_level"))?;
        Ok(level.is_none_or(|level| !level.is(&self.bridge.no_forward_ad_level)))
    }

    /// False if no tracer can be watching now.
    #[inline]
    pub fn is_in_dispatch_mode(&self, py: Python<'_>) -> PyResult<bool> {
        let flag = self.bridge.dispatch_state.bind(py).get_item(intern!(py, "_is_in_torch_dispatch_mode"))?;
        Ok(flag.is_none_or(|flag| is_true(&flag)))
    }

    /// Whether the tensor has a derivative to lose, in reverse or in forward mode.
    #[inline(always)]
    pub fn is_tracked(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        match (&self.autograd, self.handle(tensor)) {
            (Some(autograd), Some(handle)) if !autograd.may_track(handle) => Ok(false),
            _ => self.is_tracked_says_python(tensor),
        }
    }

    fn is_tracked_says_python(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        Ok(self.needs_gradient(tensor)?
            || self.is_in_forward_mode(tensor.py())? && is_true(&call_one(&self.bridge.has_tangent, tensor)?))
    }

    /// Tells autograd that a call has changed the plain tensors among `written`, so that it refuses a gradient from their
    /// old values. It does so after an error too, since a kernel may fail with any kind once it has written.
    #[inline(always)]
    pub fn bump_versions<'a, 'py: 'a>(
        &self,
        py: Python<'py>,
        written: impl IntoIterator<Item = &'a Bound<'py, PyAny>>,
    ) -> PyResult<()> {
        if let Some(autograd) = &self.autograd {
            written
                .into_iter()
                .filter_map(|object| self.handle(object))
                .for_each(|tensor| autograd.bump_version(tensor));
            return Ok(());
        }
        let mut tensors = SmallVec::<[_; 4]>::new();
        written.into_iter().filter(|object| self.is_plain(object)).for_each(|tensor| tensors.push(tensor));
        if tensors.is_empty() {
            return Ok(());
        }
        call_one(&self.bridge.bump_versions, PyTuple::new(py, &tensors)?.as_any()).map(drop)
    }

    /// Has kernels run on torch's threads, where they can be had.
    #[inline]
    pub fn call_options(&'static self) -> CallOptions<'static> {
        let threads = self.threads.as_ref().filter(|threads| threads.is_usable());
        threads.map_or(CallOptions::new(), |threads| CallOptions::new().executor(threads))
    }

    /// A tensor from torch's allocator. A quantized one is its integers.
    pub fn empty<'py>(&self, py: Python<'py>, spec: &TensorSpec) -> PyResult<Bound<'py, PyAny>> {
        self.bridge.empty.bind(py).call1((spec.shape(), spec.dtype().storage().to_string(), spec.device().to_string()))
    }

    /// The `CUstream` on which this thread's torch ops run.
    pub fn current_stream(&self, py: Python<'_>, device: Device) -> PyResult<usize> {
        self.bridge.current_stream.bind(py).call1((device.to_raw().index,))?.extract()
    }

    /// Where a plain tensor's storage is. Gives `None` for any other object.
    pub fn storage(&self, object: &Bound<'_, PyAny>) -> Option<Storage> {
        self.inspector.storage(self.handle(object)?)
    }

    #[inline(always)]
    fn check_storage(&self, tensor: &Bound<'_, PyAny>, item_size: usize) -> Result<(), Refusal> {
        Ok(self.inspector.check_storage(self.plain_handle(tensor)?, item_size)?)
    }

    #[inline(always)]
    fn plain_handle<'a>(&self, tensor: &'a Bound<'_, PyAny>) -> Result<Handle<'a>, Refusal> {
        self.handle(tensor).ok_or_else(|| Refusal::wrong_type("expected a plain torch tensor"))
    }

    /// Whether DLPack can describe a plain tensor's values. It cannot if it is sparse, quantized, conjugated or on `meta`.
    #[inline]
    pub fn can_describe(&self, tensor: &Bound<'_, PyAny>) -> bool {
        let dtype = match self.describe_unchecked(tensor) {
            Ok(Some(described)) => Some(described.dtype),
            Ok(None) => self.lend(tensor).ok().map(|dense| dense.element.dtype()),
            Err(_) => None,
        };
        dtype.is_some_and(|dtype| !self.may_be_conjugated(tensor, dtype))
    }

    /// Whether a plain tensor's memory may hold the conjugates of its values, which DLPack cannot say.
    #[inline(always)]
    pub fn may_be_conjugated(&self, tensor: &Bound<'_, PyAny>, dtype: DType) -> bool {
        matches!(dtype, DType::C64 | DType::C128)
            && self.handle(tensor).and_then(|handle| self.inspector.is_conjugated(handle)) != Some(false)
    }

    /// A plain tensor's memory.
    pub fn lend<'py>(&self, tensor: &Bound<'py, PyAny>) -> Result<Dense<'py>, Refusal> {
        if let Some(described) = self.describe(tensor)? {
            return Ok(described.keep(tensor.py()));
        }
        let capsule = call_one(&self.bridge.to_dlpack, tensor)?;
        let described = dlpack::describe(capsule.cast().map_err(PyErr::from)?)?;
        self.check_storage(tensor, described.dtype.size())?;
        Ok(described.keep(tensor.py()))
    }

    /// Describes a plain tensor, if this torch can do that with no capsule.
    #[inline(always)]
    pub fn describe<'a>(&self, tensor: &'a Bound<'a, PyAny>) -> Result<Option<Described<'a>>, Refusal> {
        let Some(described) = self.describe_unchecked(tensor)? else { return Ok(None) };
        let Described { data, dtype, shape, strides, .. } = described;
        self.inspector.check_described(self.plain_handle(tensor)?, dtype.size(), (data, shape, strides))?;
        Ok(Some(described))
    }

    /// What torch says of a tensor, whether or not that memory is there.
    #[inline(always)]
    fn describe_unchecked<'a>(&self, tensor: &'a Bound<'a, PyAny>) -> Result<Option<Described<'a>>, Refusal> {
        let Some(describe) = self.exchange.and_then(|exchange| exchange.describe) else { return Ok(None) };
        let mut descriptor = MaybeUninit::uninit();
        // SAFETY: we hold the GIL. The function fills the descriptor or sets an exception. Its memory is `tensor`'s once
        // the storage has been checked, and callers use it no sooner.
        unsafe {
            match describe(tensor.as_ptr(), descriptor.as_mut_ptr()) {
                0 => dlpack::read(descriptor.assume_init_ref(), Access::ReadWrite, tensor).map(Some),
                _ => Err(PyErr::fetch(tensor.py()).into()),
            }
        }
    }

    /// A torch tensor over a contiguous one of ours.
    #[inline]
    pub fn wrap<'py>(&self, py: Python<'py>, tensor: Tensor) -> PyResult<Bound<'py, PyAny>> {
        let Some(exchange) = self.exchange else {
            return self.bridge.from_dlpack.bind(py).call1((dlpack::capsule(py, tensor, false, false)?,));
        };
        let mut object = ptr::null_mut();
        // SAFETY: we hold the GIL. The function takes the managed tensor over, and gives a new reference or sets an exception.
        unsafe {
            match (exchange.wrap)(export(tensor, false), &mut object) {
                0 => Bound::from_owned_ptr_or_err(py, object),
                _ => Err(PyErr::fetch(py)),
            }
        }
    }
}

/// Refuses a plain, strided tensor whose elements are not all in its storage, before torch is asked to copy it.
#[pyfunction]
pub fn check_storage(tensor: &Bound<'_, PyAny>, item_size: usize) -> PyResult<()> {
    let checked = Torch::import(tensor.py())?.check_storage(tensor, item_size);
    checked.map_err(|refusal| pyo3::exceptions::PyValueError::new_err(refusal.message(tensor.py())))
}

#[inline]
fn is_true(flag: &Bound<'_, PyAny>) -> bool {
    flag.is(PyBool::new(flag.py(), true))
}
