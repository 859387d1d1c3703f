//! Reading and copying tensors that have gaps.

use std::sync::Mutex;

use opdock_sdk::prelude::*;
use opdock_sdk::testing::{self, Tensor};
use opdock_sdk::views::Matrix;

#[test]
fn each_element_meets_its_own_output_once() {
    for [rows, width] in [[1, 1], [0, 5], [3, 70], [9000, 3], [40, 1000]] {
        let mut whole = Tensor::new(&[rows, 2 * width], &Vec::from_iter(0..(2 * rows * width) as i64));
        let [left, right] = whole.split(1, [width; 2]);
        let mut y = vec![0; rows * width];
        let task = |[left, right]: [&[i64]; 2], y: &mut [i64]| {
            assert_eq!([left.len(), right.len()], [y.len(); 2]);
            y.iter_mut().zip(left).zip(right).for_each(|((y, left), right)| *y += 3 * left - right);
        };
        testing::cpu().parallel_pieces(100, [left.input(), right.input()], &mut y[..], task).unwrap();

        let position_in_whole = |at: usize| (at / width * 2 * width + at % width) as i64;
        assert_eq!(y, Vec::from_iter((0..y.len()).map(|at| 2 * position_in_whole(at) - width as i64)));
    }
}

#[test]
fn long_runs_are_read_where_they_lie() {
    let mut whole = Tensor::new(&[3, 2000], &[0u8; 6000]);
    let first = whole.values().as_ptr().addr();
    let [left, _] = whole.split(1, [1000; 2]);
    let offsets = Mutex::new(Vec::new());
    let task = |[piece]: [&[u8]; 1], _| offsets.lock().unwrap().push(piece.as_ptr().addr() - first);
    testing::cpu().parallel_pieces(GRAIN, [left.input()], &mut [0u8; 3000][..], task).unwrap();
    assert_eq!(offsets.into_inner().unwrap(), [0, 2000, 4000]);
}

#[test]
fn parts_of_different_lengths_are_an_error() {
    let [two, three] = [2, 3].map(|length| Tensor::new(&[length], &vec![0; length]));
    for (other, length) in [(&three, 2), (&two, 3)] {
        let inputs = [two.strided_input(), other.strided_input()];
        let error = testing::cpu().parallel_pieces(GRAIN, inputs, &mut vec![0; length][..], |_, _| ()).unwrap_err();
        assert!(error.to_string().contains("differ in length"));
    }
}

#[test]
fn rows_of_any_width_are_copied_and_their_gaps_are_left() {
    for width in 0..140 {
        let from = Vec::from_iter((0..3 * (width + 2)).map(|at| (at % 251) as u8));
        let mut to = vec![255; 3 * width + 2];
        Matrix::new([3, width + 2], &from).part(0..3, 0..width).read_with_stride(&mut to, width + 1);
        let rows = Vec::from_iter((0..3).map(|row| &from[row * (width + 2)..][..width]));
        assert_eq!(to, rows.join(&255));
    }
}

#[test]
#[should_panic = "no room for 2 rows of 2"]
fn a_row_past_the_end_is_not_copied() {
    Matrix::new([2, 2], &[0; 4]).read_with_stride(&mut [0; 4], usize::MAX);
}

#[test]
fn a_matrix_gives_only_rows_that_it_has_and_that_have_no_gaps() {
    let mut whole = Tensor::new(&[3, 4], &Vec::from_iter(0..12));
    let [_, right] = whole.split(1, [1, 3]);
    let matrix = right.input::<Strided>().matrix();
    assert_eq!([matrix.contiguous_row(2), matrix.contiguous_row(3)], [Some(&[9, 10, 11][..]), None]);
    assert_eq!(matrix.transposed().contiguous_row(0), None);
    assert_eq!(matrix.transposed().part(1..3, 2..3).contiguous_row(1), Some(&[11][..]));
    assert_eq!(matrix.part(0..3, 3..3).contiguous_row(2), Some(&[][..]));
}

#[test]
#[should_panic = "reaches outside the matrix"]
fn a_part_past_the_edge_is_refused() {
    _ = Matrix::new([2, 2], &[0; 4]).part(0..2, 1..3);
}
