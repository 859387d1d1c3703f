//! Two questions about autograd that torch's C interface lacks, and that take most of a small call if asked in Python.
//!
//! They go to functions of `torch::autograd::impl`, which torch exports but does not promise to keep.

use std::ffi::c_void;

use opdock_host::linux::loader::Library;

use super::Handle;

/// What torch knows of a tensor's derivatives and changes.
pub struct Autograd {
    /// Null for a tensor that has nothing to do with autograd.
    metadata: unsafe extern "C" fn(Handle<'_>) -> *const c_void,
    /// A `VariableVersion` is one pointer, which is null for a tensor that counts no versions.
    version_counter: unsafe extern "C" fn(Handle<'_>) -> *const *const c_void,
    bump_version: unsafe extern "C" fn(Handle<'_>),
}

impl Autograd {
    /// # Safety
    /// `libraries` must be of a torch whose `torch/csrc/autograd/variable.h` declares the three functions as above. A
    /// symbol's name shows its arguments, but not what it returns.
    pub unsafe fn find(libraries: &Library) -> Option<Self> {
        // SAFETY: the caller vouches for the signatures, in which a reference to a tensor is a handle.
        unsafe {
            Some(Self {
                metadata: libraries.symbol("_ZN5torch8autograd4impl17get_autograd_metaERKN2at10TensorBaseE")?,
                version_counter: libraries.symbol("_ZN5torch8autograd4impl15version_counterERKN2at6TensorE")?,
                bump_version: libraries.symbol("_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE")?,
            })
        }
    }

    /// False if the tensor neither requires a gradient nor has a tangent.
    #[inline(always)]
    pub fn may_track(&self, tensor: Handle<'_>) -> bool {
        // SAFETY: it throws only for an undefined tensor, which no handle is.
        !unsafe { (self.metadata)(tensor) }.is_null()
    }

    /// Notes that the tensor has changed. No gradient can depend on one that counts no versions.
    #[inline(always)]
    pub fn bump_version(&self, tensor: Handle<'_>) {
        // SAFETY: both throw only for an undefined tensor, which no handle is, and the second for one with no counter.
        unsafe {
            if !(self.version_counter)(tensor).read().is_null() {
                (self.bump_version)(tensor);
            }
        }
    }
}
