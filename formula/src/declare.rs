//! Completes an op's declaration from its formula, and declares its backward op and that op's backward op.

use std::borrow::Borrow;

use opdock_sdk::manifest::{ArgSchema, OpSchema};
use opdock_sdk::prelude::*;

use crate::closure::{Formula, Source};
use crate::kernel::add_kernels;
use crate::shapes::{Broadcasting, Shapes, unused_name};
use crate::signature::{Order, Signature};

/// So that the arguments of the double backward op fit a `Set`.
const MOST_OUTPUTS: usize = 8;

/// Adds [`formula`](Self::formula) to [`CustomOp`].
pub trait WithFormula: sealed::Sealed {
    /// Gives the op CPU and CUDA kernels for each of `dtypes`, and the companions `OP_backward` and `OP_double_backward`.
    ///
    /// It comes after the op's inputs and outputs, which are required, dense and of one float dtype. The closure takes an
    /// [`Expr`](crate::Expr) for each input and returns one for each output. If it takes params too, it declares them.
    /// It runs once when the plugin loads, and once for each set of params that is used.
    ///
    /// The inputs broadcast as in NumPy, as far as their own declarations allow. Every output has the shape that results,
    /// or if it has one value for each row, that shape with a last axis of 1. Beside `[..., d]`, the pattern `[...]` gives
    /// an input or an output one value for each row with no such axis.
    ///
    /// The op's independent axes, autocast policy and backward op are derived, unless it has declared them before.
    /// A mistake is an error when the plugin loads, or from [`testing::validate`](opdock_sdk::testing::validate).
    ///
    /// ```compile_fail,E0369
    /// # use opdock_formula::prelude::*;
    /// // A symbol has no value to branch on. Write `x.gt(0.0).select(x, 0.0)`.
    /// CustomOp::new("relu").formula(FLOATS, |x: Expr| if x > 0.0 { x } else { x * 0.0 });
    /// ```
    fn formula<S>(self, dtypes: impl IntoIterator<Item: Borrow<DType>>, formula: impl Formula<S>) -> CustomOp;
}

mod sealed {
    pub trait Sealed {}

    impl Sealed for opdock_sdk::CustomOp {}
}

impl WithFormula for CustomOp {
    fn formula<S>(self, dtypes: impl IntoIterator<Item: Borrow<DType>>, formula: impl Formula<S>) -> CustomOp {
        complete(self, dtypes.into_iter().map(|dtype| *dtype.borrow()).collect(), formula.into_source())
    }
}

fn complete(op: CustomOp, dtypes: Vec<DType>, source: Source) -> CustomOp {
    let shapes = match check(op.schema(), &dtypes, &source).and_then(|()| Shapes::of(op.schema(), &source.trace)) {
        Ok(shapes) => shapes,
        Err(mistake) => return op.invalid(mistake),
    };
    let family =
        Family { forward: op.schema().clone(), saved: saved_arguments(&source, &shapes), dtypes, source, shapes };
    let mut op = family.finish(op, Order::Forward);
    if op.schema().autocast.is_none() {
        op = op.autocast(Autocast::Widest);
    }
    if op.schema().backward.is_some() {
        return op;
    }
    let backward = family.backward();
    let double_backward = family.double_backward(backward.schema());
    with_backward(op, with_backward(backward, double_backward))
}

fn with_backward(op: CustomOp, backward: CustomOp) -> CustomOp {
    op.backward(&backward.schema().name).companion(backward)
}

fn check(op: &OpSchema, dtypes: &[DType], source: &Source) -> Result<()> {
    let counts =
        [("takes", source.inputs, "input", &op.inputs), ("returns", source.trace.outputs.len(), "output", &op.outputs)];
    for (verb, count, role, declared) in counts {
        let declared = declared.len();
        ensure!(
            count == declared,
            "its formula {verb} {count} values, but {declared} `.{role}(..)` come before `.formula(..)`"
        );
    }
    ensure!((1..=MOST_OUTPUTS).contains(&op.outputs.len()), "a formula has 1 to {MOST_OUTPUTS} outputs");
    ensure!(!dtypes.is_empty(), "its formula has no dtype; give it `FLOATS`, or some of them");
    if let Some(other) = dtypes.iter().find(|dtype| !FLOATS.contains(dtype)) {
        bail!("a formula computes on f32, f64, f16 and bf16, not on {other}; write a kernel for that");
    }
    for argument in op.inputs.iter().chain(&op.outputs) {
        let name = &argument.name;
        if let Some(what) = beyond_formulas(argument) {
            bail!("`{name}` {what}, which a formula cannot say; leave that out, or write a kernel");
        }
        if let Some(lacking) =
            dtypes.iter().find(|dtype| !argument.dtypes.is_empty() && !argument.dtypes.contains(dtype))
        {
            bail!("`{name}` does not allow {lacking}, but all arguments of a formula have the same dtype");
        }
    }
    if let Some(params) = &source.params {
        let is_same = op.params.is_empty() || op.params == params.schema;
        ensure!(is_same, "its formula takes other params than `.params::<..>()` declares");
    }
    source.trace.check_size()
}

fn beyond_formulas(argument: &ArgSchema) -> Option<&'static str> {
    let traits = [
        (argument.optional, "is `optional`"),
        (argument.list, "is a `list`"),
        (argument.mutated, "is `mutated`"),
        (argument.on_cpu, "is `on_cpu`"),
        (argument.intermediate, "is an `intermediate`"),
        (argument.derived, "is `derived`"),
        (argument.reuses.is_some(), "`reuses` an input"),
        (argument.formats.iter().any(|&format| format != Format::Dense), "may be sparse"),
    ];
    traits.into_iter().find_map(|(holds, what)| holds.then_some(what))
}

/// The inputs, from which the backward op computes all again, unless the outputs are enough, as a softmax's is.
fn saved_arguments(source: &Source, shapes: &Shapes) -> Vec<usize> {
    let inputs = 0..source.inputs;
    match shapes.are_all_alike().then(|| Signature::sufficient_outputs(&source.trace, source.inputs)).flatten() {
        Some(outputs) if source.params.is_none() => outputs,
        // Other params may give another formula.
        outputs => inputs.chain(outputs.unwrap_or_default()).collect(),
    }
}

/// What a formula's three ops are made from.
struct Family {
    /// As its author declared it.
    forward: OpSchema,
    dtypes: Vec<DType>,
    source: Source,
    shapes: Shapes,
    saved: Vec<usize>,
}

impl Family {
    fn backward(&self) -> CustomOp {
        let forward = &self.forward;
        let arguments: Vec<_> = forward.inputs.iter().chain(&forward.outputs).collect();
        let mut op = CustomOp::new(&format!("{}_backward", forward.name))
            .description(&format!("The gradients of {}.", forward.name));
        for output in &forward.outputs {
            let gradient = self.gradient("grad", output, op.schema());
            op = op.input(gradient);
        }
        for &saved in &self.saved {
            op = op.input(self.value(arguments[saved]));
        }
        for input in &forward.inputs {
            let gradient = self.gradient("grad", input, op.schema());
            op = op.output(gradient.optional());
        }
        self.finish(op, Order::Backward)
    }

    fn double_backward(&self, backward: &OpSchema) -> CustomOp {
        let mut op = CustomOp::new(&format!("{}_double_backward", self.forward.name))
            .description(&format!("The gradients of {}.", backward.name));
        for input in &backward.inputs {
            op = op.input(self.value(input));
        }
        for output in &backward.outputs {
            let gradient = self.gradient("d", output, op.schema());
            op = op.input(gradient.optional());
        }
        for input in &backward.inputs {
            let gradient = self.gradient("d", input, op.schema());
            op = op.output(gradient.optional());
        }
        self.finish(op, Order::DoubleBackward)
    }

    /// An input that takes an argument of the op before.
    fn value(&self, of: &ArgSchema) -> Arg {
        let value = Arg::new(&of.name).value_of(&of.name);
        match (&of.shape, &of.shape_of) {
            _ if self.shapes.patterns.is_some() => value,
            (Some(pattern), _) => value.shape(pattern),
            (_, Some(other)) => value.shape_of(other),
            _ => value,
        }
    }

    fn gradient(&self, prefix: &str, of: &ArgSchema, op: &OpSchema) -> Arg {
        let has = |op: &OpSchema, name: &str| op.input_index(name).or(op.output_index(name)).is_some();
        let is_param =
            |name: &str| self.source.params.iter().flat_map(|params| &params.schema).any(|it| it.name == name);
        let is_used = |name: &str| has(op, name) || has(&self.forward, name) || is_param(name);
        Arg::new(&unused_name(format!("{prefix}_{}", of.name), is_used)).gradient_of(&of.name)
    }

    /// Adds what all three ops have: dtypes, shapes, independent axes and kernels.
    fn finish(&self, mut op: CustomOp, order: Order) -> CustomOp {
        let (inputs, outputs) = (self.forward.inputs.len(), self.forward.outputs.len());
        let signature = Signature { order, inputs, outputs, saved: self.saved.clone() };
        let (input_origins, output_origins) = signature.origins();

        let (inputs, outputs) = op.arguments_mut();
        let leader = inputs[0].name.clone();
        inputs[0].dtypes.clone_from(&self.dtypes);
        for argument in inputs[1..].iter_mut().chain(&mut *outputs) {
            argument.dtype_of.get_or_insert_with(|| leader.clone());
        }
        inputs.iter_mut().for_each(|input| input.any_strides = true);
        outputs.iter_mut().for_each(|output| output.any_strides = false);

        if let Some(patterns) = &self.shapes.patterns {
            let origins = input_origins.iter().chain(&output_origins);
            for (argument, &origin) in inputs.iter_mut().chain(&mut *outputs).zip(origins) {
                if argument.shape_of.is_none() {
                    argument.shape = Some(patterns[origin].text());
                }
            }
            for (output, &origin) in outputs.iter_mut().zip(&output_origins) {
                output.summed |= self.shapes.independent.iter().any(|axis| !patterns[origin].has(axis));
            }
        } else {
            // A gradient has the shape of the input that it belongs to.
            for (output, origin) in outputs.iter_mut().zip(&output_origins).filter(|_| order != Order::Forward) {
                let alike = inputs.iter().zip(&input_origins).find(|(_, own)| *own == origin);
                output.shape_of = alike.map(|(input, _)| input.name.clone());
            }
            let hook = Broadcasting {
                inputs: inputs.iter().map(|input| input.name.clone()).zip(input_origins).collect(),
                output_origins,
                formula_inputs: self.forward.inputs.iter().map(|input| input.name.clone()).collect(),
                formula_outputs: self.forward.outputs.clone(),
                is_per_row: self.shapes.is_per_row.clone(),
            };
            op = op.infer_shape(move |cx: &Infer| hook.output_shapes(cx));
        }
        if op.schema().independent.is_empty() {
            op = op.independent_along(self.shapes.independent.iter().map(String::as_str));
            if let Some(dependent) = self.shapes.broadcasts {
                op = op.broadcasts(dependent);
            }
        }
        add_kernels(op, &self.dtypes, signature, &self.source, &self.shapes)
    }
}
