//! Inputs of different dtypes, and indices that the kernel must check.

use opdock_sdk::cpu::WorkMeter;
use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

opdock_sdk::register!(index_add);

/// Going to the row that an index names costs about as much as this many elements.
const JUMP: usize = 16;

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
    for_each_matrix(cx, x, &index, src, p, |y, src, width, meter| {
        if width == 1 {
            for (index, src) in index.chunks(GRAIN).zip(src.chunks(GRAIN)) {
                meter.add(src.len() * JUMP)?;
                index.iter().zip(src).for_each(|(at, &src)| y[at.to_usize()] = y[at.to_usize()].wrapping_add(src));
            }
            return Ok(());
        }
        for (index, src) in index.iter().zip(src.chunks(width)) {
            meter.add(width + JUMP)?;
            y[index.to_usize() * width..].iter_mut().zip(src).for_each(|(y, &src)| *y = y.wrapping_add(src));
        }
        Ok(())
    })
}

/// A 16-bit sum stops growing at 2,048 or 256 times its terms. So all terms of an element are added up in f32, together.
fn index_add_narrow_cpu<T: VectorFloat<Lane = f32>, I: IndexElement>(
    cx: &CpuContext,
    x: InOut<T>,
    index: In<I>,
    src: In<T>,
    p: &IndexAddParams,
) -> Result<()> {
    const TILE: usize = 128;

    let mut moves = memory::collect(index.iter().copied().zip(0usize..))?;
    cx.sort_unstable_by(&mut moves, Ord::cmp)?;
    for_each_matrix(cx, x, &index, src, p, |y, src, width, meter| {
        let groups = moves.chunk_by(|(to, _), (next_to, _)| to == next_to);
        if width < T::LANES {
            for group in groups {
                meter.add(group.len() * JUMP)?;
                for (column, y) in y[group[0].0.to_usize() * width..][..width].iter_mut().enumerate() {
                    *y = T::narrow(
                        group.iter().fold(y.widen(), |sum, (_, from)| sum + src[from * width + column].widen()),
                    );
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
    })
}

/// Cuts `x` and `src` into matrices whose rows are the slices along the axis. `add` gets each pair, and their width.
fn for_each_matrix<T: Element, I: IndexElement>(
    cx: &CpuContext,
    x: InOut<T>,
    index: &[I],
    src: In<T>,
    p: &IndexAddParams,
    add: impl Fn(&mut [T], &[T], usize, &mut WorkMeter) -> Result<()> + Sync,
) -> Result<()> {
    let [outer, size, inner] = x.around(x.axis(p.axis)?);
    // All are checked first, so that a call in place that fails leaves `x` as it was.
    index.iter().try_for_each(|index| index.checked(size).map(drop)).context("`index`")?;
    cx.parallel_rows(outer, grain((size + index.len()) * inner), (x, src), |_, (x, src)| {
        let y = x.into_slice();
        if src.is_empty() {
            return Ok(());
        }
        let mut meter = cx.work_meter();
        for (y, src) in y.chunks_mut(size * inner).zip(src.chunks(index.len() * inner)) {
            add(y, src, inner, &mut meter)?;
        }
        Ok(())
    })
}
