//! Streams and events.

use std::ffi::c_void;

use crate::driver::context::driver_version;
use crate::driver::error::{INVALID_VALUE, NOT_SUPPORTED, require};
use crate::driver::foreign::{Callback, HostFunction, Out};
use crate::driver::handles::Handle;
use crate::driver::stream::{Event, Kind};
use crate::driver::work::Work;

const NON_BLOCKING: u32 = 1;

functions! {
    fn cuStreamCreate(stream: Out<Handle>, flags: u32) |driver| {
        let kind = if flags & NON_BLOCKING == 0 { Kind::Blocking } else { Kind::NonBlocking };
        stream.set(driver.create_stream(driver.current()?, kind, None))
    }

    fn cuGreenCtxStreamCreate(stream: Out<Handle>, green: Handle, flags: u32, _priority: i32) |driver| {
        require(flags == NON_BLOCKING, INVALID_VALUE)?;
        stream.set(driver.create_stream(*driver.green_contexts.get(green)?, Kind::NonBlocking, Some(green)))
    }

    fn cuStreamDestroy_v2(stream: Handle) |driver| { driver.destroy_stream(stream) }
    fn cuStreamGetId(stream: Handle, id: Out<u64>) |driver| { id.set(driver.stream(stream)?.id as u64) }
    fn cuStreamQuery(stream: Handle) |driver| { driver.wait_for_stream(stream, true) }
    fn cuStreamSynchronize(stream: Handle) |driver| { driver.wait_for_stream(stream, false) }
    fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) |driver| { driver.follow_event(stream, event) }

    fn cuStreamGetCtx(stream: Handle, context: Out<Handle>) |driver| {
        let stream = driver.stream(stream)?;
        context.set(stream.green.unwrap_or(stream.device.context()))
    }

    fn cuStreamGetCtx_v2(stream: Handle, context: Out<Handle>, green: Out<Handle>) |driver| {
        require(driver_version() >= 12_050, NOT_SUPPORTED)?;
        let stream = driver.stream(stream)?;
        green.set_if_wanted(stream.green.unwrap_or(0));
        context.set(stream.device.context())
    }

    fn cuLaunchHostFunc(stream: Handle, function: HostFunction, data: *mut c_void) |driver| {
        // SAFETY: the caller asks for the call.
        driver.submit(stream, Work::Callback(unsafe { Callback::new(function, data) }?)).map(drop)
    }

    fn cuEventCreate(event: Out<Handle>, _flags: u32) |driver| {
        let device = driver.current()?;
        event.set(driver.events.add(Event::new(device)))
    }

    fn cuEventDestroy_v2(event: Handle) |driver| { driver.events.remove(event).map(drop) }
    fn cuEventRecord(event: Handle, stream: Handle) |driver| { driver.record_event(event, stream) }
    fn cuEventQuery(event: Handle) |driver| { driver.wait_for_event(event, true) }
    fn cuEventSynchronize(event: Handle) |driver| { driver.wait_for_event(event, false) }

    /// The emulator's own time, which says nothing of a GPU's.
    fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) |driver| {
        let elapsed = driver.events.get(end)?.time()?.duration_since(driver.events.get(start)?.time()?);
        milliseconds.set(elapsed.as_secs_f32() * 1000.0)
    }
}
