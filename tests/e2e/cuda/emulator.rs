//! That the emulated driver catches what it is there to catch, and what only it can show of the host.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::{Barrier, Condvar, Mutex};
use std::time::Duration;

use cudarc::driver::sys;
use opdock_host::{CallOptions, Device, ErrorKind, Stream, cuda};
use opdock_tests::{assert_error, bind, call, compile_c, in_child, in_child_with, vector};

use super::hooks::{self, take_calls};
use super::raw::{self, Graph};
use super::{GPU, call_on, counting, on_cuda, on_gpu, probe, use_driver, values};

const ILLEGAL_ADDRESS: u32 = 700;

fn load() -> sys::CUmodule {
    raw::enter(0);
    let (ptx, mut module) = (CString::new(probe::PTX).unwrap(), null_mut());
    cu!(cuModuleLoadData(&mut module, ptx.as_ptr().cast()));
    module
}

/// One block. Each argument is given as 64 bits, of which a smaller one takes the low end.
fn launch(module: sys::CUmodule, name: &CStr, threads: u32, stream: sys::CUstream, arguments: &[u64]) {
    let mut function = null_mut();
    cu!(cuModuleGetFunction(&mut function, module, name.as_ptr()));
    let mut addresses: Vec<*mut c_void> =
        arguments.iter().map(|value| std::ptr::from_ref(value).cast_mut().cast()).collect();
    cu!(cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, 4 * threads, stream, addresses.as_mut_ptr(), null_mut()));
}

fn wait(waiter: sys::CUstream, on: sys::CUstream) {
    let mut event = null_mut();
    cu!(cuEventCreate(&mut event, 0));
    cu!(cuEventRecord(event, on));
    cu!(cuStreamWaitEvent(waiter, event, 0));
}

fn bytes_in_use(stream: &Stream) -> usize {
    stream.synchronize().unwrap();
    let (mut free, mut total) = (0, 0);
    cu!(cuMemGetInfo_v2(&mut free, &mut total));
    total - free
}

#[test]
fn it_catches_a_missing_event_wait() {
    on_cuda(|| {
        let (module, producer, consumer) = (load(), raw::stream(), raw::stream());
        let [x, y] = [7.0, 0.0].map(|value| raw::allocate(&[value]));
        launch(module, c"slow_copy", 1, producer, &[x, y, 1, 0]);
        assert_eq!(raw::read(consumer, y, 1), [0.0]);
        wait(consumer, producer);
        assert_eq!(raw::read(consumer, y, 1), [7.0]);
    });
}

#[test]
fn it_catches_a_use_after_free() {
    on_cuda(|| {
        let (module, owner, user) = (load(), raw::stream(), raw::stream());
        for (free_waits, expected) in [(true, 0), (false, ILLEGAL_ADDRESS)] {
            let mut memory = 0;
            cu!(cuMemAllocAsync(&mut memory, 4, owner));
            wait(user, owner);
            launch(module, c"write_at", 1, user, &[memory, 0]);
            if free_waits {
                wait(owner, user);
            }
            cu!(cuMemFreeAsync(memory, owner));
            assert_eq!(status!(cuStreamSynchronize(user)), expected);
        }
    });
}

/// The status after a write at this offset into `count` floats, and after one that is in bounds.
fn status_of_write(count: usize, byte_offset: i64) -> u32 {
    let (module, memory) = (load(), raw::allocate(&vec![0.0; count]));
    launch(module, c"write_at", 1, null_mut(), &[memory, 4 * (count as u64 - 1)]);
    cu!(cuCtxSynchronize());
    launch(module, c"write_at", 1, null_mut(), &[memory, byte_offset as u64]);
    status!(cuCtxSynchronize())
}

#[test]
fn it_catches_an_overrun_by_one_element() {
    on_cuda(|| assert_eq!(status_of_write(8, 32), ILLEGAL_ADDRESS));
}

#[test]
fn it_catches_an_overrun_into_padding() {
    on_cuda(|| assert_eq!(status_of_write(5, 20), ILLEGAL_ADDRESS));
}

#[test]
fn it_catches_an_underrun() {
    on_cuda(|| assert_eq!(status_of_write(8, -4), ILLEGAL_ADDRESS));
}

#[test]
fn it_catches_a_misaligned_access() {
    on_cuda(|| assert_eq!(status_of_write(8, 2), 716));
}

#[test]
fn it_catches_a_host_pointer() {
    on_cuda(|| {
        let mut on_the_stack = 0f32;
        launch(load(), c"write_at", 1, null_mut(), &[(&raw mut on_the_stack) as u64, 0]);
        assert_eq!((status!(cuCtxSynchronize()), on_the_stack), (ILLEGAL_ADDRESS, 0.0));
    });
}

#[test]
fn it_catches_a_missing_barrier() {
    on_cuda(|| {
        let (module, x, y) = (load(), raw::allocate(&counting(64)), raw::allocate(&[0.0; 64]));
        launch(module, c"reverse", 64, null_mut(), &[x, y, true.into()]);
        assert!(raw::read(null_mut(), y, 64).into_iter().rev().eq(counting(64)));
        launch(module, c"reverse", 64, null_mut(), &[x, y, false.into()]);
        assert_eq!(status!(cuCtxSynchronize()), 719);
    });
}

#[test]
fn it_catches_an_unload_with_work_pending() {
    on_cuda(|| {
        let module = load();
        launch(module, c"write_at", 1, null_mut(), &[raw::allocate(&[0.0]), 0]);
        cu!(cuModuleUnload(module));
        assert_eq!(status!(cuCtxSynchronize()), 719);
    });
}

#[test]
fn it_catches_a_copy_past_pinned_memory_or_after_its_free() {
    on_cuda(|| {
        raw::enter(0);
        let stream = raw::stream();
        let source = raw::allocate(&[0.0; 4]);
        let mut pinned = null_mut();
        cu!(cuMemHostAlloc(&mut pinned, 8, 0));
        assert_eq!(status!(cuMemcpyDtoHAsync_v2(pinned, source, 16, stream)), 1);
        cu!(cuMemcpyDtoHAsync_v2(pinned, source, 8, stream));
        // This waits only for the other device.
        raw::enter(1);
        cu!(cuMemFreeHost(pinned));
        assert_eq!(status!(cuStreamSynchronize(stream)), ILLEGAL_ADDRESS);
    });
}

#[test]
fn it_refuses_a_fat_binary_a_misaligned_fill_and_a_false_context() {
    on_cuda(|| {
        let context = raw::enter(0);
        let mut module = null_mut();
        assert_eq!(status!(cuModuleLoadData(&mut module, [0xba55_ed50u32, 0].as_ptr().cast())), 209);
        assert_eq!(status!(cuMemsetD32Async(raw::allocate(&[0.0; 2]) + 2, 0, 1, null_mut())), 1);
        assert_eq!(status!(cuCtxSetCurrent(std::ptr::without_provenance_mut(8))), 201);
        assert_eq!(raw::current_context(), context);
    });
}

#[test]
fn work_stays_ordered_when_its_stream_is_destroyed() {
    on_cuda(|| {
        let module = load();
        let [x, y] = [7.0, 0.0].map(|value| raw::allocate(&[value]));
        let mut blocking = null_mut();
        cu!(cuStreamCreate(&mut blocking, 0));
        launch(module, c"slow_copy", 1, blocking, &[x, y, 1, 0]);
        cu!(cuStreamDestroy_v2(blocking));
        assert_eq!(raw::read(null_mut(), y, 1), [7.0]);
    });
}

#[test]
fn a_wait_for_the_device_covers_work_that_a_full_queue_has_run() {
    on_cuda(|| {
        let module = load();
        let [owner, busy, user] = [(); 3].map(|()| raw::stream());
        let other = raw::allocate(&[0.0]);
        let mut memory = 0;
        cu!(cuMemAllocAsync(&mut memory, 4, owner));
        for _ in 0..5000 {
            cu!(cuMemsetD8Async(other, 0, 1, busy));
        }
        cu!(cuCtxSynchronize());
        launch(module, c"write_at", 1, user, &[memory, 0]);
        cu!(cuStreamSynchronize(user));
    });
}

#[test]
fn it_catches_an_allocation_during_a_capture() {
    on_cuda(|| {
        let (stream, mut memory, mut graph) = (raw::lent_stream().as_raw().cast(), 0, null_mut());
        cu!(cuStreamBeginCapture_v2(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL));
        assert_eq!(
            [status!(cuMemAlloc_v2(&mut memory, 4)), status!(cuStreamEndCapture(stream, &mut graph))],
            [900, 901]
        );
    });
}

#[test]
fn it_catches_a_fork_that_a_capture_does_not_join() {
    on_cuda(|| {
        raw::enter(0);
        let [origin, fork, relay] = [(); 3].map(|()| raw::stream());
        let memory = raw::allocate(&[0.0]);
        let fill = || cu!(cuMemsetD8Async(memory, 0, 1, fork));
        let status_of_capture = |after_the_fork: &dyn Fn()| {
            cu!(cuStreamBeginCapture_v2(origin, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL));
            wait(fork, origin);
            fill();
            after_the_fork();
            let mut graph = null_mut();
            status!(cuStreamEndCapture(origin, &mut graph))
        };
        assert_eq!(status_of_capture(&|| ()), 904);
        assert_eq!(status_of_capture(&|| wait(origin, fork)), 0);
        let join_too_soon = || {
            wait(origin, fork);
            fill();
        };
        assert_eq!(status_of_capture(&join_too_soon), 904);
        let join_through_another = || {
            wait(relay, fork);
            wait(origin, relay);
        };
        assert_eq!(status_of_capture(&join_through_another), 0);
    });
}

#[test]
fn a_warm_call_makes_one_launch_and_nothing_else() {
    on_cuda(|| {
        let stream = raw::lent_stream();
        let (x, mut y) = (on_gpu(&[2, 4], &counting(8)), raw::lend(raw::allocate(&[0.0; 8]), &[2, 4]));
        for (name, inputs) in [("basic::add_one", 1), ("nn::rms_norm", 1), ("nn::softmax", 1), ("nn::swiglu", 2)] {
            let (op, options) = (bind(name, []), CallOptions::new().stream(&stream));
            let mut call = || op.call_with(&vec![x.input(); inputs], &mut [y.output()], &options).unwrap();
            call();
            take_calls();
            call();
            let mut calls = take_calls();
            let only_look = ["cuCtxGetCurrent", "cuStreamGetCaptureInfo_v2", "cuPointerGetAttributes"];
            calls.retain(|name, _| !only_look.contains(&name.as_str()));
            assert_eq!(calls, BTreeMap::from([("cuLaunchKernel".into(), 1)]), "{name}");
        }
    });
}

#[test]
fn dispatch_never_waits_even_when_it_allocates_and_crosses_streams() {
    on_cuda(|| {
        let (add_one, streams) = (bind("basic::add_one", []), [(); 2].map(|()| Stream::new(GPU).unwrap()));
        let mut value = streams[0].fetch(vector(&[0f32])).unwrap();
        for stream in streams.iter().cycle().take(6) {
            value = stream.submit(&add_one, [value.into()]).unwrap().into_single().unwrap();
        }
        let calls = take_calls();
        let waits = |name: &String| name.contains("Synchronize") || name.contains("DtoH") || name.ends_with("Free_v2");
        assert!(!calls.keys().any(waits) && calls["cuModuleLoadDataEx"] == 1 && !value.is_done(), "{calls:?}");
    });
}

#[test]
fn all_memory_comes_back_once_a_graph_is_destroyed() {
    on_cuda(|| {
        let (stream, add_one) = (raw::lent_stream(), bind("basic::add_one", []));
        let x = on_gpu(&[4], &counting(4));
        let unrelated = call_on(&stream, &add_one, &[&x]).unwrap();
        let (graph, ()) = Graph::capture(&stream, || drop((call_on(&stream, &add_one, &[&x]).unwrap(), x, unrelated)));
        assert_eq!(bytes_in_use(&stream), 32);
        drop(graph);
        assert_eq!(bytes_in_use(&stream), 0);
    });
}

#[test]
fn a_cubins_arguments_are_checked_by_asking_the_driver() {
    on_cuda(|| {
        let (x, misuse) = (on_gpu(&[2], &counting(2)), |how: &str| probe("misuse", [("how", how.into())]));
        assert_error(misuse("cubin").call(&[x.input()]), ErrorKind::InvalidPlugin, &["no machine code"]);
        hooks::accept_next_cubin(probe::PTX);
        assert_eq!(values::<f32>(&call(&misuse("cubin"), &[&x])), [1.0, 0.0]);
        assert_error(misuse("cubin size").call(&[x.input()]), ErrorKind::Contract, &["[8, 8, 4]", "[8, 8, 1]"]);
    });
}

#[test]
fn the_first_cubin_that_loads_takes_the_place_of_the_ptx() {
    on_cuda(|| {
        let x = on_gpu(&[2], &counting(2));
        let op = probe("misuse", [("how", "cubins".into())]);
        assert_error(op.call(&[x.input()]), ErrorKind::OldDriver, &[".version 99.0"]);
        assert_eq!(take_calls()["cuModuleLoadDataEx"], 3);
        hooks::accept_next_cubin(probe::PTX);
        assert_eq!(values::<f32>(&call(&op, &[&x])), [1.0, 0.0]);
        assert_eq!(take_calls()["cuModuleLoadDataEx"], 2);
    });
}

#[test]
fn the_oldest_driver_runs_ptx_but_no_cubin() {
    let test = || {
        let (x, misuse) = (on_gpu(&[2], &counting(2)), |how: &str| probe("misuse", [("how", how.into())]));
        assert_eq!(values::<f32>(&call(&misuse("not"), &[&x])), [1.0, 0.0]);
        hooks::accept_next_cubin(probe::PTX);
        assert_error(misuse("cubin").call(&[x.input()]), ErrorKind::OldDriver, &["12.4"]);
    };
    in_child_with(|command| _ = use_driver(command).env("EMULATED_CUDA_DRIVER_VERSION", "12010"), test);
}

#[test]
fn a_long_compilation_stalls_no_other_kernel() {
    static COMPILING: Barrier = Barrier::new(2);
    static LAUNCHED: (Mutex<bool>, Condvar) = (Mutex::new(false), Condvar::new());
    extern "C" fn until_the_other_thread_has_launched() {
        COMPILING.wait();
        let waited = LAUNCHED.1.wait_timeout_while(LAUNCHED.0.lock().unwrap(), Duration::from_secs(60), |done| !*done);
        assert!(!waited.unwrap().1.timed_out(), "the launches waited for the compilation");
    }
    on_cuda(|| {
        let x = on_gpu(&[1], &[2f32]);
        let [warm, cold, slow] = ["basic::add_one", "basic::axpb", "nn::softmax"].map(|name| bind(name, []));
        call(&warm, &[&x]);
        hooks::pause_next_load(until_the_other_thread_has_launched);
        std::thread::scope(|scope| {
            let compiling = [(); 2].map(|()| scope.spawn(|| values::<f32>(&call(&slow, &[&x]))));
            COMPILING.wait();
            assert_eq!(values::<f32>(&call(&cold, &[&call(&warm, &[&x]), &x])), [5.0]);
            *LAUNCHED.0.lock().unwrap() = true;
            LAUNCHED.1.notify_one();
            assert_eq!(compiling.map(|thread| thread.join().unwrap()), [[1.0]; 2]);
        });
        assert_eq!(take_calls()["cuModuleLoadDataEx"], 3, "each module is loaded once");
    });
}

#[test]
fn a_driver_that_cannot_compile_is_not_the_plugins_fault() {
    on_cuda(|| {
        let (x, add_one) = (on_gpu(&[1], &[1f32]), bind("basic::add_one", []));
        for (status, kind, text) in [
            (221, ErrorKind::NoDriver, "libnvidia-ptxjitcompiler"),
            (223, ErrorKind::Driver, "CUDA_DISABLE_PTX_JIT"),
            (36, ErrorKind::OldDriver, "too old"),
        ] {
            hooks::fail_next(c"cuModuleLoadDataEx", status);
            assert_error(add_one.call(&[x.input()]), kind, &[text]);
        }
        assert_eq!(values::<f32>(&call(&add_one, &[&x])), [2.0]);
    });
}

fn assert_loses_its_device(status: u32, ordinal: u16) {
    let stream = Stream::new(Device::Cuda(ordinal)).unwrap();
    hooks::fail_next(c"cuStreamSynchronize", status);
    assert_error(stream.synchronize(), ErrorKind::DeviceFault, &["lost"]);
    assert_error(vector(&[1f32]).to_device(stream.device()), ErrorKind::DeviceFault, &["lost"]);
}

#[test]
fn a_contained_error_and_leaked_tensor_memory_lose_the_device() {
    on_cuda(|| {
        assert_loses_its_device(226, 0);
        assert_loses_its_device(721, 1);
    });
}

#[test]
fn an_ended_mps_client_and_a_broken_link_lose_the_device() {
    on_cuda(|| {
        assert_loses_its_device(810, 0);
        assert_loses_its_device(220, 1);
    });
}

#[test]
fn a_device_with_no_memory_pools_works_and_gets_its_memory_back() {
    let test = || {
        let (stream, other, add_one) = (raw::lent_stream(), Stream::new(GPU).unwrap(), bind("basic::add_one", []));
        let x = on_gpu(&[2], &[1f32, 2.0]);
        let [y, z] = [&stream, &other].map(|stream| call_on(stream, &add_one, &[&x]).unwrap());
        drop(x);
        let (graph, sum) = Graph::capture(&stream, || {
            drop(y);
            call_on(&stream, &add_one, &[&call_on(&stream, &add_one, &[&z]).unwrap()]).unwrap()
        });
        graph.replay();
        assert_eq!(values::<f32>(&sum), [4.0, 5.0]);
        drop((graph, sum, z));
        assert_eq!(bytes_in_use(&stream), 0);
    };
    in_child_with(|command| _ = use_driver(command).env("EMULATED_CUDA_NO_POOLS", "1"), test);
}

#[test]
fn a_toolkits_stub_does_not_hide_the_driver() {
    let folder = tempfile::tempdir().unwrap();
    let put_a_stub_first = |command: &mut std::process::Command| {
        let source = folder.path().join("stub.c");
        std::fs::write(&source, "int cuDriverGetVersion(int *version) { (void)version; return 34; }\n").unwrap();
        compile_c(source.to_str().unwrap(), &folder.path().join("libcuda.so"), &["-Wl,-soname,libcuda.so.1"]);
        let (_, driver) = use_driver(command).get_envs().find(|(name, _)| *name == "LD_LIBRARY_PATH").unzip();
        let path = format!("{}:{}", folder.path().display(), driver.flatten().unwrap_or_default().display());
        command.env("LD_LIBRARY_PATH", path);
    };
    in_child_with(put_a_stub_first, || {
        assert_eq!(values::<f32>(&call(&bind("basic::add_one", []), &[&on_gpu(&[1], &[1f32])])), [2.0]);
        // A stub that is mapped has the driver's soname, so whoever asked for the driver next would get it.
        let stubs = std::env::var("LD_LIBRARY_PATH").unwrap();
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains(stubs.split(':').next().unwrap()));
    });
}

fn assert_only_the_cpu_works(kind: ErrorKind, text: &str) {
    assert_eq!(call(&bind("basic::add_one", []), &[&vector(&[1f32])]).as_slice::<f32>().unwrap(), [2.0]);
    assert_error(cuda::driver(), kind, &[text]);
    assert_error(Stream::new(GPU), kind, &[text]);
    assert_error(vector(&[1f32]).to_device(GPU), kind, &[text]);
}

#[test]
fn an_old_driver_is_an_error_that_names_both_versions() {
    in_child_with(
        |command| _ = use_driver(command).env("EMULATED_CUDA_DRIVER_VERSION", "11080"),
        || assert_only_the_cpu_works(ErrorKind::OldDriver, "CUDA 11.8, and opdock needs 12.1"),
    );
}

#[test]
fn no_driver_is_an_error() {
    // SAFETY: this only looks for the library.
    in_child(|| match unsafe { sys::is_culib_present() } {
        true => opdock_tests::skip("gpu: this machine has a CUDA driver"),
        false => assert_only_the_cpu_works(ErrorKind::NoDriver, "libcuda"),
    });
}
