//! The same launches of every example kernel, on the driver under test and on the emulator that is linked in.
//!
//! On a GPU this tests the emulator. With no GPU both sides are the emulator, reached in its two ways.

use std::process::Command;
use std::{env, fs};

use opdock_host::{DType, Device, Tensor, Value, cuda};
use opdock_tests::{is_stress, skip, tensor, vector};

use super::examples::{floats, scattered, written_by};
use super::placed::{DTYPES, widened};
use super::{GPU, on_cuda, on_gpu, values};

/// Where the second process leaves the emulator's results.
const RESULTS: &str = "OPDOCK_TEST_EMULATED_RESULTS";

/// Each tensor that a call wrote: what it is, its tolerance, and the bits of its values as f64.
type Results = Vec<(String, f64, Vec<u64>)>;

fn numbers(tensor: &Tensor) -> Vec<f64> {
    let bytes = || tensor.to_device(Device::Cpu).unwrap().bytes().unwrap().to_vec();
    match tensor.dtype() {
        DType::F32 | DType::F16 | DType::BF16 => widened(tensor),
        DType::F64 => values(tensor),
        _ => bytes().into_iter().map(f64::from).collect(),
    }
}

struct Calls {
    results: Results,
    tolerance: f64,
}

impl Calls {
    fn run(&mut self, name: &str, params: &[(&str, Value)], inputs: Vec<Tensor>) {
        let label = format!("{name} of {inputs:?}");
        for written in &written_by(name, params, inputs) {
            self.results.push((
                label.clone(),
                self.tolerance,
                numbers(written).into_iter().map(f64::to_bits).collect(),
            ));
        }
    }

    fn nn(&mut self, dtype: DType) {
        for shape @ [rows, d] in [[9, 40], [3, 1031], [2, 4096]] {
            let [a, b, c] = [1, 2, 3].map(|seed| move || floats(dtype, &shape, seed));
            let weight = || floats(dtype, &[d], 4);
            self.run("nn::rms_norm", &[], vec![a(), weight()]);
            self.run("nn::rms_norm_backward", &[], vec![a(), b(), weight(), floats(DType::F32, &[rows], 5)]);
            self.run("nn::swiglu", &[], vec![a(), b()]);
            self.run("nn::swiglu_backward", &[], vec![a(), b(), c()]);
            for axis in [0, 1] {
                self.run("nn::softmax", &[("axis", axis.into())], vec![a()]);
                self.run("nn::softmax_backward", &[("axis", axis.into())], vec![a(), b()]);
            }
            self.run("llm::add_rms_norm", &[], vec![a(), b(), weight()]);
            self.run("llm::quantize_fp8", &[], vec![a(), on_gpu(&[], &[0.01f32])]);
        }
    }

    fn long_lines(&mut self, dtype: DType) {
        let x = |seed| floats(dtype, &[7500, 16], seed);
        self.run("nn::softmax", &[("axis", 0.into())], vec![x(1)]);
        self.run("nn::softmax_backward", &[("axis", 0.into())], vec![x(1), x(2)]);
        let x = |seed| floats(dtype, &[1, 60_000], seed);
        let weight = || floats(dtype, &[60_000], 4);
        self.run("nn::rms_norm", &[], vec![x(1), weight()]);
        self.run("nn::rms_norm_backward", &[], vec![x(1), x(2), weight(), floats(DType::F32, &[1], 5)]);
        self.run("llm::add_rms_norm", &[], vec![x(1), x(2), weight()]);
    }

    fn attention(&mut self, dtype: DType) {
        for (group, d) in [(2, 6), (2, 64), (2, 136), (9, 32), (1, 264)] {
            let heads = |count, seed| floats(dtype, &[2, count, d], seed);
            let cache = |seed| floats(dtype, &[40, 16, 2, d], seed);
            let positions = || on_gpu(&[2], &[4i64, 1]);
            self.run("llm::rotary", &[], vec![heads(4, 1), heads(2, 2), positions(), floats(dtype, &[5, d], 3)]);
            self.run("llm::write_cache", &[], vec![cache(1), cache(2), heads(2, 3), heads(2, 4), positions()]);
            // One length that a block takes alone, and one that is split.
            for length in [37, 600] {
                let blocks = (length as usize).div_ceil(16);
                let tables: Vec<_> = (0..2 * blocks as i32).map(|at| at * 7 % 40).collect();
                let lengths = on_gpu(&[2], &[length, 5]);
                let inputs = vec![heads(2 * group, 1), cache(2), cache(3), on_gpu(&[2, blocks], &tables), lengths];
                self.run("llm::paged_attention", &[("scale", 0.05.into())], inputs);
            }
        }
    }

    fn others(&mut self) {
        let matrix = |dtype, seed| floats(dtype, &[33, 33], seed);
        for dtype in [DType::F32, DType::F64] {
            for width in [1, 7, 64] {
                let stored = floats(dtype, &[5], 1).to_device(Device::Cpu).unwrap();
                let narrow = Tensor::csr([3, 4], vector(&[0, 3, 3, 5]), vector(&[0, 1, 3, 1, 2]), stored.clone());
                let wide = Tensor::csr([3, 4], vector(&[0i64, 3, 3, 5]), vector(&[0i64, 1, 3, 1, 2]), stored);
                for a in [narrow, wide] {
                    self.run(
                        "sparse::spmm",
                        &[],
                        vec![a.unwrap().to_device(GPU).unwrap(), floats(dtype, &[4, width], 2)],
                    );
                }
            }
        }
        for width in [3, 77] {
            self.run("sparse::spmm", &[], vec![scattered([50, 40], 9), floats(DType::F32, &[40, width], 2)]);
        }
        self.run("basic::add_one", &[], vec![matrix(DType::F32, 1)]);
        self.run("basic::add_one", &[], vec![on_gpu(&[77], &[255u8; 77])]);
        self.run("basic::add_one", &[], vec![on_gpu(&[77], &[-1i32; 77])]);
        self.run("basic::add_one", &[], vec![on_gpu(&[77], &[u32::MAX as i64; 77])]);
        self.run("basic::axpb", &[("alpha", 0.3.into())], vec![matrix(DType::F32, 1), matrix(DType::F32, 2)]);
        self.run("basic::matmul_scale", &[], vec![matrix(DType::F32, 1), matrix(DType::F32, 2)]);
        self.run("basic::full", &[("shape", vec![77i64].into()), ("value", 3.into()), ("device", GPU.into())], vec![]);

        self.run("toolkits::row_sums", &[], vec![matrix(DType::F32, 1)]);
        self.run("toolkits::log_sum_exp", &[], vec![matrix(DType::F32, 1)]);
        self.run("toolkits::matmul", &[], vec![floats(DType::F16, &[70, 72], 1), floats(DType::F16, &[9, 72], 2)]);

        // The host's own kernel.
        let source = tensor(&[6], &[1f32, 2.0, 3.0, 4.0, 5.0, 6.0]).to_device(GPU).unwrap();
        let transposed = source.strided(&[3, 2], &[1, 3], 0).unwrap().to_tensor().unwrap();
        self.run("basic::add_one", &[], vec![transposed]);
    }
}

fn results() -> Results {
    let mut calls = Calls { results: Vec::new(), tolerance: 1e-5 };
    calls.others();
    for (dtype, tolerance) in DTYPES {
        calls.tolerance = tolerance;
        calls.nn(dtype);
        calls.attention(dtype);
    }
    calls.tolerance = 1e-5;
    calls.long_lines(DType::F32);
    calls.results
}

#[test]
fn the_emulator_gives_the_devices_results() {
    if !is_stress() {
        return skip("slow: it runs every example kernel twice more");
    }
    on_cuda(|| {
        if let Some(path) = env::var_os(RESULTS) {
            cuda::emulate().unwrap();
            return fs::write(path, serde_json::to_vec(&results()).unwrap()).unwrap();
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut emulating = Command::new(env::current_exe().unwrap());
        let output = emulating.args(env::args_os().skip(1)).env(RESULTS, file.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let emulated: Results = serde_json::from_slice(&fs::read(file.path()).unwrap()).unwrap();
        let own = results();
        assert_eq!(own.len(), emulated.len());

        let mut identical = 0;
        for ((label, tolerance, own), (_, _, emulated)) in own.iter().zip(&emulated) {
            identical += usize::from(own == emulated);
            let pairs = || own.iter().zip(emulated).map(|(&a, &b)| (f64::from_bits(a), f64::from_bits(b)));
            let largest = pairs().fold(0.0, |largest, (a, _)| a.abs().max(largest));
            // The bytes of an fp8 result come from a division, which both must round alike.
            let allowed = if label.contains("fp8") { 0.0 } else { tolerance * largest };
            let wrong = pairs().enumerate().find(|(_, (a, b))| (a - b).abs() > allowed || a.is_nan() != b.is_nan());
            assert_eq!(wrong, None, "{label}");
        }
        let device = &cuda::driver().unwrap().devices[0].name;
        println!("{} results of {device} and the emulator agree, {identical} of them bit for bit", own.len());
    });
}
