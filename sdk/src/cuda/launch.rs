//! Launches: the grid, and the arguments.

use std::ffi::c_void;
use std::io::Write;
use std::{fmt, ptr};

use anyhow::{Result, ensure};
use bytemuck::NoUninit;
use opdock_abi::raw;

use super::{CudaContext, CudaIn, CudaMut, CudaOut, DeviceSlice, DeviceSliceMut, LaunchOptions};
use crate::Element;
use crate::error::host_status;
use crate::services::service;

const MAX_NAME_BYTES: usize = 511;

/// The blocks of a launch, and the threads of each. A grid with no blocks does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    blocks: [usize; 3],
    threads: [usize; 3],
    shared_bytes: usize,
}

impl Grid {
    /// A grid with one to three axes each: `Grid::new([tiles], [16, 16])`.
    #[inline]
    pub fn new<const B: usize, const T: usize>(blocks: [usize; B], threads: [usize; T]) -> Self {
        const { assert!(B <= 3 && T <= 3, "grids and blocks have at most three axes") };
        let padded = |sizes: &[usize]| std::array::from_fn(|axis| sizes.get(axis).copied().unwrap_or(1));
        Self { blocks: padded(&blocks), threads: padded(&threads), shared_bytes: 0 }
    }

    /// As many blocks of `threads` as it takes to have a thread for each item.
    #[inline]
    pub fn covering(items: usize, threads: usize) -> Self {
        Self::new([items.div_ceil(threads.max(1))], [threads])
    }

    /// Gives each block this much `extern __shared__` memory.
    #[must_use]
    #[inline]
    pub fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }
}

impl CudaContext {
    /// Queues the kernel `name` of `module`, which is PTX or a cubin. The host loads each module once per device.
    ///
    /// `arguments` is a tuple. A view is passed as a pointer, `None` as a null one, and a `usize` as 64 bits. The host
    /// refuses a wrong number or size of arguments, and a grid that the kernel cannot have. A generic function can name
    /// its kernel with `format_args!("scale_{}", T::DTYPE)`.
    ///
    /// # Safety
    /// With this grid and these arguments, the device code must stay within the memory that it is given, and write
    /// only to outputs, mutated inputs and scratch memory, and not to their gaps. A cubin must be well formed.
    #[inline]
    pub unsafe fn launch(
        &self,
        module: &'static [u8],
        name: impl fmt::Display,
        grid: Grid,
        arguments: impl LaunchArguments,
    ) -> Result<()> {
        // SAFETY: each address has a value of its stated size, and the caller vouches for the kernel.
        arguments.lend(|addresses, sizes| unsafe {
            self.launch_raw(module, &name, grid, addresses, sizes, &|launch| self.submit(launch))
        })
    }

    /// As [`launch`](Self::launch), with cubins or launch attributes.
    ///
    /// # Safety
    /// As for `launch`. Each cubin must be made from `module`, and the kernel must suit the attributes.
    pub unsafe fn launch_with(
        &self,
        module: &'static [u8],
        name: impl fmt::Display,
        grid: Grid,
        arguments: impl LaunchArguments,
        options: LaunchOptions,
    ) -> Result<()> {
        let attributes = options.attributes();
        if self.0.raw().flags & raw::CALL_TAKES_EXTENDED_LAUNCHES == 0 {
            ensure!(attributes.is_empty(), "kernel {name} has launch attributes, which need a newer opdock");
            // SAFETY: by the contract.
            return unsafe { self.launch(module, name, grid, arguments) };
        }
        let cubins = options.cubins.iter().map(|cubin| raw::Cubin { image: cubin.as_ptr(), image_length: cubin.len() });
        let cubins: Vec<_> = cubins.collect();
        let submit = |launch: &raw::Launch| {
            let extended = raw::ExtendedLaunch {
                launch: raw::Launch { struct_size: raw::ExtendedLaunch::EMPTY.launch.struct_size, ..*launch },
                cubins: cubins.as_ptr(),
                attributes: attributes.as_ptr(),
                cubin_count: cubins.len() as u32,
                attribute_count: attributes.len() as u32,
            };
            // SAFETY: it starts with a launch that has its size, and the caller vouches for the kernel.
            unsafe { self.submit(ptr::from_ref(&extended).cast()) }
        };
        // SAFETY: each address has a value of its stated size.
        arguments.lend(|addresses, sizes| unsafe { self.launch_raw(module, &name, grid, addresses, sizes, &submit) })
    }

    /// # Safety
    /// `launch` must be as `opdock.h` describes, and sound to run.
    #[inline]
    unsafe fn submit(&self, launch: *const raw::Launch) -> raw::Status {
        // SAFETY: the call is in progress, and the rest is the contract.
        unsafe { service!(self.0.host(), cuda_launch)(self.0.raw(), launch) }
    }

    /// # Safety
    /// Each address must have a value of its size, and `submit` must be sound with the launch that these make.
    unsafe fn launch_raw(
        &self,
        module: &'static [u8],
        name: &dyn fmt::Display,
        grid: Grid,
        addresses: &[*const c_void],
        sizes: &[usize],
        submit: &dyn Fn(&raw::Launch) -> raw::Status,
    ) -> Result<()> {
        let mut c_name = [0; MAX_NAME_BYTES + 1];
        let fits = write!(&mut c_name[..MAX_NAME_BYTES], "{name}").is_ok();
        ensure!(fits, "the name of kernel {name} is longer than {MAX_NAME_BYTES} bytes");
        // What does not fit stays too large, so that the host refuses it.
        let narrow = |size: usize| size.try_into().unwrap_or(u32::MAX);
        let launch = raw::Launch {
            shared_bytes: narrow(grid.shared_bytes),
            image: module.as_ptr(),
            image_length: module.len(),
            name: c_name.as_ptr().cast(),
            grid: grid.blocks.map(|blocks| blocks as u64),
            block: grid.threads.map(narrow),
            argument_count: addresses.len() as u32,
            arguments: addresses.as_ptr(),
            argument_sizes: sizes.as_ptr(),
            ..raw::Launch::EMPTY
        };
        host_status(submit(&launch), "launch a kernel")
    }
}

/// What can be an argument of a launch: a view or a device slice, an `Option` of one, a raw pointer, a `usize`, a
/// `bool`, an [`Element`], or [`ByValue`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be an argument of a CUDA launch",
    note = "pass a view on the device, a number, a pointer or `ByValue(a_struct)`"
)]
pub trait LaunchArgument: sealed::Argument {}

#[diagnostic::do_not_recommend]
impl<A: sealed::Argument> LaunchArgument for A {}

/// A tuple of up to 20 [`LaunchArgument`]s.
#[diagnostic::on_unimplemented(message = "the arguments of a CUDA launch are a tuple, such as `(x, y, n)` or `(y,)`")]
pub trait LaunchArguments: sealed::Arguments {}

/// A `#[repr(C)]` struct or an array, which the kernel takes by value. It must have no padding.
///
/// ```
/// use opdock_sdk::bytemuck::NoUninit;
/// use opdock_sdk::cuda::ByValue;
/// use opdock_sdk::prelude::*;
///
/// #[derive(Clone, Copy, NoUninit)]
/// #[bytemuck(crate = "opdock_sdk::bytemuck")]
/// #[repr(C)]
/// struct Ramp {
///     start: f32,
///     step: f32,
/// }
///
/// # static PTX: &[u8] = b"";
/// // extern "C" __global__ void ramp_f32(float* y, size_t n, Ramp ramp)
/// fn ramp_cuda(cx: &CudaContext, y: CudaOut<f32>) -> Result<()> {
///     let (n, ramp) = (y.len(), Ramp { start: 0.0, step: 0.5 });
///     // SAFETY: the kernel writes `n` elements of `y`.
///     unsafe { cx.launch(PTX, "ramp_f32", Grid::covering(n, 256), (y, n, ByValue(ramp))) }
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ByValue<T>(pub T);

mod sealed {
    use std::ffi::c_void;

    pub trait Argument {
        type Value;

        fn value(self) -> Self::Value;
    }

    pub trait Arguments {
        /// Calls `launch` with the address and the size of each value.
        fn lend<R>(self, launch: impl FnOnce(&[*const c_void], &[usize]) -> R) -> R;
    }
}

macro_rules! arguments {
    ($([$($generics:tt)*] $type:ty => $value:ty, |$argument:ident| $convert:expr;)+) => {$(
        impl<$($generics)*> sealed::Argument for $type {
            type Value = $value;

            #[inline]
            fn value(self) -> $value {
                let $argument = self;
                $convert
            }
        }
    )+};
}

arguments! {
    [T: Element] T => T, |number| number;
    [] usize => usize, |number| number;
    [] isize => isize, |number| number;
    [] bool => bool, |flag| flag;
    [T: NoUninit] ByValue<T> => T, |wrapped| wrapped.0;
    [T] *const T => *const T, |pointer| pointer;
    [T] *mut T => *const T, |pointer| pointer;
    [T, S] CudaIn<'_, T, S> => *const T, |view| view.as_ptr();
    [T, S] CudaOut<'_, T, S> => *const T, |view| view.as_input().as_ptr();
    [T, S] CudaMut<'_, T, S> => *const T, |view| view.as_input().as_ptr();
    [T] DeviceSlice<'_, T> => *const T, |slice| slice.as_ptr();
    [T] DeviceSliceMut<'_, T> => *const T, |slice| slice.as_slice().as_ptr();
    [T, A: sealed::Argument<Value = *const T>] Option<A> => *const T, |maybe| maybe.map_or(ptr::null(), A::value);
}

macro_rules! tuples {
    () => { tuples!(@one); };
    ($first:ident $($rest:ident)*) => {
        tuples!(@one $first $($rest)*);
        tuples!($($rest)*);
    };
    (@one $($each:ident)*) => {
        impl<$($each: LaunchArgument),*> LaunchArguments for ($($each,)*) {}

        impl<$($each: LaunchArgument),*> sealed::Arguments for ($($each,)*) {
            #[inline]
            #[allow(non_snake_case, reason = "the types' names serve for their values")]
            fn lend<R>(self, launch: impl FnOnce(&[*const c_void], &[usize]) -> R) -> R {
                let ($($each,)*) = self;
                $(let $each = $each.value();)*
                launch(&[$(ptr::from_ref(&$each).cast()),*], &[$(size_of_val(&$each)),*])
            }
        }
    };
}

tuples!(A1 A2 A3 A4 A5 A6 A7 A8 A9 A10 A11 A12 A13 A14 A15 A16 A17 A18 A19 A20);

#[cfg(test)]
mod tests {
    use super::sealed::Arguments;

    #[test]
    fn arguments_have_the_sizes_of_their_types_in_cuda() {
        let sizes = (true, 1_i32, 1_usize, 1.0_f64, None::<*const f32>).lend(|_, sizes| sizes.to_vec());
        assert_eq!(sizes, [1, 4, 8, 8, 8]);
    }
}
