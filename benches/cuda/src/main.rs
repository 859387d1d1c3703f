//! Times the queueing of a fully checked `add_one` beside a bare `cuLaunchKernel` of the same kernel.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys;
use opdock_host::{Access, CallOptions, DType, Device, Host, Stream, Tensor, TensorView};

const GPU: Device = Device::Cuda(0);
const PTX: &str = include_str!("../../../plugins-example/basic/cuda/add_one.ptx");
const MOST_EXTRA_NS: f64 = 1000.0;
/// Too few to fill the driver's queue, which would time the device.
const CALLS: u32 = 200;
const ROUNDS: u32 = 50;

type Contestant<'a> = (&'a str, &'a mut dyn FnMut() -> Result<()>);

fn main() -> Result<()> {
    let library = std::env::args().nth(1).context("usage: opdock-cuda-bench libbasic.so")?;
    // SAFETY: the benchmarks name only this repository's own plugins.
    let add_one = unsafe { Host::new().load(library) }?.op("add_one")?.bind([])?;
    let stream = Stream::new(GPU)?;
    let options = CallOptions::new().stream(&stream);
    let one = || Tensor::from_slice(&[1], &[1f32])?.to_device(GPU);
    let (x, mut y) = (one()?, one()?);

    let (mut context, mut module, mut kernel, mut memory) = (null_mut(), null_mut(), null_mut(), 0);
    // SAFETY: each handle comes from the call before it. The memory has room for both views, and is never freed.
    let [lent_x, mut lent_y] = unsafe {
        sys::cuDevicePrimaryCtxRetain(&mut context, 0).result()?;
        sys::cuCtxSetCurrent(context).result()?;
        sys::cuModuleLoadData(&mut module, CString::new(PTX)?.as_ptr().cast()).result()?;
        sys::cuModuleGetFunction(&mut kernel, module, c"add_one_f32".as_ptr()).result()?;
        sys::cuMemAlloc_v2(&mut memory, 32).result()?;
        // The emulator refuses to read memory that was never written.
        sys::cuMemcpyHtoD_v2(memory, [0u8; 32].as_ptr().cast(), 32).result()?;
        sys::cuCtxSynchronize().result()?;
        let lend = |at| TensorView::from_raw(at as *mut c_void, DType::F32.into(), GPU, &[1], None, Access::ReadWrite);
        [lend(memory)?, lend(memory + 16)?]
    };
    let mut values = [memory, memory + 16, 1];
    let mut arguments = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
    let raw_stream = stream.as_raw().cast();

    // SAFETY: the kernel takes two pointers and a count, and each pointer has one float.
    let mut bare = || unsafe {
        Ok(sys::cuLaunchKernel(kernel, 1, 1, 1, 256, 1, 1, 0, raw_stream, arguments.as_mut_ptr(), null_mut())
            .result()?)
    };
    let mut own = || Ok(add_one.call_with(&[x.input()], &mut [y.output()], &options).map(drop)?);
    let mut lent = || Ok(add_one.call_with(&[lent_x.input()], &mut [lent_y.output()], &options).map(drop)?);
    race(
        &stream,
        [("bare cuLaunchKernel", &mut bare), ("checked, own memory", &mut own), ("checked, lent memory", &mut lent)],
    )?;
    ensure!(y.to_device(Device::Cpu)?.as_slice::<f32>()? == [2.0], "add_one gave a wrong result");
    Ok(())
}

/// Prints each contestant's best batch, and how much longer it took than the first's.
fn race<const N: usize>(stream: &Stream, mut contestants: [Contestant<'_>; N]) -> Result<()> {
    let mut best = [f64::INFINITY; N];
    for _ in 0..ROUNDS {
        for ((_, launch), best) in contestants.iter_mut().zip(&mut best) {
            let start = Instant::now();
            (0..CALLS).try_for_each(|_| launch())?;
            *best = best.min(start.elapsed().as_nanos() as f64 / f64::from(CALLS));
            stream.synchronize()?;
        }
    }
    println!("Target: at most {MOST_EXTRA_NS} ns more than the bare launch");
    for ((name, _), ns) in contestants.iter().zip(best) {
        let extra = ns - best[0];
        println!("{name:<22}{ns:7.0} ns {extra:+7.0} ns{}", if extra > MOST_EXTRA_NS { "  MISSED" } else { "" });
    }
    Ok(())
}
