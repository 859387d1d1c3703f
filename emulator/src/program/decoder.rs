//! Reads one statement's modifiers and operands. Each must be asked for by name: one that is left over refuses the
//! instruction, so nothing is ever ignored by accident.

use super::instruction::{Address, Compute, Instruction, Op, Predicate};
use super::link::{Linker, Names, Place};
use super::needs::Needs;
use super::{Special, forms};
use crate::address;
use crate::fault::{Fault, Result};
use crate::ptx::{Declared, Literal, Operand, Space, Statement, Type};
use crate::registers::{Register, WARP};

static WARP_SIZE: Operand = Operand::Literal(Literal::Integer(WARP as u64));

pub(super) struct Decoder<'d, 'a> {
    pub linker: &'d mut Linker<'a>,
    pub names: &'d Names<'a>,
    statement: &'a Statement,
    modifiers: Vec<&'a str>,
    operands: std::slice::Iter<'a, Operand>,
    /// The instruction without its modifiers.
    pub name: &'a str,
    /// The type of its results: its own first one, unless it says otherwise.
    result: Option<Type>,
    /// The registers that it reads, each with the bits of its type.
    reads: Vec<(Register, u64)>,
}

/// One step that computes `destination` from up to four sources.
pub(super) fn step(
    destination: Register,
    sources: &[Register],
    function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static,
) -> Compute {
    let function = Box::new(function);
    Compute { function, destination, sources: padded(sources), read_bits: [u64::MAX; 4], needs: Needs::All }
}

fn padded(sources: &[Register]) -> [Register; 4] {
    std::array::from_fn(|at| sources.get(at).copied().unwrap_or(Register::ZERO))
}

pub(super) fn copy(destination: Register, source: Register) -> Compute {
    step(destination, &[source], |[a, ..]| a).needing(Needs::OneBitOf(1))
}

/// The rows of some registers, and the type of a row. A register of 128 bits has two, the lower first.
pub(super) fn rows_of(registers: Vec<Register>, ty: Type) -> (Vec<Register>, Type) {
    if ty != Type::B128 {
        return (registers, ty);
    }
    let both = |low: Register| [low, if low == Register::SINK { low } else { Register(low.0 + 1) }];
    (registers.into_iter().flat_map(both).collect(), Type::B64)
}

impl<'d, 'a> Decoder<'d, 'a> {
    pub(super) fn new(linker: &'d mut Linker<'a>, names: &'d Names<'a>, statement: &'a Statement) -> Self {
        let mut modifiers: Vec<_> = statement.opcode.split('.').collect();
        let name = modifiers.remove(0);
        let operands = statement.operands.iter();
        Self { linker, names, statement, modifiers, operands, name, result: None, reads: Vec::new() }
    }

    pub(super) fn decode(mut self) -> Result<Instruction> {
        forms::check(&self.statement.opcode)?;
        let guard = self.statement.guard.as_ref().map(|guard| self.predicate_of(guard)).transpose()?;
        let mut op = self.op(self.name)?;
        self.require(self.modifiers.is_empty())?;
        if self.has_operand() {
            return Err(self.invalid("has more operands than the emulator knows it to take"));
        }
        if let Op::Compute(steps) = &mut op {
            steps.iter_mut().for_each(|step| step.read_bits = step.sources.map(|source| self.bits_read_of(source)));
        }
        Ok(Instruction { guard, op, rank: 0, line: self.statement.line })
    }

    fn bits_read_of(&self, source: Register) -> u64 {
        let reads = self.reads.iter().filter(|(register, _)| *register == source);
        reads.map(|(_, bits)| *bits).max().unwrap_or(u64::MAX)
    }

    fn op(&mut self, name: &str) -> Result<Op> {
        let on_floats = self.modifiers.iter().any(|name| Type::named(name).and_then(Type::format).is_some());
        match name {
            "mov" => self.mov(),
            "cvt" => self.convert(),
            "cvta" | "isspacep" => self.convert_address(name),
            "setp" | "set" | "selp" | "slct" | "testp" => self.compare(name),
            "ld" | "ldu" | "st" | "atom" | "red" | "cp" | "fence" | "membar" | "prefetch" => self.memory(name),
            "mma" | "wmma" | "ldmatrix" | "stmatrix" | "movmatrix" => self.matrix(name),
            "bra" | "brx" | "call" | "ret" | "exit" | "trap" | "nanosleep" | "griddepcontrol" => self.control(name),
            "createpolicy" => self.cache_policy(),
            "bar" | "barrier" => self.barrier(name),
            "shfl" | "vote" | "match" | "redux" | "activemask" => self.exchange(name),
            "and" | "or" | "xor" | "not" | "cnot" | "lop3" | "shl" | "shr" | "shf" | "prmt" | "popc" | "clz"
            | "brev" | "bfind" | "bfe" | "bfi" | "bmsk" | "szext" | "fns" => self.bitwise(name),
            _ if name.starts_with('v') => self.packed(name),
            _ if on_floats => self.real(name),
            _ => self.integer(name),
        }
    }

    pub(super) fn lacks(&self) -> Box<Fault> {
        Fault::unsupported(format!("the instruction `{}`", self.statement.opcode))
    }

    pub(super) fn require(&self, is_supported: bool) -> Result<()> {
        if is_supported { Ok(()) } else { Err(self.lacks()) }
    }

    pub(super) fn invalid(&self, why: &str) -> Box<Fault> {
        Fault::invalid(format!("`{}` {why}", self.statement.opcode))
    }

    /// Takes the first modifier that `read` accepts.
    pub(super) fn modifier<T>(&mut self, read: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (at, found) = self.modifiers.iter().enumerate().find_map(|(at, name)| Some((at, read(name)?)))?;
        self.modifiers.remove(at);
        Some(found)
    }

    pub(super) fn has(&self, modifier: &str) -> bool {
        self.modifiers.contains(&modifier)
    }

    pub(super) fn flag(&mut self, wanted: &str) -> bool {
        self.one_of(&[wanted]).is_some()
    }

    pub(super) fn one_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.modifier(|name| names.contains(&name).then_some(name))
    }

    pub(super) fn choice<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        self.modifier(|name| choices.iter().find(|(known, _)| *known == name).map(|(_, value)| *value))
    }

    pub(super) fn ty(&mut self) -> Result<Type> {
        let ty = self.modifier(Type::named).ok_or_else(|| self.lacks())?;
        self.result.get_or_insert(ty);
        Ok(ty)
    }

    /// For an instruction whose results are not of its own type.
    pub(super) fn giving(&mut self, result: Type) -> &mut Self {
        self.result = Some(result);
        self
    }

    pub(super) fn space(&mut self) -> Space {
        self.modifier(|name| Space::named(name).filter(|&space| space != Space::Register)).unwrap_or(Space::Generic)
    }

    pub(super) fn has_operand(&self) -> bool {
        self.peek(0).is_some()
    }

    pub(super) fn peek(&self, ahead: usize) -> Option<&'a Operand> {
        self.operands.as_slice().get(ahead)
    }

    pub(super) fn operand(&mut self) -> Result<&'a Operand> {
        self.operands.next().ok_or_else(|| self.invalid("has too few operands"))
    }

    /// The items of the next operand, which may be a vector.
    pub(super) fn items(&mut self) -> Result<&'a [Operand]> {
        Ok(match self.operand()? {
            Operand::Vector(items) => items,
            single => std::slice::from_ref(single),
        })
    }

    pub(super) fn declared(&self, name: &str) -> Option<&'a Declared> {
        self.names.function.find(self.statement.scope, name).map(|(_, declared)| declared)
    }

    pub(super) fn register(&self, name: &'a str) -> Option<(Register, Type)> {
        match self.names.function.find(self.statement.scope, name)? {
            (scope, Declared::Register(ty)) => Some((*self.names.rows.get(&(scope, name))?, *ty)),
            _ => None,
        }
    }

    pub(super) fn place(&mut self, name: &str) -> Result<Option<Place>> {
        match self.declared(name) {
            Some(&Declared::Variable(number)) => Ok(self.names.places[number]),
            Some(_) => Ok(None),
            None => self.linker.place_of(name),
        }
    }

    fn unknown(&self, name: &str) -> Box<Fault> {
        Fault::unsupported(format!("the name `{name}` in `{}`, which nothing declares", self.statement.opcode))
    }

    /// The forms of `cvt` that came with the newer types do not.
    fn takes_wider_registers(&self) -> bool {
        let is_newer =
            ["bf16", "tf32", "x2", "pack", "relu", "satfinite"].iter().any(|it| self.statement.opcode.contains(it));
        matches!(self.name, "ld" | "ldu" | "st") || (self.name == "cvt" && !is_newer)
    }

    /// A register that must suit a type.
    fn typed_register(&self, name: &'a str, wanted: Option<Type>) -> Result<Register> {
        let (register, ty) = self.register(name).ok_or_else(|| self.unknown(name))?;
        if wanted.is_some_and(|wanted| !ty.serves_as(wanted, self.takes_wider_registers())) {
            return Err(self.invalid(&format!("cannot take `{name}`, which is declared with another type")));
        }
        Ok(register)
    }

    pub(super) fn destination_of(&self, operand: &'a Operand) -> Result<Register> {
        match operand {
            Operand::Name(name, 0) if name == "_" => Ok(Register::SINK),
            Operand::Name(name, 0) => self.typed_register(name, self.result),
            _ => Err(self.invalid("needs a register for its result")),
        }
    }

    pub(super) fn destination(&mut self) -> Result<Register> {
        let operand = self.operand()?;
        self.destination_of(operand)
    }

    /// `d` or `d|p`.
    pub(super) fn two_destinations(&mut self) -> Result<[Register; 2]> {
        Ok(match self.operand()? {
            Operand::Both(pair) => {
                [self.destination_of(&pair[0])?, self.giving(Type::PREDICATE).destination_of(&pair[1])?]
            }
            single => [self.destination_of(single)?, Register::SINK],
        })
    }

    pub(super) fn destinations(&mut self) -> Result<Vec<Register>> {
        self.items()?.iter().map(|item| self.destination_of(item)).collect()
    }

    pub(super) fn source_of(&mut self, operand: &'a Operand, ty: Type) -> Result<Register> {
        let value = match operand {
            Operand::Literal(literal) => {
                literal.bits(ty).ok_or_else(|| self.invalid("has a constant of another type"))?
            }
            Operand::Name(name, 0) if self.register(name).is_some() => return self.read(name, ty),
            Operand::Name(name, 0) if name == "WARP_SZ" => return self.source_of(&WARP_SIZE, ty),
            Operand::Name(name, offset) => {
                let special = Special::named(name).filter(|_| *offset == 0);
                let place = self.place(name)?.filter(|place| !place.is_local());
                let is_integer = |ty: Type| ty.format().is_none() && ty != Type::B128 && ty != Type::PREDICATE;
                let is_plain_cvt = self.name == "cvt" && self.statement.operands.len() == 2;
                let widens_special = is_plain_cvt && special.is_some() && self.result.is_some_and(is_integer);
                let fits = special.is_none() || ty.bits <= 32;
                let may_be_named = is_integer(ty) && fits && (self.name == "mov" || widens_special);
                match (special, place) {
                    (None, None) => return Err(self.unknown(name)),
                    _ if !may_be_named => return Err(self.invalid(&format!("needs `{name}` moved into a register"))),
                    (Some(special), _) => return Ok(self.linker.special(special)),
                    (_, Some(place)) => place.address.wrapping_add(*offset),
                }
            }
            _ => return Err(self.invalid("needs a register or a constant")),
        };
        Ok(self.linker.constant(value))
    }

    fn read(&mut self, name: &'a str, ty: Type) -> Result<Register> {
        let register = self.typed_register(name, Some(ty))?;
        if ty != Type::B128 {
            self.reads.push((register, ty.mask()));
        }
        Ok(register)
    }

    pub(super) fn source(&mut self, ty: Type) -> Result<Register> {
        let operand = self.operand()?;
        self.source_of(operand, ty)
    }

    pub(super) fn sources(&mut self, ty: Type) -> Result<Vec<Register>> {
        self.items()?.iter().map(|item| self.source_of(item, ty)).collect()
    }

    pub(super) fn number(&mut self) -> Result<u64> {
        match self.operand()? {
            Operand::Literal(Literal::Integer(number)) => Ok(*number),
            _ => Err(self.invalid("needs a constant integer")),
        }
    }

    fn predicate_of(&mut self, operand: &'a Operand) -> Result<Predicate> {
        Ok(match operand {
            Operand::Not(name) => Predicate { register: self.read(name, Type::PREDICATE)?, negated: true },
            _ => Predicate { register: self.source_of(operand, Type::PREDICATE)?, negated: false },
        })
    }

    pub(super) fn predicate(&mut self) -> Result<Predicate> {
        let operand = self.operand()?;
        self.predicate_of(operand)
    }

    /// A register, a variable or a number, with an offset, as an address in `space`.
    pub(super) fn address_of(&mut self, operand: &'a Operand, space: Space) -> Result<Address> {
        let mut address = Address { space, base: Register::ZERO, offset: 0, mask: u64::MAX };
        match operand {
            Operand::Literal(Literal::Integer(number)) if space == Space::Local => address.offset = *number,
            Operand::Name(name, offset) => {
                address.offset = *offset;
                if let Some((register, ty)) = self.register(name) {
                    if !matches!(ty.bits, 16..=64) || ty.format().is_some() {
                        return Err(self.invalid(&format!("cannot take `{name}` for an address")));
                    }
                    address.base = register;
                    address.mask = ty.mask();
                } else {
                    let place = self.place(name)?.ok_or_else(|| self.unknown(name))?;
                    if space != Space::Generic && space != place.space {
                        return Err(self.invalid(&format!("cannot reach `{name}`, which is in another state space")));
                    }
                    let window =
                        if (place.space, space) == (Space::Shared, Space::Generic) { address::SHARED } else { 0 };
                    address.base = if place.is_local() { Register::FRAME } else { Register::ZERO };
                    address.offset = offset.wrapping_add(place.address + window);
                }
            }
            _ => return Err(self.invalid("needs a register or a variable for its address")),
        }
        Ok(address)
    }

    /// An operand in square brackets.
    pub(super) fn address(&mut self, space: Space) -> Result<Address> {
        match self.operand()? {
            Operand::Address(inner) => self.address_of(inner, space),
            _ => Err(self.invalid("needs an address in square brackets")),
        }
    }

    /// The rest of an instruction of the form `d, a, b`, with one source for each of `types`.
    pub(super) fn compute(
        &mut self,
        types: &[Type],
        function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static,
    ) -> Result<Op> {
        self.compute_needing(Needs::All, types, function)
    }

    /// As [`Self::compute`], where a result can be defined though a part of a source is not.
    pub(super) fn compute_needing(
        &mut self,
        needs: Needs,
        types: &[Type],
        function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static,
    ) -> Result<Op> {
        let (destination, sources) = self.registers(types)?;
        Ok(Op::Compute(vec![step(destination, &sources, function).needing(needs)]))
    }

    pub(super) fn registers(&mut self, types: &[Type]) -> Result<(Register, Vec<Register>)> {
        Ok((self.destination()?, types.iter().map(|&ty| self.source(ty)).collect::<Result<_>>()?))
    }
}
