//! Initialization, errors, devices and contexts.

use std::ffi::{CStr, c_char, c_void};

use crate::driver::context::{self, DEVICE_BYTES, DEVICES, Device};
use crate::driver::error::{self, INVALID_CONTEXT, INVALID_VALUE, NO_DEVICE, NOT_SUPPORTED};
use crate::driver::foreign::{HostMemory, Out};
use crate::driver::handles::Handle;
use crate::driver::{OWNER, call};

pub unsafe extern "C" fn cuInit(_flags: u32) -> u32 {
    if std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|visible| visible.is_empty()) {
        return NO_DEVICE.status;
    }
    OWNER.get_or_init(std::process::id);
    call("cuInit", &mut |_| Ok(()))
}

pub unsafe extern "C" fn cuDriverGetVersion(version: Out<u32>) -> u32 {
    version.set(context::driver_version()).map_or_else(|error| error.status, |()| 0)
}

pub unsafe extern "C" fn cuGetErrorName(status: u32, text: Out<*const c_char>) -> u32 {
    let name = error::name(status);
    text.set_if_wanted(name.map_or(std::ptr::null(), CStr::as_ptr));
    name.map_or(INVALID_VALUE.status, |_| 0)
}

pub use cuGetErrorName as cuGetErrorString;

/// NVRTC calls this in whatever driver it finds, and crashes if it is missing.
pub unsafe extern "C" fn cuGetExportTable(_table: *mut c_void, _id: *const c_void) -> u32 {
    NOT_SUPPORTED.status
}

functions! {
    fn cuDeviceGetCount(count: Out<i32>) |_| { count.set(DEVICES as i32) }
    fn cuDeviceGet(device: Out<i32>, ordinal: i32) |_| { Device::new(ordinal).and_then(|_| device.set(ordinal)) }
    fn cuDeviceTotalMem_v2(bytes: Out<usize>, ordinal: i32) |_| { Device::new(ordinal).and_then(|_| bytes.set(DEVICE_BYTES)) }

    fn cuDeviceGetName(name: *mut c_void, size: i32, ordinal: i32) |_| {
        Device::new(ordinal)?;
        // SAFETY: the caller has room for that many bytes.
        let name = unsafe { HostMemory::new(name, size.max(0) as usize) };
        name.write_text(&format!("emulated device {ordinal} (PTX on the CPU, not a GPU)"));
        Ok(())
    }

    fn cuDeviceGetAttribute(value: Out<i32>, which: i32, ordinal: i32) |_| {
        Device::new(ordinal)?;
        value.set(context::attribute(which)?)
    }

    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, ordinal: i32) |_| { context.set(Device::new(ordinal)?.context()) }
    fn cuDevicePrimaryCtxRelease_v2(ordinal: i32) |_| { Device::new(ordinal).map(drop) }

    fn cuCtxGetCurrent(context: Out<Handle>) |_| { context.set(Device::top().map_or(0, Device::context)) }
    fn cuCtxGetDevice(ordinal: Out<i32>) |driver| { ordinal.set(driver.current()?.0 as i32) }
    fn cuCtxPushCurrent_v2(context: Handle) |_| { Device::of_context(context)?.push() }
    fn cuCtxSynchronize() |driver| { driver.wait_for_device(driver.current()?) }

    fn cuCtxPopCurrent_v2(context: Out<Handle>) |_| {
        context.set_if_wanted(Device::pop().ok_or(INVALID_CONTEXT)?.context());
        Ok(())
    }

    fn cuCtxSetCurrent(context: Handle) |_| {
        let device = (context != 0).then(|| Device::of_context(context)).transpose()?;
        Device::pop();
        device.map_or(Ok(()), Device::push)
    }

    /// A green context has all of its device here, and can only make streams.
    fn cuGreenCtxCreate(green: Out<Handle>, _description: Handle, ordinal: i32, _flags: u32) |driver| {
        green.set(driver.green_contexts.add(Device::new(ordinal)?))
    }

    fn cuDeviceGetDevResource(ordinal: i32, _resource: *mut c_void, _kind: u32) |_| { Device::new(ordinal).map(drop) }
    fn cuDevResourceGenerateDesc(description: Out<Handle>, _resources: *mut c_void, _count: u32) |_| { description.set(0) }
}
