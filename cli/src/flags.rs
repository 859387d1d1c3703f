//! Flags that several commands share.

use std::{num::NonZeroUsize, str::FromStr, time::Duration};

use anyhow::Result;
use opdock_host::{BoundOp, Device, Op, Value, manifest::ParamType};

use crate::{emulate, params};

/// What `run` and `bench` both need to make a call.
#[derive(clap::Args)]
pub struct CallFlags {
    /// An input: a.npy, a.npz[:KEY], a.safetensors[:KEY] or a.mtx. Repeat it for a list
    #[arg(short, long = "input", value_name = "NAME=FILE")]
    pub inputs: Vec<Named>,
    /// A param. A list is written 1,2,3
    #[arg(short, long = "param", value_name = "NAME=VALUE")]
    pub params: Vec<Named>,
    /// Where the op runs: cpu, cuda or cuda:N (default: cpu, and cuda with --emulate)
    #[arg(long, value_name = "D")]
    device: Option<Device>,
    #[command(flatten)]
    pub emulate: emulate::Flag,
    /// Run on the CPU an op that has no kernel for the device
    #[arg(long)]
    pub cpu_fallback: bool,
    /// The most threads that compute (default: one for each core)
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

impl CallFlags {
    pub fn device(&self) -> Device {
        self.device.unwrap_or(if emulate::is_asked_for() { Device::Cuda(0) } else { Device::Cpu })
    }

    /// Whether the call is to run on the emulator.
    pub fn emulates(&self) -> bool {
        emulate::is_asked_for() && self.device() != Device::Cpu
    }

    /// Binds `-p`. An op with no input to move is put on `--device` by its device param, unless `-p` sets that.
    pub fn bind(&self, op: &Op) -> Result<BoundOp> {
        self.bind_over(op, &[])
    }

    /// The same, with other `defaults` than the op's own.
    pub fn bind_over(&self, op: &Op, defaults: &[(String, Value)]) -> Result<BoundOp> {
        let mut given: Vec<_> = self.params.iter().map(|flag| (flag.name.as_str(), flag.value.as_str())).collect();
        let device = self.device().to_string();
        if op.schema().inputs.iter().all(|input| input.on_cpu)
            && self.device() != Device::Cpu
            && let Some(param) = op.schema().params.iter().find(|param| param.ty == ParamType::Device && !param.list)
            && given.iter().all(|(name, _)| *name != param.name)
        {
            given.push((&param.name, &device));
        }
        Ok(params::bind(op, &given, defaults)?)
    }

    pub fn allow_fallback(&self, op: BoundOp) -> BoundOp {
        if self.cpu_fallback { op.with_cpu_fallback() } else { op }
    }

    pub fn limit_threads(&self) {
        opdock_host::set_num_threads(self.threads.map_or(0, NonZeroUsize::get));
    }
}

/// Reads a flag's `SECONDS`.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("expected a number of seconds above 0")
}

/// A flag's `NAME=VALUE`.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Named {
    pub name: String,
    pub value: String,
}

impl FromStr for Named {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once('=') {
            Some((name, value)) if !name.is_empty() => Ok(Self { name: name.into(), value: value.into() }),
            _ => Err("expected a name, `=` and a value"),
        }
    }
}
