//! Functions that CUDA does not have. The host uses the first four, and tests of hosts the others.

use std::cell::RefCell;
use std::ffi::c_void;
use std::fmt::Write;

use crate::driver::foreign::{HostMemory, Out, Text};
use crate::driver::{EXPLANATION, lock};
use crate::machine::{Tensor, Traffic};

thread_local! {
    static NAMED_TENSORS: RefCell<Vec<Tensor>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn named_tensors() -> Vec<Tensor> {
    NAMED_TENSORS.try_with(|tensors| tensors.borrow().clone()).unwrap_or_default()
}

/// Writes why this thread's last failed call failed, or an empty text.
pub unsafe extern "C" fn emulated_cuda_explain(text: *mut c_void, size: usize) {
    // SAFETY: the caller has room for that many bytes.
    unsafe { HostMemory::new(text, size) }
        .write_text(&EXPLANATION.try_with(|it| it.borrow().clone()).unwrap_or_default());
}

/// Tells of one tensor that this thread's launches may use.
pub unsafe extern "C" fn emulated_cuda_name_tensor(name: Text, start: u64, end: u64, is_writable: bool) {
    let tensor = Tensor { name: name.read().unwrap_or_default(), bytes: start..end, is_writable };
    _ = NAMED_TENSORS.try_with(|tensors| tensors.borrow_mut().push(tensor));
}

pub extern "C" fn emulated_cuda_forget_tensors() {
    _ = NAMED_TENSORS.try_with(RefCell::take);
}

/// Takes the counts of the oldest launch that has run, in the order of [`Traffic`]'s fields. False if there is none.
pub unsafe extern "C" fn emulated_cuda_take_traffic(kernel: *mut c_void, size: usize, counts: Out<[u64; 5]>) -> bool {
    let Some((name, traffic)) = lock().traffic.pop_front() else { return false };
    // SAFETY: the caller has room for that many bytes.
    unsafe { HostMemory::new(kernel, size) }.write_text(&name);
    let Traffic { sectors_read, sectors_written, distinct_sectors_read, distinct_sectors_written, bank_conflicts } =
        traffic;
    counts.set_if_wanted([
        sectors_read,
        sectors_written,
        distinct_sectors_read,
        distinct_sectors_written,
        bank_conflicts,
    ]);
    true
}

/// Lists the driver functions that were called since the last time, as lines of a name and a count.
pub unsafe extern "C" fn emulated_cuda_take_calls(text: *mut c_void, size: usize) {
    let mut lines = String::new();
    for (name, count) in std::mem::take(&mut lock().calls) {
        _ = writeln!(lines, "{name} {count}");
    }
    // SAFETY: the caller has room for that many bytes.
    unsafe { HostMemory::new(text, size) }.write_text(&lines);
}

/// Makes the next call of a driver function give this status.
pub unsafe extern "C" fn emulated_cuda_fail_next(name: Text, status: u32) {
    lock().failures.insert(name.read().unwrap_or_default(), status);
}

/// The next `cuModuleLoadDataEx` calls `pause`, which stands for a long compilation. Other threads can go on meanwhile.
pub unsafe extern "C" fn emulated_cuda_pause_next_load(pause: Option<extern "C" fn()>) {
    lock().pause_in_load = pause;
}

/// The next cubin is accepted, and this PTX runs in its place.
pub unsafe extern "C" fn emulated_cuda_accept_next_cubin(ptx: Text) {
    lock().stand_in_for_cubin = ptx.read().ok();
}
