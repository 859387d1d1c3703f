//! Reductions down the columns of matrices that are too small to fill vectors.
//!
//! A tile's buffers have room for a vector to hang over their end. So a short row is one load, whose other lanes go unused,
//! and one store, whose other lanes the next row overwrites.

use fearless_simd::prelude::*;
use opdock_sdk::{Result, memory};

use crate::{Caches, Vector, VectorReal, vectorize};

/// This many rows are added up before their sum joins the others, which keeps rounding errors small.
const RUN: usize = 16;

/// Some small matrices of one shape, one after another, with a result for each of their columns.
///
/// All arithmetic on elements can then run over the whole tile, as over one long row. To reduce short rows, take each for
/// a matrix with one column. Sums are kept in `W`, so a matrix should have at most a few hundred rows.
///
/// ```
/// use opdock_simd::prelude::*;
///
/// // Divides each of two rows by its sum.
/// let (x, mut y) = ([1.0f32, 3.0, 4.0, 4.0], [0.0f32; 4]);
/// let mut tile = Tile::try_new([2, 1], x.len())?;
/// for (x, y) in x.chunks(tile.capacity()).zip(y.chunks_mut(tile.capacity())) {
///     tile.refill(x.len()).copy_from_slice(x);
///     tile.sums();
///     let (values, sums) = tile.spread();
///     vectorize!(simd => map(simd, (&*values, sums), &mut Writer::cached(y), |(x, sum)| x / sum));
/// }
/// assert_eq!(y, [0.25, 0.75, 0.5, 0.5]);
/// # Ok::<(), opdock_sdk::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Tile<W> {
    height: usize,
    width: usize,
    /// How many of the values are in use.
    length: usize,
    values: Vec<W>,
    /// One for each column of each matrix.
    results: Vec<W>,
    /// One for each value.
    spread: Vec<W>,
}

impl<W: VectorReal> Tile<W> {
    /// Room for as many matrices of this height and width as suit the first-level cache: at least one, and no more than
    /// `elements` need. It fails if there is no memory.
    ///
    /// # Panics
    /// If a matrix is empty.
    pub fn try_new([height, width]: [usize; 2], elements: usize) -> Result<Self> {
        let size = height.saturating_mul(width);
        assert!(size > 0, "a tile's matrices need elements");
        // The values share the cache with their spread results, an input and an output.
        let suitable = Caches::get().first / (4 * size_of::<W>());
        let capacity = (suitable / size).min(elements.div_ceil(size)).max(1) * size;
        let buffer = |length: usize| memory::filled(length.saturating_add(W::LANES), W::ZERO);
        let (values, results, spread) = (buffer(capacity)?, buffer(capacity / height)?, buffer(capacity)?);
        Ok(Self { height, width, length: 0, values, results, spread })
    }

    /// The most elements that it holds. They make whole matrices.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.values.len() - W::LANES
    }

    /// Starts again with `length` elements, and gives them to be written.
    ///
    /// # Panics
    /// If they do not fit, or do not make whole matrices.
    #[inline]
    pub fn refill(&mut self, length: usize) -> &mut [W] {
        assert!(length <= self.capacity(), "the tile has no room for {length} elements");
        assert!(length.is_multiple_of(self.height * self.width), "{length} elements make no whole matrices");
        self.length = length;
        &mut self.values[..length]
    }

    /// Sets each column's result to its largest element, and gives the results. One is unspecified if its column has a NaN.
    pub fn maxima(&mut self) -> &mut [W] {
        vectorize!(simd => self.reduce::<_, Maximum>(simd));
        self.results()
    }

    /// Sets each column's result to its sum, and gives the results.
    pub fn sums(&mut self) -> &mut [W] {
        vectorize!(simd => self.reduce::<_, Sum>(simd));
        self.results()
    }

    /// Each column's result. Write your own values here for [`spread`](Self::spread) to repeat.
    pub fn results(&mut self) -> &mut [W] {
        &mut self.results[..self.length / self.height]
    }

    /// The elements, and for each the result of its column.
    pub fn spread(&mut self) -> (&mut [W], &[W]) {
        if self.height == 1 {
            return (&mut self.values[..self.length], &self.results[..self.length]);
        }
        vectorize!(simd => self.spread_results(simd));
        (&mut self.values[..self.length], &self.spread[..self.length])
    }

    #[inline(always)]
    fn reduce<S: Simd, R: Reduction>(&mut self, simd: S) {
        let Self { height, width, length, .. } = *self;
        let (values, results) = (&self.values[..], &mut self.results[..]);
        if height == 1 {
            return results[..length].copy_from_slice(&values[..length]);
        }
        if width == 1 {
            return reduce_rows::<S, W, R>(simd, values, height, &mut results[..length / height]);
        }
        for matrix in 0..length / (height * width) {
            for column in (0..width).step_by(W::LANES) {
                let (mut total, mut at) = (R::nothing::<S, W>(simd), matrix * height * width + column);
                for run in (0..height).step_by(RUN) {
                    let mut part = R::nothing::<S, W>(simd);
                    for _ in 0..RUN.min(height - run) {
                        part = R::combine::<S, W>(part, load(simd, values, at));
                        at += width;
                    }
                    total = R::combine::<S, W>(total, part);
                }
                total.store_slice(&mut results[matrix * width + column..][..W::LANES]);
            }
        }
    }

    #[inline(always)]
    fn spread_results<S: Simd>(&mut self, simd: S) {
        let Self { height, width, length, .. } = *self;
        let (results, spread) = (&self.results[..], &mut self.spread[..]);
        if width == 1 {
            for (row, &result) in results[..length / height].iter().enumerate() {
                let all = <Vector<W, S> as SimdBase<S>>::splat(simd, result);
                for at in (0..height).step_by(W::LANES) {
                    all.store_slice(&mut spread[row * height + at..][..W::LANES]);
                }
            }
            return;
        }
        for matrix in 0..length / (height * width) {
            // From the right, so that what hangs over into the next row is overwritten.
            for column in (0..width.div_ceil(W::LANES)).rev().map(|vector| vector * W::LANES) {
                let vector = load(simd, results, matrix * width + column);
                for row in matrix * height..(matrix + 1) * height {
                    vector.store_slice(&mut spread[row * width + column..][..W::LANES]);
                }
            }
        }
    }
}

/// For matrices of one column, whose elements are neighbours.
#[inline(always)]
fn reduce_rows<S: Simd, W: VectorReal, R: Reduction>(simd: S, values: &[W], length: usize, results: &mut [W]) {
    let last = (length - 1) / W::LANES * W::LANES;
    let is_in_row = <Vector<W, S> as SimdBase<S>>::Mask::from_bitmask(simd, (1 << (length - last)) - 1);
    for (row, result) in results.iter_mut().enumerate() {
        let mut total = is_in_row.select(load(simd, values, row * length + last), R::nothing::<S, W>(simd));
        for at in (0..last).step_by(W::LANES) {
            total = R::combine::<S, W>(total, load(simd, values, row * length + at));
        }
        *result = R::finish::<S, W>(total);
    }
}

#[inline(always)]
fn load<S: Simd, W: VectorReal>(simd: S, values: &[W], start: usize) -> Vector<W, S> {
    SimdBase::from_slice(simd, &values[start..start + W::LANES])
}

trait Reduction {
    fn nothing<S: Simd, W: VectorReal>(simd: S) -> Vector<W, S>;
    fn combine<S: Simd, W: VectorReal>(a: Vector<W, S>, b: Vector<W, S>) -> Vector<W, S>;
    fn finish<S: Simd, W: VectorReal>(lanes: Vector<W, S>) -> W;
}

macro_rules! reduction {
    ($name:ident, $nothing:expr, $combine:expr, $finish:ident) => {
        struct $name;

        impl Reduction for $name {
            #[inline(always)]
            fn nothing<S: Simd, W: VectorReal>(simd: S) -> Vector<W, S> {
                W::splat(simd, $nothing)
            }

            #[inline(always)]
            fn combine<S: Simd, W: VectorReal>(a: Vector<W, S>, b: Vector<W, S>) -> Vector<W, S> {
                $combine(a, b)
            }

            #[inline(always)]
            fn finish<S: Simd, W: VectorReal>(lanes: Vector<W, S>) -> W {
                lanes.$finish()
            }
        }
    };
}

reduction!(Maximum, f64::NEG_INFINITY, SimdBase::max, reduce_max);
reduction!(Sum, 0.0, std::ops::Add::add, reduce_sum);
