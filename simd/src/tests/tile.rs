//! Tiles of small integers, whose sums are exact in any order.

use super::integers;
use crate::prelude::*;

fn check<W: VectorReal + std::fmt::Debug>(height: usize, width: usize) {
    let x: Vec<W> = integers(3 * height * width).into_iter().map(|x| W::from_f64(x.into())).collect();
    let mut tile = Tile::<W>::try_new([height, width], x.len()).unwrap();
    // What an earlier use has left must not show.
    tile.refill(tile.capacity()).fill(W::from_f64(f64::NAN));

    for x in x.chunks(tile.capacity().min(2 * height * width)) {
        let column =
            |at: usize| x[at / (height * width) * height * width + at % width..].iter().step_by(width).take(height);
        tile.refill(x.len()).copy_from_slice(x);

        tile.maxima();
        let largest = |at| column(at).fold(-W::INFINITY, |largest, &x| if x > largest { x } else { largest });
        assert_eq!(tile.spread().1, (0..x.len()).map(largest).collect::<Vec<_>>(), "{height} by {width}");

        tile.sums().iter_mut().for_each(|sum| *sum += W::ONE);
        let expected: Vec<W> = (0..x.len()).map(|at| column(at).copied().sum::<W>() + W::ONE).collect();
        let (values, sums) = tile.spread();
        assert_eq!((&*values, sums), (x, &expected[..]), "{height} by {width}");
    }
}

#[test]
fn each_element_gets_the_result_of_its_own_column() {
    for height in [1, 2, 3, 8, 15, 16, 17, 33] {
        for width in [1, 2, 7, 8, 9, 16, 17, 35] {
            check::<f32>(height, width);
            check::<f64>(height, width);
        }
    }
}

#[test]
#[should_panic = "no whole matrices"]
fn a_tile_refuses_part_of_a_matrix() {
    Tile::<f32>::try_new([2, 3], 12).unwrap().refill(7);
}
