//! Each stated limit is refused within a second of work, in a process that may have only 1 GiB.

use std::fmt::Debug;
use std::time::Duration;

use opdock_abi::manifest::{Manifest, Pattern};
use opdock_host::{Argument, DType, ErrorKind, Host, MAX_DOCUMENT_BYTES, SavedCall, Tensor};
use opdock_tests::{assert_error, compile_c, in_child, isolation, library, load, load_isolated, vector};

/// Unlike the clock's time, this does not grow when the machine is busy.
fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a place for the answer.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[track_caller]
fn within_a_second<T>(work: impl FnOnce() -> T) -> T {
    let start = cpu_time();
    let outcome = work();
    assert!(cpu_time() - start < Duration::from_secs(1));
    outcome
}

#[track_caller]
fn refused<T: Debug>(kind: ErrorKind, cause: &str, work: impl FnOnce() -> opdock_host::Result<T>) {
    assert_error(within_a_second(work), kind, &[cause]);
}

fn cap_memory() {
    let limit = libc::rlimit { rlim_cur: 1 << 30, rlim_max: 1 << 30 };
    // SAFETY: `limit` is valid for the call.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
}

#[test]
fn of_tensors_and_calls() {
    in_child(|| {
        let (path, isolation) = (library("basic"), isolation());
        cap_memory();
        for make in [Tensor::zeros, Tensor::shared_zeros] {
            refused(ErrorKind::Limit, "rank 33; the limit is 32", || make(&[1; 33], DType::F32));
            refused(ErrorKind::Limit, "more bytes than 64 bits", || make(&[1 << 32, 1 << 32], DType::F32));
            refused(ErrorKind::OutOfMemory, "cannot allocate 2147483648 bytes", || make(&[1 << 29], DType::F32));
        }

        for basic in [load(&Host::new(), &path).unwrap(), load_isolated(&path, isolation).unwrap()] {
            let full = |shape: Vec<i64>| basic.op("full")?.bind([("shape", shape.into())])?.call(&[]);
            refused(ErrorKind::Limit, "the limit is 32", || full(vec![1; 33]));
            refused(ErrorKind::Limit, "more bytes than 64 bits", || full(vec![1 << 40, 1 << 40]));
            refused(ErrorKind::OutOfMemory, "output `y`: cannot allocate", || full(vec![1 << 40]));

            let x = vector(&[0.0f32; 4096]);
            let concat = |count| basic.op("concat")?.bind([])?.call(&[Argument::List(vec![&*x; count])]);
            let split = |count| basic.op("split")?.bind([("sizes", vec![1; count].into())])?.call(&[x.input()]);
            for count in [4096, 100_000] {
                refused(ErrorKind::Limit, "the limit is 4096", || concat(count));
                refused(ErrorKind::Limit, "the limit is 4096", || split(count));
            }
            refused(ErrorKind::Limit, "param `sizes`: it has 1048577 items; the limit is 1048576", || {
                split((1 << 20) + 1)
            });
            assert_eq!(concat(4095).unwrap().into_single().unwrap().len(), 4095 * 4096);
            let broadcast = x.strided(&[1 << 40], &[0], 0).unwrap();
            // This op takes no strides, so the host must copy the input.
            let add_smooth = || basic.op("add_smooth")?.bind([])?.call(&[broadcast.input(), broadcast.input()]);
            refused(ErrorKind::OutOfMemory, "input `a`", add_smooth);
        }
    });
}

#[test]
fn of_documents_and_files() {
    in_child(|| {
        let (folder, isolation) = (tempfile::tempdir().unwrap(), isolation());
        let wordy = compile_c("tests/fixtures/c/many.c", &folder.path().join("wordy.so"), &["-DOPS=500000"]);
        let huge = folder.path().join("huge.so");
        std::fs::File::create(&huge).unwrap().set_len(8 << 30).unwrap();
        cap_memory();

        refused(ErrorKind::Limit, "the limit is 16 MiB", || load(&Host::new(), &wordy));
        refused(ErrorKind::Limit, "the limit is 16 MiB", || load_isolated(&wordy, isolation));
        refused(ErrorKind::Io, "out of memory", || load(&Host::new(), &huge));
        refused(ErrorKind::Limit, "limit of 16 MiB", || SavedCall::from_bytes(&vec![b' '; MAX_DOCUMENT_BYTES + 1]));
        let nested = format!(r#"{{"opdock_call":1,"params":{{"a":{}{}}}}}"#, "[".repeat(100_000), "]".repeat(100_000));
        refused(ErrorKind::WrongValue, "recursion limit", || SavedCall::from_bytes(nested.as_bytes()));

        let crowded = format!(
            r#"{{"manifest_version":1,"name":"p","ops":[{{"name":"f","inputs":[{}{{}}]}}]}}"#,
            "{},".repeat(256)
        );
        let refusal = within_a_second(|| Manifest::from_json(crowded.as_bytes())).unwrap_err();
        assert!(refusal.to_string().contains("the limit is 256"), "{refusal}");
        for (pattern, cause) in [
            (format!("[{}]", "n".repeat(1 << 20)), "the limit is 1024"),
            (format!("[{}", "(".repeat(1000)), "nested more than 32 deep"),
            (format!("[{}1]", "1,".repeat(32)), "the limit is 32"),
        ] {
            assert!(within_a_second(|| pattern.parse::<Pattern>()).unwrap_err().to_string().contains(cause));
        }
    });
}
