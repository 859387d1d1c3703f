//! `opdock inspect`

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use opdock_host::{
    Format,
    manifest::{ArgSchema, Hook, KernelSchema, Manifest, OpSchema, ParamSchema, ParamType},
};

use crate::{plugin::Description, stdio::say};

#[derive(clap::Args)]
pub struct Args {
    /// A plugin's library, or its crate's folder
    plugin: PathBuf,
    /// Print the plugin's manifest
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let plugin = Description::of_plugin(&args.plugin)?;
    if args.json {
        say!("{}", serde_json::to_string_pretty(&plugin.manifest)?)?;
    } else {
        print_plugin(&plugin.manifest)?;
    }
    plugin.note_if_run();
    Ok(ExitCode::SUCCESS)
}

fn print_plugin(manifest: &Manifest) -> Result<()> {
    say!("{}", join([format!("plugin {}", manifest.name), manifest.version.clone()], " "))?;
    print_description(&manifest.description)?;
    if manifest.aborts_on_panic {
        say!("  warning: built with panic=abort, so a panic in it ends the host's process")?;
    }
    print_table(
        "regions",
        manifest.regions.iter().map(|region| [region.key.clone(), mark(region.trimmed, "trimmed")]),
    )?;
    manifest.ops.iter().try_for_each(print_op)?;
    manifest.skipped_ops.iter().try_for_each(|op| {
        say!("\n{}  version {}, needs a newer opdock, for {}", op.name, op.version, join(&op.requires, ", "))
    })
}

fn print_op(op: &OpSchema) -> Result<()> {
    if op.trimmed {
        return say!("\n{}  version {}, trimmed", op.name, op.version);
    }
    let traits = [
        format!("version {}", op.version),
        op.backward.as_ref().map(|name| format!("backward {name}")).unwrap_or_default(),
        mark(op.hooks.contains(&Hook::Validate), "validates its arguments"),
        mark(!op.independent.is_empty(), &format!("independent along {}", join(&op.independent, " and "))),
        op.dependent_axis.as_ref().map(|name| format!("except for `{name}`")).unwrap_or_default(),
        op.broadcasts.map(|dependent| format!("broadcasts, with {dependent} dependent axes")).unwrap_or_default(),
        op.autocast.map(|policy| format!("autocast to {policy}")).unwrap_or_default(),
        mark(op.stateful, "has state"),
        mark(op.uncapturable, "not for CUDA graphs"),
        mark(!op.preprocess.is_empty(), &format!("preprocess on {}", join(&op.preprocess, " and "))),
        mark(!op.postprocess.is_empty(), &format!("postprocess on {}", join(&op.postprocess, " and "))),
        mark(!op.requires.is_empty(), &format!("requires {}", join(&op.requires, " and "))),
    ];
    say!("\n{op}")?;
    print_description(&op.description)?;
    say!("  {}", join(traits, ", "))?;
    print_table("inputs", op.inputs.iter().map(argument))?;
    print_table("outputs", op.outputs.iter().map(argument))?;
    print_table("params", op.params.iter().map(param))?;
    print_table("inferred", (0..op.outputs.len()).map(|at| inference(op, at)))?;
    print_table("kernels", op.kernels.iter().map(|each| kernel(op, each)))
}

fn kernel(op: &OpSchema, kernel: &KernelSchema) -> [String; 2] {
    let arguments = op.inputs.iter().chain(&op.outputs).zip(kernel.inputs.iter().chain(&kernel.outputs));
    let in_rows = join(arguments.filter(|(_, key)| key.rows).map(|(arg, _)| &arg.name), ", ");
    let notes = [mark(!in_rows.is_empty(), &format!("rows: {in_rows}")), mark(kernel.trimmed, "trimmed")];
    [op.describe_kernel(kernel), join(notes, "; ")]
}

fn argument(arg: &ArgSchema) -> [String; 4] {
    let of = |what, input: &Option<String>| input.as_ref().map(|input| format!("{what} {input}"));
    let shape = arg.shape.clone().or(of("shape of", &arg.shape_of)).or(arg.rank.map(|rank| format!("rank {rank}")));
    let notes = [
        shape.unwrap_or_default(),
        mark(arg.formats != [Format::Dense], &join(&arg.formats, "|")),
        mark(arg.mutated, "mutated"),
        mark(arg.on_cpu, "always on the CPU"),
        mark(arg.any_strides, "any strides"),
        of("may reuse", &arg.reuses).unwrap_or_default(),
        mark(arg.intermediate, "intermediate"),
        mark(arg.summed, "summed"),
        mark(arg.never_cast, "never cast"),
        mark(arg.derived, "derived"),
        of("gradient of", &arg.gradient_of).or(of("value of", &arg.value_of)).unwrap_or_default(),
    ];
    let dtypes = of("dtype of", &arg.dtype_of).unwrap_or_else(|| join(&arg.dtypes, "|"));
    [arg.to_string(), dtypes, join(notes, ", "), arg.description.clone()]
}

fn param(param: &ParamSchema) -> [String; 4] {
    let item = if param.ty == ParamType::Choice { join(&param.choices, "|") } else { param.ty.to_string() };
    let notes = [
        param.default.as_ref().map(|default| format!("default {default}")),
        param.default.is_none().then(|| if param.optional { "optional" } else { "required" }.into()),
        param.min.as_ref().map(|min| format!("at least {min}")),
        param.max.as_ref().map(|max| format!("at most {max}")),
    ];
    let ty = if param.list { format!("list of {item}") } else { item };
    [param.name.clone(), ty, join(notes.into_iter().flatten(), ", "), param.description.clone()]
}

/// What decides each property of an output, in the host's order of precedence.
fn inference(op: &OpSchema, at: usize) -> [String; 5] {
    let output = &op.outputs[at];
    let like = |input: &Option<String>| input.as_ref().map(|input| format!("like {input}"));
    let source = |hook, declared: Option<String>, with_no_inputs: &str| {
        let first_input = op.inputs.iter().find(|input| hook != Hook::Device || !input.on_cpu);
        let by_hook = op.hooks.contains(&hook).then(|| "hook".into());
        let by_input = first_input.map(|input| format!("like {}", input.name));
        format!("{hook}: {}", by_hook.or(declared).or(by_input).unwrap_or(with_no_inputs.into()))
    };
    let only = |items: String| Some(items).filter(|items| !items.contains('|'));

    let shape = source(Hook::Shape, output.shape.is_some().then(|| "pattern".into()).or(like(&output.shape_of)), "[1]");
    let by_kernel = op.kernels.iter().any(|kernel| kernel.outputs[at].allocates);
    [
        output.name.clone(),
        source(Hook::Device, None, "cpu"),
        shape + &mark(by_kernel, ", sized by the kernel"),
        source(Hook::DType, like(&output.dtype_of).or(only(join(&output.dtypes, "|"))), "f32"),
        source(Hook::Format, like(&output.format_of).or(only(join(&output.formats, "|"))), "dense"),
    ]
}

fn print_description(text: &str) -> Result<()> {
    text.lines().try_for_each(|line| say!("  {line}"))
}

fn print_table<const N: usize>(title: &str, rows: impl Iterator<Item = [String; N]>) -> Result<()> {
    let rows: Vec<_> = rows.collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    for (at, row) in rows.iter().enumerate() {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{:width$}", cell.replace('\n', " ")));
        say!("  {:10}{}", if at == 0 { title } else { "" }, join(cells, "  ").trim_end())?;
    }
    Ok(())
}

/// Joins the items that are not empty.
fn join(items: impl IntoIterator<Item: ToString>, separator: &str) -> String {
    let texts: Vec<_> = items.into_iter().map(|item| item.to_string()).filter(|text| !text.is_empty()).collect();
    texts.join(separator)
}

fn mark(applies: bool, text: &str) -> String {
    if applies { text.into() } else { String::new() }
}
