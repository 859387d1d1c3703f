//! The PTX that formulas write: its results, and whether NVIDIA's own assembler accepts it.

use std::path::PathBuf;
use std::process::Command;

use opdock_host::{DType, Device, Tensor};
use opdock_tests::{quick_or, repository};
use tracing_subscriber::filter::LevelFilter;

use super::examples::{floats, written_by};
use super::{GPU, is_emulated, on_cuda};
use crate::formulas::{functions, numbers, property};
use crate::observing::log_of;

/// The modules that `work` has formulas write, which go to the log.
fn modules_of(work: impl FnOnce()) -> Vec<String> {
    let log = log_of(LevelFilter::TRACE, work);
    let module = |rest: &str| format!(".version{}\n}}\n", rest.rsplit_once("\n}\n").unwrap().0);
    log.split(".version").skip(1).map(module).collect()
}

/// Where `opdock ptx` keeps it.
fn ptxas() -> PathBuf {
    let cache = std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty());
    let cache = cache.map_or_else(|| std::env::home_dir().unwrap().join(".cache"), PathBuf::from);
    let ptxas = cache.join("opdock/cuda-12.1.105/cuda_nvcc/bin/ptxas");
    if !ptxas.exists() {
        let installs =
            Command::new("scripts/build-ptx").current_dir(repository()).args(["--check", "formula"]).status();
        assert!(installs.unwrap().success());
    }
    ptxas
}

/// A real driver has assembled the module itself, and its machine may have no checkout from which to install `ptxas`.
#[track_caller]
fn assert_assembles(module: &str, flags: &[&str]) {
    if !is_emulated() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("module.ptx"), module).unwrap();
    let output =
        Command::new(ptxas()).current_dir(&folder).args(["-arch=sm_80", "module.ptx"]).args(flags).output().unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && complaints.is_empty(), "{complaints}in {}", folder.keep().display());
}

#[test]
fn random_formulas_agree_with_a_plain_evaluation_and_ptxas_accepts_them() {
    on_cuda(|| {
        let modules = modules_of(|| property::check_on(GPU));
        assert!(modules.len() > 100);
        for storage in ["stash[]", "formula_pass_1", "fold_output"] {
            assert!(modules.iter().any(|module| module.contains(storage)), "no module has {storage}");
        }
        for module in modules.iter().step_by(quick_or(7, 1)) {
            assert_assembles(module, &["-O0"]);
        }
    });
}

#[test]
fn functions_are_accurate_and_treat_special_values_as_pytorch_does() {
    on_cuda(|| functions::check_on(GPU));
}

/// The inputs of one of the example ops, on the GPU.
pub fn inputs(op: &str, dtype: DType, shape @ [_, width]: [usize; 2]) -> Vec<Tensor> {
    let (matrices, rows) = match op {
        "gelu" | "softmax" => (1, 0),
        "swiglu_backward" => (3, 0),
        "layer_norm" => (1, 2),
        "layer_norm_backward" => (2, 2),
        _ => (2, 0),
    };
    let matrices = (0..matrices).map(|seed| floats(dtype, &shape, seed));
    matrices.chain((0..rows).map(|seed| floats(dtype, &[width], 10 + seed))).collect()
}

#[test]
fn long_and_odd_rows_give_the_results_of_the_cpu_and_spill_no_register() {
    const REGISTERS: &str = "entry formula(";
    const SHARED: &str = "stash[]";
    const SPLIT: &str = "formula_pass_1";
    let cases = [
        ("softmax", DType::BF16, [2, 16_001], REGISTERS),
        ("softmax", DType::F32, [3, 20_001], SHARED),
        ("softmax", DType::F16, [1, 120_001], SPLIT),
        ("softmax_backward", DType::BF16, [3, 8200], SHARED),
        ("swiglu_backward", DType::F16, [1, 3001], REGISTERS),
        ("layer_norm", DType::F32, [2, 8192], REGISTERS),
        ("layer_norm", DType::F32, [18, 77], SHARED),
        ("layer_norm", DType::F16, [18, 8201], SHARED),
        ("layer_norm_backward", DType::F32, [2, 4096], REGISTERS),
        ("layer_norm_backward", DType::F16, [130, 1001], SHARED),
        ("layer_norm_backward", DType::BF16, [3, 8192], SHARED),
        ("layer_norm_backward", DType::F32, [65, 4104], SHARED),
        ("layer_norm_backward", DType::F64, [64, 6001], SPLIT),
    ];
    on_cuda(|| {
        for (op, dtype, shape, storage) in cases {
            let name = format!("formulas::{op}");
            let inputs = inputs(op, dtype, shape);
            let expected = written_by(&name, &[], inputs.iter().map(|it| it.to_device(Device::Cpu).unwrap()).collect());
            let mut results = Vec::new();
            let [module] = <[_; 1]>::try_from(modules_of(|| results = written_by(&name, &[], inputs))).unwrap();
            assert_eq!(results.len(), expected.len());
            for (actual, expected) in results.iter().map(numbers).zip(expected.iter().map(numbers)) {
                let largest = expected.iter().map(|value| value.abs()).fold(0.0, f64::max);
                let tolerance = largest * if dtype.size() == 2 { 1e-2 } else { 1e-5 };
                let is_close = actual.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance);
                assert!(is_close, "{op} of {dtype} {shape:?}");
            }
            // How much shared memory a real device has is not known.
            assert!(module.contains(storage) || !is_emulated(), "{op} of {dtype} {shape:?} has no {storage}");
            assert!(storage != REGISTERS || !module.contains(SHARED), "{op} of {dtype} {shape:?} has a stash");
            assert_assembles(&module, &["--warn-on-spills"]);
        }
    });
}

#[test]
fn other_params_and_more_rows_need_no_other_module() {
    on_cuda(|| {
        let modules = modules_of(|| {
            for (rows, eps) in [(2, 1e-5), (40, 1e-3)] {
                let inputs = inputs("layer_norm", DType::BF16, [rows, 256]);
                written_by("formulas::layer_norm", &[("eps", eps.into())], inputs);
            }
        });
        assert_eq!(modules.len(), 1);
    });
}
