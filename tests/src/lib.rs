//! What the end-to-end tests share: built plugins, child processes and short ways to make tensors.

mod build;
mod child;
#[cfg(doctest)]
mod docs;
mod isolation;
mod skip;
mod stress;

pub use build::{artifact, compile_c, library, repository};
pub use child::{in_child, in_child_with, under_valgrind};
pub use isolation::{children, descriptors, eventually, is_alive, isolation, load_isolated, unruly};
pub use skip::skip;
pub use stress::{is_stress, quick_or, resident_bytes};

use opdock_host::{BoundOp, Element, Error, ErrorKind, Host, Plugin, Tensor, Value};

/// Builds a plugin crate of this workspace, and loads it into a host of its own.
pub fn plugin(package: &str) -> Plugin {
    load(&Host::new(), library(package)).unwrap()
}

/// Loads a library that the tests built.
pub fn load(host: &Host, path: impl AsRef<std::path::Path>) -> opdock_host::Result<Plugin> {
    // SAFETY: the tests load only this repository's own code.
    unsafe { host.load(path) }
}

/// Binds `plugin::op`, where the plugin is a crate of this workspace.
pub fn bind<const N: usize>(name: &str, params: [(&str, Value); N]) -> BoundOp {
    let (package, op) = name.split_once("::").unwrap();
    plugin(package).op(op).unwrap().bind(params).unwrap()
}

/// A dense tensor on the CPU.
pub fn tensor<T: Element>(shape: &[usize], data: &[T]) -> Tensor {
    Tensor::from_slice(shape, data).unwrap()
}

/// A vector on the CPU.
pub fn vector<T: Element>(data: &[T]) -> Tensor {
    tensor(&[data.len()], data)
}

/// Calls an op that returns one tensor.
#[track_caller]
pub fn call(op: &BoundOp, inputs: &[&Tensor]) -> Tensor {
    let inputs: Vec<_> = inputs.iter().map(|tensor| tensor.input()).collect();
    op.call_single(&inputs).unwrap()
}

/// Asserts that `result` is an error of this kind whose text has each of `parts`, and returns it.
#[track_caller]
pub fn assert_error<T: std::fmt::Debug>(result: opdock_host::Result<T>, kind: ErrorKind, parts: &[&str]) -> Error {
    let error = result.expect_err("it should have failed");
    assert_eq!(error.kind(), kind, "{error}");
    for part in parts {
        assert!(error.to_string().contains(part), "`{part}` is not in: {error}");
    }
    error
}

/// A property test's settings: seeded, and with no file of past failures.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0x0bd0c);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

/// The simplest executor. It polls again only when it is woken, so a lost wake-up is a hang.
pub fn block_on<F: Future>(future: F) -> F::Output {
    use std::sync::{Arc, mpsc};
    use std::task::{Context, Poll, Wake, Waker};

    struct Bell(mpsc::Sender<()>);

    impl Wake for Bell {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }

    let (bell, rings) = mpsc::channel();
    let (waker, mut future) = (Waker::from(Arc::new(Bell(bell))), std::pin::pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => rings.recv().unwrap(),
        }
    }
}
