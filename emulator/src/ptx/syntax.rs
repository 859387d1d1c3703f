//! A parsed module.

use std::collections::HashMap;
use std::ops::Range;

use super::types::{Kind, Space, Type};
use crate::{address, float};

#[derive(Default)]
pub(crate) struct Module {
    pub variables: Vec<Variable>,
    pub functions: Vec<Function>,
    pub names: HashMap<String, Item>,
}

#[derive(Clone, Copy)]
pub(crate) enum Item {
    Variable(usize),
    Function(usize),
}

pub(crate) struct Variable {
    pub name: String,
    pub space: Space,
    pub ty: Type,
    pub alignment: usize,
    /// Zero for an array of no stated length.
    pub bytes: usize,
    pub initial: Vec<Operand>,
}

impl Variable {
    /// How far past an aligned address it is placed, so that an access which needs more alignment than it has fails.
    pub(crate) fn skew(&self) -> usize {
        self.alignment % address::MAX_SKEW
    }
}

#[derive(Default)]
pub(crate) struct Function {
    pub name: String,
    pub is_kernel: bool,
    pub is_defined: bool,
    /// Its results, its parameters, and then those of its body.
    pub variables: Vec<Variable>,
    pub results: Range<usize>,
    pub parameters: Range<usize>,
    pub max_threads: Option<[u32; 3]>,
    pub required_threads: Option<[u32; 3]>,
    pub required_cluster: Option<[u32; 3]>,
    /// The first is the outermost.
    pub scopes: Vec<Scope>,
    pub statements: Vec<Statement>,
}

/// What one pair of braces declares.
#[derive(Default)]
pub(crate) struct Scope {
    pub parent: Option<usize>,
    pub names: HashMap<String, Declared>,
    /// `%r<8>` declares `%r0` to `%r7`.
    pub numbered: HashMap<String, (Declared, u64)>,
}

pub(crate) enum Declared {
    Register(Type),
    /// Its place in the function's variables.
    Variable(usize),
    /// The statement that follows it.
    Label(usize),
    /// The labels that an indexed branch chooses from.
    Targets(Vec<Operand>),
}

impl Function {
    /// What `name` means in `scope`, and the scope that declares it.
    pub(crate) fn find(&self, scope: usize, name: &str) -> Option<(usize, &Declared)> {
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let number = name[prefix.len()..].parse::<u64>().ok();
        std::iter::successors(Some(scope), |&at| self.scopes[at].parent).find_map(|at| {
            let scope = &self.scopes[at];
            let numbered = scope.numbered.get(prefix).filter(|(_, count)| number.is_some_and(|it| it < *count));
            Some((at, numbered.map(|(declared, _)| declared).or_else(|| scope.names.get(name))?))
        })
    }
}

pub(crate) struct Statement {
    pub line: u32,
    pub scope: usize,
    /// Whether a label lies just before it.
    pub is_target: bool,
    pub guard: Option<Operand>,
    /// With its modifiers, as in `ld.global.f32`.
    pub opcode: String,
    pub operands: Vec<Operand>,
}

impl Statement {
    /// The operand that it sets, which comes first.
    pub(crate) fn result(&self) -> Option<&Operand> {
        let first = self.operands.first()?;
        let has_none = match self.opcode.split('.').next()? {
            "bar" | "barrier" => !self.opcode.contains(".red"),
            "call" => !matches!(first, Operand::List(_)),
            "bra" | "brx" | "nanosleep" => true,
            _ => matches!(first, Operand::Address(_)),
        };
        (!has_none).then_some(first)
    }
}

#[derive(Debug)]
pub(crate) enum Operand {
    Literal(Literal),
    /// With an offset, as in `table+4`.
    Name(String, u64),
    /// `!p`
    Not(String),
    /// `d|p`
    Both(Box<[Operand; 2]>),
    /// `{a, b}`
    Vector(Vec<Operand>),
    /// `(a, b)`
    List(Vec<Operand>),
    /// `[a+4]`
    Address(Box<Operand>),
}

impl Operand {
    pub(crate) fn each_name<'a>(&'a self, visit: &mut dyn FnMut(&'a str)) {
        match self {
            Self::Literal(_) => {}
            Self::Name(name, _) | Self::Not(name) => visit(name),
            Self::Both(pair) => pair.iter().for_each(|item| item.each_name(visit)),
            Self::Vector(items) | Self::List(items) => items.iter().for_each(|item| item.each_name(visit)),
            Self::Address(inner) => inner.each_name(visit),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Literal {
    Integer(u64),
    /// The bits of `0f3F800000`.
    Single(u32),
    Double(f64),
}

impl Literal {
    /// Its bits as a value of this type, if it can be one.
    pub(crate) fn bits(self, ty: Type) -> Option<u64> {
        match (self, ty.kind, ty.bits) {
            (Self::Integer(value), Kind::Predicate, _) => Some((value != 0).into()),
            (Self::Integer(_), Kind::Float(_), _) | (.., 128) => None,
            (Self::Integer(value), ..) => Some(value),
            (Self::Single(bits), Kind::Float(float::F32) | Kind::Bits, 32) if !ty.is_pair => Some(bits.into()),
            (Self::Single(bits), Kind::Float(float::F64), _) => Some(f64::from(f32::from_bits(bits)).to_bits()),
            (Self::Double(value), Kind::Float(float::F64) | Kind::Bits, 64) => Some(value.to_bits()),
            (Self::Double(value), Kind::Float(float::F32), 32) => Some(float::F32.nearest(value)),
            _ => None,
        }
    }
}
