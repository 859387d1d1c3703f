//! What the emulator offers beyond a driver's functions, whether it is linked in or stands in for `libcuda.so.1`.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ops::Range;

/// Gives the address of a driver's function, by its name.
pub(super) type Lookup<'a> = &'a dyn Fn(&str) -> Option<*const c_void>;

/// # Safety
/// `F` must be the type of the function.
pub(super) unsafe fn function<F: Copy>(lookup: Lookup, name: &str) -> Option<F> {
    const { assert!(size_of::<F>() == size_of::<*const c_void>()) };
    // SAFETY: by the contract.
    lookup(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
}

pub(crate) struct Emulator {
    explain: unsafe extern "C" fn(*mut u8, usize),
    name_tensor: unsafe extern "C" fn(*const c_char, u64, u64, bool),
    forget_tensors: extern "C" fn(),
    take_traffic: unsafe extern "C" fn(*mut u8, usize, *mut [u64; 5]) -> bool,
}

/// What one launch on the emulator asked of memory. A sector is 32 aligned bytes of global memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Traffic {
    /// The kernel's name.
    pub kernel: String,
    /// For each load by a warp, the sectors that its lanes touch. No cache is assumed.
    pub sectors_read: u64,
    /// The same for stores.
    pub sectors_written: u64,
    /// The sectors that were read at all, each counted once, as with a perfect cache.
    pub distinct_sectors_read: u64,
    /// The same for stores.
    pub distinct_sectors_written: u64,
    /// The further passes that accesses to shared memory took, because their lanes wanted different words of one bank.
    pub bank_conflicts: u64,
}

/// Memory that a call's kernels may use.
pub(crate) struct NamedSpan {
    pub name: String,
    pub bytes: Range<usize>,
    pub is_writable: bool,
}

fn text_in(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().into()
}

impl Emulator {
    /// `None` for a real driver.
    ///
    /// # Safety
    /// `lookup` must be a driver's.
    pub(super) unsafe fn of(lookup: Lookup) -> Option<Self> {
        // SAFETY: only the emulator has functions of these names, and it gives them these types.
        unsafe {
            Some(Self {
                explain: function(lookup, "emulated_cuda_explain")?,
                name_tensor: function(lookup, "emulated_cuda_name_tensor")?,
                forget_tensors: function(lookup, "emulated_cuda_forget_tensors")?,
                take_traffic: function(lookup, "emulated_cuda_take_traffic")?,
            })
        }
    }

    /// Why this thread's last failed call of the driver failed.
    pub(super) fn explanation(&self) -> Option<String> {
        let mut text = [0; 8192];
        // SAFETY: it is told the buffer's size.
        unsafe { (self.explain)(text.as_mut_ptr(), text.len()) };
        Some(text_in(&text)).filter(|text| !text.is_empty())
    }

    /// Runs `launch`, whose kernels are held to these addresses, and whose faults are told by these names.
    pub(crate) fn with_tensors<T>(&self, tensors: Vec<NamedSpan>, launch: impl FnOnce() -> T) -> T {
        for NamedSpan { name, bytes, is_writable } in tensors {
            let name = CString::new(name).unwrap_or_default();
            // SAFETY: it copies the name, and only compares the addresses.
            unsafe { (self.name_tensor)(name.as_ptr(), bytes.start as u64, bytes.end as u64, is_writable) };
        }
        let outcome = launch();
        (self.forget_tensors)();
        outcome
    }

    pub(super) fn take_traffic(&self) -> Option<Traffic> {
        let mut kernel = [0; 1024];
        let mut counts = [0; 5];
        // SAFETY: it is told the buffer's size, and writes five counts.
        let found = unsafe { (self.take_traffic)(kernel.as_mut_ptr(), kernel.len(), &mut counts) };
        let [sectors_read, sectors_written, distinct_sectors_read, distinct_sectors_written, bank_conflicts] = counts;
        found.then(|| Traffic {
            kernel: text_in(&kernel),
            sectors_read,
            sectors_written,
            distinct_sectors_read,
            distinct_sectors_written,
            bank_conflicts,
        })
    }
}
