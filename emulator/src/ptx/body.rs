//! Parses a function's body: its declarations, labels and statements.

use super::syntax::{Declared, Function, Operand, Scope, Statement, Variable};
use super::tokens::Tokens;
use super::types::{Space, Type};
use crate::fault::{Fault, Result};

const MAX_NESTING: usize = 64;
const MAX_VARIABLE_BYTES: usize = 1 << 30;

/// What comes before a variable's name, such as `.shared .align 16 .b8`.
pub(super) struct Declaration {
    pub space: Space,
    ty: Type,
    lanes: usize,
    alignment: Option<usize>,
}

impl Declaration {
    pub(super) fn read(tokens: &mut Tokens) -> Result<Self> {
        let space = tokens.peek_directive().and_then(Space::named).ok_or_else(|| tokens.expected("a state space"))?;
        tokens.take();
        let mut ty = None;
        let mut lanes = 1;
        let mut alignment = None;
        // What follows `.ptr` describes the memory that a parameter points to.
        let mut is_pointer = false;
        while let Some(directive) = tokens.peek_directive() {
            tokens.take();
            match directive {
                "ptr" => is_pointer = true,
                "align" if is_pointer => _ = tokens.integer::<u32>()?,
                "align" => alignment = Some(usize::from(tokens.integer::<u16>()?)),
                "v2" if space != Space::Register => lanes = 2,
                "v4" if space != Space::Register => lanes = 4,
                _ if is_pointer && Space::named(directive).is_some() => {}
                _ if Type::named(directive).is_some() => ty = Type::named(directive),
                _ => return Err(Fault::unsupported(format!("a variable declared with `.{directive}`"))),
            }
        }
        if alignment.is_some_and(|bytes| !bytes.is_power_of_two()) {
            return Err(Fault::invalid("an alignment is a power of two"));
        }
        Ok(Self { space, ty: ty.ok_or_else(|| tokens.expected("a type"))?, lanes, alignment })
    }

    /// Reads what follows the name: lengths, and initial values.
    pub(super) fn variable(&self, name: &str, tokens: &mut Tokens) -> Result<Variable> {
        let item_bytes = self.lanes * self.ty.bytes();
        let mut lengths = Vec::new();
        while tokens.eat("[") {
            lengths.push(if tokens.peek() == "]" { 0 } else { tokens.integer()? });
            tokens.expect("]")?;
        }
        let mut bytes = lengths.iter().fold(item_bytes, |bytes, &length| bytes.saturating_mul(length));
        let initial = match tokens.eat("=").then(|| operand(tokens, 0)).transpose()? {
            None => Vec::new(),
            Some(Operand::Vector(items)) => items,
            Some(only) => vec![only],
        };
        if bytes == 0 {
            bytes = initial.len() * self.ty.bytes();
        }
        if bytes > MAX_VARIABLE_BYTES {
            return Err(Fault::unsupported(format!("`{name}` is larger than 1 GiB")));
        }
        if initial.len() * self.ty.bytes() > bytes {
            return Err(Fault::invalid(format!("`{name}` has more initial values than elements")));
        }
        let alignment = self.alignment.unwrap_or(item_bytes);
        Ok(Variable { name: name.into(), space: self.space, ty: self.ty, alignment, bytes, initial })
    }
}

pub(super) fn declared_twice(name: &str) -> Box<Fault> {
    Fault::invalid(format!("`{name}` is declared twice"))
}

fn add_name(scope: &mut Scope, name: &str, declared: Declared) -> Result<()> {
    scope.names.insert(name.into(), declared).map_or(Ok(()), |_| Err(declared_twice(name)))
}

pub(super) fn declare(function: &mut Function, scope: usize, variable: Variable) -> Result<()> {
    let declared = match variable.space {
        Space::Register => Declared::Register(variable.ty),
        _ => Declared::Variable(function.variables.len()),
    };
    add_name(&mut function.scopes[scope], &variable.name, declared)?;
    function.variables.push(variable);
    Ok(())
}

pub(super) fn read(tokens: &mut Tokens, function: &mut Function) -> Result<()> {
    tokens.expect("{")?;
    let mut open = vec![0];
    let mut is_target = false;
    while let Some(&scope) = open.last() {
        if tokens.eat("{") {
            if open.len() == MAX_NESTING {
                return Err(Fault::unsupported(format!("braces more than {MAX_NESTING} deep")));
            }
            open.push(function.scopes.len());
            function.scopes.push(Scope { parent: Some(scope), ..Scope::default() });
        } else if tokens.eat("}") {
            open.pop();
        } else if tokens.peek_directive().is_some() {
            directive(tokens, function, scope)?;
        } else if !tokens.eat(";") {
            let line = tokens.line();
            let guard = tokens.eat("@").then(|| guard(tokens)).transpose()?;
            let opcode = tokens.dotted_name()?;
            if guard.is_none() && tokens.eat(":") {
                let label = label(tokens, function.statements.len())?;
                add_name(&mut function.scopes[scope], &opcode, label).map_err(|fault| fault.at_line(line))?;
                is_target = true;
            } else {
                let operands = operands(tokens, ";", 0)?;
                function.statements.push(Statement { line, scope, is_target, guard, opcode, operands });
                is_target = false;
            }
        }
    }
    Ok(())
}

fn directive(tokens: &mut Tokens, function: &mut Function, scope: usize) -> Result<()> {
    if tokens.peek() == ".loc" {
        tokens.skip_line();
        return Ok(());
    }
    if tokens.peek() == ".pragma" {
        return tokens.skip_past(";");
    }
    let declaration = Declaration::read(tokens)?;
    loop {
        let name = tokens.name()?;
        if declaration.space == Space::Register && tokens.eat("<") {
            let registers = (Declared::Register(declaration.ty), tokens.integer()?);
            function.scopes[scope].numbered.insert(name.into(), registers);
            tokens.expect(">")?;
        } else {
            declare(function, scope, declaration.variable(name, tokens)?)?;
        }
        if !tokens.eat(",") {
            return tokens.expect(";");
        }
    }
}

fn guard(tokens: &mut Tokens) -> Result<Operand> {
    Ok(if tokens.eat("!") { Operand::Not(tokens.name()?.into()) } else { Operand::Name(tokens.name()?.into(), 0) })
}

fn label(tokens: &mut Tokens, next_statement: usize) -> Result<Declared> {
    if tokens.eat(".branchtargets") {
        return Ok(Declared::Targets(operands(tokens, ";", 0)?));
    }
    // An indirect call is checked against the function that it reaches.
    if tokens.eat(".callprototype") || tokens.eat(".calltargets") {
        tokens.skip_past(";")?;
    }
    Ok(Declared::Label(next_statement))
}

fn operands(tokens: &mut Tokens, end: &str, depth: usize) -> Result<Vec<Operand>> {
    let mut items = Vec::new();
    while !tokens.eat(end) {
        if !items.is_empty() && !tokens.eat(",") {
            return Err(tokens.expected(&format!("`,` or `{end}`")));
        }
        let item = operand(tokens, depth)?;
        items.push(if tokens.eat("|") { Operand::Both(Box::new([item, operand(tokens, depth)?])) } else { item });
    }
    Ok(items)
}

fn operand(tokens: &mut Tokens, depth: usize) -> Result<Operand> {
    if depth == MAX_NESTING {
        return Err(Fault::unsupported(format!("brackets more than {MAX_NESTING} deep")));
    }
    if tokens.eat("{") {
        return Ok(Operand::Vector(operands(tokens, "}", depth + 1)?));
    }
    if tokens.eat("(") {
        return Ok(Operand::List(operands(tokens, ")", depth + 1)?));
    }
    if tokens.eat("[") {
        // Only instructions on textures and tensor maps have several items here, and they are refused by name later.
        let mut items = operands(tokens, "]", depth + 1)?;
        let inner = if items.len() == 1 { items.remove(0) } else { Operand::List(items) };
        return Ok(Operand::Address(Box::new(inner)));
    }
    if tokens.eat("!") {
        return Ok(Operand::Not(tokens.name()?.into()));
    }
    if !tokens.at_name() {
        return Ok(Operand::Literal(tokens.literal()?));
    }
    let mut name = tokens.dotted_name()?;
    // A variable in global memory has the same address in the generic space.
    if name == "generic" && tokens.eat("(") {
        name = tokens.name()?.into();
        tokens.expect(")")?;
    }
    let mut offset = 0u64;
    while tokens.eat("+") || tokens.peek() == "-" {
        offset = offset.wrapping_add(tokens.integer()?);
    }
    Ok(Operand::Name(name, offset))
}
