//! Every shape is some matrices with the axis down their columns. Their height and width choose the loops.

mod columns;
mod rows;

use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

use super::SoftmaxParams;
use crate::layout::Walk;

pub fn cpu<T: VectorFloat>(cx: &CpuContext, x: In<T>, y: Out<T>, p: &SoftmaxParams) -> Result<()> {
    let (x, y, shape @ [_, height, width]) = (x.as_slice(), y.into_slice(), p.fold(x)?);
    if x.is_empty() {
        return Ok(());
    }
    let walk = Walk::of::<T>(shape, 3);
    if width > 1 {
        region!(cx, "other axis", {
            match walk {
                Walk::Tiles(shape) => tiles(cx, x, y, shape),
                Walk::Folded => columns::folded(cx, x, y, height, width),
                _ => columns::in_strips(cx, x, y, height, width),
            }
        })
    } else {
        region!(cx, "last axis", {
            match walk {
                Walk::Tiles(shape) => tiles(cx, x, y, shape),
                _ => rows::softmax(cx, x, y, height),
            }
        })
    }
}

/// An exponential costs about as much as this many cheap elements.
const fn cost<T: VectorFloat>() -> usize {
    if size_of::<T::Wide>() == 4 { 3 } else { 10 }
}

fn tiles<T: VectorFloat>(cx: &CpuContext, x: &[T], y: &mut [T], [height, width]: [usize; 2]) -> Result<()> {
    let size = height * width;
    cx.parallel_rows(x.len() / size, grain(2 * cost::<T>() * size), (x, y), |_, (x, y)| {
        let mut tile = Tile::try_new([height, width], x.len())?;
        vectorize!(simd => for (x, y) in x.chunks(tile.capacity()).zip(y.chunks_mut(tile.capacity())) {
            map(simd, x, &mut Writer::cached(tile.refill(x.len())), |x| x);
            let (exponentials, scales) = exponentiate::<T::Wide>(&mut tile);
            map(simd, (exponentials, scales), &mut Writer::cached(y), |(e, scale)| e * scale);
        });
        Ok(())
    })
}

/// Gives `exp(x - max)` of each element, and one over the sum of those in its column.
fn exponentiate<W: VectorReal>(tile: &mut Tile<W>) -> (&[W], &[W]) {
    tile.maxima();
    let (values, shifts) = tile.spread();
    vectorize!(simd => update(simd, values, shifts, |x, shift| exp_nonpositive(x - shift)));
    let sums = tile.sums();
    vectorize!(simd => map_in_place(simd, sums, |sum| W::splat(simd, 1.0) / sum));
    let (values, scales) = tile.spread();
    (values, scales)
}
