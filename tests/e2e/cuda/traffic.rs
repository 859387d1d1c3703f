//! The example kernels move at most 1.2 times the sectors of their tensors, by the emulator's count with no cache.

use opdock_host::{DType, Tensor, Value, cuda};
use opdock_tests::in_child;

use super::examples::{self, scattered, written_by};
use super::{formulas, on_gpu};

const DTYPES: [DType; 2] = [DType::F32, DType::BF16];

fn floats(dtype: DType, shape: &[usize]) -> Tensor {
    examples::floats(dtype, shape, 1)
}

fn sectors(tensor: &Tensor) -> usize {
    (tensor.len() * tensor.dtype().size()).div_ceil(32)
}

#[derive(Default)]
struct Ratios(Vec<(f64, String)>);

impl Ratios {
    fn print(&self) {
        for (ratio, label) in &self.0 {
            println!("{ratio:.2} {label}");
        }
    }

    /// The least is each input read once, and each output and mutated input written once.
    fn add(&mut self, name: &str, params: &[(&str, Value)], inputs: Vec<Tensor>) {
        self.add_with(name, params, inputs, |least| least);
    }

    fn add_with(
        &mut self,
        name: &str,
        params: &[(&str, Value)],
        inputs: Vec<Tensor>,
        correct: impl Fn(usize) -> usize,
    ) {
        let label = format!("{name} {params:?} of {:?}", inputs[0]);
        let read: usize = inputs.iter().map(sectors).sum();
        cuda::take_traffic().unwrap();
        let written: usize = written_by(name, params, inputs).iter().map(sectors).sum();
        let moved: u64 = cuda::take_traffic().unwrap().iter().map(|it| it.sectors_read + it.sectors_written).sum();
        self.0.push((moved as f64 / correct(read + written) as f64, label));
    }
}

fn assert_at_most(bound: f64, measure: impl Fn(&mut Ratios, DType)) {
    in_child(|| {
        cuda::emulate().unwrap();
        let mut ratios = Ratios::default();
        DTYPES.into_iter().for_each(|dtype| measure(&mut ratios, dtype));
        ratios.print();
        assert!(ratios.0.iter().all(|(ratio, _)| (1.0..=bound).contains(ratio)));
    });
}

fn reductions(ratios: &mut Ratios, dtype: DType, shape @ [rows, d]: [usize; 2]) {
    let x = || floats(dtype, &shape);
    let weight = || floats(dtype, &[d]);
    ratios.add("nn::rms_norm", &[], vec![x(), weight()]);
    ratios.add("nn::rms_norm_backward", &[], vec![x(), x(), weight(), floats(DType::F32, &[rows])]);
    ratios.add("nn::softmax", &[], vec![x()]);
    ratios.add("nn::softmax_backward", &[], vec![x(), x()]);
    ratios.add("llm::add_rms_norm", &[], vec![x(), x(), weight()]);
}

#[test]
fn rows_and_elements() {
    assert_at_most(1.2, |ratios, dtype| {
        for shape in [[999, 3], [130, 40], [67, 77], [33, 1031], [17, 4096], [7, 4097]] {
            let x = || floats(dtype, &shape);
            reductions(ratios, dtype, shape);
            ratios.add("nn::swiglu", &[], vec![x(), x()]);
            ratios.add("nn::swiglu_backward", &[], vec![x(), x(), x()]);
            ratios.add("llm::quantize_fp8", &[], vec![x(), on_gpu(&[], &[1f32])]);
            if dtype == DType::F32 {
                ratios.add("basic::add_one", &[], vec![x()]);
                ratios.add("basic::axpb", &[], vec![x(), x()]);
            }
        }
    });
}

#[test]
fn kernels_from_cub_and_triton() {
    assert_at_most(1.2, |ratios, dtype| {
        if dtype == DType::F32 {
            for shape in [[999, 3], [130, 17], [67, 77], [67, 97], [67, 129], [33, 1031], [7, 4097]] {
                ratios.add("toolkits::row_sums", &[], vec![floats(dtype, &shape)]);
                ratios.add("toolkits::log_sum_exp", &[], vec![floats(dtype, &shape)]);
            }
        }
    });
}

#[test]
fn rows_too_long_for_a_block() {
    assert_at_most(1.2, |ratios, dtype| {
        for shape in [[2, 50_257], [1, 128_256], [7, 32_768]] {
            reductions(ratios, dtype, shape);
        }
    });
}

#[test]
fn kernels_from_formulas() {
    assert_at_most(1.1, |ratios, dtype| {
        let mut add = |op: &str, shape: [usize; 2]| {
            let inputs = formulas::inputs(op, dtype, shape);
            // No gradient depends on the bias.
            let unread = if op == "layer_norm_backward" { sectors(&inputs[3]) } else { 0 };
            ratios.add_with(&format!("formulas::{op}"), &[], inputs, |least| least - unread);
        };
        for shape in [[999, 4], [130, 40], [33, 1031], [7, 4097]] {
            for op in ["gelu", "swiglu_backward", "softmax", "softmax_backward"] {
                add(op, shape);
            }
        }
        add("softmax", [2, 50_257]);
        for shape in [[130, 512], [33, 1031], [7, 4097], [5, 8192]] {
            add("layer_norm", shape);
            add("layer_norm_backward", shape);
        }
    });
}

fn softmax_along_the_middle(ratios: &mut Ratios, dtype: DType, shape: [usize; 3]) {
    let x = || floats(dtype, &shape);
    ratios.add("nn::softmax", &[("axis", 1.into())], vec![x()]);
    ratios.add("nn::softmax_backward", &[("axis", 1.into())], vec![x(), x()]);
}

#[test]
fn columns_that_fit_in_shared_memory() {
    assert_at_most(1.2, |ratios, dtype| {
        for shape in [[300, 5, 3], [3, 1001, 7], [2, 33, 1001], [1, 301, 333], [1, 2048, 64]] {
            softmax_along_the_middle(ratios, dtype, shape);
        }
    });
}

#[test]
fn columns_too_long_for_a_block() {
    assert_at_most(1.2, |ratios, dtype| {
        for shape in [[1, 8192, 32], [1, 2000, 67], [1, 1201, 301]] {
            softmax_along_the_middle(ratios, dtype, shape);
        }
    });
}

#[test]
fn heads() {
    assert_at_most(1.2, |ratios, dtype| {
        for d in [38, 80, 128] {
            let heads = |count| floats(dtype, &[3, count, d]);
            let slots = || on_gpu(&[3], &[2i64, 0, 1]);
            ratios.add("llm::rotary", &[], vec![heads(14), heads(2), slots(), floats(dtype, &[3, d])]);

            // The call fills the caches, and does not read them.
            let cache = || floats(dtype, &[1, 3, 8, d]);
            let unread = 2 * sectors(&cache());
            ratios.add_with("llm::write_cache", &[], vec![cache(), cache(), heads(8), heads(8), slots()], |it| {
                it - unread
            });
        }
        for [group, d] in [[1, 64], [4, 80], [7, 128], [16, 64], [4, 38], [2, 256]] {
            attention(ratios, dtype, [2, group, d], 192);
        }
        // One page, wide heads, and so many pages that they are cut into parts.
        attention(ratios, dtype, [2, 8, 64], 16);
        attention(ratios, dtype, [1, 4, 512], 64);
        attention(ratios, dtype, [1, 4, 576], 64);
        attention(ratios, dtype, [1, 8, 64], 1024);
    });
}

/// Three sequences of whole pages, which fill the cache.
fn attention(ratios: &mut Ratios, dtype: DType, [kv_heads, group, d]: [usize; 3], length: usize) {
    let pages = length / 16;
    let cache = || floats(dtype, &[3 * pages, 16, kv_heads, d]);
    let tables = on_gpu(&[3, pages], &(0..3 * pages as i32).rev().collect::<Vec<_>>());
    let lengths = on_gpu(&[3], &[length as i32; 3]);
    let inputs = vec![floats(dtype, &[3, kv_heads * group, d]), cache(), cache(), tables, lengths];
    ratios.add("llm::paged_attention", &[("scale", 0.1.into())], inputs);
}

fn spmm(ratios: &mut Ratios, [m, k, n]: [usize; 3], in_row: usize) {
    let indices = (m + 1 + m * in_row).div_ceil(8);
    ratios
        .add_with("sparse::spmm", &[], vec![scattered([m, k], in_row), floats(DType::F32, &[k, n])], |it| it + indices);
}

#[test]
fn sparse_products_whose_b_is_kept_in_shared_memory() {
    assert_at_most(1.2, |ratios, dtype| {
        if dtype == DType::F32 {
            spmm(ratios, [256, 256, 256], 16);
            spmm(ratios, [2048, 2048, 1], 16);
            spmm(ratios, [3001, 301, 7], 5);
        }
    });
}

/// `docs/performance.md` says why each of these misses the bound, and has these figures.
#[test]
fn known_misses() {
    in_child(|| {
        cuda::emulate().unwrap();
        let mut ratios = Ratios::default();
        softmax_along_the_middle(&mut ratios, DType::F32, [1, 500_000, 1]);
        attention(&mut ratios, DType::F32, [1, 71, 64], 192);
        attention(&mut ratios, DType::BF16, [2, 16, 38], 16);
        attention(&mut ratios, DType::BF16, [1, 4, 640], 64);
        spmm(&mut ratios, [3001, 301, 77], 5);
        spmm(&mut ratios, [256, 256, 256], 64);
        spmm(&mut ratios, [2048, 2048, 64], 16);
        ratios.print();
        let published = [1.48, 1.66, 1.73, 1.61, 11.50, 1.39, 2.41, 8.40];
        assert!(ratios.0.iter().zip(published).all(|((ratio, _), figure)| (ratio - figure).abs() < 0.01));
    });
}
