//! Parses a module's outer level: its variables, and the heads of its functions.

use super::body::{self, Declaration};
use super::syntax::{Function, Item, Module};
use super::tokens::Tokens;
use super::types::Space;
use crate::fault::{Fault, Result};

/// The version of PTX that the text starts with, if it is PTX at all.
pub(crate) fn version(text: &str) -> Option<(u32, u32)> {
    let mut tokens = Tokens::new(text);
    tokens.expect(".version").ok()?;
    let (major, minor) = tokens.take().split_once('.')?;
    Some((major.parse::<u16>().ok()?.into(), minor.parse::<u16>().ok()?.into()))
}

pub(crate) fn parse(text: &str) -> Result<Module> {
    version(text).ok_or_else(|| Fault::invalid("PTX starts with .version"))?;
    let mut tokens = Tokens::new(text);
    let mut module = Module::default();
    while !tokens.peek().is_empty() {
        item(&mut tokens, &mut module).map_err(|fault| fault.at_line(tokens.line()))?;
    }
    Ok(module)
}

fn item(tokens: &mut Tokens, module: &mut Module) -> Result<()> {
    let is_extern = tokens.eat(".extern");
    match tokens.peek() {
        ".version" => {
            tokens.take();
            tokens.take();
        }
        ".target" => {
            while tokens.eat(".target") || tokens.eat(",") {
                tokens.name()?;
            }
        }
        ".address_size" => {
            tokens.take();
            if tokens.integer::<u32>()? != 64 {
                return Err(Fault::unsupported("addresses of 32 bits"));
            }
        }
        ".file" => tokens.skip_line(),
        ".section" => tokens.skip_past("}")?,
        ".pragma" => tokens.skip_past(";")?,
        ".visible" | ".weak" | ".common" => _ = tokens.take(),
        ".entry" | ".func" => add_function(module, function(tokens)?)?,
        ".global" | ".const" | ".shared" => {
            let declaration = Declaration::read(tokens)?;
            loop {
                let name = tokens.name()?;
                let variable = declaration.variable(name, tokens)?;
                // Another module would define it. There is none, so a kernel that uses it is refused.
                if !is_extern || variable.space == Space::Shared {
                    let earlier = module.names.insert(name.into(), Item::Variable(module.variables.len()));
                    if earlier.is_some() && !is_extern {
                        return Err(body::declared_twice(name));
                    }
                    module.variables.push(variable);
                }
                if !tokens.eat(",") {
                    break;
                }
            }
            tokens.expect(";")?;
        }
        _ if tokens.peek_directive().is_some() => {
            return Err(Fault::unsupported(format!("the directive `{}`", tokens.peek())));
        }
        _ => return Err(tokens.expected("a directive")),
    }
    Ok(())
}

/// A definition takes the place of an earlier declaration.
fn add_function(module: &mut Module, function: Function) -> Result<()> {
    match module.names.get(&function.name) {
        Some(Item::Function(_)) if !function.is_defined => {}
        Some(&Item::Function(at)) if !module.functions[at].is_defined => module.functions[at] = function,
        Some(_) => return Err(body::declared_twice(&function.name)),
        None => {
            module.names.insert(function.name.clone(), Item::Function(module.functions.len()));
            module.functions.push(function);
        }
    }
    Ok(())
}

fn function(tokens: &mut Tokens) -> Result<Function> {
    let mut function = Function { is_kernel: tokens.take() == ".entry", ..Function::default() };
    function.scopes.push(Default::default());
    parameters(tokens, &mut function)?;
    function.results = 0..function.variables.len();
    function.name = tokens.name()?.into();
    parameters(tokens, &mut function)?;
    function.parameters = function.results.end..function.variables.len();

    while let Some(directive) = tokens.peek_directive() {
        tokens.take();
        match directive {
            "maxntid" => function.max_threads = Some(sizes(tokens)?),
            "reqntid" => function.required_threads = Some(sizes(tokens)?),
            "reqnctapercluster" => function.required_cluster = Some(sizes(tokens)?),
            "minnctapersm" | "maxnctapersm" | "maxnreg" | "maxclusterrank" => _ = sizes(tokens)?,
            "noreturn" | "explicitcluster" => {}
            "pragma" => tokens.skip_past(";")?,
            _ => return Err(Fault::unsupported(format!("the directive `.{directive}`"))),
        }
    }
    if !tokens.eat(";") {
        function.is_defined = true;
        body::read(tokens, &mut function)?;
    }
    Ok(function)
}

fn parameters(tokens: &mut Tokens, function: &mut Function) -> Result<()> {
    if !tokens.eat("(") || tokens.eat(")") {
        return Ok(());
    }
    loop {
        let declaration = Declaration::read(tokens)?;
        if declaration.space != Space::Parameter && (function.is_kernel || declaration.space != Space::Register) {
            return Err(Fault::invalid("a parameter is declared with .param"));
        }
        let name = tokens.name()?;
        body::declare(function, 0, declaration.variable(name, tokens)?)?;
        if !tokens.eat(",") {
            return tokens.expect(")");
        }
    }
}

/// One to three numbers. The others are 1.
fn sizes(tokens: &mut Tokens) -> Result<[u32; 3]> {
    let mut sizes = [tokens.integer()?, 1, 1];
    for size in &mut sizes[1..] {
        if tokens.eat(",") {
            *size = tokens.integer()?;
        }
    }
    Ok(sizes)
}
