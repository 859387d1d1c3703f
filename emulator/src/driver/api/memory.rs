//! Allocations, copies and fills.

use std::ffi::c_void;

use crate::driver::Driver;
use crate::driver::context::{DEVICE_BYTES, Device, has_pools};
use crate::driver::error::{INVALID_VALUE, NOT_SUPPORTED, Result, require};
use crate::driver::foreign::{HostMemory, Out, Pinned, items};
use crate::driver::handles::Handle;
use crate::driver::stream::LEGACY;
use crate::driver::work::{Side, Work};

/// # Safety
/// The memory must be valid for the copy until that has run.
unsafe fn host(start: *const c_void, bytes: usize) -> Side {
    // SAFETY: by the contract.
    Side::Host(unsafe { HostMemory::new(start, bytes) })
}

fn fill(driver: &mut Driver, to: u64, pattern: &[u8], count: usize, stream: Handle) -> Result<()> {
    let bytes = count.checked_mul(pattern.len()).ok_or(INVALID_VALUE)?;
    if bytes == 0 {
        return driver.stream(stream).map(drop);
    }
    require(to.is_multiple_of(pattern.len() as u64), INVALID_VALUE)?;
    driver.heap.require_range(to, bytes)?;
    driver.submit(stream, Work::Fill { to, pattern: pattern.into(), bytes }).map(drop)
}

functions! {
    fn cuMemAlloc_v2(address: Out<u64>, bytes: usize) |driver| {
        driver.forbid_during_capture()?;
        address.set(driver.allocate(driver.current()?, bytes)?)
    }

    fn cuMemFree_v2(address: u64) |driver| { driver.free(address) }
    fn cuMemFreeAsync(address: u64, stream: Handle) |driver| { driver.free_on(stream, address) }
    fn cuMemAllocAsync(address: Out<u64>, bytes: usize, stream: Handle) |driver| { address.set(driver.allocate_on(stream, bytes)?) }

    /// A pool's handle is its device's context. Nothing is cached, so that every misuse shows.
    fn cuMemPoolCreate(pool: Out<Handle>, _properties: *const c_void) |driver| {
        require(has_pools(), NOT_SUPPORTED)?;
        pool.set(driver.current()?.context())
    }

    fn cuMemPoolSetAttribute(_pool: Handle, _which: u32, _value: *mut c_void) |_| { Ok(()) }
    fn cuMemPoolTrimTo(_pool: Handle, _bytes: usize) |_| { Ok(()) }

    fn cuMemAllocFromPoolAsync(address: Out<u64>, bytes: usize, pool: Handle, stream: Handle) |driver| {
        require(pool == driver.stream(stream)?.device.context(), INVALID_VALUE)?;
        address.set(driver.allocate_on(stream, bytes)?)
    }

    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) |driver| {
        free.set(DEVICE_BYTES - driver.contexts[driver.current()?.0].allocated)?;
        total.set(DEVICE_BYTES)
    }

    fn cuMemHostAlloc(address: Out<*mut u8>, bytes: usize, _flags: u32) |driver| {
        driver.current()?;
        driver.forbid_during_capture()?;
        let pinned = Pinned::new(bytes)?;
        address.set(pinned.pointer())?;
        driver.heap.pinned.insert(pinned.memory().address(), pinned);
        Ok(())
    }

    fn cuMemFreeHost(address: u64) |driver| {
        driver.forbid_during_capture()?;
        driver.wait_for_device(driver.current()?)?;
        driver.heap.pinned.remove(&address).map(drop).ok_or(INVALID_VALUE)
    }

    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, bytes: usize, stream: Handle) |driver| {
        // SAFETY: the caller keeps the memory for the copy.
        driver.copy(stream, Side::Device(to), unsafe { host(from, bytes) }, bytes)
    }

    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize, stream: Handle) |driver| {
        // SAFETY: the caller keeps the memory for the copy.
        driver.copy(stream, unsafe { host(to, bytes) }, Side::Device(from), bytes)
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle) |driver| {
        driver.copy(stream, Side::Device(to), Side::Device(from), bytes)
    }

    fn cuMemcpyPeerAsync(to: u64, _ours: Handle, from: u64, _theirs: Handle, bytes: usize, stream: Handle) |driver| {
        driver.copy(stream, Side::Device(to), Side::Device(from), bytes)
    }

    fn cuMemcpyHtoD_v2(to: u64, from: *const c_void, bytes: usize) |driver| {
        // SAFETY: the caller keeps the memory for the copy.
        driver.copy(LEGACY, Side::Device(to), unsafe { host(from, bytes) }, bytes)?;
        driver.wait_for_stream(LEGACY, false)
    }

    fn cuMemcpyDtoH_v2(to: *mut c_void, from: u64, bytes: usize) |driver| {
        // SAFETY: the caller keeps the memory for the copy.
        driver.copy(LEGACY, unsafe { host(to, bytes) }, Side::Device(from), bytes)?;
        driver.wait_for_stream(LEGACY, false)
    }

    fn cuMemsetD8_v2(to: u64, value: u8, count: usize) |driver| { fill(driver, to, &[value], count, LEGACY) }
    fn cuMemsetD8Async(to: u64, value: u8, count: usize, stream: Handle) |driver| { fill(driver, to, &[value], count, stream) }

    fn cuMemsetD32Async(to: u64, value: u32, count: usize, stream: Handle) |driver| {
        fill(driver, to, &value.to_le_bytes(), count, stream)
    }

    fn cuPointerGetAttributes(count: u32, which: *const u32, values: *const Out<u32>, address: u64) |driver| {
        // SAFETY: the caller gives that many of each.
        let asked = unsafe { items(which, count as usize)?.iter().zip(items(values, count as usize)?) };
        let device = driver.heap.device_at(address);
        for (which, value) in asked {
            match which {
                // SAFETY: this attribute is a context.
                1 => unsafe { value.cast() }.set(device.map_or(0, Device::context)),
                // The type of memory, whether it is managed, and its device.
                2 => value.set(if device.is_some() { 2 } else { driver.heap.pinned_at(address).is_some().into() }),
                8 => value.set(0),
                9 => value.set(device.map_or(-2i32 as u32, |device| device.0 as u32)),
                _ => Err(NOT_SUPPORTED),
            }?;
        }
        Ok(())
    }
}
