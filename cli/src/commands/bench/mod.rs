//! `opdock bench`

mod inputs;
mod traffic;

use std::{num::NonZeroUsize, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use inputs::Dim;
use opdock_cli::files::Reader;
use opdock_host::{
    Argument, BoundOp, CallOptions, Device, Layout, Op, Output, Stream, Tensor, cuda,
    manifest::{DeviceKind, ExampleSchema},
};
use serde_json::{Value, json};

use crate::{
    arguments, emulate,
    flags::{CallFlags, Named},
    invent::Start,
    plugin, preview,
    stdio::say,
    timing::{self, Timing},
};

/// Of the JSON report.
const REPORT_VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Args {
    /// A plugin's library, or its crate's folder
    plugin: PathBuf,
    /// The op's name, or NAME@VERSION
    op: String,
    #[command(flatten)]
    pub(super) flags: CallFlags,
    /// A size in the shape patterns of random inputs, such as d=4096, or ...=8,512 for `...` and inputs with no pattern
    #[arg(long = "dim", value_name = "NAME=SIZE", value_parser = dim, conflicts_with = "inputs")]
    dims: Vec<Dim>,
    /// Which of the op's declared examples gives the sizes, params and values that no flag gives (default: its first)
    #[arg(long, value_name = "N", conflicts_with = "inputs")]
    example: Option<NonZeroUsize>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

fn dim(text: &str) -> Result<Dim> {
    let Named { name, value } = text.parse().map_err(anyhow::Error::msg)?;
    let sizes = value.split_terminator(',').map(|size| size.trim().parse()).collect::<Result<_, _>>();
    Ok((name, sizes.context("expected sizes, which are integers from 0")?))
}

pub fn run(args: Args) -> Result<ExitCode> {
    args.flags.limit_threads();
    let op = plugin::op(&plugin::load(&args.plugin)?, &args.op)?;
    let example = example(&op, &args)?;
    let op = args.flags.allow_fallback(args.flags.bind_over(&op, &example.params)?);
    let (device, kernels) = (args.flags.device(), &op.schema().kernels);
    let falls_back = args.flags.cpu_fallback && !kernels.iter().any(|kernel| kernel.device == device.kind());
    let kernel_device = if falls_back { DeviceKind::Cpu } else { device.kind() };
    let files = arguments::some_input_files(op.op(), &args.flags.inputs)?;
    let files = arguments::read_inputs(op.op(), &files, &mut Reader::default())?;
    let inputs = if args.flags.inputs.is_empty() {
        inputs::random(&op, &Start::of_example(op.schema(), &example)?, &args.dims, files, kernel_device)?
    } else if arguments::are_whole(op.schema(), &files) {
        files
    } else {
        inputs::random(&op, &Start::of_files(op.schema(), &files, Vec::new())?, &[], files, kernel_device)?
    };
    let mut inputs = arguments::place_inputs(op.schema(), inputs, device)?;
    let (fields, text) = if args.flags.emulates() {
        let counts = traffic::count(&op, &mut inputs)?;
        (counts.to_json(), counts.to_text())
    } else {
        describe(time_calls(&op, &mut inputs)?)
    };
    let is_emulated = device != Device::Cpu && cuda::is_emulated();
    if args.json {
        say!("{}", json_report(&op, &inputs, device, is_emulated, fields))?;
    } else {
        let inputs: Vec<_> =
            labelled(&op, &inputs).map(|(name, it)| format!("{name}: {}", preview::summary(it))).collect();
        say!("{}({}) on {device}\n{text}", op.op(), inputs.join("; "))?;
        if is_emulated {
            say!("{}", emulate::LABEL)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The example to time. One that says nothing stands in where the op declares none, or files are given.
fn example(op: &Op, args: &Args) -> Result<ExampleSchema> {
    let examples = &op.schema().examples;
    let example = match args.example.map(NonZeroUsize::get) {
        Some(number) => {
            let missing = || format!("{op} has no example {number}; it declares {}", examples.len());
            Some(examples.get(number - 1).with_context(missing)?)
        }
        None => examples.first().filter(|_| args.flags.inputs.is_empty()),
    };
    Ok(example.cloned().unwrap_or_default())
}

/// Mutated inputs are not restored between calls, which could take far longer than the calls do.
fn time_calls(op: &BoundOp, inputs: &mut [Argument<Tensor>]) -> Result<Timing> {
    // The outputs of a first call are given to the later ones, where they can be.
    let first = op.call_mut(&mut arguments::borrowed(op.schema(), inputs))?;
    let mut devices = inputs.iter().chain(first.iter()).flat_map(Argument::as_slice).map(|tensor| tensor.device());
    let cuda = devices.find(|&device| device != Device::Cpu);
    // SAFETY: null is CUDA's default stream, which the calls are queued on and which is never destroyed.
    let stream = cuda.map(|device| unsafe { Stream::from_raw(device, std::ptr::null_mut()) }).transpose()?;
    let finish =
        |queued: opdock_host::Result<()>| Ok(queued.and_then(|()| stream.iter().try_for_each(Stream::synchronize))?);
    let first = first.into_iter().enumerate().map(|(at, output)| {
        let by_kernel =
            op.op().kernels_taking(inputs).iter().any(|kernel| !kernel.trimmed && kernel.outputs[at].allocates);
        let sparse = output.as_slice().iter().any(|tensor| tensor.layout() != Layout::Dense);
        match output {
            _ if op.schema().outputs[at].intermediate => Output::Skip,
            _ if by_kernel || sparse => Output::Allocate,
            Argument::One(tensor) => Output::Given(tensor),
            Argument::List(tensors) => Output::GivenList(tensors),
            _ => Output::Skip,
        }
    });
    let mut owned: Vec<_> = first.collect();
    let mut outputs: Vec<_> = owned.iter_mut().map(|output| output.map_mut(Tensor::to_mut)).collect();

    let options = CallOptions::new();
    if op.schema().mutates() {
        let mut inputs = arguments::borrowed(op.schema(), inputs);
        return timing::measure(|calls| {
            finish((0..calls).try_for_each(|_| op.call_mut_with(&mut inputs, &mut outputs, &options).map(drop)))
        });
    }
    let views: Vec<_> = inputs.iter().map(Argument::input).collect();
    if outputs.iter().any(|output| matches!(output, Output::Allocate)) {
        timing::measure(|calls| {
            finish((0..calls).try_for_each(|_| op.call_with(&views, &mut outputs, &options).map(drop)))
        })
    } else {
        timing::measure(|calls| finish((0..calls).try_for_each(|_| op.call_into(&views, &mut outputs))))
    }
}

/// As fields of the JSON report, and as text.
fn describe(Timing { median_ns, min_ns, calls }: Timing) -> (Value, String) {
    let [median, min] = [median_ns, min_ns].map(|ns| Duration::from_nanos(ns.round() as u64));
    let text = format!("median {median:.1?}, min {min:.1?}, over {calls} calls");
    (json!({"median_ns": median_ns, "min_ns": min_ns, "calls": calls}), text)
}

fn labelled<'a>(op: &'a BoundOp, inputs: &'a [Argument<Tensor>]) -> impl Iterator<Item = (String, &'a Tensor)> {
    op.schema().inputs.iter().zip(inputs).flat_map(|(schema, input)| preview::labelled(schema, input))
}

fn json_report(
    op: &BoundOp,
    inputs: &[Argument<Tensor>],
    device: Device,
    is_emulated: bool,
    mut fields: Value,
) -> Value {
    let inputs = labelled(op, inputs).map(|(name, tensor)| {
        json!({"name": name, "shape": tensor.shape(), "dtype": tensor.dtype(), "format": tensor.layout().format()})
    });
    fields["report_version"] = REPORT_VERSION.into();
    fields["op"] = op.op().to_string().into();
    fields["device"] = device.to_string().into();
    fields["emulated"] = is_emulated.into();
    fields["inputs"] = inputs.collect();
    fields
}
