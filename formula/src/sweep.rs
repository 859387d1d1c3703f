//! How a call goes through its tensors: as rows of the shape that they all broadcast to.
//!
//! Every index within a sweep's axes leads, by their strides, to an element of each tensor. The kernels rely on that.

use opdock_sdk::prelude::*;

use crate::call::Call;
use crate::program::Variant;
use crate::signature::Set;

/// An axis of the broadcast shape, or several that have been merged.
#[derive(Clone, Debug)]
pub struct Axis {
    pub size: usize,
    /// For each argument, in elements. It is 0 for one that is broadcast.
    pub strides: Vec<isize>,
    /// The arguments that are not.
    owners: Set,
}

impl Axis {
    fn uniform(size: usize, arguments: usize) -> Self {
        Self { size, strides: vec![0; arguments], owners: Set::ALL }
    }

    fn continues_in(&self, next: &Self) -> bool {
        let mut strides = self.strides.iter().zip(&next.strides);
        self.owners == next.owners && strides.all(|(&own, inner)| own == inner.wrapping_mul(next.size as isize))
    }
}

/// How an op's arguments line up.
#[derive(Clone, Copy)]
pub struct Alignment {
    /// The arguments whose own last axis is the last but one.
    pub lacks_last: Set,
    /// The last axis means something to the formula. Otherwise rows may be of any length that suits the strides.
    pub keeps_rows: bool,
}

/// One visit to every row. The rows are in groups, over each of which the `summed` outputs are added up.
#[derive(Clone)]
pub struct Sweep {
    pub variant: Variant,
    /// They number the groups.
    pub outer: Vec<Axis>,
    /// They number the rows of a group. There is at least one.
    pub inner: Vec<Axis>,
    pub columns: Axis,
}

impl Sweep {
    /// Usually one. Gradients that are summed over different axes take one each, so that none needs a large temporary.
    pub fn all(call: &Call, alignment: Alignment) -> Result<Vec<Self>> {
        let count = call.tensors.len();
        let outputs: Vec<usize> = (call.inputs..count).filter(|&output| call.tensors[output].is_some()).collect();
        let (leading, columns) = merged(broadcast_axes(call, alignment)?, alignment, count);
        let summed_over = |output| Set::of(leading.len(), |axis| !leading[axis].owners.has(output));

        let mut sums: Vec<Set> = Vec::new();
        for sum in outputs.iter().map(|&output| summed_over(output)) {
            if !sum.is_empty() && !sums.contains(&sum) {
                sums.push(sum);
            }
        }
        if sums.is_empty() && !outputs.is_empty() {
            sums.push(Set::ALL);
        }

        let sweep = |(number, &sum): (usize, &Set)| {
            let axes =
                |inner| (0..leading.len()).filter(|&at| sum.has(at) == inner).map(|at| leading[at].clone()).collect();
            let (outer, mut inner): (Vec<Axis>, Vec<Axis>) = (axes(false), axes(true));
            let rows = size_of_all(&inner);
            if rows <= 1 {
                inner = vec![Axis::uniform(rows, count)];
            }
            let summed = Set::of(count, |at| outputs.contains(&at) && summed_over(at) == sum);
            // The outputs that are no sums can be written in any order, so they go with the first sweep.
            let is_written = |at| summed.has(at) || number == 0 && summed_over(at).is_empty();
            let variant = Variant {
                present: Set::of(count, |at| call.tensors[at].is_some() && (at < call.inputs || is_written(at))),
                wide: columns.owners,
                steady: Set::of(call.inputs, |at| rows > 1 && inner.iter().all(|axis| axis.strides[at] == 0)),
                summed,
            };
            Self { variant, outer, inner, columns: columns.clone() }
        };
        Ok(sums.iter().enumerate().map(sweep).collect())
    }

    pub fn groups(&self) -> usize {
        size_of_all(&self.outer)
    }

    /// In each group.
    pub fn rows(&self) -> usize {
        size_of_all(&self.inner)
    }

    pub fn width(&self) -> usize {
        self.columns.size
    }

    /// How many values an argument has in a row.
    pub fn width_of(&self, position: usize) -> usize {
        if self.variant.wide.has(position) { self.width() } else { 1 }
    }

    /// The axis along which one row follows another.
    pub fn innermost(&self) -> &Axis {
        &self.inner[self.inner.len() - 1]
    }
}

/// Only the sizes of empty tensors can overflow.
fn size_of_all(axes: &[Axis]) -> usize {
    axes.iter().fold(1, |all, axis| all.saturating_mul(axis.size))
}

/// How far an argument's element with this row-major index along `axes` is from its first.
pub fn offset(axes: &[Axis], mut index: usize, position: usize) -> isize {
    let Some((first, others)) = axes.split_first() else { return 0 };
    let mut offset = 0;
    for axis in others.iter().rev() {
        offset += (index % axis.size) as isize * axis.strides[position];
        index /= axis.size;
    }
    offset + index as isize * first.strides[position]
}

fn broadcast_axes(call: &Call, alignment: Alignment) -> Result<Vec<Axis>> {
    let count = call.tensors.len();
    let rank = |at: usize| Some(call.tensors[at].as_ref()?.shape.len() + usize::from(alignment.lacks_last.has(at)));
    let axis = |from_end: usize| {
        // An argument's size and stride, if it has the axis.
        let own = |at: usize| {
            let tensor = call.tensors[at].as_ref()?;
            let axis = rank(at)?.checked_sub(from_end + 1)?;
            let size = *tensor.shape.get(axis)?;
            Some((size, if size == 1 || tensor.shape.contains(&0) { 0 } else { tensor.strides[axis] }))
        };
        let size_of = |at| own(at).map_or(1, |(size, _)| size);
        let size = (0..count).map(size_of).find(|&size| size != 1).unwrap_or(1);
        require!((0..count).all(|at| [1, size].contains(&size_of(at))), "the tensors' shapes do not broadcast");
        let strides = (0..count).map(|at| own(at).map_or(0, |(_, stride)| stride)).collect();
        Ok(Axis { size, strides, owners: Set::of(count, |at| size_of(at) == size) })
    };
    (0..(0..count).filter_map(rank).max().unwrap_or(0)).rev().map(axis).collect()
}

/// As few leading axes as the strides allow, and the last.
fn merged(mut axes: Vec<Axis>, alignment: Alignment, arguments: usize) -> (Vec<Axis>, Axis) {
    let last = if alignment.keeps_rows { axes.pop() } else { None };
    let mut merged: Vec<Axis> = Vec::new();
    for axis in axes.into_iter().filter(|axis| axis.size != 1) {
        match merged.last_mut() {
            Some(before) if before.continues_in(&axis) => {
                *before = Axis { size: before.size.saturating_mul(axis.size), ..axis }
            }
            _ => merged.push(axis),
        }
    }
    let last = last.or_else(|| merged.pop()).unwrap_or_else(|| Axis::uniform(1, arguments));
    (merged, last)
}
