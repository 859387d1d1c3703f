//! The kernels of `library.cu`: CUDA's math library, device functions, `mma.h` and cooperative groups.

use bytemuck::{Pod, cast_slice_mut};
use half::f16;
use opdock_emulator::{Argument, Fault, FaultKind, Shape};

fn run<X: Pod, Y: Pod>(kernel: &str, threads: usize, x: &[X], results: usize) -> Result<Vec<Y>, Box<Fault>> {
    let mut x = x.to_vec();
    let mut y = vec![Y::zeroed(); results];
    let arguments = &mut [Argument::Memory(cast_slice_mut(&mut x)), Argument::Output(cast_slice_mut(&mut y))];
    opdock_emulator::run(include_str!("library.ptx"), kernel, &Shape::new([1; 3], [threads as u32, 1, 1]), arguments)?;
    Ok(y)
}

/// `narrow` rounds the kernel's constants to its type.
fn assert_functions(x: &[f64], y: &[f64], narrow: fn(f64) -> f64, epsilon: f64) {
    for (&x, actual) in x.iter().zip(y.chunks(9)) {
        let expected = [
            x.sin(),
            x.exp(),
            x.ln(),
            x.powf(narrow(1.7)),
            x.tanh(),
            x.cbrt(),
            x.atan(),
            x % narrow(0.3),
            1.0 / x.sqrt(),
        ];
        for (at, (&actual, expected)) in actual.iter().zip(expected.map(narrow)).enumerate() {
            let is_close = actual == expected || (actual - expected).abs() <= 4.0 * epsilon * expected.abs();
            assert!(is_close, "function {at} of {x:e} is {actual:e}, not {expected:e}");
        }
    }
}

#[test]
fn the_math_library_is_within_its_stated_errors() {
    // The large ones take `sin` through its slow reduction.
    let x: Vec<_> = (-60..70).map(|power| 1.618f32.powi(power)).collect();
    let wide: Vec<_> = x.iter().map(|&x| f64::from(x)).collect();
    assert_functions(&wide, &run("functions_f64", x.len(), &wide, 9 * x.len()).unwrap(), |it| it, f64::EPSILON);
    let y: Vec<f32> = run("functions_f32", x.len(), &x, 9 * x.len()).unwrap();
    let y: Vec<_> = y.into_iter().map(f64::from).collect();
    assert_functions(&wide, &y, |it| f64::from(it as f32), f32::EPSILON.into());
}

#[test]
fn fp8_from_its_header() {
    assert_eq!(run::<f32, f32>("through_fp8", 4, &[17.0, 19.0, -1e6, 0.3], 4).unwrap(), [16.0, 20.0, -448.0, 0.3125]);
}

#[test]
fn recursion_pointers_to_functions_and_constants() {
    let x: Vec<i32> = (0..40).collect();
    let expected = x.iter().map(|n| n * (n + 1) / 2 * if n % 2 == 0 { 2 } else { -1 } + 1000 * (n % 3 + 1));
    assert_eq!(run::<i32, i32>("calls", 40, &x, 40).unwrap(), expected.collect::<Vec<_>>());

    let failed = run::<i32, i32>("calls", 2, &[1, -1], 2).unwrap_err();
    assert!(failed.kind == FaultKind::Trap && failed.detail.contains("`n >= 0` at library.cu"), "{failed}");
    assert!(run::<i32, i32>("calls", 1, &[1 << 20], 1).is_err());
}

#[test]
fn printf_goes_to_stderr() {
    const CHILD: &str = "EMULATOR_TEST_PRINTS";
    if std::env::var_os(CHILD).is_some() {
        return assert_eq!(run::<i32, i32>("prints", 1, &[-7], 1).unwrap(), [7]);
    }
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    let output = again.arg("printf_goes_to_stderr").env(CHILD, "1").output().unwrap();
    assert!(output.status.success());
    assert_eq!(String::from_utf8_lossy(&output.stderr), "-7| 3.14|ab  |ff00000000|1e-05|1.234500e+03|007%\n");
}

#[test]
fn wmma() {
    let values: Vec<_> = (0..40 * 16).map(|at| (at * 7 % 11 - 5) as f32).collect();
    let x: Vec<_> = values.iter().map(|&value| f16::from_f32(value)).collect();
    let dot = |row: usize, column: usize| (0..16).map(|k| values[16 * row + k] * values[16 * (32 + column) + k]).sum();
    let expected: Vec<f32> = (0..256).map(|at| dot(at % 32, at / 32)).collect();
    assert_eq!(run::<f16, f32>("product", 32, &x, 256).unwrap(), expected);
}

#[test]
fn a_whole_grid_meets_in_a_cooperative_launch_and_in_no_other() {
    let mut x: Vec<i32> = (0..5 * 40).collect();
    let mut pass_on = |shape: Shape| {
        let arguments = &mut [Argument::Memory(cast_slice_mut(&mut x)), Argument::Output(&mut [0; 4 * 200])];
        opdock_emulator::run(include_str!("library.ptx"), "pass_on", &shape, arguments).map_err(|fault| fault.kind)
    };
    let shape = Shape::new([5, 1, 1], [40, 1, 1]);
    assert_eq!(pass_on(shape), Err(FaultKind::Trap));
    // Each of these blocks needs a multiprocessor of its own.
    assert_eq!(pass_on(Shape::new([200, 1, 1], [1; 3]).shared_bytes(200_000).cooperative()), Err(FaultKind::Invalid));
    pass_on(shape.cooperative()).unwrap();
    assert!(x.into_iter().eq((80..200).chain(0..80)));
}
