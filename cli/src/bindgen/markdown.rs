//! A plugin's reference page.

use std::collections::BTreeSet;

use opdock_host::{
    Format,
    manifest::{ArgSchema, Hook, KernelSchema, Manifest, OpSchema, ParamSchema, ParamType},
};

use super::{
    NOTICE, callable_ops, join,
    prose::{self, code},
};

pub fn page(manifest: &Manifest) -> String {
    let mut page = format!("<!-- {NOTICE} -->\n\n# {}\n", code(&manifest.name));
    paragraphs(&mut page, &manifest.description);
    let ops = callable_ops(manifest);
    let title = |op: &OpSchema| {
        if manifest.is_newest(op) { op.name.clone() } else { format!("{} version {}", op.name, op.version) }
    };
    let contents = ops.iter().map(|op| {
        let anchor = title(op).to_lowercase().replace(' ', "-");
        let lines = prose::markdown(&op.description);
        [format!("[{}](#{anchor})", code(title(op))), join(lines.iter().take_while(|line| !line.is_empty()), " ")]
    });
    table(&mut page, ["Op", "Description"], contents);
    for op in ops {
        emit!(page, "\n## {}\n\n    {op}", code(title(op)));
        section(&mut page, op);
    }
    page
}

fn section(page: &mut String, op: &OpSchema) {
    paragraphs(page, &op.description);
    let takes_rows = |key: &dyn Fn(&KernelSchema) -> bool| op.kernels.iter().any(key);
    let inputs = op.inputs.iter().enumerate();
    let inputs = inputs.map(|(at, input)| argument(input, None, takes_rows(&|kernel| kernel.inputs[at].rows)));
    table(page, ["Input", "Dtype", "Shape", "Notes", "Description"], inputs);
    table(page, ["Param", "Type", "Default", "Range", "Description"], op.params.iter().map(param));
    let outputs = op.outputs.iter().enumerate();
    let outputs = outputs.map(|(at, output)| argument(output, Some(op), takes_rows(&|kernel| kernel.outputs[at].rows)));
    table(page, ["Output", "Dtype", "Shape", "Notes", "Description"], outputs);

    let kernels = || op.kernels.iter().filter(|kernel| !kernel.trimmed);
    let devices: BTreeSet<_> = kernels().map(|kernel| kernel.device).collect();
    let rows = devices.into_iter().map(|device| {
        let served = kernels().filter(|kernel| kernel.device == device).map(|kernel| {
            let mut types: Vec<_> = kernel.inputs.iter().chain(&kernel.outputs).collect();
            let mut all = join(&kernel.inputs, ", ");
            if !kernel.outputs.is_empty() {
                all += &format!(" -> {}", join(&kernel.outputs, ", "));
            }
            types.dedup_by_key(|key| (key.dtype, key.layout()));
            code(if types.len() == 1 { types[0].to_string() } else { all.trim().into() })
        });
        [device.to_string(), join(served, ", ")]
    });
    table(page, ["Device", "Kernels"], rows);

    let mut facts = vec![format!("Version {}.", op.version)];
    facts.extend(op.backward.iter().map(|name| format!("Its backward op is {}.", code(name))));
    facts.extend(op.hooks.contains(&Hook::Validate).then(|| "It checks more than these tables say.".into()));
    if !op.independent.is_empty() {
        let except = op.dependent_axis.as_ref().map(|name| format!(", except for the axis that {} names", code(name)));
        let axes = join(op.independent.iter().map(code), " and ");
        facts.push(format!("It is independent along {axes}{}.", except.unwrap_or_default()));
    }
    facts.extend(op.broadcasts.map(|dependent| match dependent {
        0 => "Its inputs broadcast, and it is independent along every axis.".into(),
        _ => format!("Its inputs broadcast, and it is independent along all axes but the last {dependent}."),
    }));
    facts.extend(op.autocast.map(|policy| format!("Its autocast policy is {}.", code(policy.name()))));
    facts.extend(op.uncapturable.then(|| "It cannot be captured in a CUDA graph.".into()));
    emit!(page, "\n{}", facts.join(" "));
}

/// The row of an input, or of an output of `output_of`.
fn argument(arg: &ArgSchema, output_of: Option<&OpSchema>, in_rows: bool) -> [String; 5] {
    let about = |text: &str, input: &Option<String>| input.as_ref().map(|input| format!("{text} {}", code(input)));
    let when = |applies: bool, text: &str| applies.then(|| text.to_owned());
    let undeclared = || match output_of {
        None => "any".into(),
        Some(op) if op.hooks.contains(&Hook::Shape) => "inferred by the op".into(),
        Some(op) => op.inputs.first().map_or(code("[1]"), |first| format!("as {}", code(&first.name))),
    };
    let shape = arg.shape.as_ref().map(code).or(about("as", &arg.shape_of));
    let notes = [
        when(arg.mutated, "mutated"),
        when(arg.on_cpu, "always on the CPU"),
        when(arg.optional, "optional"),
        when(arg.list, "a list"),
        about("one for each of", &arg.length_of),
        when(arg.intermediate, "an intermediate"),
        when(arg.formats != [Format::Dense], &join(&arg.formats, " or ")),
        when(arg.any_strides, "any strides"),
        when(in_rows, "rows at any strides"),
        about("in place on", &arg.reuses),
        when(arg.summed, "a sum along the independent axes that it lacks"),
        when(arg.never_cast, "never autocast"),
        when(arg.derived, "derived from the other inputs"),
        about("the gradient of", &arg.gradient_of).or(about("the value of", &arg.value_of)),
    ];
    [
        code(&arg.name),
        about("as", &arg.dtype_of).unwrap_or_else(|| join(&arg.dtypes, ", ")),
        shape.or(arg.rank.map(|rank| format!("rank {rank}"))).unwrap_or_else(undeclared),
        join(notes.into_iter().flatten(), "; "),
        prose::markdown(&arg.description).join(" "),
    ]
}

fn param(param: &ParamSchema) -> [String; 5] {
    let item = match param.ty {
        ParamType::Choice => join(param.choices.iter().map(code), " or "),
        ty => ty.to_string(),
    };
    let range = match (&param.min, &param.max) {
        (Some(min), Some(max)) => format!("{min} to {max}"),
        (Some(min), None) => format!("from {min}"),
        (None, Some(max)) => format!("up to {max}"),
        (None, None) => String::new(),
    };
    [
        code(&param.name),
        if param.list { format!("list of {item}") } else { item },
        param.default.as_ref().map_or_else(|| if param.optional { "optional" } else { "required" }.into(), code),
        range,
        prose::markdown(&param.description).join(" "),
    ]
}

fn paragraphs(page: &mut String, text: &str) {
    if !text.trim().is_empty() {
        emit!(page, "\n{}", prose::markdown(text).join("\n"));
    }
}

/// Columns with nothing in them are left out, and so is a table with no rows.
fn table<const N: usize>(page: &mut String, titles: [&str; N], rows: impl Iterator<Item = [String; N]>) {
    let rows: Vec<_> = rows.collect();
    let used: Vec<_> = (0..N).filter(|&column| rows.iter().any(|row| !row[column].is_empty())).collect();
    if used.is_empty() {
        return;
    }
    emit!(page, "\n| {} |", join(used.iter().map(|&column| titles[column]), " | "));
    emit!(page, "|{}", "---|".repeat(used.len()));
    for row in rows {
        emit!(page, "| {} |", join(used.iter().map(|&column| row[column].replace('|', "\\|")), " | "));
    }
}
