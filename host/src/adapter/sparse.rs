//! Sparse arguments that a framework lends anew in each call.

use opdock_abi::Format;

use crate::{CallOptions, Result, TensorView};

/// As [`TensorView::sparse`] of these rows, columns and values. A large matrix is checked on the threads of a call, and
/// that call's cancellation stops the check.
pub fn sparse_view<'a>(
    format: Format,
    shape: &'a [usize; 2],
    parts: [TensorView<'a>; 3],
    options: &CallOptions<'_>,
) -> Result<TensorView<'a>> {
    TensorView::sparse_sharing(format, shape, parts, &|count, task| options.share(count, task))
}
