//! Numbers of four bits, two to a byte with the low nibble first, as vectors of `f32`.

use bytemuck::Zeroable;
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u32x4};

use crate::VectorFloat;
#[cfg(target_arch = "aarch64")]
use crate::neon;
#[cfg(target_arch = "x86_64")]
use crate::x86;

/// The number that each nibble stands for. All are exact as a `bf16`.
pub(crate) type Table = [f32; 16];

const INT4: Table = [-8.0, -7.0, -6.0, -5.0, -4.0, -3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0];
const FP4: Table = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
pub(crate) fn byte_of_each(table: &Table, byte: usize) -> [u8; 16] {
    let mut bytes = [0; 16];
    for entry in 0..16 {
        bytes[entry] = table[entry].to_le_bytes()[byte];
    }
    bytes
}

/// A block of 128 nibbles in registers, which gives them as eight vectors.
///
/// Lane `l` of vector `v` has nibble `8 * l + v`, because that order takes the fewest instructions to reach. For a dot
/// product, [`arrange`](Self::arrange) the other side the same way, once. Four neighbouring lanes have 32 neighbouring
/// nibbles between them in every vector, so one vector of [`scales`](Self::scales) serves a whole block.
///
/// ```
/// use opdock_simd::prelude::*;
///
/// // The weights are 1 and -2 in turn.
/// let (weights, x) = ([0x69; 64], Nibbles::arrange(&[1.0f32; 128]));
/// let dot = vectorize!(simd => {
///     let (nibbles, mut sum) = (Nibbles::new(weights), f32::splat(simd, 0.0));
///     for (vector, x) in x.iter().enumerate() {
///         sum = nibbles.int4(simd, vector).mul_add(lanes::load(simd, x), sum);
///     }
///     sum.reduce_sum()
/// });
/// assert_eq!(dot, -64.0);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Nibbles([u8; 64]);

impl Nibbles {
    /// How many nibbles a block has.
    pub const COUNT: usize = 128;

    /// How many vectors it gives.
    pub const VECTORS: usize = 8;

    /// The block that these bytes hold.
    #[inline(always)]
    pub fn new(bytes: [u8; 64]) -> Self {
        Self(bytes)
    }

    /// Four blocks that hold 32 nibbles of each of 16 rows. Vector `v` of block `b` has nibble `8 * b + v` of each row.
    ///
    /// ```
    /// use opdock_simd::prelude::*;
    ///
    /// // In row `r`, the first nibble of the fifth byte is `r`.
    /// let rows = std::array::from_fn(|row| std::array::from_fn(|byte| if byte == 4 { row as u8 } else { 0 }));
    /// let codes = vectorize!(simd => Nibbles::across(simd, &rows)[1].codes(simd, 0).to_array());
    /// assert_eq!(codes, std::array::from_fn(|row| row as i32));
    /// ```
    #[inline(always)]
    pub fn across<S: Simd>(simd: S, rows: &[[u8; 16]; 16]) -> [Self; 4] {
        let mut blocks = [[[0u32; 4]; 4]; 4];
        for (quarter, &[a, b, c, d]) in rows.as_chunks::<4>().0.iter().enumerate() {
            let (a, b) = (u32x4::load_array(simd, bytemuck::cast(a)), u32x4::load_array(simd, bytemuck::cast(b)));
            let (c, d) = (u32x4::load_array(simd, bytemuck::cast(c)), u32x4::load_array(simd, bytemuck::cast(d)));
            for (first, even, odd) in [(0, a.zip_low(c), b.zip_low(d)), (2, a.zip_high(c), b.zip_high(d))] {
                blocks[first][quarter] = even.zip_low(odd).to_array();
                blocks[first + 1][quarter] = even.zip_high(odd).to_array();
            }
        }
        let [a, b, c, d]: [[u8; 64]; 4] = bytemuck::cast(blocks);
        [Self(a), Self(b), Self(c), Self(d)]
    }

    /// Puts values in the order of a block's vectors.
    #[inline(always)]
    pub fn arrange<T: Copy>(values: &[T; Self::COUNT]) -> [[T; 16]; Self::VECTORS] {
        std::array::from_fn(|vector| std::array::from_fn(|lane| values[Self::VECTORS * lane + vector]))
    }

    /// For a block with one scale for each 32 nibbles, the scale of each lane.
    #[inline(always)]
    pub fn scales<S: Simd, T: VectorFloat<Lane = f32>>(simd: S, scales: &[T; 4]) -> f32x16<S> {
        // They are converted as a vector whose other lanes go unused, which the compiler sees.
        let mut block = T::Block::zeroed();
        block.as_mut()[..4].copy_from_slice(scales);
        let wide = T::unpack(simd, block).split().0.split().0;
        let (low, high) = (wide.zip_low(wide), wide.zip_high(wide));
        low.zip_low(low).combine(low.zip_high(low)).combine(high.zip_low(high).combine(high.zip_high(high)))
    }

    /// One of the vectors, where a nibble stands for itself minus 8. The work that the eight have in common is done once
    /// if `vector` is a constant after inlining.
    ///
    /// # Panics
    /// If `vector` is 8 or more.
    #[inline(always)]
    pub fn int4<S: Simd>(self, simd: S, vector: usize) -> f32x16<S> {
        match self.look_up(simd, &INT4, vector) {
            Some(values) => values,
            None => (self.codes(simd, vector) - 8).to_float(),
        }
    }

    /// As [`int4`](Self::int4), where a byte is an [`F4E2M1x2`](opdock_sdk::F4E2M1x2).
    #[inline(always)]
    pub fn fp4<S: Simd>(self, simd: S, vector: usize) -> f32x16<S> {
        match self.look_up(simd, &FP4, vector) {
            Some(values) => values,
            None => self.codes(simd, vector).to_array().map(|code| FP4[code as usize]).simd_into(simd),
        }
    }

    /// One of the vectors as integers from 0 to 15.
    ///
    /// # Panics
    /// If `vector` is 8 or more.
    #[inline(always)]
    pub fn codes<S: Simd>(self, simd: S, vector: usize) -> i32x16<S> {
        assert!(vector < Self::VECTORS, "a block of nibbles has eight vectors");
        let words: [i32; 16] = bytemuck::cast(self.0);
        (i32x16::load_array(simd, words.map(i32::from_le)) >> (4 * vector as u32)) & 0xf
    }

    /// Where the instruction set can look up a table in a register.
    #[inline(always)]
    #[allow(unused_variables, reason = "not every CPU has such a path")]
    fn look_up<S: Simd>(self, simd: S, table: &Table, vector: usize) -> Option<f32x16<S>> {
        assert!(vector < Self::VECTORS, "a block of nibbles has eight vectors");
        #[cfg(target_arch = "x86_64")]
        if let Some(avx512) = simd.level().as_avx512() {
            return Some(x86::look_up_nibbles_avx512(avx512, self.0, table, vector).simd_into(simd));
        } else if let Some(avx2) = simd.level().as_avx2() {
            return Some(x86::look_up_nibbles(avx2, self.0, table, vector).simd_into(simd));
        }
        #[cfg(target_arch = "aarch64")]
        if let Some(token) = simd.level().as_neon() {
            return Some(neon::look_up_nibbles(token, self.0, table, vector).simd_into(simd));
        }
        None
    }
}
