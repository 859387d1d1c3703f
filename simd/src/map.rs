//! Loops that compute one result for each element.

use fearless_simd::Simd;

use crate::cache::{Stores, Writer, stream, unaligned_head};
use crate::path::inlined;
use crate::{Inputs, Vector, VectorFloat};

/// Appends `f` of each element of `inputs` to `output`.
///
/// # Panics
/// If the inputs differ in length, or `output` has less room than that.
#[inline(always)]
pub fn map<S: Simd, T: VectorFloat, I: Inputs<S, Wide = T::Wide>>(
    simd: S,
    inputs: I,
    output: &mut Writer<T>,
    f: impl Fn(I::Vectors) -> Vector<T, S>,
) {
    let f = inlined(simd, f);
    let count = inputs.count();
    let (output, Stores { streams, backwards, prefetches }) = output.take(count, inputs.address());
    let head = unaligned_head(output, streams);

    // The ragged head, the body and the ragged tail, arranged so that the code has only two copies of `f`.
    let mut done = 0;
    loop {
        if done == head {
            done = count - (count - head) % T::LANES;
            let (mut at, step) =
                if backwards { (done.wrapping_sub(T::LANES), T::LANES.wrapping_neg()) } else { (head, T::LANES) };
            for _ in 0..(count - head) / T::LANES {
                if prefetches {
                    inputs.look_ahead(at, backwards);
                }
                // SAFETY: `at` visits each vector from `head` to `done` once, and all have `count` elements. If the output
                // streams, `take` has allowed that, and either found it aligned or left that to the head.
                unsafe {
                    let (block, to) = (T::pack(simd, f(inputs.load(simd, at))), output.as_mut_ptr().add(at).cast());
                    if streams { stream::<S, T>(simd, block, to) } else { to.write(block) }
                }
                at = at.wrapping_add(step);
            }
        }
        if done == count {
            return;
        }
        // An end is cut from a whole vector, which overlaps the body.
        let (start, end, vectors) = match done < head && T::LANES <= count {
            // SAFETY: there is a whole vector.
            true => (0, head, unsafe { inputs.load(simd, 0) }),
            false => (count.saturating_sub(T::LANES), count, inputs.load_end(simd)),
        };
        let block = T::pack(simd, f(vectors));
        match output.get_mut(start..start + T::LANES).filter(|_| !streams) {
            Some(whole) => whole.copy_from_slice(block.as_ref()),
            None => copy_short(&block.as_ref()[done - start..], &mut output[done..end]),
        }
        done = end;
    }
}

/// Replaces each of `values` with `f` of it and of the matching element of `inputs`.
///
/// # Panics
/// If the lengths differ.
#[inline(always)]
pub fn update<S: Simd, T: VectorFloat, I: Inputs<S, Wide = T::Wide>>(
    simd: S,
    values: &mut [T],
    inputs: I,
    f: impl Fn(Vector<T, S>, I::Vectors) -> Vector<T, S>,
) {
    assert!(values.len() == inputs.count(), "the values and the inputs differ in length");
    let f = inlined(
        simd,
        #[inline(always)]
        |(value, input)| T::pack(simd, f(value, input)),
    );
    if values.is_empty() {
        return;
    }
    // The end is a whole vector too, which overlaps the one before. So it is computed while those values are the old ones.
    let end = f((values.load_end(simd), inputs.load_end(simd)));
    let mut done = 0;
    while done + T::LANES < values.len() {
        // SAFETY: the values and the inputs have one length, and a vector more.
        let updated = f(unsafe { (values.load(simd, done), inputs.load(simd, done)) });
        values[done..][..T::LANES].copy_from_slice(updated.as_ref());
        done += T::LANES;
    }
    store_end(end, values);
}

/// Replaces each of `values` with `f` of it.
#[inline(always)]
pub fn map_in_place<S: Simd, T: VectorFloat>(simd: S, values: &mut [T], f: impl Fn(Vector<T, S>) -> Vector<T, S>) {
    if values.is_empty() {
        return;
    }
    let f = inlined(simd, f);
    // As in `update`.
    let end = T::pack(simd, f(values.load_end(simd)));
    let before_the_last = values.len() - 1;
    for block in values[..before_the_last].chunks_exact_mut(T::LANES) {
        block.copy_from_slice(T::pack(simd, f(block.load_end(simd))).as_ref());
    }
    store_end(end, values);
}

/// Writes what [`Inputs::load_end`] reads.
#[inline(always)]
pub(crate) fn store_end<T: VectorFloat>(block: T::Block, values: &mut [T]) {
    match values.len().checked_sub(T::LANES) {
        Some(start) => values[start..].copy_from_slice(block.as_ref()),
        None => copy_short(block.as_ref(), values),
    }
}

/// Copies under 16 elements in pieces of constant size, which is quicker than calling `memcpy`.
#[cold]
#[inline(never)]
fn copy_short<T: Copy>(from: &[T], to: &mut [T]) {
    let mut done = 0;
    for piece in [8, 4, 2, 1] {
        if to.len() & piece != 0 {
            to[done..][..piece].copy_from_slice(&from[done..][..piece]);
            done += piece;
        }
    }
}
