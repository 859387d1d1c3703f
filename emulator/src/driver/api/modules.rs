//! Modules, kernels and launches.

use std::ffi::c_void;

use super::extensions::named_tensors;
use crate::driver::error::{INVALID_VALUE, NOT_FOUND, NOT_SUPPORTED, Result, require};
use crate::driver::foreign::{HostMemory, Out, Text, items};
use crate::driver::handles::Handle;
use crate::driver::module::Request;
use crate::driver::{Driver, call, enter};
use crate::machine::{MAX_SHARED_BYTES, Shape};
use crate::ptx::Item;

// Of `CUjit_option`.
const ERROR_LOG: u32 = 5;
const ERROR_LOG_SIZE: u32 = 6;

// Of `CUfunction_attribute`.
const MAX_THREADS: u32 = 0;
const STATIC_SHARED_BYTES: u32 = 1;
const MAX_DYNAMIC_SHARED_BYTES: u32 = 8;
const SHARED_CARVEOUT: u32 = 9;

/// A `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    blocks: [u32; 3],
    threads: [u32; 3],
    shared_bytes: u32,
    stream: Handle,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

/// A `CUlaunchAttribute`.
#[repr(C)]
struct LaunchAttribute {
    id: u32,
    padding: std::mem::MaybeUninit<u32>,
    value: [std::mem::MaybeUninit<u32>; 16],
}

type Arguments = *const *const c_void;

/// # Safety
/// `arguments` must have the address of each of the kernel's arguments.
unsafe fn launch(driver: &mut Driver, function: Handle, request: Request, arguments: Arguments) -> Result<()> {
    driver.launch(function, request, |number, bytes| {
        // SAFETY: the kernel has an argument with this number and size.
        unsafe {
            let value = items(arguments, number + 1)?[number];
            require(!value.is_null(), INVALID_VALUE)?;
            Ok(HostMemory::new(value, bytes).read())
        }
    })
}

pub unsafe extern "C" fn cuModuleLoadDataEx(
    module: Out<Handle>,
    image: Text,
    count: u32,
    options: *const u32,
    values: *const *mut c_void,
) -> u32 {
    if let Some(pause) = enter().ok().and_then(|mut driver| driver.pause_in_load.take()) {
        pause();
    }
    call("cuModuleLoadDataEx", &mut |driver| {
        // SAFETY: the caller gives that many of each, and a log of the size that it says.
        let log = unsafe {
            let given = items(options, count as usize)?.iter().zip(items(values, count as usize)?);
            let value = |wanted| given.clone().find(|(option, _)| **option == wanted).map(|(_, value)| *value);
            let size = value(ERROR_LOG_SIZE).map_or(0, |size| size.addr() as u32 as usize);
            HostMemory::new(value(ERROR_LOG).unwrap_or_default(), size)
        };
        let loaded = driver.load(image.read_ptx()?);
        module.set(loaded.inspect_err(|error| log.write_text(error.why.as_deref().unwrap_or_default()))?)
    })
}

functions! {
    fn cuModuleLoadData(module: Out<Handle>, image: Text) |driver| { module.set(driver.load(image.read_ptx()?)?) }
    fn cuModuleUnload(module: Handle) |driver| { driver.unload(module) }

    fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: Text) |driver| {
        function.set(driver.function(module, &name.read()?).inspect_err(|error| driver.show(error))?)
    }

    fn cuModuleGetGlobal_v2(address: Out<u64>, bytes: Out<usize>, module: Handle, name: Text) |driver| {
        let loaded = &driver.modules.get(module)?.loaded;
        let Some(&Item::Variable(number)) = loaded.module.names.get(&name.read()?) else { return Err(NOT_FOUND) };
        address.set_if_wanted(loaded.addresses[number].ok_or(NOT_FOUND)?);
        bytes.set_if_wanted(loaded.module.variables[number].bytes);
        Ok(())
    }

    fn cuFuncGetParamInfo(function: Handle, number: usize, offset: Out<usize>, size: Out<usize>) |driver| {
        let parameter = driver.functions.get(function)?.program.parameters.get(number).ok_or(INVALID_VALUE)?;
        size.set_if_wanted(parameter.bytes.len());
        offset.set(parameter.bytes.start)
    }

    fn cuFuncGetAttribute(value: Out<i32>, which: u32, function: Handle) |driver| {
        let function = driver.functions.get(function)?;
        value.set(match which {
            MAX_THREADS => function.program.max_threads as i32,
            STATIC_SHARED_BYTES => function.program.static_shared_bytes() as i32,
            MAX_DYNAMIC_SHARED_BYTES => function.max_dynamic_shared_bytes as i32,
            _ => return Err(NOT_SUPPORTED),
        })
    }

    fn cuFuncSetAttribute(function: Handle, which: u32, value: u32) |driver| {
        let function = driver.functions.get_mut(function)?;
        if which != SHARED_CARVEOUT {
            require(which == MAX_DYNAMIC_SHARED_BYTES, NOT_SUPPORTED)?;
            require(value as usize + function.program.static_shared_bytes() <= MAX_SHARED_BYTES, INVALID_VALUE)?;
            function.max_dynamic_shared_bytes = value as usize;
        }
        Ok(())
    }

    fn cuLaunchKernel(
        function: Handle,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        shared_bytes: u32,
        stream: Handle,
        arguments: Arguments,
        extra: Arguments,
    ) |driver| {
        let shape = Shape::new([grid_x, grid_y, grid_z], [block_x, block_y, block_z]).shared_bytes(shared_bytes);
        let request = Request { stream, shape, tensors: named_tensors() };
        require(extra.is_null(), NOT_SUPPORTED)?;
        // SAFETY: the caller gives the kernel's arguments.
        unsafe { launch(driver, function, request, arguments) }
    }

    fn cuLaunchKernelEx(config: Option<&LaunchConfig>, function: Handle, arguments: Arguments, extra: Arguments) |driver| {
        let config = config.ok_or(INVALID_VALUE)?;
        require(extra.is_null(), NOT_SUPPORTED)?;
        let shape = Shape::new(config.blocks, config.threads).shared_bytes(config.shared_bytes);
        let mut request = Request { stream: config.stream, shape, tensors: named_tensors() };
        // SAFETY: the caller gives that many attributes, each with the words that its id needs, and the arguments.
        unsafe {
            for LaunchAttribute { id, value, .. } in items(config.attributes, config.attribute_count as usize)? {
                match id {
                    2 => request.shape.is_cooperative = value[0].assume_init() != 0,
                    4 => request.shape.cluster = Some([0, 1, 2].map(|axis| value[axis].assume_init())),
                    // Scheduling, priorities and caches change no result where one launch runs at a time.
                    0 | 1 | 3 | 5 | 6 | 8..=10 | 14 => {}
                    _ => return Err(NOT_SUPPORTED.because(format!("the emulator lacks launch attribute {id}"))),
                }
            }
            launch(driver, function, request, arguments)
        }
    }
}
