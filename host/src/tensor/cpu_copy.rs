//! The loops that copy a dense tensor with any strides on the CPU.

use std::ffi::c_void;

use opdock_abi::copy::{self, Axis};
use smallvec::SmallVec;

use super::{TensorView, geometry};
use crate::error::{Result, error};

/// Runs a task once for each index below a count, and returns when all have run.
pub(crate) type ParallelFor<'a> = &'a dyn Fn(usize, &(dyn Fn(usize) + Sync));

/// This many bytes are worth a thread.
const GRAIN: usize = 128 << 10;

/// The axes of two tensors of one shape, outermost first, with neighbours merged where both sides have no gap.
pub(super) fn merged_axes(source: &TensorView<'_>, target: &TensorView<'_>) -> SmallVec<[Axis; 8]> {
    let row_major = geometry::contiguous_strides(source.shape());
    let strides = source.strides().unwrap_or(&row_major).iter().zip(target.strides().unwrap_or(&row_major));
    let mut axes = SmallVec::<[Axis; 8]>::new();
    for (&size, (&from, &to)) in source.shape().iter().zip(strides).filter(|(size, _)| **size != 1) {
        let size = size as isize;
        match axes.last_mut() {
            Some(outer) if (Some(outer.from), Some(outer.to)) == (from.checked_mul(size), to.checked_mul(size)) => {
                *outer = Axis { size: outer.size * size, from, to };
            }
            _ => axes.push(Axis { size, from, to }),
        }
    }
    axes
}

/// A copy that is ready to run.
#[derive(Clone)]
pub(super) struct CpuCopy {
    axes: SmallVec<[Axis; 8]>,
    from: *const c_void,
    to: *mut c_void,
    element_size: isize,
    loops: unsafe fn(&[Axis], *const c_void, *mut c_void),
}

// SAFETY: only the unsafe methods follow its pointers, and `share` gives each thread elements of its own.
unsafe impl Sync for CpuCopy {}

impl CpuCopy {
    /// The two must be dense, not empty, and of one shape and dtype.
    pub(super) fn new(source: &TensorView<'_>, target: &TensorView<'_>) -> Result<Self> {
        let element_size = source.dtype().size() as isize;
        let loops = match element_size {
            1 => copy_axes::<u8>,
            2 => copy_axes::<u16>,
            4 => copy_axes::<u32>,
            8 => copy_axes::<u64>,
            16 => copy_axes::<u128>,
            size => return Err(error!(Unsupported, "cannot copy elements of {size} bytes")),
        };
        Ok(Self { axes: merged_axes(source, target), from: source.as_ptr(), to: target.as_ptr(), element_size, loops })
    }

    /// # Safety
    /// The tensors must be as [`new`](Self::new) asks, alive, apart and on the CPU, and the target ours to write.
    pub(super) unsafe fn run(&self) {
        // SAFETY: the axes reach just the elements of the two tensors, and the loops are those for their size.
        unsafe { (self.loops)(&self.axes, self.from, self.to) }
    }

    /// Gives each thread a part of one axis.
    ///
    /// # Safety
    /// As for [`run`](Self::run). The target must not overlap itself, and `parallel_for` must keep its contract.
    pub(super) unsafe fn share(&self, threads: usize, parallel_for: ParallelFor<'_>) {
        let bytes = self.axes.iter().fold(self.element_size, |bytes, axis| bytes * axis.size);
        let tasks = threads.min(bytes as usize / GRAIN);
        let is_long = |axis: &Axis| axis.size as usize >= 4 * tasks;
        let Some(cut) = self.axes.iter().position(is_long).filter(|_| tasks > 1) else {
            // SAFETY: the caller vouches for it.
            return unsafe { self.run() };
        };
        let axis = self.axes[cut];
        let step = (axis.size as usize).div_ceil(tasks);
        parallel_for((axis.size as usize).div_ceil(step), &|task| {
            let start = (task * step) as isize;
            let mut part = self.clone();
            part.axes[cut].size = (axis.size - start).min(step as isize);
            part.from = part.from.wrapping_byte_offset(start * axis.from * self.element_size);
            part.to = part.to.wrapping_byte_offset(start * axis.to * self.element_size);
            // SAFETY: it is a part of the whole that no other task has.
            unsafe { part.run() }
        });
    }
}

/// # Safety
/// Each `T` that `axes` reaches must be readable from `from` and writable from `to`, with no overlap between them.
unsafe fn copy_axes<T: Copy>(axes: &[Axis], from: *const c_void, to: *mut c_void) {
    let (source, target) = (from.cast::<T>(), to.cast::<T>());
    // SAFETY: every offset is an index below an axis's size times its stride, and no access needs alignment.
    unsafe {
        match *axes {
            [] => target.write_unaligned(source.read_unaligned()),
            [columns] => copy::matrix(Axis::ONE, columns, source, target),
            [rows, columns] => copy::matrix(rows, columns, source, target),
            [outer, ref inner @ ..] => (0..outer.size).for_each(|at| {
                copy_axes::<T>(inner, source.offset(at * outer.from).cast(), target.offset(at * outer.to).cast());
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::Element;

    /// Copies the axes of a row-major tensor in another order, each with a step, and compares element by element.
    fn check<T: Element + PartialEq + std::fmt::Debug>(
        axes: &[(usize, usize)],
        order: &[usize],
        number: fn(usize) -> T,
    ) {
        let whole: Vec<usize> = axes.iter().map(|(size, step)| size * step).collect();
        let elements: Vec<T> = (0..whole.iter().product()).map(number).collect();
        let stride = |axis: usize| whole[axis + 1..].iter().product::<usize>() * axes[axis].1;
        let shape: Vec<usize> = order.iter().map(|&axis| axes[axis].0).collect();
        let strides: Vec<isize> = order.iter().map(|&axis| stride(axis) as isize).collect();
        let tensor = TensorView::from_slice(&whole, &elements).unwrap();
        let view = tensor.strided(&shape, &strides, 0).unwrap();

        let offsets = shape.iter().zip(&strides).fold(vec![0], |offsets, (&size, &stride)| {
            offsets.iter().flat_map(|offset| (0..size).map(move |at| offset + at * stride as usize)).collect()
        });
        let expected: Vec<T> = offsets.iter().map(|&offset| elements[offset]).collect();
        // SAFETY: the loop runs each task once.
        let copy = unsafe { view.copy_on_threads(3, &|count, task| (0..count).rev().for_each(task)) }.unwrap();
        assert_eq!(copy.as_slice::<T>().unwrap(), expected);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_copy_has_each_element_in_its_place(
            sizes in [1..5usize, 1..150usize, 1..150usize],
            steps in [1..3usize, 1..3usize, 1..3usize],
            order in Just([0, 1, 2]).prop_shuffle(),
        ) {
            let axes: Vec<_> = sizes.into_iter().zip(steps).collect();
            check(&axes, &order, |number| number as u64);
            check(&axes, &order, |number| number as u32);
            check(&axes, &order, |number| number as u16);
            check(&axes, &order, |number| number as u8);
        }
    }
}
