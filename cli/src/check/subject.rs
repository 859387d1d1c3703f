//! The op under test, with what its author and the user gave to start from. It turns recipes into calls.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use opdock_cli::files::Reader;
use opdock_host::{
    Argument, DType, Layout, Op, Tensor,
    manifest::{KernelArg, KernelSchema, OpSchema},
};
use serde::{Deserialize, Serialize};

use super::{
    call::Call,
    fill::{Fill, Floats},
    form::{self, Form},
    numbers,
    recipe::{self, Params, Recipe},
};
use crate::{
    arguments::{self, Tensors, has_tensors},
    flags::Named,
    invent::Start,
    params, preview,
};

/// The flags that give real arguments.
#[derive(Clone, Default, clap::Args, Serialize, Deserialize)]
pub struct Given {
    /// A real input to start from, as `run` takes it. Those that are left out are invented
    #[arg(short, long = "input", value_name = "NAME=FILE", requires = "ops")]
    pub inputs: Vec<Named>,
    /// A param, which every case then has. A list is written 1,2,3
    #[arg(short, long = "param", value_name = "NAME=VALUE", requires = "ops")]
    pub params: Vec<Named>,
}

pub struct Subject {
    /// The op to test.
    pub op: Op,
    /// The op that recipes are of. That of a backward op is its forward op, whose results it needs.
    pub source: Op,
    /// Of `source`.
    pub form: Form,
    /// Each with its name for people. That of the user's files comes first.
    pub starts: Vec<(String, Start)>,
    /// The params that every case has.
    pub pinned: Params,
    /// The user's tensors for each input.
    files: Tensors,
}

impl Subject {
    pub fn new(op: Op, given: &Given) -> Result<Self> {
        let has_starts = !given.inputs.is_empty() || !op.schema().examples.is_empty();
        let source = if has_starts { op.clone() } else { first_forward_op(&op) };
        let schema = source.schema();
        let mut pinned = Params::new();
        for Named { name, value } in &given.params {
            ensure!(pinned.insert(name.clone(), params::read(&op, name, value)?).is_none(), "`{name}` is given twice");
        }

        let files = read_files(&source, &given.inputs)?;
        let mut starts = Vec::new();
        if !given.inputs.is_empty() {
            let start = Start::of_files(schema, &files, Vec::from_iter(pinned.clone()))?;
            starts.push(("the given inputs".into(), start));
        }
        for (at, example) in schema.examples.iter().enumerate() {
            starts.push((format!("example {}", at + 1), Start::of_example(schema, example)?));
        }
        Ok(Self { form: Form::new(schema)?, op, source, starts, pinned, files })
    }

    /// That of the op that recipes are of.
    pub fn schema(&self) -> &OpSchema {
        self.source.schema()
    }

    pub fn has_files(&self) -> bool {
        self.files.iter().any(has_tensors)
    }

    pub fn has_file(&self, input: usize) -> bool {
        has_tensors(&self.files[input])
    }

    /// Fails for a recipe that was written for another op, or for other files.
    pub fn require_fit(&self, recipe: &Recipe) -> Result<()> {
        let op = self.schema();
        let is_whole = recipe.shapes.len() == op.inputs.len() && recipe.fills.len() == op.inputs.len();
        ensure!(is_whole && recipe.kernel < op.kernels.len(), "the case is not one of `{}` as it is now", op.name);
        for (at, input) in op.inputs.iter().enumerate() {
            let reads_file = recipe.fills[at] == Fill::File && !recipe.shapes[at].is_empty();
            ensure!(
                !reads_file || self.has_file(at),
                "the case needs the `-i` for `{}` that it was found with",
                input.name
            );
        }
        Ok(())
    }

    pub fn call(&self, recipe: &Recipe) -> Result<Call> {
        Ok(Call {
            op: self.source.clone(),
            params: recipe.ordered_params(self.schema()),
            inputs: (0..recipe.shapes.len()).map(|at| self.input(recipe, at)).collect::<Result<_>>()?,
            device: recipe::device_of(&self.schema().kernels[recipe.kernel]),
        })
    }

    /// Each input draws its own numbers, so a change to another leaves it as it was.
    pub fn input(&self, recipe: &Recipe, at: usize) -> Result<Argument<Tensor>> {
        let rng = &mut Rng::with_seed(u64::from(recipe.seed) << 8 | at as u64).fork();
        let tensors = (0..recipe.shapes[at].len()).map(|item| self.tensor(recipe, at, item, rng));
        Ok(arguments::argument(&self.schema().inputs[at], tensors.collect::<Result<_>>()?))
    }

    fn tensor(&self, recipe: &Recipe, at: usize, item: usize, rng: &mut Rng) -> Result<Tensor> {
        let key = self.schema().kernels[recipe.kernel].inputs[at];
        let tensor_shape = &recipe.shapes[at][item];
        let shape = &numbers::shape(tensor_shape, key.dtype);
        let mut element = recipe.element(key.dtype);
        let mut numbers = match &recipe.fills[at] {
            Fill::Floats(floats) => floats.numbers(shape, key.dtype, rng),
            Fill::Integers(integers) => {
                let sizes = self.form.sizes(&recipe.shapes, &recipe.params);
                integers.numbers(shape, integers.below.value(|name| form::value_of(&sizes, name)), rng)
            }
            Fill::Declared(declared) => {
                (0..recipe::elements(shape)).map(|at| declared.number(at, key.dtype, rng)).collect()
            }
            Fill::File => {
                let files = self.files[at].as_slice();
                let file = files.get(item).or(files.last()).context("the input has no file")?;
                if (file.shape(), file.dtype(), file.layout()) == (tensor_shape, key.dtype, key.layout()) {
                    return Ok(file.clone());
                }
                if file.dtype() == key.dtype {
                    element = file.element();
                }
                tiled(&numbers::spread(file)?, &numbers::shape(file.shape(), file.dtype()), shape)
            }
        };
        let is_full = recipe.fills[at] == Fill::Floats(Floats::Definite) || recipe.fills[at] == Fill::File;
        if key.layout() != Layout::Dense && !is_full {
            thin(&mut numbers, shape.last().copied().unwrap_or(1), rng);
        }
        numbers::tensor(tensor_shape, element, key.layout(), &numbers)
    }
}

fn read_files(op: &Op, flags: &[Named]) -> Result<Tensors> {
    let files = arguments::read_inputs(op, &arguments::some_input_files(op, flags)?, &mut Reader::default())?;
    let named = op.schema().inputs.iter().zip(&files).flat_map(|(input, tensors)| preview::labelled(input, tensors));
    let types: Vec<_> = named.map(|(name, tensor)| format!("{name}: {}", preview::summary(tensor))).collect();
    let takes_files = |kernel: &KernelSchema| {
        let mut pairs = kernel.inputs.iter().zip(&files);
        pairs.all(|(key, tensors)| tensors.as_slice().iter().all(|tensor| can_stand_for(tensor, key)))
    };
    let has_kernel = op.schema().kernels.iter().any(takes_files);
    ensure!(flags.is_empty() || has_kernel, "{op} has no kernel for {}", types.join("; "));
    Ok(files)
}

/// NumPy's files lack some float dtypes, so f32 stands for those too.
fn can_stand_for(tensor: &Tensor, key: &KernelArg) -> bool {
    let is_lacking = matches!(key.dtype, DType::BF16 | DType::F8E4M3 | DType::F8E5M2 | DType::F8E8M0);
    tensor.layout() == key.layout() && (tensor.dtype() == key.dtype || tensor.dtype() == DType::F32 && is_lacking)
}

/// The op at the start of the chain of backward ops that leads to `op`.
fn first_forward_op(op: &Op) -> Op {
    let forward_of = |op: &Op| {
        let leads_here = |other: &Op| other.backward_op().is_ok_and(|(backward, _)| backward.schema() == op.schema());
        op.plugin().ops().find(leads_here)
    };
    // Ops may be each other's backward ops, and such a circle has no start.
    let count = op.plugin().ops().len();
    let chain: Vec<_> = std::iter::successors(forward_of(op), forward_of).take(count).collect();
    chain.last().filter(|_| chain.len() < count).unwrap_or(op).clone()
}

/// Numbers of the shape `from`, cut or repeated along each axis to the shape `to`. The two are aligned at the back.
fn tiled(numbers: &[f64], from: &[usize], to: &[usize]) -> Vec<f64> {
    let mut positions = vec![0];
    for (axis, &size) in to.iter().enumerate() {
        let own = (axis + from.len()).checked_sub(to.len()).map_or(1, |own| from[own].max(1));
        positions = positions.iter().flat_map(|outer| (0..size).map(move |at| outer * own + at % own)).collect();
    }
    positions.into_iter().map(|position: usize| numbers.get(position).copied().unwrap_or(0.0)).collect()
}

/// Leaves rows of uneven length, some of them empty.
fn thin(numbers: &mut [f64], width: usize, rng: &mut Rng) {
    for row in numbers.chunks_mut(width.max(1)) {
        let kept = [0.0, 0.2, 0.5, 0.5, 1.0][rng.usize(..5)];
        row.iter_mut().filter(|_| rng.f64() >= kept).for_each(|number| *number = 0.0);
    }
}

#[cfg(test)]
mod tests {
    use super::tiled;

    #[test]
    fn a_file_is_cut_and_repeated_by_axes() {
        let numbers = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
        assert_eq!(tiled(&numbers, &[2, 3], &[3, 2]), [1.0, 2.0, 4.0, 5.0, 1.0, 2.0]);
        assert_eq!(tiled(&numbers, &[2, 3], &[4]), [1.0, 2.0, 3.0, 1.0]);
        assert_eq!(tiled(&numbers, &[6], &[2, 2]), [1.0, 2.0, 1.0, 2.0]);
    }
}
