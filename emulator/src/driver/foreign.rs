//! The application's pointers. Each type is made only from what a caller of the driver has vouched for, or is itself an
//! argument that only such a caller can make.
#![allow(unsafe_code, reason = "it reads and writes the application's memory")]

use std::alloc::{self, Layout};
use std::ffi::{CStr, c_char, c_void};

use super::error::{INVALID_VALUE, OUT_OF_MEMORY, Result, require};

/// Where a result goes, or null.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub(super) fn is_wanted(&self) -> bool {
        !self.0.is_null()
    }

    pub(super) fn set(&self, value: T) -> Result<()> {
        require(self.is_wanted(), INVALID_VALUE)?;
        // SAFETY: the caller of the driver gave this address for a `T`.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    pub(super) fn set_if_wanted(&self, value: T) {
        _ = self.set(value);
    }

    /// # Safety
    /// The caller of the driver must have given it for a `U`.
    pub(super) unsafe fn cast<U>(&self) -> Out<U> {
        Out(self.0.cast())
    }
}

/// A string that ends in a NUL, or null.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    fn bytes(&self) -> Result<&[u8]> {
        require(!self.0.is_null(), INVALID_VALUE)?;
        // SAFETY: the caller of the driver gave a string. The headers of cubins have a NUL too.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub(super) fn read(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(self.bytes()?).into())
    }

    /// The text of a module's image, unless that is a cubin or a fat binary.
    pub(super) fn read_ptx(&self) -> Result<Option<String>> {
        const CUBIN: &[u8] = b"\x7fELF";
        const FAT_BINARY: &[u8] = &0xba55_ed50_u32.to_le_bytes();
        let image = self.bytes()?;
        Ok((!image.starts_with(CUBIN) && !image.starts_with(FAT_BINARY)).then(|| String::from_utf8_lossy(image).into()))
    }
}

/// Bytes of the application's.
pub(super) struct HostMemory {
    start: *mut u8,
    size: usize,
}

// SAFETY: CUDA lets any thread wait for a stream's work, and it is for the application to keep off the memory meanwhile.
unsafe impl Send for HostMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// # Safety
    /// Whenever it is read or written, `start` must be valid for that, for `size` bytes.
    pub(super) unsafe fn new(start: *const c_void, size: usize) -> Self {
        Self { start: start.cast_mut().cast(), size }
    }

    pub(super) fn address(&self) -> u64 {
        self.start.addr() as u64
    }

    pub(super) fn read(&self) -> Vec<u8> {
        // SAFETY: by the contract of `new`.
        unsafe { std::slice::from_raw_parts(self.start, self.size) }.to_vec()
    }

    /// Writes as many of these bytes as fit.
    pub(super) fn write(&self, bytes: &[u8]) {
        // SAFETY: by the contract of `new`.
        unsafe { self.start.copy_from(bytes.as_ptr(), bytes.len().min(self.size)) }
    }

    /// Leaves alone the bytes that are the same, which the application may be reading.
    pub(super) fn write_changes(&self, bytes: &[u8]) {
        for (at, (_, &new)) in self.read().iter().zip(bytes).enumerate().filter(|(_, (old, new))| old != new) {
            // SAFETY: by the contract of `new`, and `at` is below the size.
            unsafe { self.start.add(at).write(new) }
        }
    }

    /// Writes as much of a text as fits before a NUL.
    pub(super) fn write_text(&self, text: &str) {
        if let (Some(room), false) = (self.size.checked_sub(1), self.start.is_null()) {
            self.write(&[&text.as_bytes()[..text.len().min(room)], b"\0"].concat());
        }
    }
}

/// Memory of the CPU's that kernels can reach too.
pub(super) struct Pinned(HostMemory, Layout);

impl Pinned {
    pub(super) fn new(size: usize) -> Result<Self> {
        let layout = Layout::from_size_align(size.max(1), 4096).map_err(|_| OUT_OF_MEMORY)?;
        // SAFETY: the size is not zero.
        let start = unsafe { alloc::alloc_zeroed(layout) };
        require(!start.is_null(), OUT_OF_MEMORY)?;
        Ok(Self(HostMemory { start, size: layout.size() }, layout))
    }

    pub(super) fn size(&self) -> usize {
        self.0.size
    }

    pub(super) fn pointer(&self) -> *mut u8 {
        self.0.start
    }

    pub(super) fn memory(&self) -> &HostMemory {
        &self.0
    }

    pub(super) fn holds(&self, address: u64, bytes: usize) -> bool {
        address.checked_sub(self.0.address()).is_some_and(|offset| bytes <= self.size().saturating_sub(offset as usize))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { alloc::dealloc(self.0.start, self.1) }
    }
}

pub type HostFunction = Option<unsafe extern "C" fn(*mut c_void)>;

/// A function of the application's, with its argument.
pub(super) struct Callback(unsafe extern "C" fn(*mut c_void), *mut c_void);

// SAFETY: a real driver calls it on a thread of its own too.
unsafe impl Send for Callback {}
// SAFETY: as for `Send`.
unsafe impl Sync for Callback {}

impl Callback {
    /// # Safety
    /// It must be sound to call `function` with `data`, each time that CUDA says it is called.
    pub(super) unsafe fn new(function: HostFunction, data: *mut c_void) -> Result<Self> {
        Ok(Self(function.ok_or(INVALID_VALUE)?, data))
    }

    pub(super) fn call(&self) {
        // SAFETY: by the contract of `new`.
        unsafe { self.0(self.1) }
    }
}

/// Calls its destructor once nothing retains it.
pub(super) struct UserObject(pub Callback);

impl Drop for UserObject {
    fn drop(&mut self) {
        self.0.call();
    }
}

/// # Safety
/// Unless `count` is zero, `start` must be null or have that many items.
pub(super) unsafe fn items<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    require(count == 0 || !start.is_null(), INVALID_VALUE)?;
    // SAFETY: by the contract.
    Ok(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } })
}
