//! Spans, plugins' messages, and counts and time for each op.

use std::io::Write;
use std::time::Duration;

use opdock_host::{Device, Statistics, Stream, collect_statistics};
use opdock_tests::{bind, call, in_child, isolation, unruly, vector};
use tracing_subscriber::{filter::LevelFilter, fmt::format::FmtSpan};

/// The log of `work`, with a line for the end of each span.
pub fn log_of(level: LevelFilter, work: impl FnOnce()) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = file.reopen().unwrap();
    let format = tracing_subscriber::fmt().without_time().with_max_level(level).with_span_events(FmtSpan::CLOSE);
    tracing::subscriber::with_default(format.with_writer(writer.try_clone().unwrap()).finish(), work);
    writer.flush().unwrap();
    std::fs::read_to_string(file).unwrap()
}

#[test]
fn a_load_and_each_kind_of_call_have_a_span() {
    in_child(|| {
        let work = || {
            let (add_one, x, mut y) = (bind("basic::add_one", []), vector(&[1.0f32]), vector(&[0.0f32]));
            call(&add_one, &[&x]);
            let mut prepared = add_one.prepare(&[x.input()], &[y.output()]).unwrap();
            for _ in 0..2 {
                add_one.call_into(&[x.input()], &mut [y.output()]).unwrap();
                prepared.run(&[x.input()], &mut [y.output()]).unwrap();
            }
        };
        for (level, calls) in [(LevelFilter::TRACE, 5), (LevelFilter::DEBUG, 0)] {
            let log = log_of(level, work);
            let closed = |span| log.lines().filter(|line| line.contains(span) && line.ends_with("close")).count();
            assert_eq!((closed("libbasic.so}"), closed("call{op=basic::add_one}")), (1, calls), "{log}");
        }
    });
}

#[test]
fn an_isolated_plugins_messages_reach_the_hosts_log() {
    in_child(|| {
        let log = log_of(LevelFilter::TRACE, || {
            let act = unruly(isolation()).op("act").unwrap();
            for mode in ["log", "none"] {
                call(&act.bind([("mode", mode.into())]).unwrap(), &[&vector(&[1.0f32])]);
            }
        });
        assert!(log.contains("WARN call{op=unruly::act}: opdock::plugin: from the kernel"), "{log}");
        assert!(log.contains("opdock::plugin: unbound"), "{log}");
    });
}

#[test]
fn a_large_copy_for_a_worker_is_logged_with_its_reason() {
    use opdock_host::{DType, Tensor};
    const MIB: usize = 1 << 18;

    in_child(|| {
        let inference = opdock_tests::load_isolated(opdock_tests::library("inference"), isolation()).unwrap();
        let increment = inference.op("increment").unwrap().bind([]).unwrap();
        let log_for = |mut x: Tensor, length: usize, stride: isize| {
            let (shape, strides) = ([length], [stride]);
            let mut view = x.strided_mut(&shape, &strides, 0).unwrap();
            log_of(LevelFilter::WARN, || drop(increment.call_mut(&mut [view.mutated()]).unwrap()))
        };
        let private = || Tensor::zeros(&[2 * MIB], DType::F32).unwrap();
        let shared = || Tensor::shared_zeros(&[2 * MIB], DType::F32).unwrap();
        assert_eq!([log_for(private(), MIB - 1, 2), log_for(shared(), MIB, 1)], ["", ""]);
        for (x, reason) in [(private(), "is not in shared memory"), (shared(), "shares pages")] {
            let log = log_for(x, MIB, 2);
            assert!(
                log.contains("inference::increment: input `x` (1.0 MiB) is copied") && log.contains(reason),
                "{log}"
            );
        }
    });
}

#[test]
fn calls_are_counted_and_timed_only_when_asked_for() {
    in_child(|| {
        let (add_one, x, mut y) = (bind("basic::add_one", []), vector(&[1.0f32]), vector(&[0.0f32]));
        let (mut prepared, stream) =
            (add_one.prepare(&[x.input()], &[y.output()]).unwrap(), Stream::new(Device::Cpu).unwrap());
        let mut work = || {
            add_one.call_into(&[x.input()], &mut [y.output()]).unwrap();
            prepared.run(&[x.input()], &mut [y.output()]).unwrap();
            stream.submit(&add_one, [x.clone().into()]).and_then(|_| stream.synchronize()).unwrap();
            add_one.call(&[]).unwrap_err();
        };
        work();
        assert_eq!(add_one.op().statistics(), Statistics::default());
        collect_statistics(true);
        work();

        let sleep = unruly(isolation()).op("act").unwrap().bind([("mode", "sleep".into())]).unwrap();
        [0.021f32, 0.011].iter().for_each(|&seconds| drop(call(&sleep, &[&vector(&[seconds])])));
        let Statistics { calls, time, longest, .. } = sleep.op().statistics();
        assert!(calls == 2 && longest >= Duration::from_millis(20) && time >= longest + Duration::from_millis(10));

        collect_statistics(false);
        work();
        let Statistics { calls, failures, .. } = add_one.op().statistics();
        assert_eq!((calls, failures), (4, 1));
    });
}

#[test]
fn a_large_copy_is_logged_with_its_argument_and_reason() {
    in_child(|| {
        const MIB_OF_FLOATS: usize = 1 << 18;

        let (reverse_rows, mut memory) = (bind("inference::reverse_rows", []), vector(&vec![0f32; 2 * MIB_OF_FLOATS]));
        let log_for = |shape: &[usize], strides: &[isize]| {
            let x = memory.strided(shape, strides, 0).unwrap();
            log_of(LevelFilter::INFO, || _ = reverse_rows.call(&[x.input()]).unwrap())
        };
        assert_eq!(log_for(&[512, 512], &[1024, 1]), "", "rows need no copy");
        assert_eq!(log_for(&[MIB_OF_FLOATS - 1], &[2]), "", "the copy is small");
        let message = "inference::reverse_rows: input `x` (1.0 MiB) is copied, because its last axis is not contiguous";
        assert_eq!(log_for(&[MIB_OF_FLOATS], &[2]).trim(), format!("WARN opdock::copy: {message}"));
        assert_eq!(log_for(&[MIB_OF_FLOATS], &[2]).trim(), format!("INFO opdock::copy: {message}"));

        let x = vector(&vec![0f32; MIB_OF_FLOATS]);
        let mut y = memory.strided_mut(&[MIB_OF_FLOATS], &[2], 0).unwrap();
        let double = bind("inference::double", []);
        let log = log_of(LevelFilter::WARN, || double.call_into(&[x.input()], &mut [y.output()]).unwrap());
        assert!(log.contains("output `y` (1.0 MiB) is copied, because it is not contiguous"), "{log}");
    });
}

#[test]
fn with_fast_paths_off_every_call_is_planned() {
    in_child(|| {
        let (add_one, x) = (bind("basic::add_one", []), vector(&[1.0f32]));
        for (on, plans) in [(true, 1), (false, 3)] {
            opdock_host::set_fast_paths(on);
            let log = log_of(LevelFilter::DEBUG, || (0..3).for_each(|_| _ = call(&add_one, &[&x])));
            assert_eq!(log.matches("selected a kernel").count(), plans, "{log}");
        }
    });
}
