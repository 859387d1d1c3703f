//! Inputs of different dtypes, and indices that the kernel must check.

use opdock_sdk::bytemuck::{cast, cast_slice, cast_slice_mut};
use opdock_sdk::cpu::WorkMeter;
use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

opdock_sdk::register!(index_add);

/// Going to the row that an index names costs about as much as this many elements.
const JUMP: usize = 16;

/// With fewer than one index for this many rows, sorting them costs less than converting all rows.
const SPARSE: usize = 16;

params! {
    struct IndexAddParams {
        /// The axis that `index` selects along. A negative one counts from the back.
        axis: i64 = 0,
    }
}

fn index_add() -> CustomOp {
    CustomOp::new("index_add")
        .description("Adds slice `i` of `src` to slice `index[i]` of `x`. An index may repeat.")
        .input(Arg::new("x"))
        .input(Arg::new("index").shape("[n]").description("Each is at least 0, and less than the size of the axis."))
        .input(Arg::new("src").dtype_of("x").description("It has the shape of `x`, but `n` along the axis."))
        .output(Arg::new("y").like("x").reuses("x"))
        .params::<IndexAddParams>()
        .infer_shape(index_add_shape)
        .independent_except("axis")
        .compute(Cpu, kernels!(index_add_cpu: (f32, i64), (f64, i64), (i32, i64), (i64, i64)))
        .compute(Cpu, kernels!(index_add_cpu: (f32, i32), (f64, i32), (i32, i32), (i64, i32)))
        .compute(Cpu, kernels!(index_add_narrow_cpu: (f16, i64), (bf16, i64), (f16, i32), (bf16, i32)))
}

fn index_add_shape(cx: &Infer, p: &IndexAddParams) -> Result<Shape> {
    let (x, src, count) = (cx.input("x")?, cx.input("src")?, cx.input("index")?.dim(0)?);
    let axis = x.axis(p.axis)?;
    require!(
        src.matches_except(x, axis)? && src.dim(p.axis)?.equals(count)?,
        "`src` has shape {:?}, but needs that of `x`, {:?}, with size {count} in axis {axis}",
        src.shape(),
        x.shape()
    );
    Ok(x.shape())
}

fn index_add_cpu<T: Number, I: IndexElement>(
    cx: &CpuContext,
    x: InOut<T>,
    index: In<I>,
    src: In<T>,
    p: &IndexAddParams,
) -> Result<()> {
    let shape = Matrices::of(&x, &index, p)?;
    shape.in_blocks(cx, x, src, |y, src, meter| shape.add(y, src, meter))
}

/// A 16-bit sum stops growing at 2,048 or 256 times its terms. So all terms of an element are added up in f32, together.
fn index_add_narrow_cpu<T: VectorFloat<Lane = f32>, I: IndexElement>(
    cx: &CpuContext,
    x: InOut<T>,
    index: In<I>,
    src: In<T>,
    p: &IndexAddParams,
) -> Result<()> {
    let shape = Matrices::of(&x, &index, p)?;
    if shape.width < T::LANES && shape.height / SPARSE <= index.len() {
        return shape.in_blocks(cx, x, src, |y, src, meter| shape.add_widened(y, src, meter));
    }
    let mut moves = memory::collect(index.iter().copied().zip(0usize..))?;
    cx.sort_unstable_by(&mut moves, Ord::cmp)?;
    shape.in_blocks(cx, x, src, |y, src, meter| {
        shape.pairs(y, src).try_for_each(|(y, src)| add_sorted(y, src, &moves, shape.width, meter))
    })
}

/// `x` and `src` as matrices, whose rows are the slices along the axis.
#[derive(Clone, Copy)]
struct Matrices<'a, I> {
    count: usize,
    /// Of one in `x`. One in `src` has a row for each index.
    height: usize,
    width: usize,
    index: &'a [I],
}

impl<'a, I: IndexElement> Matrices<'a, I> {
    fn of<T: Element>(x: &InOut<T>, index: &'a [I], p: &IndexAddParams) -> Result<Self> {
        let [count, height, width] = x.around(x.axis(p.axis)?);
        // All are checked first, so that a call in place that fails leaves `x` as it was.
        index.iter().try_for_each(|index| index.checked(height).map(drop)).context("`index`")?;
        Ok(Self { count, height, width, index })
    }

    /// Gives `add` some matrices of the result, which holds `x`, and as many of `src`. None is empty.
    fn in_blocks<T: Element>(
        &self,
        cx: &CpuContext,
        x: InOut<T>,
        src: In<T>,
        add: impl Fn(&mut [T], &[T], &mut WorkMeter) -> Result<()> + Sync,
    ) -> Result<()> {
        cx.parallel_rows(self.count, grain((self.height + self.index.len()) * self.width), (x, src), |_, (x, src)| {
            let y = x.into_slice();
            if src.is_empty() { Ok(()) } else { add(y, src, &mut cx.work_meter()) }
        })
    }

    fn pairs<'b, T>(&self, y: &'b mut [T], src: &'b [T]) -> impl Iterator<Item = (&'b mut [T], &'b [T])> {
        y.chunks_mut(self.height * self.width).zip(src.chunks(self.index.len() * self.width))
    }

    fn add<T: Number>(&self, y: &mut [T], src: &[T], meter: &mut WorkMeter) -> Result<()> {
        let Self { width, index, .. } = *self;
        let add_elements = |y: &mut [T], index: &[I], src: &[T]| {
            index.iter().zip(src).for_each(|(at, &src)| y[at.to_usize()] = y[at.to_usize()].wrapping_add(src));
        };
        // The loop that made the block asks often enough whether to stop, unless one matrix is large.
        if width == 1 && index.len() <= GRAIN {
            self.pairs(y, src).for_each(|(y, src)| add_elements(y, index, src));
            return Ok(());
        }
        for (y, src) in self.pairs(y, src) {
            if width == 1 {
                for (index, src) in index.chunks(GRAIN).zip(src.chunks(GRAIN)) {
                    meter.add(src.len() * JUMP)?;
                    add_elements(y, index, src);
                }
                continue;
            }
            for (index, src) in index.iter().zip(src.chunks(width)) {
                meter.add(width + JUMP)?;
                y[index.to_usize() * width..].iter_mut().zip(src).for_each(|(y, &src)| *y = y.wrapping_add(src));
            }
        }
        Ok(())
    }

    /// Converts a few whole matrices at a time to f32, and back.
    fn add_widened<T: VectorFloat<Lane = f32>>(&self, y: &mut [T], src: &[T], meter: &mut WorkMeter) -> Result<()> {
        let sizes = [self.height, self.index.len()].map(|rows| rows * self.width);
        let at_once = (Caches::get().first / size_of::<f32>() / (sizes[0] + sizes[1])).clamp(1, y.len() / sizes[0]);
        let mut sums = memory::filled(at_once * sizes[0], 0.0f32)?;
        let mut terms = memory::filled(at_once * sizes[1], 0.0f32)?;
        for (y, src) in y.chunks_mut(sums.len()).zip(src.chunks(terms.len())) {
            let (sums, terms) = (&mut sums[..y.len()], &mut terms[..src.len()]);
            convert(y, sums, meter)?;
            convert(src, terms, meter)?;
            self.add(sums, terms, meter)?;
            write_back(sums, y, meter)?;
        }
        Ok(())
    }
}

fn convert<A: VectorFloat, B: VectorFloat<Lane = A::Lane>>(
    from: &[A],
    to: &mut [B],
    meter: &mut WorkMeter,
) -> Result<()> {
    let mut to = Writer::cached(to);
    for from in from.chunks(GRAIN) {
        meter.add(from.len())?;
        vectorize!(simd => map(simd, from, &mut to, |value| value));
    }
    Ok(())
}

/// A NaN would stay one whatever was added, so it is left as it is. Then a row that no index names keeps all its bits.
fn write_back<T: VectorFloat<Lane = f32>>(sums: &[f32], y: &mut [T], meter: &mut WorkMeter) -> Result<()> {
    const TILE: usize = 1024;

    let (mut rounded, infinity) = ([T::ZERO; TILE], cast::<T, u16>(T::narrow(f32::INFINITY)));
    for (sums, y) in sums.chunks(TILE).zip(y.chunks_mut(TILE)) {
        convert(sums, &mut rounded[..y.len()], meter)?;
        for (old, &new) in cast_slice_mut::<T, u16>(y).iter_mut().zip(cast_slice(&rounded)) {
            *old = if *old & 0x7fff > infinity { *old } else { new };
        }
    }
    Ok(())
}

/// `moves` has each row of `src` with the row of `y` that it is added to, sorted by the latter.
fn add_sorted<T: VectorFloat<Lane = f32>, I: IndexElement>(
    y: &mut [T],
    src: &[T],
    moves: &[(I, usize)],
    width: usize,
    meter: &mut WorkMeter,
) -> Result<()> {
    const TILE: usize = 128;

    let groups = moves.chunk_by(|(to, _), (next_to, _)| to == next_to);
    if width < T::LANES {
        for group in groups {
            meter.add(group.len() * JUMP)?;
            for (column, y) in y[group[0].0.to_usize() * width..][..width].iter_mut().enumerate() {
                *y = T::narrow(group.iter().fold(y.widen(), |sum, (_, from)| sum + src[from * width + column].widen()));
            }
        }
        return Ok(());
    }
    let mut sums = [0.0f32; TILE];
    vectorize!(simd => {
        for group in groups {
            let row = &mut y[group[0].0.to_usize() * width..][..width];
            for (tile, start) in row.chunks_mut(TILE).zip((0..).step_by(TILE)) {
                meter.add(group.len() * (tile.len() + JUMP))?;
                let sums = &mut sums[..tile.len()];
                map(simd, &*tile, &mut Writer::cached(sums), |y| y);
                for (_, from) in group {
                    update(simd, sums, &src[from * width + start..][..tile.len()], |sum, src| sum + src);
                }
                map(simd, &*sums, &mut Writer::cached(tile), |sum| sum);
            }
        }
        Ok(())
    })
}
