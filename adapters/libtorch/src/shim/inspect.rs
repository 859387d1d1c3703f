//! What torch tells of a tensor's memory, in every version that opdock supports.

use std::ffi::c_void;
use std::{ptr, slice};

use opdock_host::linux::loader::Library;
use opdock_host::{Error, ErrorKind, Result};

/// An `AtenTensorHandle`: the address of an `at::Tensor`, which is one pointer to a `TensorImpl`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle<'a>(&'a *const c_void);

impl Handle<'_> {
    /// # Safety
    /// `tensor` must point to a defined `at::Tensor` for as long as the handle lasts.
    #[inline(always)]
    pub unsafe fn from_ptr(tensor: *const *const c_void) -> Self {
        // SAFETY: the caller vouches for it.
        Self(unsafe { &*tensor })
    }
}

/// Writes one fact about a tensor, and returns 0 unless it has none.
pub(super) type Getter<T> = unsafe extern "C" fn(Handle<'_>, *mut T) -> i32;

/// Where a tensor's storage is. While this stays the same, so does its memory.
#[derive(Clone, Copy, PartialEq)]
pub struct Storage {
    /// The address of the tensor's first element.
    first: usize,
    /// How many elements lie before that one.
    offset: usize,
    bytes: usize,
}

impl Storage {
    #[inline(always)]
    fn require_room(self, shape: &[usize], strides: &[isize], item_size: usize) -> Result<()> {
        let Some(extent) = extent(shape, strides) else { return Ok(()) };
        let needed = extent.saturating_add(self.offset).saturating_mul(item_size);
        if needed > self.bytes {
            return Err(is_too_small(self.bytes, needed));
        }
        // A wrapper, such as `functionalize` makes, has a storage of the right size at address 0.
        if self.first == self.offset * item_size { Err(has_no_memory()) } else { Ok(()) }
    }
}

/// The address of a tensor's first element, its shape and its strides.
type Memory<'a> = (*mut c_void, &'a [usize], &'a [isize]);

/// None of these functions runs Python code for a plain tensor.
pub struct Inspector {
    data: Getter<usize>,
    storage_offset: Getter<usize>,
    storage_bytes: Getter<usize>,
    rank: Getter<usize>,
    sizes: Getter<*const usize>,
    strides: Getter<*const isize>,
    /// These two came in torch 2.16.
    is_neg: Option<Getter<bool>>,
    is_conj: Option<Getter<bool>>,
}

impl Inspector {
    /// `libraries` is torch's, or one that needs it.
    pub fn find(libraries: &Library) -> Option<Self> {
        // SAFETY: torch promises these signatures, and an `int64_t` has a `usize`'s size.
        unsafe {
            Some(Self {
                data: libraries.symbol("aoti_torch_get_data_ptr")?,
                storage_offset: libraries.symbol("aoti_torch_get_storage_offset")?,
                storage_bytes: libraries.symbol("aoti_torch_get_storage_size")?,
                rank: libraries.symbol("aoti_torch_get_dim")?,
                sizes: libraries.symbol("aoti_torch_get_sizes")?,
                strides: libraries.symbol("aoti_torch_get_strides")?,
                is_neg: libraries.symbol("torch_is_neg"),
                is_conj: libraries.symbol("torch_is_conj"),
            })
        }
    }

    /// Gives `None` if this torch cannot tell.
    #[inline(always)]
    pub fn is_negated(&self, tensor: Handle<'_>) -> Option<bool> {
        get(self.is_neg?, tensor, false)
    }

    /// Gives `None` if this torch cannot tell.
    pub fn is_conjugated(&self, tensor: Handle<'_>) -> Option<bool> {
        get(self.is_conj?, tensor, false)
    }

    /// Gives `None` for a tensor that has none, such as one that `vmap` has wrapped.
    #[inline(always)]
    pub fn storage(&self, tensor: Handle<'_>) -> Option<Storage> {
        self.storage_at(tensor, get(self.data, tensor, 0)?)
    }

    #[inline(always)]
    fn storage_at(&self, tensor: Handle<'_>, first: usize) -> Option<Storage> {
        Some(Storage {
            first,
            offset: get(self.storage_offset, tensor, 0)?,
            bytes: get(self.storage_bytes, tensor, 0)?,
        })
    }

    /// The address of its first element, or null.
    #[inline(always)]
    pub(super) fn data(&self, tensor: Handle<'_>) -> *mut c_void {
        ptr::with_exposed_provenance_mut(get(self.data, tensor, 0).unwrap_or(0))
    }

    /// Refuses a strided tensor unless all its elements lie in its storage. torch itself would follow the pointer.
    #[inline]
    pub fn check_storage(&self, tensor: Handle<'_>, item_size: usize) -> Result<()> {
        self.memory(tensor, item_size).map(drop)
    }

    /// As [`check_storage`](Self::check_storage), for a caller that has just learnt the tensor's address, shape and strides.
    #[inline(always)]
    pub fn check_described(&self, tensor: Handle<'_>, item_size: usize, described: Memory<'_>) -> Result<()> {
        let (first, shape, strides) = described;
        if strides.len() != shape.len() {
            return self.check_storage(tensor, item_size);
        }
        self.storage_at(tensor, first.addr()).ok_or_else(has_no_memory)?.require_room(shape, strides, item_size)
    }

    /// The address, shape and strides of a tensor that passes [`check_storage`](Self::check_storage).
    ///
    /// The lists are the tensor's own, so nothing may reshape it while they are borrowed.
    #[inline(always)]
    pub(super) fn memory<'a>(&self, tensor: Handle<'a>, item_size: usize) -> Result<Memory<'a>> {
        let ((shape, strides), storage) = self.geometry(tensor).zip(self.storage(tensor)).ok_or_else(has_no_memory)?;
        storage.require_room(shape, strides, item_size)?;
        Ok((ptr::with_exposed_provenance_mut(storage.first), shape, strides))
    }

    #[inline(always)]
    fn geometry<'a>(&self, tensor: Handle<'a>) -> Option<(&'a [usize], &'a [isize])> {
        let rank = get(self.rank, tensor, 0)?;
        if rank == 0 {
            return Some((&[], &[]));
        }
        let (sizes, strides) = (get(self.sizes, tensor, ptr::null())?, get(self.strides, tensor, ptr::null())?);
        // SAFETY: the tensor has `rank` of each, and no code that could change them runs while they are borrowed.
        Some(unsafe { (slice::from_raw_parts(sizes, rank), slice::from_raw_parts(strides, rank)) })
    }
}

/// How many elements lie from a tensor's first to its last, unless it is empty. torch has no negative strides.
#[inline(always)]
fn extent(shape: &[usize], strides: &[isize]) -> Option<usize> {
    shape.iter().zip(strides).try_fold(1usize, |extent, (size, &stride)| {
        Some(extent.saturating_add(size.checked_sub(1)?.saturating_mul(stride as usize)))
    })
}

#[inline(always)]
pub(super) fn get<T>(getter: Getter<T>, tensor: Handle<'_>, mut value: T) -> Option<T> {
    // SAFETY: the handle borrows a live tensor, and the getter writes one `T`. It catches torch's exceptions.
    (unsafe { getter(tensor, &mut value) } == 0).then_some(value)
}

#[cold]
fn has_no_memory() -> Error {
    let message = "it has no memory of its own; use `opdock.torch.register` and call the op through `torch.ops`";
    Error::new(ErrorKind::WrongValue, message)
}

#[cold]
fn is_too_small(bytes: usize, needed: usize) -> Error {
    Error::new(ErrorKind::WrongValue, format!("its storage has {bytes} bytes, and its elements need {needed}"))
}
