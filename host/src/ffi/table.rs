//! The function table that plugins call. Each function turns raw arguments into Rust's, and hands them to safe code.
//!
//! Every function here is unsafe for one reason: its arguments must be as `opdock.h` describes.

use std::ffi::c_void;

use opdock_abi::Device;
use opdock_abi::raw::{self, Status};

use super::hooks::{self, read_shape};
use super::messages::{self, text};
use super::services::serve;
use super::{Services, cuda};
use crate::cpu::float_mode::FloatMode;
use crate::error::error;

pub(super) static HOST: raw::Host = raw::Host {
    minor_version: raw::VERSION_MINOR,
    set_error: Some(messages::set_error),
    log: Some(messages::log),
    thread_count: Some(thread_count),
    parallel_for: Some(parallel_for),
    scratch: Some(scratch),
    allocate_output: Some(allocate_output),
    enter_region: Some(enter_region),
    cuda_launch: Some(cuda::launch),
    cuda_copy: Some(cuda::copy),
    cuda_fill: Some(cuda::fill),
    cuda_attribute: Some(cuda::attribute),
    answer_device: Some(hooks::answer_device),
    answer_shape: Some(hooks::answer_shape),
    answer_dtype: Some(hooks::answer_dtype),
    answer_format: Some(hooks::answer_format),
    dim_apply: Some(hooks::dim_apply),
    dim_require_equal: Some(hooks::dim_require_equal),
    dim_value: Some(hooks::dim_value),
    ..raw::Host::EMPTY
};

unsafe extern "C" fn thread_count(call: *const raw::Call) -> usize {
    let mut count = 1;
    // SAFETY: the plugin passes its frame.
    unsafe {
        serve(call, |services| {
            count = services.options.thread_count();
            Ok(())
        })
    };
    count
}

unsafe extern "C" fn parallel_for(call: *const raw::Call, count: usize, task: raw::Task) -> Status {
    let data = task.data.expose_provenance();
    let service = |services: &Services<'_>| {
        if count == 0 && task.run.is_none() {
            // This is `opdock_check_cancelled`.
            return services.check_stop();
        }
        let run = task.run.ok_or_else(|| error!(Contract, "it gave `parallel_for` no task"))?;
        // SAFETY: a task may run on any thread until we return, once for each index.
        let run = |index| unsafe { run(std::ptr::with_exposed_provenance(data), index) };
        // Each task gets the kernel's mode. A thread that is started on the way must not inherit that for good.
        let mode = FloatMode::current();
        FloatMode::DEFAULT.during(|| services.parallel_for(count, &|index| mode.during(|| run(index))));
        Ok(())
    };
    // SAFETY: the plugin passes its frame.
    unsafe { serve(call, service) }
}

unsafe extern "C" fn scratch(call: *const raw::Call, bytes: usize, memory: *mut *mut c_void) -> Status {
    // SAFETY: the plugin passes its frame, and a place for the answer.
    unsafe {
        let device = Device::from_raw((*call).device).unwrap_or_default();
        serve(call, |services| services.scratch(device, bytes).map(|start| *memory = start))
    }
}

unsafe extern "C" fn allocate_output(
    call: *const raw::Call,
    output: u32,
    shape: *const i64,
    rank: u32,
    entries: u64,
    tensor: *mut *const raw::Tensor,
) -> Status {
    // SAFETY: the plugin passes its frame, a shape, and a place for the answer.
    unsafe {
        serve(call, |services| {
            *tensor = services.caller.allocate_output(output as usize, read_shape(shape, rank)?, entries as usize)?;
            Ok(())
        })
    }
}

unsafe extern "C" fn enter_region(call: *const raw::Call, key: *const u8, length: usize) {
    // SAFETY: the plugin passes its frame and a text.
    unsafe { serve(call, |services| services.enter_region(&text(key, length))) };
}
