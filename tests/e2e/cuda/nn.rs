//! The kernels of `nn`, against their formulas in f64.

use opdock_host::{Argument, BoundOp, CallOptions, DType, Output};
use opdock_tests::bind;

use super::placed::{DTYPES, Placed, assert_close, widened};
use super::raw::{self, Graph};
use super::{assert_ran, call_on, hooks, is_emulated, noise, on_cuda, with_multiprocessors};

/// Rows and widths: within a warp, over several, too long for the registers, odd, and empty.
const SHAPES: [[usize; 2]; 12] = [
    [1, 1],
    [67, 3],
    [35, 8],
    [19, 40],
    [5, 576],
    [3, 1031],
    [3, 4096],
    [2, 4097],
    [2, 40_000],
    [1, 33_333],
    [0, 8],
    [3, 0],
];

/// Calls `op` for the outputs that have an expected value, and compares them.
#[track_caller]
fn check(op: &BoundOp, inputs: &[Option<&Placed>], expected: &[Option<&[f64]>], tolerance: f64) {
    let views: Vec<_> = inputs.iter().map(|input| input.map(Placed::view)).collect();
    let arguments: Vec<Argument<_>> = views.iter().map(|view| view.as_ref().into()).collect();
    let mut requests: Vec<_> =
        expected.iter().map(|wanted| wanted.map_or(Output::Skip, |_| Output::Allocate)).collect();
    let outputs = op.call_with(&arguments, &mut requests, &CallOptions::new()).unwrap().into_vec();
    assert_eq!(outputs.len(), expected.iter().flatten().count());
    for (output, expected) in outputs.iter().zip(expected.iter().flatten()) {
        assert_close(&widened(output), expected, tolerance, format_args!("{output:?} from {op:?} of {views:?}"));
    }
}

type Place<'a> = &'a dyn Fn(&[usize], &[f64]) -> Placed;

/// Each dtype with each shape, aligned and not.
fn each_case(mut test: impl FnMut([usize; 2], f64, Place)) {
    for (dtype, tolerance) in DTYPES {
        for (shape, offset) in SHAPES.map(|shape| (shape, 0)).into_iter().chain([([5, 576], 1), ([35, 8], 3)]) {
            test(shape, tolerance, &|shape, data| Placed::new(dtype, shape, data, offset));
        }
    }
}

fn check_rms_norm([forward, backward]: &[BoundOp; 2], shape @ [rows, d]: [usize; 2], tolerance: f64, place: Place) {
    let (x, grad_y) = (noise(rows * d, 1), noise(rows * d, 2));
    let each =
        |f: &dyn Fn(usize, usize, usize) -> f64| (0..rows * d).map(|at| f(at, at / d, at % d)).collect::<Vec<_>>();
    let mean = |of: &[f64]| (0..rows).map(|row| of[row * d..][..d].iter().sum::<f64>() / d as f64).collect::<Vec<_>>();
    let rstd: Vec<_> = mean(&each(&|at, _, _| x[at] * x[at])).iter().map(|mean| (mean + 1e-5).powf(-0.5)).collect();
    let inputs = [place(&shape, &grad_y), place(&shape, &x), Placed::new(DType::F32, &[rows], &rstd, 0)];
    let [placed_grad_y, placed_x, placed_rstd] = inputs.each_ref().map(Some);

    for weight in [None, Some(noise(d, 3))] {
        let placed = weight.as_ref().map(|weight| place(&[d], weight));
        let w = |column: usize| weight.as_ref().map_or(1.0, |weight| weight[column]);
        let y = each(&|at, row, column| x[at] * rstd[row] * w(column));
        check(forward, &[placed_x, placed.as_ref()], &[Some(&y), weight.as_ref().map(|_| &rstd[..])], tolerance);

        let dot = mean(&each(&|at, _, column| grad_y[at] * w(column) * x[at]));
        let grad_x = each(&|at, row, column| rstd[row] * grad_y[at] * w(column) - x[at] * rstd[row].powi(3) * dot[row]);
        let term = |row: usize, column| grad_y[row * d + column] * x[row * d + column] * rstd[row];
        let grad_weight: Vec<f64> = (0..d).map(|column| (0..rows).map(|row| term(row, column)).sum()).collect();
        let gradients = [Some(&grad_x[..]), weight.as_ref().map(|_| &grad_weight[..])];
        // With one column, the gradient is the tiny difference of two terms.
        let tolerance = if d == 1 { tolerance.max(1e-3) } else { tolerance };
        check(backward, &[placed_grad_y, placed_x, placed.as_ref(), placed_rstd], &gradients, tolerance);
    }
}

fn rms_norms() -> [BoundOp; 2] {
    ["nn::rms_norm", "nn::rms_norm_backward"].map(|name| bind(name, []))
}

#[test]
fn rms_norm_and_its_gradients() {
    on_cuda(|| {
        let ops = rms_norms();
        each_case(|shape, tolerance, place| check_rms_norm(&ops, shape, tolerance, place));
    });
}

/// Replaces each line along the middle axis with `f` of that line of both tensors.
fn by_lines([outer, n, inner]: [usize; 3], a: &[f64], b: &[f64], f: fn(Vec<f64>, Vec<f64>) -> Vec<f64>) -> Vec<f64> {
    let mut result = a.to_vec();
    for line in 0..outer * inner {
        let places = || (0..n).map(|at| (line / inner * n + at) * inner + line % inner);
        let values = f(places().map(|at| a[at]).collect(), places().map(|at| b[at]).collect());
        places().zip(values).for_each(|(at, value)| result[at] = value);
    }
    result
}

fn softmax(x: Vec<f64>, _: Vec<f64>) -> Vec<f64> {
    let max = x.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let sum: f64 = x.iter().map(|x| (x - max).exp()).sum();
    x.iter().map(|x| (x - max).exp() / sum).collect()
}

fn softmax_gradient(grad_y: Vec<f64>, y: Vec<f64>) -> Vec<f64> {
    let dot: f64 = grad_y.iter().zip(&y).map(|(grad_y, y)| grad_y * y).sum();
    grad_y.iter().zip(&y).map(|(grad_y, y)| y * (grad_y - dot)).collect()
}

fn check_softmax([forward, backward]: &[BoundOp; 2], shape: [usize; 3], tolerance: f64, place: Place) {
    let count = shape.iter().product();
    let (x, grad_y) = (noise(count, 1), noise(count, 2));
    check(forward, &[Some(&place(&shape, &x))], &[Some(&by_lines(shape, &x, &x, softmax))], tolerance);
    let y: Vec<_> = x.iter().map(|x| x.abs() / 64.0).collect();
    let grad_x = by_lines(shape, &grad_y, &y, softmax_gradient);
    check(backward, &[Some(&place(&shape, &grad_y)), Some(&place(&shape, &y))], &[Some(&grad_x)], tolerance);
}

fn softmaxes() -> [BoundOp; 2] {
    ["nn::softmax", "nn::softmax_backward"].map(|name| bind(name, [("axis", 1.into())]))
}

#[test]
fn softmax_and_its_gradient_along_each_axis() {
    on_cuda(|| {
        let ops = softmaxes();
        each_case(|[rows, d], tolerance, place| {
            // Too long for a block: a row, columns in packs, and odd ones. And strips of whole sectors.
            let large =
                [[1, 120_001, 1], [2, 7500, 16], [1, 1000, 259], [2, 500, 272]].into_iter().filter(|_| d == 576);
            for shape in [[rows, d, 1], [2, d.min(300), rows], [1, rows, d.min(600)]].into_iter().chain(large) {
                check_softmax(&ops, shape, tolerance, place);
            }
        });
    });
}

fn placed_as(dtype: DType) -> impl Fn(&[usize], &[f64]) -> Placed {
    move |shape, data| Placed::new(dtype, shape, data, 0)
}

/// So few multiprocessors need several rounds, and leave a crew with nothing in the last.
#[test]
fn crews_take_lines_in_rounds() {
    with_multiprocessors(7, || {
        let (dtype, tolerance) = DTYPES[0];
        check_rms_norm(&rms_norms(), [35, 14_601], tolerance, &placed_as(dtype));
        assert_ran(&["rms_norm_crews", "both_by_crews"]);
        for shape in [[5, 58_201, 1], [1, 1201, 301]] {
            check_softmax(&softmaxes(), shape, tolerance, &placed_as(dtype));
            assert_ran(&["softmax_crews", "gradient_crews"]);
        }
    });
}

#[test]
fn several_crews_add_up_the_weights_gradient() {
    with_multiprocessors(132, || {
        let (dtype, tolerance) = DTYPES[0];
        check_rms_norm(&rms_norms(), [33, 14_592], tolerance, &placed_as(dtype));
        assert_ran(&["both_by_crews", "weight_gradient"]);
    });
}

#[test]
fn a_graph_replays_a_crew() {
    on_cuda(|| {
        let shape @ [_, n, _] = [1, 60_001, 1];
        let stream = raw::lent_stream();
        let memory = raw::allocate(&vec![0.0; n]);
        let op = bind("nn::softmax", []);
        let (graph, y) = Graph::capture(&stream, || call_on(&stream, &op, &[&raw::lend(memory, &[n])]).unwrap());
        for seed in [1, 2] {
            let x = noise(n, seed);
            raw::write(memory, &x.iter().map(|&value| value as f32).collect::<Vec<_>>());
            graph.replay();
            stream.synchronize().unwrap();
            assert_close(&widened(&y), &by_lines(shape, &x, &x, softmax), DTYPES[0].1, format_args!("replay {seed}"));
            assert_ran(&["softmax_crews"]);
        }
    });
}

#[test]
fn lines_that_no_crew_can_hold_are_read_twice() {
    with_multiprocessors(1, || {
        for (dtype, tolerance) in [DTYPES[0], DTYPES[2]] {
            check_rms_norm(&rms_norms(), [2, 60_001], tolerance, &placed_as(dtype));
            assert_ran(&["input_gradient", "sum_bands"]);
            for shape in [[1, 120_001, 1], [1, 7500, 16], [1, 2000, 67]] {
                check_softmax(&softmaxes(), shape, tolerance, &placed_as(dtype));
            }
            assert_ran(&["softmax_rows", "gradient_rows", "scan_bands", "dot_bands"]);
        }
    });
}

#[test]
fn so_are_lines_whose_cooperative_launch_is_refused() {
    on_cuda(|| {
        if is_emulated() {
            hooks::fail_next(c"cuLaunchKernelEx", 720);
        }
        let (dtype, tolerance) = DTYPES[0];
        check_softmax(&softmaxes(), [1, 60_001, 1], tolerance, &placed_as(dtype));
        assert_ran(&["softmax_rows", "gradient_crews"]);
    });
}

#[test]
fn softmax_of_masked_and_broken_lines() {
    on_cuda(|| {
        let op = bind("nn::softmax", [("axis", 1.into())]);
        for shape @ [_, n, inner] in [[5, 8, 1], [5, 40_000, 1], [5, 58_400, 1], [5, 70, 3]] {
            let mut x = vec![f64::NEG_INFINITY; 5 * n * inner];
            for (row, last) in [-1000.0, 1000.0, f64::NEG_INFINITY, f64::INFINITY, f64::NAN].into_iter().enumerate() {
                x[(row * n + n - 1) * inner..][..inner].fill(last);
            }
            let y = by_lines(shape, &x, &x, softmax);
            assert!(y[0] == 0.0 && y[n * inner - 1] == 1.0 && y[2 * n * inner..].iter().all(|y| y.is_nan()));
            for (dtype, tolerance) in DTYPES {
                check(&op, &[Some(&Placed::new(dtype, &shape, &x, 0))], &[Some(&y)], tolerance);
            }
        }
    });
}

#[test]
fn swiglu_and_its_gradients() {
    on_cuda(|| {
        let (forward, backward) = (bind("nn::swiglu", []), bind("nn::swiglu_backward", []));
        each_case(|shape @ [rows, d], tolerance, place| {
            let [grad_y, mut gate, up] = [1, 2, 3].map(|seed| noise(rows * d, seed));
            // Its exponential overflows.
            gate.iter_mut().skip(2).take(1).for_each(|gate| *gate = -200.0);
            let each = |f: &dyn Fn(usize, f64) -> f64| {
                (0..rows * d).map(|at| f(at, 1.0 / (1.0 + (-gate[at]).exp()))).collect::<Vec<_>>()
            };
            let inputs = [&grad_y, &gate, &up].map(|data| place(&shape, data));
            let inputs = inputs.each_ref().map(Some);
            check(&forward, &inputs[1..], &[Some(&each(&|at, s| gate[at] * s * up[at]))], tolerance);
            let grad_gate = each(&|at, s| grad_y[at] * up[at] * (s + gate[at] * s * (1.0 - s)));
            let grad_up = each(&|at, s| grad_y[at] * gate[at] * s);
            check(&backward, &inputs, &[Some(&grad_gate), None], tolerance);
            check(&backward, &inputs, &[None, Some(&grad_up)], tolerance);
        });
    });
}

#[test]
fn more_than_65535_rows_and_a_small_row() {
    on_cuda(|| {
        // On a GPU the rows are wide enough to get a block each.
        let (rows, d) = (65_540, if super::is_emulated() { 2 } else { 1024 });
        let x = Placed::new(DType::F32, &[rows, d], &vec![1e-4; rows * d], 0);
        check(&bind("nn::rms_norm", []), &[Some(&x)], &[Some(&vec![0.031_607; rows * d])], 1e-5);
        check(&bind("nn::softmax", []), &[Some(&x)], &[Some(&vec![1.0 / d as f64; rows * d])], 1e-6);
    });
}
