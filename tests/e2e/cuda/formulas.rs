//! The PTX that formulas write: its results, and whether NVIDIA's own assembler accepts it.

use std::path::{Path, PathBuf};
use std::process::Command;

use opdock_host::{CallOptions, DType, Output, Tensor};
use opdock_tests::{plugin, quick_or, repository};
use tracing_subscriber::filter::LevelFilter;

use super::{GPU, on_cuda};
use crate::formulas::{functions, property};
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

#[track_caller]
fn assert_assembles(ptxas: &Path, module: &str, flags: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("module.ptx"), module).unwrap();
    let output =
        Command::new(ptxas).current_dir(&folder).args(["-arch=sm_80", "module.ptx"]).args(flags).output().unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr);
    let kernels = &module[module.find(".entry").unwrap()..];
    assert!(output.status.success() && complaints.is_empty(), "{complaints}\n{kernels}");
}

#[test]
fn random_formulas_agree_with_a_plain_evaluation_and_ptxas_accepts_them() {
    on_cuda(|| {
        let modules = modules_of(|| property::check_on(GPU));
        assert!(modules.len() > 100);
        let ptxas = ptxas();
        for module in modules.iter().step_by(quick_or(7, 1)) {
            assert_assembles(&ptxas, module, &["-O0"]);
        }
    });
}

#[test]
fn functions_are_accurate_and_treat_special_values_as_pytorch_does() {
    on_cuda(|| functions::check_on(GPU));
}

#[test]
fn the_examples_keep_their_rows_in_registers() {
    on_cuda(|| {
        let formulas = plugin("formulas");
        let call = |name: &str, shapes: &[&[usize]], dtype: DType, eps: Option<f64>| {
            let op = formulas.op(name).unwrap().bind(eps.map(|eps| ("eps", eps.into()))).unwrap();
            let inputs: Vec<_> =
                shapes.iter().map(|shape| Tensor::zeros(shape, dtype).unwrap().to_device(GPU).unwrap()).collect();
            let inputs: Vec<_> = inputs.iter().map(|input| input.input()).collect();
            let mut requests: Vec<_> = op.schema().outputs.iter().map(|_| Output::Allocate).collect();
            op.call_with(&inputs, &mut requests, &CallOptions::new()).unwrap();
        };
        let modules = modules_of(|| {
            call("softmax", &[&[2, 16_001]], DType::BF16, None);
            call("swiglu_backward", &[&[3001][..]; 3], DType::F16, None);
            call("layer_norm_backward", &[&[2, 4096], &[2, 4096], &[4096], &[4096]], DType::F32, None);
            // Other params and more rows need no other module.
            for (rows, eps) in [(2, 1e-5), (3, 1e-3)] {
                call("layer_norm", &[&[rows, 4096], &[4096], &[4096]], DType::BF16, Some(eps));
            }
        });
        assert_eq!(modules.len(), 4);
        for module in modules {
            assert!(!module.contains("formula_pass_1"));
            assert_assembles(&ptxas(), &module, &["--warn-on-spills"]);
        }
    });
}
