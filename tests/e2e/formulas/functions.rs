//! Each function against the standard library's, over its whole range, and with infinities and NaN.

use opdock_formula::prelude::*;
use opdock_host::Host;
use opdock_tests::call;

use super::terms::{Random, apply};
use super::{erf, numbers, rounded};

opdock_sdk::plugin!(name = "functions", export = false);
opdock_sdk::register!(all);

type Reference = fn(f64, f64) -> f64;

const UNARY: [(&str, Reference); 10] = [
    ("abs", |x, _| x.abs()),
    ("exp", |x, _| x.exp()),
    ("log", |x, _| x.ln()),
    ("sqrt", |x, _| x.sqrt()),
    ("rsqrt", |x, _| 1.0 / x.sqrt()),
    ("tanh", |x, _| x.tanh()),
    ("erf", |x, _| erf(x)),
    ("sigmoid", |x, _| 1.0 / (1.0 + (-x).exp())),
    ("sin", |x, _| x.sin()),
    ("cos", |x, _| x.cos()),
];

const BINARY: [(&str, Reference); 4] = [
    ("div", |a, b| a / b),
    ("pow", f64::powf),
    ("min", |a, b| if a.is_nan() || b.is_nan() { f64::NAN } else { a.min(b) }),
    ("max", |a, b| if a.is_nan() || b.is_nan() { f64::NAN } else { a.max(b) }),
];

fn declare(name: &'static str, operands: usize) -> CustomOp {
    let op = CustomOp::new(name).input(Arg::new("a")).input(Arg::new("b").like("a")).output(Arg::new("y"));
    op.formula(FLOATS, |a: Expr, b: Expr| apply(name, &[a, b][..operands]))
}

fn all() -> CustomOp {
    let ops = UNARY.iter().map(|(name, _)| declare(name, 1)).chain(BINARY.iter().map(|(name, _)| declare(name, 2)));
    ops.fold(declare("amax", 1), CustomOp::companion)
}

/// Every pair of the special values, and then numbers of all sizes, in runs of one sign and size.
fn operands() -> [Vec<f64>; 2] {
    let special =
        [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, 1e-40, 1e30, -1e30, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    let mut a: Vec<f64> = special.iter().flat_map(|&value| special.map(|_| value)).collect();
    let mut b = special.repeat(special.len());
    let mut random = Random(0);
    for size in [1e-20, 1e-3, 1.0, 2.0, 10.0, 80.0, 8000.0, 1e6, 1e20].into_iter().flat_map(|size| [size, -size]) {
        a.extend((0..96).map(|_| size * random.below(1 << 50) as f64 / (1u64 << 50) as f64));
        b.extend(random.values(96));
    }
    [a, b]
}

pub fn check_on(device: Device) {
    let plugin = Host::new().link(PLUGIN).unwrap();
    let types =
        [(DType::F32, f32::EPSILON.into(), f32::MIN_POSITIVE.into()), (DType::F64, f64::EPSILON, f64::MIN_POSITIVE)];
    for (dtype, epsilon, smallest) in types {
        let [a, b] = operands().map(|values| rounded(&[values.len()], &values, dtype).to_device(device).unwrap());
        for (name, reference) in UNARY.into_iter().chain(BINARY) {
            let results = numbers(&call(&plugin.op(name).unwrap().bind([]).unwrap(), &[&a, &b]));
            for ((a, b), actual) in numbers(&a).into_iter().zip(numbers(&b)).zip(results) {
                let exact = reference(a, b);
                let expected = if dtype == DType::F32 { f64::from(exact as f32) } else { exact };
                let is_close =
                    expected.is_finite() && (actual - exact).abs() <= 4.0 * epsilon * exact.abs() + 2.0 * smallest;
                let is_same = actual == expected || actual.is_nan() && expected.is_nan();
                assert!(is_close || is_same, "{name}({a:e}, {b:e}) in {dtype} is {actual:e}, not {expected:e}");
            }
        }

        // A NaN anywhere in a row is its maximum.
        let amax = plugin.op("amax").unwrap().bind([]).unwrap();
        for width in [3, 37, 700, 17_000] {
            let mut rows = vec![f64::NEG_INFINITY; 4 * width];
            for at in [0, width + width / 2, 3 * width - 1] {
                rows[at] = f64::NAN;
            }
            let rows = rounded(&[4, width], &rows, dtype).to_device(device).unwrap();
            assert_eq!(format!("{:?}", numbers(&call(&amax, &[&rows, &rows]))), "[NaN, NaN, NaN, -inf]");
        }
    }
}

#[test]
fn functions_are_accurate_and_treat_special_values_as_pytorch_does() {
    check_on(Device::Cpu);
}
