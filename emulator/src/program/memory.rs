//! Loads, stores, atomics, fences and asynchronous copies.

use super::decoder::{Decoder, rows_of};
use super::instruction::{Atomic, Combination, CopyAsync, Extent, Op, Reach, Reduction, Semantics, Transfer, Update};
use super::real::{Extreme, Finish, each_element};
use crate::address;
use crate::fault::Result;
use crate::float::{F32, Rounding};
use crate::ptx::{Operand, Space, Type};
use crate::registers::Register;

/// The widest access, in bytes.
pub(crate) const MAX_ACCESS: usize = 32;

const REACHES: [(&str, Reach); 5] = [
    ("cta", Reach::Block),
    ("cluster", Reach::Device),
    ("gpu", Reach::Device),
    ("gl", Reach::Device),
    ("sys", Reach::Device),
];

impl Decoder<'_, '_> {
    pub(super) fn memory(&mut self, name: &str) -> Result<Op> {
        // Hints for caches change no result.
        let has_policy = self.flag("L2::cache_hint");
        let skips_l1 = self.has("cg");
        while self.modifier(|name| is_cache_hint(name).then_some(())).is_some() {}
        let op = match name {
            "ld" | "ldu" => self.load()?,
            "st" => self.store()?,
            "atom" | "red" => self.atomic(name == "atom", has_policy)?,
            "cp" if self.flag("async") => self.copy_async(has_policy, skips_l1)?,
            "fence" | "membar" => {
                self.one_of(&["sc", "acq_rel", "acquire", "release"]);
                Op::Fence(self.choice(&REACHES).ok_or_else(|| self.lacks())?)
            }
            "prefetch" => {
                let space = self.space();
                self.address(space)?;
                Op::Compute(Vec::new())
            }
            _ => return Err(self.lacks()),
        };
        if has_policy {
            self.source(Type::B64)?;
        }
        Ok(op)
    }

    /// A policy is only ever a hint, so any value serves.
    pub(super) fn cache_policy(&mut self) -> Result<Op> {
        while self
            .modifier(|name| (is_cache_hint(name) || matches!(name, "fractional" | "b64")).then_some(()))
            .is_some()
        {}
        let op = self.giving(Type::B64).compute(&[], |_| 0)?;
        if self.has_operand() {
            self.operand()?;
        }
        Ok(op)
    }

    fn semantics(&mut self) -> Semantics {
        let order = self.one_of(&["weak", "volatile", "relaxed", "acquire", "release", "acq_rel"]).unwrap_or("weak");
        let reach = self.choice(&REACHES).unwrap_or(Reach::Device);
        Semantics { is_strong: order != "weak", releases: matches!(order, "release" | "acq_rel").then_some(reach) }
    }

    /// Checks that an operand has as many items as the modifiers say.
    fn check_vector(&mut self, ty: Type, items: usize, space: Space) -> Result<()> {
        let length = self.choice(&[("v2", 2), ("v4", 4), ("v8", 8)]).unwrap_or(1);
        let is_global = matches!(space, Space::Global | Space::Generic);
        let may_be_widest = is_global && matches!(self.name, "ld" | "st") && matches!(ty.bits, 32 | 64);
        let most_bytes = if may_be_widest { MAX_ACCESS } else { MAX_ACCESS / 2 };
        if length * ty.bytes() > most_bytes {
            return Err(self.invalid(&format!("moves more than {most_bytes} bytes")));
        }
        if items == length { Ok(()) } else { Err(self.invalid(&format!("moves {length} values, not {items}"))) }
    }

    fn load(&mut self) -> Result<Op> {
        let space = self.space();
        let ty = self.ty()?;
        let is_guess =
            matches!(self.peek(0), Some(Operand::Name(name, _)) if self.names.guesses.contains(name.as_str()));
        let registers = self.destinations()?;
        self.check_vector(ty, registers.len(), space)?;
        let (registers, ty) = rows_of(registers, ty);
        let address = self.address(space)?;
        let mut semantics = self.semantics();

        let (parameter, offset) = address::variable_at(address.offset);
        if let ([destination], Space::Parameter, Register::ZERO) = (&registers[..], space, address.base)
            && address::window(address.offset) == address::PARAMETERS
            && let Some(region) = self.linker.program.parameters.get(parameter)
            && let Ok(offset) = usize::try_from(offset)
            && offset.is_multiple_of(ty.bytes())
            && offset + ty.bytes() <= region.bytes.len()
        {
            return Ok(Op::LoadParameter { destination: *destination, ty, parameter, offset });
        }
        semantics.is_strong |= is_guess;
        Ok(Op::Load(Transfer { address, ty, registers, semantics }))
    }

    fn store(&mut self) -> Result<Op> {
        let space = self.space();
        let ty = self.ty()?;
        let address = self.address(space)?;
        let registers = self.sources(ty)?;
        self.check_vector(ty, registers.len(), space)?;
        let (registers, ty) = rows_of(registers, ty);
        Ok(Op::Store(Transfer { address, ty, registers, semantics: self.semantics() }))
    }

    fn atomic(&mut self, returns: bool, has_policy: bool) -> Result<Op> {
        let space = self.space();
        let acquires = self.has("acquire") || self.has("acq_rel");
        self.require((returns || !acquires) && !(has_policy && space == Space::Shared))?;
        let whole = self.ty()?;
        let results = if returns { self.destinations()? } else { Vec::new() };
        let address = self.address(space)?;
        let mut operands = self.sources(whole)?;
        self.check_vector(whole, operands.len(), space)?;
        self.require(!returns || results.len() == operands.len())?;
        let update = match self.one_of(&["exch", "cas"]) {
            Some("exch") => Update::Exchange,
            Some(_) => {
                let expected = std::mem::replace(&mut operands, vec![self.source(whole)?]);
                Update::ExchangeIf(rows_of(expected, whole).0)
            }
            None => Update::Combine(self.combination_of(whole)?),
        };
        let (results, _) = rows_of(results, whole);
        let (operands, ty) = rows_of(operands, whole);
        let semantics = Semantics { is_strong: true, ..self.semantics() };
        Ok(Op::Atomic(Box::new(Atomic { address, ty, semantics, update, results, operands })))
    }

    fn combination_of(&mut self, ty: Type) -> Result<Combination> {
        let Some(format) = ty.format() else {
            if let Some(reduction) = self.choice(&Reduction::NAMES) {
                return Ok(Box::new(move |old, value, _| reduction.apply(ty, old, value)));
            }
            return Ok(match self.one_of(&["inc", "dec"]).ok_or_else(|| self.lacks())? {
                "inc" => Box::new(move |old, top, _| if old >= ty.extend(top) { 0 } else { old + 1 }),
                _ => Box::new(move |old, top, _| if old == 0 || old > ty.extend(top) { top } else { old - 1 }),
            });
        };
        self.flag("noftz");
        let how = self.choice(&Reduction::NAMES[..3]).ok_or_else(|| self.lacks())?;
        let extreme = Extreme { largest: how == Reduction::Max, keeps_nan: false, by_magnitude: false };
        Ok(Box::new(move |old, value, is_global| {
            // As the manual says of `atom.add.f32`.
            let finish = Finish { flushes: format == F32 && is_global, ..Finish::default() };
            each_element(ty, [old, value, 0, 0], |[a, b, ..]| {
                let [a, b] = [a, b].map(|bits| finish.input(format, bits));
                match how {
                    Reduction::Add => finish.output(format, format.fused(a, 1.0, b, Rounding::NearestEven)),
                    _ => format.nearest(extreme.of(a, b)),
                }
            })
        }))
    }

    fn copy_async(&mut self, has_policy: bool, skips_l1: bool) -> Result<Op> {
        match self.one_of(&["commit_group", "wait_group", "wait_all"]) {
            Some("commit_group") => return Ok(Op::CommitCopies),
            Some("wait_group") => return Ok(Op::WaitForCopies { pending_groups: self.number()?, commits: false }),
            Some(_) => return Ok(Op::WaitForCopies { pending_groups: 0, commits: true }),
            None => {}
        }
        let spaces = [self.space(), self.space()];
        self.require(spaces == [Space::Shared, Space::Global])?;
        let to = self.address(Space::Shared)?;
        let from = self.address(Space::Global)?;
        let bytes = self.number()?;
        if !matches!((bytes, skips_l1), (4 | 8, false) | (16, _)) {
            return Err(self.invalid(&format!("cannot copy {bytes} bytes")));
        }
        let extent = match self.peek(has_policy.into()).and(self.peek(0)) {
            None => Extent::Bytes(self.linker.constant(bytes)),
            Some(Operand::Name(name, _)) if self.register(name).is_some_and(|(_, ty)| ty == Type::PREDICATE) => {
                Extent::NothingIf(self.predicate()?)
            }
            Some(_) => Extent::Bytes(self.source(Type::U32)?),
        };
        Ok(Op::CopyAsync(Box::new(CopyAsync { to, from, bytes: bytes as usize, extent })))
    }
}

fn is_cache_hint(modifier: &str) -> bool {
    matches!(modifier, "ca" | "cg" | "cs" | "lu" | "cv" | "wb" | "wt" | "nc" | "L1" | "L2")
        || modifier.starts_with("L1::")
        || modifier.starts_with("L2::")
}
