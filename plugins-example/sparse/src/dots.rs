//! The dot products of one row with some columns.

use opdock_sdk::prelude::*;
use opdock_sdk::views::Matrix;
use opdock_simd::fearless_simd::SimdBase;
use opdock_simd::prelude::*;

use crate::picking::{assert_rows, picked};

/// Longer sums move to an `f64` now and then, so that their rounding errors do not grow.
const MOST_TERMS_IN_A_LANE: usize = 16;

/// Dot products of one length. They go in whole vectors, of which the last overlaps the one before.
pub struct Dots<S: Simd, T: VectorReal> {
    simd: S,
    /// The lanes of the last vector that the others do not cover.
    new_in_vector: <Whole<T, S> as SimdBase<S>>::Mask,
    new_in_quarter: <Quarter<T, S> as SimdBase<S>>::Mask,
}

type Whole<T, S> = <T as VectorReal>::Vector<S>;

/// Four of `f32`, or two of `f64`.
type Quarter<T, S> = <Whole<T, S> as SimdBase<S>>::Block;

impl<S: Simd, T: VectorReal> Dots<S, T> {
    #[inline(always)]
    pub fn new(simd: S, length: usize) -> Self {
        let new_in_vector = new_lanes::<S, T, Whole<T, S>>(simd, length);
        Self { simd, new_in_vector, new_in_quarter: new_lanes::<S, T, Quarter<T, S>>(simd, length) }
    }

    /// Sets each value to the product of `a` and the row that is picked for it.
    #[inline(always)]
    pub fn fill<I: IndexElement>(&self, values: &mut [T], a: &[T], rows: &Matrix<T>, picks: &[I]) -> Result<()> {
        let (simd, length) = (self.simd, a.len());
        assert_rows(rows, length);
        // Choosing once, outside the loop, leaves a short product no branch.
        macro_rules! each {
            (|$b:ident| $dot:expr) => {
                for (value, &pick) in values.iter_mut().zip(picks) {
                    let $b = picked(rows, pick)?;
                    *value = $dot;
                }
            };
        }
        let in_quarters = dot::<S, T, Quarter<T, S>>;
        match length.div_ceil(Quarter::<T, S>::LEN) {
            _ if length < Quarter::<T, S>::LEN => each!(|b| a.iter().zip(b).fold(T::ZERO, |sum, (&a, &b)| sum + a * b)),
            1 => each!(|b| in_quarters(simd, a, b, 1, self.new_in_quarter)),
            2 => each!(|b| in_quarters(simd, a, b, 2, self.new_in_quarter)),
            3 => each!(|b| in_quarters(simd, a, b, 3, self.new_in_quarter)),
            4 => each!(|b| in_quarters(simd, a, b, 4, self.new_in_quarter)),
            _ if length > MOST_TERMS_IN_A_LANE * T::LANES => each!(|b| T::from_f64(sum(simd, (a, b), |(a, b)| a * b))),
            _ => each!(|b| dot::<S, T, Whole<T, S>>(simd, a, b, length.div_ceil(T::LANES), self.new_in_vector)),
        }
        Ok(())
    }
}

#[inline(always)]
fn new_lanes<S: Simd, T: VectorReal, V: SimdBase<S, Element = T>>(simd: S, length: usize) -> V::Mask {
    let overlap = length.next_multiple_of(V::LEN) - length;
    V::from_fn(simd, |lane| T::from_f64(lane as f64)).simd_ge(V::splat(simd, T::from_f64(overlap as f64)))
}

/// Of slices that take this many vectors.
#[inline(always)]
fn dot<S: Simd, T: VectorReal, V: SimdBase<S, Element = T>>(
    simd: S,
    a: &[T],
    b: &[T],
    vectors: usize,
    is_new: V::Mask,
) -> T {
    let (whole, last) = ((vectors - 1) * V::LEN, a.len() - V::LEN);
    let mut sums = V::splat(simd, T::ZERO);
    for (a, b) in a[..whole].chunks_exact(V::LEN).zip(b[..whole].chunks_exact(V::LEN)) {
        sums += V::from_slice(simd, a) * V::from_slice(simd, b);
    }
    let terms = V::from_slice(simd, &a[last..]) * V::from_slice(simd, &b[last..]);
    (sums + is_new.select(terms, V::splat(simd, T::ZERO))).reduce_sum()
}
