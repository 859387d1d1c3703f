//! CUDA. Each test runs in a process of its own: on the emulated driver, or with `OPDOCK_TEST_DRIVER=installed` on the
//! machine's, as `scripts/gpu-check` does. The tests in `emulator` are for the emulated one alone.

#[macro_use]
mod raw;

mod cli;
mod compared;
mod emulator;
mod examples;
mod failures;
mod fallback;
mod formulas;
mod graphs;
mod hooks;
mod kernels;
mod llm;
mod mutated;
mod nn;
mod placed;
mod probe;
mod streams;
mod temporaries;
mod toolkits;
mod traffic;

use std::process::Command;
use std::sync::LazyLock;

use opdock_host::{BoundOp, CallOptions, Device, Element, Host, Stream, Tensor, TensorView, Value, cuda};
use opdock_tests::{bind, call, in_child_with, repository, tensor};

const GPU: Device = Device::Cuda(0);

/// Makes `command` find the driver under test.
fn use_driver(command: &mut Command) -> &mut Command {
    static EMULATED: LazyLock<String> = LazyLock::new(|| {
        let output = Command::new(repository().join("scripts/emulated-cuda")).args(["env", "-0"]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into()
    });
    if std::env::var("OPDOCK_TEST_DRIVER").is_ok_and(|driver| driver == "installed") {
        return command;
    }
    let variables = EMULATED.split('\0').filter_map(|variable| variable.split_once('='));
    command.envs(variables).env_remove("CUDA_VISIBLE_DEVICES").env("OPDOCK_TEST_DRIVER", "installed")
}

fn on_cuda(test: impl FnOnce()) {
    in_child_with(|command| _ = use_driver(command), test);
}

/// As [`on_cuda`]. The emulator then has this many multiprocessors, and a GPU has its own.
fn with_multiprocessors(count: usize, test: impl FnOnce()) {
    in_child_with(|command| _ = use_driver(command).env("EMULATED_CUDA_MULTIPROCESSORS", count.to_string()), test);
}

/// Asserts that the emulator has run these kernels since it was last asked, each by the start of its name.
#[track_caller]
fn assert_ran(kernels: &[&str]) {
    if is_emulated() {
        let ran: Vec<_> = cuda::take_traffic().unwrap().into_iter().map(|launch| launch.kernel).collect();
        assert!(kernels.iter().all(|kernel| ran.iter().any(|name| name.starts_with(kernel))), "{ran:?}");
    }
}

/// For a test of the order of work. A real driver may wait for the device when it loads a kernel, which would hide a
/// missing dependency, so the kernels that such tests use are loaded first.
fn with_kernels_loaded(test: impl FnOnce()) {
    on_cuda(|| {
        for ordinal in 0..cuda::driver().unwrap().devices.len().min(2) {
            let x = tensor(&[2, 2], &[0f32; 4]).to_device(Device::Cuda(ordinal as u16)).unwrap();
            let transposed = x.strided(&[2, 2], &[1, 2], 0).unwrap().to_tensor().unwrap();
            let y = call(&bind("basic::add_one", []), &[&transposed]);
            values::<f32>(&call(&probe("slow_copy", []), &[&call(&bind("basic::axpb", []), &[&x, &y])]));
        }
        let kernels_loaded = || if is_emulated() { hooks::take_calls().remove("cuModuleGetFunction") } else { None };
        kernels_loaded();
        test();
        assert_eq!(kernels_loaded(), None, "the test loaded a kernel");
    });
}

fn is_emulated() -> bool {
    cuda::driver().unwrap().devices[0].name.starts_with("emulated")
}

fn probe<const N: usize>(op: &str, params: [(&str, Value); N]) -> BoundOp {
    Host::new().link(probe::PLUGIN).unwrap().op(op).unwrap().bind(params).unwrap()
}

/// A copy that takes a GPU some tens of milliseconds. The emulator delays all work anyway.
fn slow_copy() -> BoundOp {
    let no_delay = is_emulated() || std::env::var_os("OPDOCK_TEST_NO_DELAY").is_some();
    probe("slow_copy", [("rounds", if no_delay { 0 } else { 500_000 }.into())])
}

fn on_gpu<T: Element>(shape: &[usize], values: &[T]) -> Tensor {
    tensor(shape, values).to_device(GPU).unwrap()
}

#[track_caller]
fn values<T: Element>(tensor: &TensorView<'_>) -> Vec<T> {
    tensor.to_device(Device::Cpu).unwrap().as_slice().unwrap().to_vec()
}

#[track_caller]
fn call_on(stream: &Stream, op: &BoundOp, inputs: &[&TensorView<'_>]) -> opdock_host::Result<Tensor> {
    let inputs: Vec<_> = inputs.iter().map(|input| input.input()).collect();
    op.call_with(&inputs, &mut [], &CallOptions::new().stream(stream))?.into_single()
}

/// Multiples of 1/16 from -4 to 4, which every float dtype holds exactly.
fn noise(count: usize, seed: u64) -> Vec<f64> {
    let mix = |x: u64| (x ^ x >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (0..count as u64).map(|at| (mix(mix(at + (seed << 40) + 1)) >> 57) as f64 / 16.0 - 4.0).collect()
}

fn counting(count: usize) -> Vec<f32> {
    (0..count).map(|number| number as f32).collect()
}
