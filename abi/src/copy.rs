//! The loops that copy a matrix with any strides. They are no part of the contract, but the host and the SDK both need them.

use std::ptr;

/// A transpose goes in squares of this side, so that each cache line is fetched once.
const TILE: isize = 32;

/// The bytes in a register that every CPU has.
const REGISTER: usize = 16;

/// Up to this many bytes, a call of `memcpy` costs more than the copy.
const SHORT: usize = 8 * REGISTER;

/// One axis of a copy.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    /// The number of positions.
    pub size: isize,
    /// The stride in the source, in elements.
    pub from: isize,
    /// The stride in the target.
    pub to: isize,
}

impl Axis {
    /// The outer axis of a single row.
    pub const ONE: Self = Self { size: 1, from: 0, to: 0 };
}

/// Copies all rows, which need no alignment.
///
/// # Safety
/// Each `T` that the axes reach must be readable from `from` and writable from `to`, with no overlap between them.
pub unsafe fn matrix<T: Copy>(rows: Axis, columns: Axis, from: *const T, to: *mut T) {
    if (columns.from, columns.to) == (1, 1) && columns.size > 1 {
        // SAFETY: the caller vouches for it, and each row is these bytes.
        return unsafe { whole_rows(rows, columns.size as usize * size_of::<T>(), from, to) };
    }
    if rows.size <= TILE && columns.size <= TILE {
        // SAFETY: the caller vouches for it.
        return unsafe { tile(rows, columns, from, to) };
    }
    // Where one axis is short, a tile reaches further along the other.
    let [height, width] = [columns, rows].map(|other| TILE * TILE / other.size.clamp(1, TILE));
    for top in (0..rows.size).step_by(height as usize) {
        for left in (0..columns.size).step_by(width as usize) {
            let down = Axis { size: height.min(rows.size - top), ..rows };
            let across = Axis { size: width.min(columns.size - left), ..columns };
            // SAFETY: the tile lies within both axes.
            unsafe {
                let from = from.offset(top * rows.from + left * columns.from);
                tile(down, across, from, to.offset(top * rows.to + left * columns.to));
            }
        }
    }
}

/// # Safety
/// As for [`matrix`].
unsafe fn tile<T: Copy>(rows: Axis, columns: Axis, from: *const T, to: *mut T) {
    let has_square = rows.size.min(columns.size) >= side_of_square::<T>() as isize;
    // SAFETY: the caller vouches for it, and the patterns show which neighbours touch.
    unsafe {
        match (rows, columns) {
            (Axis { from: 1, .. }, Axis { to: 1, .. }) if has_square => transpose(rows, columns, from, to),
            (Axis { to: 1, .. }, Axis { from: 1, .. }) if has_square => transpose(columns, rows, from, to),
            _ => one_by_one(rows, columns, from, to),
        }
    }
}

/// # Safety
/// As for [`matrix`]. Each row must be `bytes` bytes with no gap, and at least two.
unsafe fn whole_rows<T>(rows: Axis, bytes: usize, from: *const T, to: *mut T) {
    let starts = (0..rows.size)
        .map(|row| (from.wrapping_offset(row * rows.from).cast::<u8>(), to.wrapping_offset(row * rows.to).cast()));
    // SAFETY: each row has these bytes, which are at least a piece.
    unsafe {
        match bytes {
            ..4 => in_pieces::<2>(starts, bytes),
            4..8 => in_pieces::<4>(starts, bytes),
            8..REGISTER => in_pieces::<8>(starts, bytes),
            REGISTER..32 => in_pieces::<REGISTER>(starts, bytes),
            32..64 => in_pieces::<32>(starts, bytes),
            64..=SHORT => in_pieces::<64>(starts, bytes),
            _ => starts.for_each(|(from, to)| ptr::copy_nonoverlapping(from, to, bytes)),
        }
    }
}

/// Copies each row as its first `PIECE` bytes and its last, which may overlap.
///
/// # Safety
/// Each source must have `bytes` bytes to read, and each target as many to write. That must be one or two pieces.
#[inline(always)]
unsafe fn in_pieces<const PIECE: usize>(starts: impl Iterator<Item = (*const u8, *mut u8)>, bytes: usize) {
    for (from, to) in starts {
        for at in [0, bytes - PIECE] {
            // SAFETY: the piece ends within the row.
            unsafe { ptr::copy_nonoverlapping(from.add(at), to.add(at), PIECE) };
        }
    }
}

/// # Safety
/// As for [`matrix`]. Neighbours along `read` must touch in the source, and those along `written` in the target.
#[inline(always)]
unsafe fn transpose<T: Copy>(read: Axis, written: Axis, from: *const T, to: *mut T) {
    let side = side_of_square::<T>();
    let [rows, columns] = [read, written].map(|axis| axis.size - axis.size % side as isize);
    // SAFETY: the squares, and then the two edges that they leave, lie within both axes.
    unsafe {
        for row in (0..rows).step_by(side) {
            for column in (0..columns).step_by(side) {
                let from = from.offset(row + column * written.from);
                transpose_square(from, written.from, to.offset(row * read.to + column), read.to);
            }
        }
        let below = Axis { size: read.size - rows, ..read };
        one_by_one(below, written, from.wrapping_offset(rows), to.wrapping_offset(rows * read.to));
        let beside = Axis { size: written.size - columns, ..written };
        let first = from.wrapping_offset(columns * written.from);
        one_by_one(Axis { size: rows, ..read }, beside, first, to.wrapping_offset(columns));
    }
}

/// Each row of a square fills a register.
const fn side_of_square<T>() -> usize {
    const { assert!(REGISTER.is_multiple_of(size_of::<T>()), "elements must fill a register") };
    REGISTER / size_of::<T>()
}

/// # Safety
/// The rows of a square must be readable, `from_step` elements apart, and as many writable, `to_step` apart.
#[inline(always)]
unsafe fn transpose_square<T>(from: *const T, from_step: isize, to: *mut T, to_step: isize) {
    let side = side_of_square::<T>();
    let mut rows = [[0u8; REGISTER]; REGISTER];
    for (at, row) in (0..).zip(&mut rows[..side]) {
        // SAFETY: the caller vouches for it.
        *row = unsafe { from.offset(at * from_step).cast::<[u8; REGISTER]>().read() };
    }
    // Each round moves one bit of an element's row number into its column number, and one the other way.
    for _ in 0..side.ilog2() {
        let before = rows;
        for pair in 0..side / 2 {
            [rows[2 * pair], rows[2 * pair + 1]] = interleave::<T>(before[pair], before[pair + side / 2]);
        }
    }
    for (at, row) in (0..).zip(&rows[..side]) {
        // SAFETY: as above.
        unsafe { to.offset(at * to_step).cast::<[u8; REGISTER]>().write(*row) };
    }
}

/// The `T`s of `a` and `b` in turn.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn interleave<T>(a: [u8; REGISTER], b: [u8; REGISTER]) -> [[u8; REGISTER]; 2] {
    use std::arch::x86_64::*;

    let [a, b]: [__m128i; 2] = bytemuck::cast([a, b]);
    // SAFETY: every x86-64 CPU has these instructions.
    bytemuck::cast(unsafe {
        match size_of::<T>() {
            1 => [_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)],
            2 => [_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)],
            4 => [_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)],
            _ => [_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)],
        }
    })
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn interleave<T>(a: [u8; REGISTER], b: [u8; REGISTER]) -> [[u8; REGISTER]; 2] {
    let size = size_of::<T>();
    let mut both = [0u8; 2 * REGISTER];
    for ((pair, a), b) in both.chunks_mut(2 * size).zip(a.chunks(size)).zip(b.chunks(size)) {
        pair[..size].copy_from_slice(a);
        pair[size..].copy_from_slice(b);
    }
    bytemuck::cast(both)
}

/// # Safety
/// As for [`matrix`].
#[inline]
unsafe fn one_by_one<T: Copy>(a: Axis, b: Axis, from: *const T, to: *mut T) {
    let (outer, inner) = if a.size <= b.size { (a, b) } else { (b, a) };
    for row in 0..outer.size {
        for column in 0..inner.size {
            // SAFETY: both positions are below their axes' sizes.
            unsafe {
                let element = from.offset(row * outer.from + column * inner.from).read_unaligned();
                to.offset(row * outer.to + column * inner.to).write_unaligned(element);
            }
        }
    }
}
