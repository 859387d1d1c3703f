//! Each test runs on every path that this CPU has, against scalar code.

use opdock_sdk::{bf16, f16};

use crate::Path;
use crate::prelude::*;

macro_rules! on_each_path {
    ($name:pat, $simd:ident => $body:expr) => {
        for ($name, path) in Path::available() {
            vectorize!(@on path, $simd => $body)
        }
    };
}

mod functions;
mod narrow;
mod products;
mod tile;

fn mapped<S: Simd, A: VectorFloat, B: VectorFloat<Lane = A::Lane>>(
    simd: S,
    x: &[A],
    f: impl Fn(Vector<A, S>) -> Vector<A, S>,
) -> Vec<B> {
    let mut y = vec![B::ZERO; x.len()];
    map(simd, x, &mut Writer::cached(&mut y), f);
    y
}

/// Small integers in no order, so that sums and products are exact in every type.
fn integers(count: usize) -> Vec<f32> {
    (0..count).map(|i| (i * 7 % 23) as f32 - 11.0).collect()
}

fn lengths() -> impl Iterator<Item = usize> {
    (0..50).chain([511, 512, 513, 1024, 1100])
}

fn check_map<S: Simd, T: VectorFloat + PartialEq + std::fmt::Debug>(simd: S, from: fn(f32) -> T) {
    let untouched = from(99.0);
    for count in lengths() {
        let numbers = integers(count + 1);
        let x: Vec<T> = numbers.iter().copied().map(from).collect();
        let products: Vec<T> = numbers.windows(2).map(|pair| from(pair[0] * pair[1])).collect();
        // A total of `usize::MAX` asks for streaming stores.
        for (offset, total) in (0..16).flat_map(|offset| [(offset, 0), (offset, usize::MAX)]) {
            let mut y = vec![untouched; offset + 2 * count + 1];
            Writer::scope(&mut y[offset..], total, |y| {
                map(simd, (&x[..count], &x[1..]), y, |(a, b)| a * b);
                map(simd, (&x[..count], None::<&[T]>), y, |(a, b)| b.unwrap_or(a));
            });
            assert_eq!(y, [&vec![untouched; offset], &products, &x[..count], &[untouched]].concat());
        }
    }
}

#[test]
fn map_writes_exactly_its_elements_at_any_length_and_alignment() {
    on_each_path!(_, simd => {
        check_map(simd, |x| x);
        check_map(simd, f64::from);
        check_map(simd, f16::from_f32);
        check_map(simd, bf16::from_f32);
    });
}

#[test]
fn map_is_right_wherever_its_output_lies_in_a_page() {
    for (count, gap) in lengths().flat_map(|count| [0, 1, 4, 64, 65].map(|gap| (count, gap))) {
        let expected: Vec<f32> = integers(count).iter().map(|x| x + 1.0).collect();
        on_each_path!(name, simd => for total in [0, usize::MAX] {
            let mut memory = integers(4096);
            let (x, y) = memory.split_at_mut(2048 + gap);
            Writer::scope(y, total, |y| map(simd, &x[..count], y, |x| x + 1.0));
            assert_eq!(y, [&expected, &integers(4096)[2048 + gap + count..]].concat(), "{name} {count} {gap}");
        });
    }
}

#[test]
#[should_panic = "wrote past the end"]
fn map_refuses_a_short_output() {
    vectorize!(simd => map(simd, &[1.0f32; 3][..], &mut Writer::cached(&mut [0.0f32; 2]), |x| x));
}

#[test]
#[should_panic = "differ in length"]
fn inputs_must_have_one_length() {
    vectorize!(simd => sum(simd, (&[1.0f32; 3][..], &[1.0f32; 2][..]), |(a, b)| a * b));
}

#[test]
fn reductions_see_each_element_once() {
    for count in lengths() {
        let x = integers(count);
        let wide: Vec<f64> = x.iter().map(|&x| f64::from(x) - 20.0).collect();
        on_each_path!(name, simd => {
            let squares: f32 = x.iter().map(|x| x * x + 1.0).sum();
            assert_eq!(sum(simd, &x[..], |x| x * x + 1.0), f64::from(squares), "{name} {count}");
            assert_eq!(sum(simd, &wide[..], |x| x), wide.iter().sum::<f64>(), "{name} {count}");
            assert_eq!(max(simd, &wide), wide.iter().copied().fold(f64::NEG_INFINITY, f64::max), "{name} {count}");
        });
    }
}

#[test]
fn loops_in_place_and_with_a_sum_change_each_element_once() {
    for count in lengths() {
        let x = integers(count);
        let plus = |step: f32| x.iter().map(|x| x + step).collect::<Vec<_>>();
        on_each_path!(name, simd => {
            let mut y = vec![99.0f32; count];
            let total = map_and_sum(simd, &x[..], &mut y, |x| x + 1.0);
            assert_eq!((total, &y), (plus(1.0).iter().sum::<f32>().into(), &plus(1.0)), "{name} {count}");
            map_in_place(simd, &mut y, |y| y + 1.0);
            assert_eq!(y, plus(2.0), "{name} {count}");
            update(simd, &mut y, &x[..], |y, x| y + y - x);
            assert_eq!(y, plus(4.0), "{name} {count}");
        });
    }
}

#[test]
fn the_maximum_is_found_wherever_it_lies() {
    for place in 0..150 {
        let mut x = integers(150);
        x[place] = 12.0;
        on_each_path!(name, simd => assert_eq!(max(simd, &x), 12.0, "{name} {place}"));
    }
}

#[test]
fn rounding_errors_do_not_grow_with_the_length() {
    let x = vec![0.1f32; 1 << 18];
    let error = |total: f64, count: usize| (total / (f64::from(0.1f32) * count as f64) - 1.0).abs();
    on_each_path!(name, simd => {
        assert!(error(sum(simd, &x[..], |x| x), x.len()) < 3e-7, "{name}");
        let mut columns = ColumnSums::<f32>::new(19);
        (0..5000).for_each(|_| columns.add(simd, &x[..19], |x| x));
        assert!(columns.into_totals().iter().all(|&total| error(total, 5000) < 3e-7), "{name}");
    });
}

fn check_conversion<S: Simd, T: VectorFloat<Lane = f32>>(simd: S, to_f32: fn(T) -> f32, from_f32: fn(f32) -> T) {
    let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
    let all: Vec<T> = (0..=u16::MAX).map(bytemuck::cast).collect();
    let unpacked: Vec<f32> = mapped(simd, &all, |x| x);
    assert!(all.iter().zip(&unpacked).all(|(&x, &y)| same(to_f32(x), y)));

    // Every tie, the values next to it, and NaNs that rounding would carry into numbers.
    let ties = unpacked.windows(2).map(|pair| (pair[0] / 2.0 + pair[1] / 2.0).to_bits());
    let near = ties.flat_map(|tie| [tie.wrapping_sub(1), tie, tie.wrapping_add(1)]);
    let x: Vec<f32> = near.chain([0x7f80_0001, 0x7fff_ffff, 0xffff_ffff, 0x7f7f_ffff]).map(f32::from_bits).collect();
    for (&x, y) in x.iter().zip(mapped(simd, &x, |x| x)) {
        assert!(same(to_f32(from_f32(x)), to_f32(y)), "{x:e}");
    }
}

#[test]
fn conversion_agrees_with_half_on_every_value_and_tie() {
    on_each_path!(_, simd => {
        check_conversion(simd, f16::to_f32, f16::from_f32);
        check_conversion(simd, bf16::to_f32, bf16::from_f32);
    });
}

fn check_exp<S: Simd, W: VectorReal>(simd: S, [low, high]: [f64; 2], epsilon: f64) {
    let steps = 50_000;
    let x: Vec<W> = (0..=steps).map(|i| W::from_f64(low + (high - low) * f64::from(i) / f64::from(steps))).collect();
    for (x, y) in x.iter().zip(mapped::<S, W, W>(simd, &x, exp)) {
        assert!((y.to_f64() / x.to_f64().exp() - 1.0).abs() <= 2.0 * epsilon, "exp({x}) = {y:e}");
    }

    let x = [0.0, f64::NEG_INFINITY, -1e30, 2.0 * low, high + 0.01, 1e30, f64::INFINITY, f64::NAN].map(W::from_f64);
    let y: Vec<f64> = mapped::<S, W, W>(simd, &x, exp).into_iter().map(W::to_f64).collect();
    assert_eq!(y[..7], [1.0, 0.0, 0.0, 0.0, f64::INFINITY, f64::INFINITY, f64::INFINITY]);
    assert!(y[7].is_nan());
}

#[test]
fn exp_is_accurate_over_its_whole_range() {
    on_each_path!(_, simd => {
        check_exp::<_, f32>(simd, [-86.9, 88.72], f32::EPSILON.into());
        check_exp::<_, f64>(simd, [-708.0, 709.78], f64::EPSILON);
    });
}

#[test]
fn a_path_can_be_named_and_the_best_is_the_default() {
    assert!(matches!(crate::path::choose("portable"), Path::Portable(_)));
    #[cfg(target_arch = "x86_64")]
    assert_eq!(!matches!(crate::path::choose(""), Path::Portable(_)), is_x86_feature_detected!("avx2"));
    #[cfg(target_arch = "aarch64")]
    assert!(crate::vectorize!(simd => simd.level().as_neon().is_some()));
}
