//! `opdock doctor`

use std::process::ExitCode;

use anyhow::Result;
use opdock_host::{AbiVersion, Device, Tensor, cuda};

use crate::{emulate, stdio::say};

/// A machine with no CUDA is healthy. One whose driver lists a device that does not work is not.
pub fn run() -> Result<ExitCode> {
    say!("opdock {}, ABI {}", env!("CARGO_PKG_VERSION"), AbiVersion::CURRENT)?;
    let (architecture, threads) = (std::env::consts::ARCH, opdock_host::num_threads());
    say!("cpu: {architecture}, {threads} threads, {}", cpu_features().join(" "))?;

    let driver = match cuda::driver() {
        Ok(driver) => driver,
        Err(cause) => {
            say!("cuda: not available: {cause}{}", emulate::advice(&cause))?;
            return Ok(ExitCode::SUCCESS);
        }
    };
    say!("cuda: driver for CUDA {}.{}", driver.version.0, driver.version.1)?;
    let mut status = ExitCode::SUCCESS;
    for (device, info) in (0..).map(Device::Cuda).zip(&driver.devices) {
        let ((major, minor), gibibytes) = (info.compute_capability, info.memory_bytes as f64 / f64::from(1 << 30));
        let described = format!("{device}: {}, sm_{major}{minor}, {gibibytes:.1} GiB", info.name);
        if let Err(cause) = try_out(device) {
            status = ExitCode::FAILURE;
            say!("{described}, does not work: {cause}")?;
        } else {
            say!("{described}, works")?;
        }
    }
    Ok(status)
}

/// A transpose on the device takes its memory pool, copies both ways, and a kernel from PTX.
fn try_out(device: Device) -> Result<()> {
    let matrix = Tensor::from_slice(&[2, 2], &[1, 2, 3, 4])?.to_device(device)?;
    let transposed = matrix.strided(&[2, 2], &[1, 2], 0)?.to_device(Device::Cpu)?;
    anyhow::ensure!(transposed.as_slice::<i32>()? == [1, 3, 2, 4], "a kernel gave a wrong result");
    Ok(())
}

/// Those that vectorized kernels choose by.
fn cpu_features() -> Vec<&'static str> {
    macro_rules! detected {
        ($detect:ident: $($feature:tt),+) => {
            [$(std::arch::$detect!($feature).then_some($feature)),+].into_iter().flatten().collect()
        };
    }
    #[cfg(target_arch = "x86_64")]
    return detected!(is_x86_feature_detected: "sse4.2", "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512bf16");
    #[cfg(target_arch = "aarch64")]
    return detected!(is_aarch64_feature_detected: "neon", "fp16", "bf16", "sve");
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    Vec::new()
}
