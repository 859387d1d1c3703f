//! The functions of `libcuda.so.1` that the host calls, with the signatures of `cuda.h`.
//!
//! Only cudarc's types are used. Its loader prefers `libcuda.so`, which is often a toolkit's stub, and its functions give
//! their status as an enum, which may lack a newer driver's codes.

use std::ffi::{c_char, c_void};

use cudarc::driver::sys::*;

use super::emulator::{Lookup, function};

/// A `CUresult`.
pub(super) type Status = u32;

/// New in 12.4.
type GetParamInfo = unsafe extern "C" fn(CUfunction, usize, *mut usize, *mut usize) -> Status;
/// New in 12.5. It gives the primary context of a green context's stream, and the green one apart.
type GetContexts = unsafe extern "C" fn(CUstream, *mut CUcontext, *mut *mut c_void) -> Status;

/// A `CUlaunchConfig`.
#[repr(C)]
pub(super) struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: CUstream,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

/// A `CUlaunchAttribute`, whose Rust form differs between cudarc's versions.
#[repr(C, align(8))]
pub(super) struct LaunchAttribute {
    pub id: u32,
    pub padding: u32,
    pub value: [u32; 16],
}

const _: () = assert!(size_of::<LaunchConfig>() == size_of::<CUlaunchConfig>());
const _: () = assert!(size_of::<LaunchAttribute>() == size_of::<CUlaunchAttribute>());

macro_rules! api {
    ($($function:ident($($argument:ty),*);)+) => {
        #[expect(non_snake_case, reason = "they have the driver's names")]
        pub(super) struct Api {
            $(pub $function: unsafe extern "C" fn($($argument),*) -> Status,)+
            pub cuFuncGetParamInfo: Option<GetParamInfo>,
            pub cuStreamGetCtx_v2: Option<GetContexts>,
        }

        impl Api {
            /// An error is the name of a function that is missing.
            ///
            /// # Safety
            /// `lookup` must be that of a CUDA driver of this version, which is never closed.
            pub(super) unsafe fn of(lookup: Lookup, version: (u32, u32)) -> Result<Self, &'static str> {
                // SAFETY: each field has the type that `cuda.h` gives the function of its name.
                unsafe {
                    Ok(Self {
                        $($function: function(lookup, stringify!($function)).ok_or(stringify!($function))?,)+
                        cuFuncGetParamInfo: function(lookup, "cuFuncGetParamInfo").filter(|_| version >= (12, 4)),
                        cuStreamGetCtx_v2: function(lookup, "cuStreamGetCtx_v2").filter(|_| version >= (12, 5)),
                    })
                }
            }
        }
    };
}

api! {
    cuInit(u32);
    cuGetErrorName(Status, *mut *const c_char);

    cuDeviceGet(*mut CUdevice, i32);
    cuDeviceGetAttribute(*mut i32, i32, CUdevice);
    cuDeviceGetCount(*mut i32);
    cuDeviceGetName(*mut c_char, i32, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxSynchronize();

    cuStreamCreate(*mut CUstream, u32);
    cuStreamDestroy_v2(CUstream);
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuStreamQuery(CUstream);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, u32);
    cuEventCreate(*mut CUevent, u32);
    cuEventDestroy_v2(CUevent);
    cuEventQuery(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventSynchronize(CUevent);

    cuStreamGetCaptureInfo_v2(CUstream, *mut u32, *mut u64, *mut CUgraph, *mut *const CUgraphNode, *mut usize);
    cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
    cuUserObjectCreate(*mut CUuserObject, *mut c_void, CUhostFn, u32, u32);
    cuGraphRetainUserObject(CUgraph, CUuserObject, u32, u32);
    cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
    cuStreamEndCapture(CUstream, *mut CUgraph);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphLaunch(CUgraphExec, CUstream);
    cuGraphDestroy(CUgraph);
    cuGraphExecDestroy(CUgraphExec);

    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemAllocFromPoolAsync(*mut CUdeviceptr, usize, CUmemoryPool, CUstream);
    cuMemFreeAsync(CUdeviceptr, CUstream);
    cuMemPoolCreate(*mut CUmemoryPool, *const CUmemPoolProps);
    cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, *mut c_void);
    cuPointerGetAttributes(u32, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyPeerAsync(CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, usize, CUstream);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);

    cuModuleLoadDataEx(*mut CUmodule, *const c_void, u32, *mut CUjit_option, *mut *mut c_void);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuFuncGetAttribute(*mut i32, CUfunction_attribute, CUfunction);
    cuFuncSetAttribute(CUfunction, CUfunction_attribute, i32);
    cuLaunchKernelEx(*const LaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void);
    cuLaunchKernel(CUfunction, u32, u32, u32, u32, u32, u32, u32, CUstream, *mut *mut c_void, *mut *mut c_void);
}
