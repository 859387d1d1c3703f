//! An op's inputs and results, and the files that the `-i` and `-o` flags name for them.
//!
//! The results of a call are the op's outputs, and after them the new values of its mutated inputs.

use anyhow::{Context, Result, bail, ensure};
use opdock_cli::files::{Kind, Reader, TensorFile};
use opdock_host::{
    Argument, Device, InputMut, Op, Tensor,
    manifest::{ArgSchema, OpSchema},
};

use crate::flags::Named;

/// The tensors of each input or of each result.
pub type Tensors = Vec<Argument<Tensor>>;

/// The files of each input or of each result.
pub type Files = Vec<Vec<TensorFile>>;

pub fn result_schemas(op: &OpSchema) -> impl Iterator<Item = &ArgSchema> {
    op.outputs.iter().chain(op.mutated_inputs().map(|(_, input)| input))
}

/// The results of a call that has been made.
pub fn results(op: &OpSchema, outputs: impl IntoIterator<Item = Argument<Tensor>>, inputs: Tensors) -> Tensors {
    let mutated = op.inputs.iter().zip(inputs).filter(|(input, _)| input.mutated).map(|(_, tensors)| tensors);
    outputs.into_iter().chain(mutated).collect()
}

/// The inputs as a call takes them: exclusively where the op mutates them.
pub fn borrowed<'a>(op: &OpSchema, inputs: &'a mut [Argument<Tensor>]) -> Vec<InputMut<'a>> {
    let borrow = |(input, tensors): (&ArgSchema, &'a mut Argument<Tensor>)| {
        if input.mutated { tensors.mutated() } else { Argument::input(tensors).into() }
    };
    op.inputs.iter().zip(inputs).map(borrow).collect()
}

/// Where an input must be, for a call on `device`.
pub fn device_of(input: &ArgSchema, device: Device) -> Device {
    if input.on_cpu { Device::Cpu } else { device }
}

pub fn place_inputs(op: &OpSchema, inputs: Tensors, device: Device) -> Result<Tensors> {
    op.inputs.iter().zip(inputs).map(|(input, tensors)| move_to(device_of(input, device), tensors)).collect()
}

/// Tensors that are on `device` already are not copied.
pub fn move_to(device: Device, tensors: Argument<Tensor>) -> Result<Argument<Tensor>> {
    Ok(tensors.try_map(|tensor| if tensor.device() == device { Ok(tensor) } else { tensor.to_device(device) })?)
}

/// Wraps tensors as `schema` wants them: as a list, or as one tensor or none.
pub fn argument<T>(schema: &ArgSchema, mut tensors: Vec<T>) -> Argument<T> {
    if schema.list { Argument::List(tensors) } else { tensors.pop().into() }
}

pub fn has_tensors(argument: &Argument<Tensor>) -> bool {
    !argument.as_slice().is_empty()
}

/// Whether no required input is missing.
pub fn are_whole(op: &OpSchema, inputs: &Tensors) -> bool {
    op.inputs.iter().zip(inputs).all(|(input, tensors)| input.optional || has_tensors(tensors))
}

/// The files that the `-i` flags give.
pub fn input_files(op: &Op, flags: &[Named]) -> Result<Files> {
    let files = some_input_files(op, flags)?;
    for (ArgSchema { name, optional, .. }, files) in op.schema().inputs.iter().zip(&files) {
        ensure!(*optional || !files.is_empty(), "{op}: input `{name}` is required; give it as -i {name}=FILE");
    }
    Ok(files)
}

/// The same, where any input may be left out.
pub fn some_input_files(op: &Op, flags: &[Named]) -> Result<Files> {
    files(&Vec::from_iter(&op.schema().inputs), flags, |name| Ok(op.input_index(name)?))
}

/// The files that the `-o` flags give.
pub fn result_files(op: &Op, flags: &[Named]) -> Result<Files> {
    let results: Vec<_> = result_schemas(op.schema()).collect();
    files(&results, flags, |name| {
        if !op.schema().mutates() {
            return Ok(op.output_index(name)?);
        }
        let names: Vec<_> = results.iter().map(|result| result.name.as_str()).collect();
        let Some(at) = names.iter().position(|known| *known == name) else {
            bail!("{op}: `{name}` is no output or mutated input; -o takes `{}`", names.join("`, `"));
        };
        Ok(at)
    })
}

fn files(args: &[&ArgSchema], flags: &[Named], position: impl Fn(&str) -> Result<usize>) -> Result<Files> {
    let mut files = vec![Vec::new(); args.len()];
    for Named { name, value } in flags {
        let at = position(name)?;
        ensure!(args[at].list || files[at].is_empty(), "`{name}` is given twice, but is no list");
        files[at].push(value.parse()?);
    }
    Ok(files)
}

pub fn read_inputs(op: &Op, files: &Files, reader: &mut Reader) -> Result<Tensors> {
    // Text files come last, since they take on types that a kernel accepts beside the others.
    let mut order: Vec<_> = (0..files.len()).collect();
    order.sort_by_key(|&at| files[at].iter().any(|file| file.kind == Kind::Mtx));
    let mut inputs = vec![Argument::Absent; files.len()];
    for at in order {
        let input = &op.schema().inputs[at];
        let kernels = op.kernels_taking(&inputs).into_iter().filter(|kernel| !kernel.trimmed);
        let accepted: Vec<_> = kernels.map(|kernel| kernel.inputs[at]).collect();
        let tensors = files[at].iter().map(|file| reader.read(file, &input.name, &accepted)).collect::<Result<_>>();
        inputs[at] = argument(input, tensors.with_context(|| format!("input `{}`", input.name))?);
    }
    Ok(inputs)
}
