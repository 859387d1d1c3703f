//! The rules that every manifest keeps, whatever language its plugin is written in.

use std::cmp::Ordering;
use std::collections::{BTreeSet, HashMap, HashSet};

use super::{
    ArgSchema, Axis, BackwardWiring, Expr, Hook, Independence, Invalid, KernelArg, KernelSchema, Manifest, OpSchema,
    ParamSchema, ParamType, Pattern, features, find_backward, require,
};
use crate::{Format, MAX_RANK};

/// The most inputs, outputs and params that one op may declare, together. It bounds the searches by name.
const MAX_DECLARATIONS: usize = 256;

pub(super) fn complete_and_validate(manifest: &mut Manifest) -> Result<(), Invalid> {
    check_name("plugin", &manifest.name)?;
    let mut identities = HashSet::new();
    for op in &mut manifest.ops {
        check_name("op", &op.name)?;
        require!(op.version >= 1, "op `{}`: versions start at 1", op.name);
        require!(
            identities.insert((op.name.clone(), op.version)),
            "op `{}` version {} is registered twice",
            op.name,
            op.version
        );
        if !op.trimmed {
            let checked = check_requires(op, &manifest.requires).and_then(|()| complete_and_validate_op(op));
            checked.map_err(|error| error.within(format_args!("op `{}`", op.name)))?;
        }
    }
    let mut keys = HashSet::new();
    for region in &manifest.regions {
        require!(keys.insert(&region.key), "region `{}` is listed twice", region.key);
    }
    check_backward_ops(&manifest.ops)
}

fn check_backward_ops(ops: &[OpSchema]) -> Result<(), Invalid> {
    // `Manifest::op`, with an index: a search for each op would take quadratic time.
    let mut by_identity = HashMap::new();
    for op in ops {
        by_identity.insert((op.name.as_str(), Some(op.version)), op);
        let newest = by_identity.entry((op.name.as_str(), None)).or_insert(op);
        *newest = if op.version > newest.version { op } else { newest };
    }
    for op in ops.iter().filter(|op| !op.trimmed) {
        let Some(name) = op.backward.as_deref() else { continue };
        let place = format_args!("op `{}`: backward op `{name}`", op.name);
        match find_backward(op, |name, version| by_identity.get(&(name, version)).copied()) {
            None => return Err(Invalid::new(format!("{place} is not registered"))),
            Some(backward) if backward.trimmed => {}
            Some(backward) => drop(BackwardWiring::new(op, backward).map_err(|error| error.within(place))?),
        }
    }
    Ok(())
}

fn check_name(what: &str, name: &str) -> Result<(), Invalid> {
    let valid = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|each| each.is_ascii_alphanumeric() || each == '_');
    require!(valid, "{what} name {name:?} must be ASCII letters, digits and `_`, and not start with a digit");
    Ok(())
}

/// What an op or a kernel uses must be required by itself, or by what it is part of.
fn check_requires(op: &OpSchema, plugin_requires: &[String]) -> Result<(), Invalid> {
    features::check_known("it", &op.requires)?;
    for kernel in &op.kernels {
        features::check_known("a kernel", &kernel.requires)?;
        features::check_declared(
            &features::used_by_kernel(kernel),
            &[&kernel.requires, &op.requires, plugin_requires],
        )?;
    }
    features::check_declared(&features::used_by_declarations(op), &[&op.requires, plugin_requires])
}

fn complete_and_validate_op(op: &mut OpSchema) -> Result<(), Invalid> {
    let declared = op.inputs.len() + op.outputs.len() + op.params.len();
    require!(declared <= MAX_DECLARATIONS, "it has {declared} arguments and params; the limit is {MAX_DECLARATIONS}");
    let mut names = HashSet::new();
    for name in
        op.inputs.iter().chain(&op.outputs).map(|arg| &arg.name).chain(op.params.iter().map(|param| &param.name))
    {
        check_name("argument or param", name)?;
        require!(names.insert(name), "the name `{name}` is used twice");
    }
    for param in &mut op.params {
        complete_and_validate_param(param).map_err(|error| error.within(format_args!("param `{}`", param.name)))?;
    }

    require!(!op.kernels.is_empty(), "it has no kernel");
    for kernel in &op.kernels {
        let (taken, wanted) = ((kernel.inputs.len(), kernel.outputs.len()), (op.inputs.len(), op.outputs.len()));
        require!(
            taken == wanted,
            "a {} kernel takes {taken:?} inputs and outputs, but the op has {wanted:?}",
            kernel.device
        );
    }
    complete_from_kernels(&mut op.inputs, &op.kernels, |kernel| &kernel.inputs);
    complete_from_kernels(&mut op.outputs, &op.kernels, |kernel| &kernel.outputs);

    let mut sizes = Sizes::of_params(op);
    for (position, input) in op.inputs.iter().enumerate() {
        let checked = check_input(input, &op.inputs[..position], &mut sizes);
        checked.map_err(|error| error.within(format_args!("input `{}`", input.name)))?;
    }
    for input in &op.inputs {
        let checked = sizes.check_computed_axes(input);
        checked.map_err(|error| error.within(format_args!("input `{}`", input.name)))?;
    }
    for output in &op.outputs {
        check_output(output, op, &sizes).map_err(|error| error.within(format_args!("output `{}`", output.name)))?;
    }
    let open_lists = op.outputs.iter().filter(|output| output.list && op.length_source(output).is_none()).count();
    require!(
        open_lists <= usize::from(op.hooks.contains(&Hook::Shape)),
        "each output list needs a `length_of`, except for one whose length a shape hook decides"
    );

    Independence::new(op)?;
    for (at, example) in op.examples.iter().enumerate() {
        example.validate(op).map_err(|error| error.within(format_args!("example {}", at + 1)))?;
    }

    let mut keys = HashSet::new();
    for kernel in &op.kernels {
        let place = || format!("kernel {}", op.describe_kernel(kernel));
        check_kernel(kernel, op).map_err(|error| error.within(place()))?;
        let types: Vec<_> = kernel.inputs.iter().chain(&kernel.outputs).map(|arg| (arg.dtype, arg.layout())).collect();
        require!(keys.insert((kernel.device, types)), "{} is registered twice", place());
    }
    Ok(())
}

fn complete_and_validate_param(param: &mut ParamSchema) -> Result<(), Invalid> {
    require!(
        (param.ty == ParamType::Choice) != param.choices.is_empty(),
        "a choice needs choices, and nothing else has any"
    );
    require!(param.choices.iter().collect::<HashSet<_>>().len() == param.choices.len(), "a choice is listed twice");
    for bound in param.min.iter().chain(&param.max) {
        require!(param.ty.is_numeric(), "only numbers have a range");
        param.convert(bound.clone()).map_err(|error| error.within("range"))?;
        require!(!bound.as_float().is_some_and(f64::is_nan), "range: a bound cannot be NaN");
    }
    if let (Some(min), Some(max)) = (&param.min, &param.max) {
        require!(
            param.compare(min, max) != Some(Ordering::Greater),
            "range: the minimum {min} is above the maximum {max}"
        );
    }
    if let Some(default) = param.default.take() {
        require!(!param.optional, "it cannot both be optional and have a default");
        param.default = Some(param.accept(default).map_err(|error| error.within("default"))?);
    }
    Ok(())
}

fn complete_from_kernels(args: &mut [ArgSchema], kernels: &[KernelSchema], side: fn(&KernelSchema) -> &[KernelArg]) {
    for (position, arg) in args.iter_mut().enumerate() {
        let taken = kernels.iter().map(|kernel| side(kernel)[position]);
        if arg.dtypes.is_empty() {
            arg.dtypes.extend(taken.clone().map(|key| key.dtype).collect::<BTreeSet<_>>());
        }
        if arg.formats.is_empty() {
            arg.formats.extend(taken.map(|key| key.format).collect::<BTreeSet<_>>());
        }
    }
}

/// The sizes that arithmetic and an output's pattern may use: params, and names that are a whole axis of an input.
struct Sizes<'a> {
    params: &'a [ParamSchema],
    names: HashSet<String>,
    ellipsis: bool,
}

impl<'a> Sizes<'a> {
    fn of_params(op: &'a OpSchema) -> Self {
        Self { params: &op.params, names: HashSet::new(), ellipsis: false }
    }

    fn is_param(&self, name: &str) -> Result<bool, Invalid> {
        let Some(param) = self.params.iter().find(|param| param.name == name) else { return Ok(false) };
        require!(
            param.ty.integer_range().is_some() && !param.list,
            "its pattern uses param `{name}`, which is no integer"
        );
        Ok(true)
    }

    fn check_names(&self, pattern: &Pattern) -> Result<(), Invalid> {
        for name in pattern.names() {
            require!(self.names.contains(name) || self.is_param(name)?, "no input or param gives the size `{name}`");
        }
        Ok(())
    }

    fn check_computed_axes(&self, input: &ArgSchema) -> Result<(), Invalid> {
        input.shape.as_deref().map_or(Ok(()), |pattern| self.check_names(&pattern.parse()?))
    }
}

/// Checks what inputs and outputs have in common, and returns the pattern.
fn check_arg(arg: &ArgSchema, inputs: &[ArgSchema], which: &str) -> Result<Option<Pattern>, Invalid> {
    for name in [&arg.dtype_of, &arg.format_of, &arg.shape_of, &arg.structure_of, &arg.reuses].into_iter().flatten() {
        require!(inputs.iter().any(|input| input.name == *name), "it refers to `{name}`, which is no {which}");
    }
    require!(
        arg.shape.is_none() || arg.shape_of.is_none(),
        "it has both a shape pattern and the shape of another argument"
    );
    let pattern: Option<Pattern> = arg.shape.as_deref().map(str::parse).transpose()?;
    if let Some(rank) = arg.rank.map(|rank| rank as usize) {
        require!(rank <= MAX_RANK, "it has rank {rank}; the limit is {MAX_RANK}");
        if let Some(pattern) = &pattern {
            let fits = rank == pattern.min_rank() || rank > pattern.min_rank() && pattern.has_ellipsis();
            require!(fits, "rank {rank} does not fit its pattern {pattern}");
        }
    }
    Ok(pattern)
}

fn check_input(input: &ArgSchema, earlier: &[ArgSchema], sizes: &mut Sizes) -> Result<(), Invalid> {
    let output_only =
        input.structure_of.is_some() || input.reuses.is_some() || input.length_of.is_some() || input.intermediate;
    require!(!output_only, "only an output has `structure_of`, `reuses`, `length_of` or `intermediate`");
    require!(!input.summed, "only an output can be `summed`");
    require!(input.gradient_of.is_none() || input.value_of.is_none(), "it has both a `gradient_of` and a `value_of`");
    require!(!(input.mutated && input.on_cpu), "it cannot be both `mutated` and `on_cpu`");
    let is_dense = input.formats.iter().all(|&format| format == Format::Dense);
    require!(is_dense || !(input.mutated || input.on_cpu), "only a dense input can be `mutated` or `on_cpu`");
    let Some(pattern) = check_arg(input, earlier, "earlier input")? else { return Ok(()) };
    for axis in pattern.axes() {
        if let Axis::Size(Expr::Name(name)) = axis
            && !sizes.is_param(name)?
        {
            sizes.names.insert(name.clone());
        }
    }
    sizes.ellipsis |= pattern.has_ellipsis();
    Ok(())
}

fn check_output(output: &ArgSchema, op: &OpSchema, sizes: &Sizes) -> Result<(), Invalid> {
    require!(!(output.mutated || output.on_cpu), "only an input can be `mutated` or `on_cpu`");
    let input_only = output.never_cast || output.derived || output.value_of.is_some();
    require!(!input_only, "only an input has `never_cast`, `derived` or `value_of`");
    let pattern = check_arg(output, &op.inputs, "input")?;
    if let Some(pattern) = pattern.filter(|_| !op.hooks.contains(&Hook::Shape)) {
        require!(sizes.ellipsis || !pattern.has_ellipsis(), "its pattern has `...`, but no input's does");
        sizes.check_names(&pattern)?;
    }
    if let Some(name) = &output.length_of {
        let list_input = op.input_index(name).is_some_and(|at| op.inputs[at].list);
        let counts =
            op.params.iter().any(|param| param.name == *name && (param.list || param.ty.integer_range().is_some()));
        require!(output.list, "it has a `length_of`, but is no list");
        require!(list_input || counts, "its length comes from `{name}`, which is no list and no integer param");
    }
    if let Some(input) = output.reuses.as_deref().and_then(|name| op.input_index(name)).map(|at| &op.inputs[at]) {
        let plain = |arg: &ArgSchema| !(arg.list || arg.optional || arg.intermediate || arg.any_strides);
        require!(
            plain(input) && plain(output),
            "it and `{}` must be single, required and contiguous for reuse",
            input.name
        );
        require!(!(input.mutated || input.on_cpu), "it cannot reuse `{}`, which is `mutated` or `on_cpu`", input.name);
        let users = op.outputs.iter().filter(|other| other.reuses == output.reuses).count();
        require!(users == 1, "another output reuses `{}` too", input.name);
    }
    Ok(())
}

fn check_kernel(kernel: &KernelSchema, op: &OpSchema) -> Result<(), Invalid> {
    let input_key =
        |name: &Option<String>| name.as_deref().and_then(|name| op.input_index(name)).map(|at| kernel.inputs[at]);
    for (arg, key) in op.inputs.iter().zip(&kernel.inputs).chain(op.outputs.iter().zip(&kernel.outputs)) {
        let name = &arg.name;
        require!(arg.dtypes.contains(&key.dtype), "`{name}` does not allow {}", key.dtype);
        require!(arg.formats.contains(&key.format), "`{name}` does not allow the format {}", key.format);
        require!(
            (key.format == Format::Dense) == key.index.is_none(),
            "`{name}` needs an index dtype if and only if sparse"
        );
        require!(
            !key.strided || arg.any_strides && key.index.is_none(),
            "`{name}` is not declared dense with any strides"
        );
        require!(
            !key.rows || !(key.strided || key.allocates || key.index.is_some()),
            "`{name}` is taken as rows, so it cannot also be strided, sparse or allocated by the kernel"
        );
        require!(input_key(&arg.dtype_of).is_none_or(|own| own.dtype == key.dtype), "`{name}` breaks its `dtype_of`");
        require!(
            input_key(&arg.format_of).is_none_or(|own| own.layout() == key.layout()),
            "`{name}` breaks its `format_of`"
        );
    }
    require!(!kernel.inputs.iter().any(|key| key.allocates), "only an output can be allocated by the kernel");
    for (output, key) in op.outputs.iter().zip(&kernel.outputs) {
        let name = &output.name;
        if let Some(reused) = input_key(&output.reuses) {
            require!(!(key.rows || reused.rows), "`{name}` reuses an input, so neither can be taken as rows");
        }
        if key.allocates {
            require!(output.reuses.is_none(), "it allocates `{name}`, which therefore cannot reuse an input");
        } else if key.index.is_some() {
            let copied = input_key(&output.structure_of).is_some_and(|source| source.layout() == key.layout());
            require!(copied, "sparse `{name}` must be allocated by the kernel, or have the structure of such an input");
        }
    }
    Ok(())
}
