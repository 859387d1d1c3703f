//! Copies between slices that hold matrices.

use opdock_abi::copy::{self, Axis};

use crate::Element;

/// Copies `rows` rows of `width` elements. One starts every `from_stride` elements of `from`, and every `to_stride` of `to`.
///
/// Where rows are short, it is several times quicker than a `copy_from_slice` for each.
///
/// ```
/// let mut to = [0; 5];
/// opdock_sdk::cpu::copy_rows([2, 2], &[1, 2, 3, 4], 2, &mut to, 3);
/// assert_eq!(to, [1, 2, 0, 3, 4]);
/// ```
///
/// # Panics
/// If a slice ends before its last row does.
#[track_caller]
pub fn copy_rows<T: Element>(
    [rows, width]: [usize; 2],
    from: &[T],
    from_stride: usize,
    to: &mut [T],
    to_stride: usize,
) {
    if rows == 0 || width == 0 {
        return;
    }
    let holds = |length: usize, stride: usize| (rows - 1).saturating_mul(stride).saturating_add(width) <= length;
    let fits = isize::try_from(rows).is_ok() && holds(from.len(), from_stride) && holds(to.len(), to_stride);
    assert!(fits, "a slice is too short for {rows} rows of {width}");
    let down = Axis { size: rows as isize, from: from_stride as isize, to: to_stride as isize };
    // SAFETY: each row lies within both slices, which are apart since one is borrowed mutably.
    unsafe { copy::matrix(down, Axis { size: width as isize, from: 1, to: 1 }, from.as_ptr(), to.as_mut_ptr()) }
}
