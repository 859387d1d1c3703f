//! What is derived from a formula's declaration, and the mistakes that are refused.

use std::sync::Mutex;

use opdock_formula::prelude::*;
use opdock_host::{BoundOp, CallOptions, ErrorKind, Host, Output};
use opdock_sdk::testing;
use opdock_tests::{assert_error, call, tensor, vector};

use super::numbers;

opdock_sdk::plugin!(name = "declared", export = false);
opdock_sdk::register!(moments, outer, largest, centered, log_sum_exp, power, shifted_mean, inverse_square);

params! {
    struct Switch { centers: bool = false }
}

fn unary() -> CustomOp {
    CustomOp::new("op").input(Arg::new("x")).output(Arg::new("y"))
}

fn moments() -> CustomOp {
    CustomOp::new("moments")
        .input(Arg::new("x").shape("[..., d]"))
        .input(Arg::new("scale").shape("[...]"))
        .output(Arg::new("mean").shape("[...]"))
        .output(Arg::new("sum"))
        .formula(FLOATS, |x: Expr, scale: Expr| ((x * scale).mean(), x.sum()))
        .version(2)
}

fn outer() -> CustomOp {
    let op = CustomOp::new("outer").input(Arg::new("a").shape("[n, 1]")).input(Arg::new("b").shape("[m]"));
    op.output(Arg::new("y")).formula([DType::F64], |a: Expr, b: Expr| a * b)
}

fn largest() -> CustomOp {
    let op = CustomOp::new("largest").input(Arg::new("x")).input(Arg::new("grad_y"));
    op.output(Arg::new("y")).formula(FLOATS, |x: Expr, other: Expr| (x + other).amax())
}

fn centered() -> CustomOp {
    let op = CustomOp::new("centered").input(Arg::new("x")).output(Arg::new("y"));
    op.formula(FLOATS, |x: Expr, p: &Switch| if p.centers { x - x.mean() } else { x })
}

fn log_sum_exp() -> CustomOp {
    let op = CustomOp::new("log_sum_exp").input(Arg::new("x")).output(Arg::new("y").shape("[...]"));
    op.formula(FLOATS, |x: Expr| (x - x.amax()).exp().sum().log() + x.amax())
}

fn power() -> CustomOp {
    let op = CustomOp::new("power").input(Arg::new("base")).input(Arg::new("exponent").like("base"));
    op.output(Arg::new("y")).formula(FLOATS, |base: Expr, exponent: Expr| base.pow(exponent))
}

fn shifted_mean() -> CustomOp {
    let op = CustomOp::new("shifted_mean").input(Arg::new("x").shape("[n, d]")).input(Arg::new("shift").shape("[n]"));
    op.output(Arg::new("y").shape("[n]")).formula(FLOATS, |x: Expr, shift: Expr| (x + shift).mean())
}

fn inverse_square() -> CustomOp {
    CustomOp::new("inverse_square").input(Arg::new("x")).output(Arg::new("y")).formula(FLOATS, |x: Expr| x.pow(-2))
}

fn bind(name: &str) -> BoundOp {
    Host::new().link(PLUGIN).unwrap().op(name).unwrap().bind([]).unwrap()
}

#[test]
fn a_value_for_each_row_may_lack_the_last_axis() {
    let op = bind("moments");
    let x = tensor(&[2, 2], &[1.0, 3.0, 5.0, 7.0f64]);
    let scale = vector(&[10.0, 100.0f64]);
    let inputs = [x.input(), scale.input()];
    let [mean, sum] = <[_; 2]>::try_from(op.call(&inputs).unwrap().into_vec()).unwrap();
    assert_eq!((mean.shape(), numbers(&mean)), (&[2][..], vec![20.0, 600.0]));
    assert_eq!((sum.shape(), numbers(&sum)), (&[2, 1][..], vec![4.0, 12.0]));

    let grad_mean = vector(&[1.0, 2.0f64]);
    let grad_sum = tensor(&[2, 1], &[0.5, 0.25f64]);
    let gradients =
        op.backward(&inputs, &[], &[grad_mean.input(), grad_sum.input()], &["x", "scale"], &CallOptions::new());
    let gradients: Vec<_> = gradients.unwrap().into_vec().iter().map(numbers).collect();
    assert_eq!(gradients, [vec![5.5, 5.5, 100.25, 100.25], vec![2.0, 12.0]]);

    let y = call(&bind("log_sum_exp"), &[&tensor(&[1, 2], &[1000.0, 1000.0f64])]);
    assert_eq!((y.shape(), numbers(&y)), (&[1][..], vec![1000.0 + 2f64.ln()]));
}

#[test]
fn rows_of_nothing_have_a_sum_and_no_maximum() {
    let empty = tensor::<f64>(&[2, 0], &[]);
    let outputs = bind("moments").call(&[empty.input(), vector(&[1.0, 1.0f64]).input()]).unwrap().into_vec();
    assert_eq!(format!("{:?}", outputs.iter().map(numbers).collect::<Vec<_>>()), "[[NaN, NaN], [0.0, 0.0]]");
    assert_error(bind("largest").call(&[empty.input(), empty.input()]), ErrorKind::WrongValue, &["no maximum"]);
}

#[test]
fn what_is_broadcast_over_an_empty_row_has_no_gradient() {
    let ones = vector(&[1.0, 1.0f64]);
    for (x, expected) in [(tensor::<f64>(&[2, 0], &[]), 0.0), (tensor(&[2, 2], &[5.0; 4]), 1.0)] {
        let inputs = [x.input(), ones.input()];
        let gradients = bind("shifted_mean").backward(&inputs, &[], &[ones.input()], &["shift"], &CallOptions::new());
        assert_eq!(numbers(&gradients.unwrap().into_vec()[0]), [expected; 2]);
    }
}

#[test]
fn a_fixed_exponent_has_the_slope_of_any_other_at_zero_and_infinity() {
    let x = vector(&[0.0, -0.0, f64::INFINITY, 2.0]);
    let grad_y = vector(&[1.0f64; 4]);
    let gradients = bind("inverse_square").backward(&[x.input()], &[], &[grad_y.input()], &["x"], &CallOptions::new());
    assert_eq!(numbers(&gradients.unwrap().into_vec()[0]), [f64::NEG_INFINITY, f64::INFINITY, 0.0, -0.25]);
}

#[test]
fn an_exponent_of_zero_gives_no_slope_but_a_mixed_derivative() {
    let base = vector(&[4.0, 0.0f64]);
    let [zeros, ones] = [0.0, 1.0f64].map(|value| vector(&[value; 2]));
    let inputs = [&ones, &base, &zeros, &ones, &zeros].map(|tensor| tensor.input());
    let output = |name, inputs, count, wanted| {
        let mut requests: Vec<_> =
            (0..count).map(|at| if at == wanted { Output::Allocate } else { Output::Skip }).collect();
        numbers(&bind(name).call_with(inputs, &mut requests, &CallOptions::new()).unwrap().into_vec()[0])
    };
    assert_eq!(output("power_backward", &inputs[..3], 2, 0), [0.0, 0.0]);
    // The derivative of `e * b^(e - 1)` by `e` is `1 / b` there.
    assert_eq!(output("power_double_backward", &inputs, 3, 2)[0], 0.25);
}

#[test]
fn independent_axes_and_sums_over_them_are_derived() {
    let summed = |name| bind(name).schema().outputs.iter().map(|output| output.summed).collect::<Vec<_>>();
    assert_eq!(bind("moments").schema().independent, ["..."]);
    assert_eq!(summed("moments_backward"), [false, false]);
    assert_eq!(bind("outer_double_backward").schema().independent, ["n", "m"]);
    assert_eq!(summed("outer_double_backward"), [false, true, true]);
    let y = call(&bind("outer"), &[&tensor(&[2, 1], &[1.0, 2.0f64]), &vector(&[3.0, 4.0, 5.0f64])]);
    assert_eq!((y.shape(), numbers(&y)), (&[2, 3][..], vec![3.0, 4.0, 5.0, 6.0, 8.0, 10.0]));
}

#[test]
fn calls_that_do_not_fit_are_refused() {
    let [two, three] = [2, 3].map(|length| vector(&vec![0.0f32; length]));
    let failed = bind("largest").call(&[two.input(), three.input()]);
    assert_error(failed, ErrorKind::WrongValue, &["`grad_y` has the shape [3], which does not broadcast with [2]"]);
    let inputs = [two.input(), two.input(), two.input()];
    let failed = bind("largest_backward").call_with(&inputs, &mut [Output::Allocate], &CallOptions::new());
    assert_error(failed, ErrorKind::WrongValue, &["expected the shape [1] for `grad_y_`"]);

    let failed = bind("log_sum_exp").call(&[tensor(&[], &[0.0f32]).input()]);
    assert_error(failed, ErrorKind::WrongValue, &["expected shape [..., d], got []"]);

    let centering = bind("centered").op().bind([("centers", true.into())]).unwrap();
    assert_error(centering.call(&[two.input()]), ErrorKind::Failed, &["with these params, but not with the defaults"]);
}

#[test]
fn a_formula_that_cannot_be_built_says_why() {
    let with = |input: Arg, output: Arg| CustomOp::new("op").input(input).output(output);
    let x = || Arg::new("x");
    let y = || Arg::new("y");
    let same = |x: Expr| x;
    let cases = [
        (unary().formula(FLOATS, |a: Expr, b: Expr| a + b), "takes 2 values, but 1 `.input(..)` come before"),
        (unary().formula(FLOATS, |x: Expr| (x, x)), "returns 2 values, but 1 `.output(..)` come before"),
        (unary().formula(FLOATS, same).input(Arg::new("z")), "every `.input(..)` must come before `.formula(..)`"),
        (unary().formula(FLOATS, same).output(Arg::new("z")), "every `.output(..)` must come before `.formula(..)`"),
        (with(x().shape("[.., d"), y()).formula(FLOATS, same), "input `x`: shape pattern"),
        (unary().formula([DType::I32], same), "not on i32"),
        (with(x().optional(), y()).formula(FLOATS, same), "`x` is `optional`"),
        (with(x(), y().reuses("x")).formula(FLOATS, same), "`y` `reuses` an input"),
        (with(x(), y().dtype(DType::F32)).formula(FLOATS, same), "`y` does not allow f64"),
        (with(x().shape("[n, d]"), y().shape("[n]")).formula(FLOATS, same), "gives output `y` the shape [n, d]"),
        (with(x().shape("[n, d]"), y().shape("[d]")).formula(FLOATS, Expr::sum), "gives output `y` the shape [n, 1]"),
        (unary().formula(FLOATS, |x: Expr| (0..600).fold(x, |x, _| x.sin())), "601 terms, and the limit is 512"),
    ];
    for (op, cause) in cases {
        let error = format!("{:#}", testing::validate([op]).expect_err(cause));
        assert!(error.starts_with("op `op`") && error.contains(cause), "{error}");
    }
}

#[test]
fn patterns_that_do_not_line_up_are_refused() {
    let validate = |x: &str, w: &str| {
        let op = CustomOp::new("op").input(Arg::new("x").shape(x)).input(Arg::new("w").shape(w));
        let op = op.input(Arg::new("free")).output(Arg::new("y"));
        testing::validate([op.formula(FLOATS, |x: Expr, w: Expr, free: Expr| x * w + free)])
    };
    for (x, w, cause) in [
        ("[n, c, h]", "[c]", "`c` of `w` [c] meets `h` of `x` [n, c, h]"),
        ("[n, 3]", "[4]", "`4` of `w` [4] meets `3` of `x` [n, 3]"),
        ("[..., t, d]", "[..., d]", "`...` of `w` [..., d] meets `t` of `x`"),
        ("[..., d]", "[...]", "`...` of `w` [...] meets `d` of `x`"),
    ] {
        let error = format!("{:#}", validate(x, w).expect_err(cause));
        assert!(error.contains(cause), "{error}");
    }
    for (x, w) in [("[n, c, h]", "[c, 1]"), ("[n, 1]", "[n]"), ("[n, d]", "[m, d]"), ("[..., d]", "[d, d]")] {
        validate(x, w).unwrap();
    }
}

#[test]
#[should_panic = "kept from another run of a formula's closure"]
fn a_symbol_cannot_be_smuggled_into_another_formula() {
    let kept = Mutex::new(None);
    for _ in 0..2 {
        let _ = unary().formula(FLOATS, |x: Expr| x + *kept.lock().unwrap().get_or_insert(x));
    }
}
