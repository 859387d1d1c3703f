//! Loads each module once per device, and checks launches against its kernels.

use std::{
    collections::BTreeMap,
    ffi::{CStr, CString, c_void},
    ptr::{self, null_mut},
    sync::{Arc, Mutex, PoisonError, RwLock},
};

use cudarc::driver::sys::{self, CUfunction_attribute::*, CUjit_option::*};
use opdock_abi::raw;

use super::{
    api::{LaunchAttribute, LaunchConfig},
    capture::Relaxed,
    driver::{self, Handle},
    gpu::PerDevice,
    queue::Queue,
    signature,
};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::lock;

const MAX_GRID: [u64; 3] = [i32::MAX as u64, 65_535, 65_535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];

/// One kernel launch.
pub(crate) struct Launch<'a> {
    /// PTX or a cubin.
    pub image: &'static [u8],
    /// The image as machine code. The first that the device can run takes its place.
    pub cubins: &'a [&'static [u8]],
    pub name: &'a CStr,
    pub grid: [u64; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub attributes: &'a [raw::LaunchAttribute],
    /// The address of each value.
    pub arguments: &'a [*const c_void],
    pub argument_sizes: &'a [usize],
}

static MODULES: PerDevice<Modules> = PerDevice::new();

/// A device's modules.
///
/// None is ever unloaded: queued work and captured graphs may still need it, and a plugin's image stays mapped too.
#[derive(Default)]
struct Modules {
    /// What launches read. It is never locked while the driver works.
    kernels: RwLock<BTreeMap<ImageKey, Vec<&'static Kernel>>>,
    /// Each is locked while it or one of its kernels is loaded, which may take seconds. Only those who need that wait.
    modules: Mutex<BTreeMap<ImageKey, Arc<Mutex<Option<Module>>>>>,
}

/// The address and length of an image.
type ImageKey = (usize, usize);

struct Module(Handle<sys::CUmod_st>);

struct Kernel {
    name: CString,
    handle: Handle<sys::CUfunc_st>,
    parameter_sizes: Vec<usize>,
    max_threads: u64,
    /// The most dynamic shared memory that it has been given leave to use.
    shared_bytes: Mutex<u32>,
}

impl Launch<'_> {
    /// Checks the launch and queues it. An empty grid does nothing.
    ///
    /// # Safety
    /// Each argument must have its stated size, and the kernel must be sound with these arguments.
    #[inline]
    pub(crate) unsafe fn queue(&self, queue: &Queue) -> Result<()> {
        let (_entered, stream) = (queue.gpu.enter()?, queue.raw());
        let kernel = MODULES.at(queue.gpu.ordinal).kernel(self)?;
        self.check(kernel)?;
        if self.grid.contains(&0) {
            return Ok(());
        }
        if self.shared_bytes > 0 {
            kernel.allow_shared(self.shared_bytes)?;
        }
        if !self.attributes.is_empty() {
            // SAFETY: as below.
            return unsafe { self.queue_with_attributes(kernel, stream) };
        }
        let ([x, y, z], [width, height, depth]) = (self.grid.map(|blocks| blocks as u32), self.block);
        let (kernel, shared, arguments) = (kernel.handle.0, self.shared_bytes, self.arguments.as_ptr() as *mut _);
        // SAFETY: `check` found that the kernel reads exactly these arguments; the rest is the contract.
        unsafe { cu!(cuLaunchKernel(kernel, x, y, z, width, height, depth, shared, stream, arguments, null_mut())) }
    }

    /// # Safety
    /// The launch must have passed `check`, and the kernel must be sound with its arguments.
    #[inline(never)]
    unsafe fn queue_with_attributes(&self, kernel: &Kernel, stream: sys::CUstream) -> Result<()> {
        let Self { name, grid, block, shared_bytes, .. } = *self;
        let mut attributes = Vec::new();
        for &raw::LaunchAttribute { id, value } in self.attributes {
            match id {
                raw::LAUNCH_CLUSTER => ensure!(
                    (0..3).all(|axis| value[axis] > 0 && grid[axis].is_multiple_of(value[axis].into())),
                    Contract,
                    "kernel {name:?} was given clusters of {value:?}, which do not divide its grid of {grid:?}"
                ),
                raw::LAUNCH_COOPERATIVE | raw::LAUNCH_PROGRAMMATIC_DEPENDENT | raw::LAUNCH_PRIORITY => {}
                _ => {
                    return Err(error!(
                        Contract,
                        "kernel {name:?} has launch attribute {id}, which needs a newer opdock"
                    ));
                }
            }
            let value = std::array::from_fn(|at| value.get(at).copied().unwrap_or(0));
            attributes.push(LaunchAttribute { id, padding: 0, value });
        }
        let grid = grid.map(|blocks| blocks as u32);
        let attribute_count = attributes.len() as u32;
        let config =
            LaunchConfig { grid, block, shared_bytes, stream, attributes: attributes.as_ptr(), attribute_count };
        // SAFETY: none of these attributes holds a pointer, and the rest is the contract.
        unsafe { cu!(cuLaunchKernelEx(&config, kernel.handle.0, self.arguments.as_ptr() as *mut _, null_mut())) }
    }

    #[inline]
    fn check(&self, kernel: &Kernel) -> Result<()> {
        let Self { name, grid, block, argument_sizes: given, .. } = self;
        let refuse = |why: std::fmt::Arguments| Err(error!(Contract, "kernel {name:?} {why}"));
        let wanted = &kernel.parameter_sizes;
        if wanted != given {
            return refuse(format_args!("takes arguments of {wanted:?} bytes, but was given {given:?}"));
        }
        if (0..3).any(|axis| grid[axis] > MAX_GRID[axis]) {
            return refuse(format_args!("was given a grid of {grid:?} blocks, and the limit is {MAX_GRID:?}"));
        }
        if (0..3).any(|axis| !(1..=MAX_BLOCK[axis]).contains(&block[axis]))
            || u64::from(block[0] * block[1] * block[2]) > kernel.max_threads
        {
            let most = kernel.max_threads;
            return refuse(format_args!(
                "takes 1 to {most} threads in a block of at most {MAX_BLOCK:?}, but was given {block:?}"
            ));
        }
        Ok(())
    }
}

impl Modules {
    #[inline]
    fn kernel(&self, launch: &Launch<'_>) -> Result<&'static Kernel> {
        let key = (launch.image.as_ptr().addr(), launch.image.len());
        self.find(key, launch.name).map_or_else(|| self.load(key, launch), Ok)
    }

    #[inline]
    fn find(&self, key: ImageKey, name: &CStr) -> Option<&'static Kernel> {
        let kernels = self.kernels.read().unwrap_or_else(PoisonError::into_inner);
        kernels.get(&key)?.iter().copied().find(|kernel| *kernel.name == *name)
    }

    #[cold]
    fn load(&self, key: ImageKey, &Launch { image, cubins, name, .. }: &Launch<'_>) -> Result<&'static Kernel> {
        let _relaxed = Relaxed::new()?;
        let slot = lock(&self.modules).entry(key).or_default().clone();
        let mut slot = lock(&slot);
        if let Some(loaded_meanwhile) = self.find(key, name) {
            return Ok(loaded_meanwhile);
        }
        let module = match &mut *slot {
            Some(module) => module,
            empty => empty.insert(Module::first_that_loads(cubins, image)?),
        };
        let kernel = &*Box::leak(Box::new(Kernel::load(module, image, !cubins.is_empty(), name)?));
        self.kernels.write().unwrap_or_else(PoisonError::into_inner).entry(key).or_default().push(kernel);
        Ok(kernel)
    }
}

impl Module {
    fn first_that_loads(cubins: &[&[u8]], fallback: &[u8]) -> Result<Self> {
        for (number, cubin) in cubins.iter().enumerate() {
            match Self::load(cubin) {
                Err(refusal) if matches!(refusal.kind(), ErrorKind::InvalidPlugin | ErrorKind::OldDriver) => {
                    tracing::debug!("cubin {number} is passed over: {refusal}");
                }
                outcome => return outcome,
            }
        }
        Self::load(fallback)
    }

    fn load(image: &[u8]) -> Result<Self> {
        // The driver reads PTX up to a NUL, wants a cubin aligned, and may come back to either when it loads lazily.
        let mut copy = vec![0u64; image.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut copy)[..image.len()].copy_from_slice(image);
        let mut log = [0u8; 8192];
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len() - 1)];
        // SAFETY: the image ends in a NUL, and the two options describe `log`.
        match unsafe { cu_get!(cuModuleLoadDataEx(copy.as_ptr().cast(), 2, options.as_mut_ptr(), values.as_mut_ptr())) }
        {
            Ok(handle) => {
                copy.leak();
                Ok(Self(Handle(handle)))
            }
            Err(error) => Err(match CStr::from_bytes_until_nul(&log) {
                Ok(log) if !log.is_empty() => {
                    Error::new(error.kind(), format!("{error}:\n{}", log.to_string_lossy().trim()))
                }
                _ => error,
            }),
        }
    }
}

impl Kernel {
    fn load(module: &Module, image: &[u8], has_cubins: bool, name: &CStr) -> Result<Self> {
        let driver = driver::load()?;
        let mut handle = null_mut();
        // SAFETY: the module is never unloaded.
        let status = unsafe { (driver.api.cuModuleGetFunction)(&mut handle, module.0.0, name.as_ptr()) };
        let exists = status != sys::CUresult::CUDA_ERROR_NOT_FOUND as u32;
        ensure!(exists, Contract, "the module has no kernel {name:?}; is it declared extern \"C\"?");
        driver::check(driver, status, "cuModuleGetFunction")?;
        // SAFETY: the function lives as long as its module.
        let max_threads =
            unsafe { cu_get!(cuFuncGetAttribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle)) }? as u64;
        let declared = str::from_utf8(image).ok().and_then(|ptx| signature::parameter_sizes(ptx, name.to_str().ok()?));
        let handle = Handle(handle);
        let parameter_sizes = match declared {
            // The driver is asked about a cubin, which may be older than the PTX.
            Some(declared) if !has_cubins || driver.api.cuFuncGetParamInfo.is_none() => declared,
            _ => Self::ask_for_parameter_sizes(&handle)?,
        };
        Ok(Self { name: name.into(), handle, parameter_sizes, max_threads, shared_bytes: 0.into() })
    }

    fn ask_for_parameter_sizes(function: &Handle<sys::CUfunc_st>) -> Result<Vec<usize>> {
        const PAST_THE_LAST: u32 = sys::CUresult::CUDA_ERROR_INVALID_VALUE as u32;
        let driver = driver::load()?;
        let Some(get_param_info) = driver.api.cuFuncGetParamInfo else {
            return Err(error!(OldDriver, "checking a cubin's arguments needs a driver for CUDA 12.4 or newer"));
        };
        let mut sizes = Vec::new();
        loop {
            let (mut offset, mut size) = (0, 0);
            // SAFETY: the function lives as long as its module.
            match unsafe { get_param_info(function.0, sizes.len(), &mut offset, &mut size) } {
                PAST_THE_LAST => return Ok(sizes),
                status => driver::check(driver, status, "cuFuncGetParamInfo")?,
            }
            sizes.push(size);
        }
    }

    fn allow_shared(&self, bytes: u32) -> Result<()> {
        let mut allowed = lock(&self.shared_bytes);
        if bytes > *allowed {
            let wanted = bytes.try_into().unwrap_or(i32::MAX);
            // SAFETY: the function lives as long as its module.
            unsafe { cu!(cuFuncSetAttribute(self.handle.0, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, wanted)) }
                .map_err(|cause| {
                    error!(Contract, "kernel {:?} cannot have {bytes} bytes of shared memory: {cause}", self.name)
                })?;
            *allowed = bytes;
        }
        Ok(())
    }
}
