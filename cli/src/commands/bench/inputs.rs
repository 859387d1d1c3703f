//! Random inputs, of the sizes that `--dim`, an example or other inputs give, or else of sizes that fit a budget.

use anyhow::{Context, Result, bail, ensure};
use opdock_cli::scalar::filled;
use opdock_host::{
    Argument, BoundOp, DType, Layout, TensorSpec,
    manifest::{ArgSchema, DeviceKind, KernelSchema},
};

use crate::{
    arguments::{self, Tensors, has_tensors},
    invent::{self, InputShapes, Random, Sizes, Start},
};

/// A size that `--dim` does not give is the first of these that fits the budget.
const DEFAULT_SIZES: [usize; 8] = [256, 128, 64, 32, 16, 8, 4, 2];
/// The most bytes of inputs and outputs that default sizes may add to those of size 1.
const BUDGET: usize = 128 << 20;
const LIST_LENGTH: usize = 2;
const ROW_ENTRIES: usize = 16;
const ELLIPSIS: &str = "...";

/// A `--dim` flag: a name or `...`, and its sizes.
pub type Dim = (String, Vec<usize>);

fn sizes(op: &BoundOp, start: &Start, dims: &[Dim], default: usize) -> Result<Sizes> {
    let mut sizes = Sizes { named: Default::default(), ellipsis: vec![default], other: default };
    start.impose_on(&mut sizes);
    let mut open = vec![ELLIPSIS.to_owned()];
    for name in invent::size_names(op.schema())? {
        match op.param(&name).and_then(|value| value.as_int()?.try_into().ok()) {
            Some(size) => _ = sizes.named.insert(name, size),
            None => open.push(name),
        }
    }
    for (name, given) in dims {
        ensure!(open.contains(name), "{} has no size `{name}`; --dim takes `{}`", op.op(), open.join("`, `"));
        match given[..] {
            _ if name == ELLIPSIS => sizes.ellipsis.clone_from(given),
            [size] => _ = sizes.named.insert(name.clone(), size),
            _ => bail!("`{name}` is one size; only `...` stands for several"),
        }
    }
    let mut fixed: Vec<_> = op.params().map(|(name, _)| name).collect();
    fixed.extend(dims.iter().map(|(name, _)| name.as_str()));
    fixed.extend(start.named.keys().map(String::as_str));
    sizes.make_whole(op.schema(), &fixed)?;
    Ok(sizes)
}

/// The inputs' shapes, with the largest default size that fits the budget.
fn shapes(op: &BoundOp, start: &Start, dims: &[Dim], kernel: &KernelSchema) -> Result<Vec<InputShapes>> {
    let is_changed = |input: &ArgSchema| match input.shape.as_ref().or(input.shape_of.as_ref()) {
        Some(_) => !dims.is_empty(),
        None => dims.iter().any(|(name, _)| name == ELLIPSIS),
    };
    let with_default = |size| -> Result<Vec<InputShapes>> {
        let shapes = sizes(op, start, dims, size)?.shapes(op.schema())?;
        let each =
            op.schema().inputs.iter().zip(shapes).zip(&start.shapes).map(|((input, shape), known)| match known {
                Some(known) if is_changed(input) => vec![shape; known.len()],
                Some(known) => known.clone(),
                None => vec![shape; if input.list { LIST_LENGTH } else { 1 }],
            });
        Ok(each.collect())
    };
    let smallest = with_default(1)?;
    let limit = memory_needed(op, &smallest, kernel).saturating_add(BUDGET);
    for size in DEFAULT_SIZES {
        let shapes = with_default(size)?;
        if memory_needed(op, &shapes, kernel) <= limit {
            return Ok(shapes);
        }
    }
    Ok(smallest)
}

/// The bytes in inputs of these shapes, and in the outputs as far as the op can tell them.
fn memory_needed(op: &BoundOp, shapes: &[InputShapes], kernel: &KernelSchema) -> usize {
    let inputs = op.schema().inputs.iter().zip(shapes).zip(&kernel.inputs).map(|((input, shapes), key)| {
        let specs =
            shapes.iter().map(|shape| TensorSpec::new(shape.iter().copied(), key.dtype).with_layout(key.layout()));
        arguments::argument(input, specs.collect())
    });
    let inputs: Vec<_> = inputs.collect();
    let outputs = op.infer(&inputs).map(Vec::from_iter).unwrap_or_default();
    let bytes = inputs.iter().chain(&outputs).flat_map(Argument::as_slice).map(|spec| {
        let elements = match spec.shape().unwrap_or_default() {
            &[height, width] if spec.layout() != Layout::Dense => height.saturating_mul(width.min(ROW_ENTRIES)),
            shape => shape.iter().copied().fold(1, usize::saturating_mul),
        };
        elements.saturating_mul(spec.dtype().size())
    });
    bytes.fold(0, usize::saturating_add)
}

/// `files` has the inputs that are given, and the others are random.
pub fn random(bound: &BoundOp, start: &Start, dims: &[Dim], files: Tensors, device: DeviceKind) -> Result<Tensors> {
    let op = bound.schema();
    let kernels =
        bound.op().kernels_taking(&files).into_iter().filter(|kernel| kernel.device == device && !kernel.trimmed);
    let takes_f32 = |kernel: &KernelSchema| kernel.inputs.iter().any(|key| key.dtype == DType::F32);
    let kernel = kernels.min_by_key(|kernel| !takes_f32(kernel));
    let purpose = if files.iter().any(has_tensors) { " for the given inputs" } else { "" };
    let kernel = kernel.with_context(|| format!("`{}` has no {device} kernel{purpose}, or it was trimmed", op.name))?;

    let shapes = shapes(bound, start, dims, kernel)?;
    let smallest_size = shapes.iter().flatten().flatten().copied().min().unwrap_or(1);
    let mut random =
        Random { rng: fastrand::Rng::with_seed(0), integer_bound: smallest_size, row_entries: ROW_ENTRIES };
    let mut inputs = Vec::new();
    for (at, ((input, &key), file)) in op.inputs.iter().zip(&kernel.inputs).zip(files).enumerate() {
        if has_tensors(&file) {
            inputs.push(file);
            continue;
        }
        let tensors = shapes[at].iter().map(|shape| {
            let tensor = match start.numbers[at].as_ref().filter(|_| key.index.is_none()) {
                Some(declared) => filled(shape, key.dtype.into(), |at| declared.number(at, key.dtype, &mut random.rng)),
                None => random.tensor(shape, key),
            };
            tensor.with_context(|| format!("input `{}` of shape {shape:?}", input.name))
        });
        inputs.push(arguments::argument(input, tensors.collect::<Result<_>>()?));
    }
    Ok(inputs)
}
