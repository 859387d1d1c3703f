//! Branches, calls, barriers and a warp's exchanges.

use super::decoder::Decoder;
use super::instruction::{Barrier, Call, Callee, Exchange, ExchangeKind, Op, Poll, Reduction, Shuffle, Slot};
use crate::fault::{Fault, Result};
use crate::ptx::{Declared, Item, Literal, Operand, Type};
use crate::registers::Register;

impl<'a> Decoder<'_, 'a> {
    pub(super) fn control(&mut self, name: &str) -> Result<Op> {
        self.flag("uni");
        Ok(match name {
            "bra" => {
                let label = self.operand()?;
                Op::Branch(self.target(label)?)
            }
            "brx" if self.flag("idx") => {
                let index = self.source(Type::U32)?;
                let table = self.operand()?;
                let Some(Declared::Targets(labels)) = self.named(table) else {
                    return Err(self.invalid("needs a list of .branchtargets"));
                };
                Op::BranchTable { index, targets: labels.iter().map(|it| self.target(it)).collect::<Result<_>>()? }
            }
            "call" => Op::Call(Box::new(self.call()?)),
            "ret" => Op::Return,
            "exit" => Op::Exit,
            "trap" => Op::Trap,
            "nanosleep" => {
                let ty = self.ty()?;
                self.source(ty)?;
                Op::Compute(Vec::new())
            }
            // Launches never overlap here, so the one before has always ended.
            "griddepcontrol" if self.one_of(&["wait", "launch_dependents"]).is_some() => Op::Compute(Vec::new()),
            _ => return Err(self.lacks()),
        })
    }

    fn named(&self, operand: &Operand) -> Option<&'a Declared> {
        if let Operand::Name(name, 0) = operand { self.declared(name) } else { None }
    }

    fn target(&self, label: &Operand) -> Result<usize> {
        match self.named(label) {
            Some(Declared::Label(statement)) => Ok(self.names.entry + statement),
            _ => Err(self.invalid("needs a label of its function")),
        }
    }

    fn call(&mut self) -> Result<Call> {
        let results = self.slots(true)?;
        let Operand::Name(name, 0) = self.operand()? else { return Err(self.invalid("needs a function")) };
        let arguments = self.slots(false)?;
        let module = &self.linker.loaded.module;
        let is_callable = |&number: &usize| module.functions[number].is_defined && !module.functions[number].is_kernel;
        let callee = match (self.register(name), module.names.get(name)) {
            (Some((pointer, _)), _) => {
                // Its prototype.
                self.operand()?;
                self.linker.wanted.extend((0..module.functions.len()).filter(is_callable));
                Callee::Pointer(pointer)
            }
            (_, Some(&Item::Function(number))) if is_callable(&number) => {
                self.linker.wanted.push(number);
                Callee::Function(number)
            }
            _ if name == "vprintf" && arguments.len() == 2 => Callee::Printf,
            _ if name == "__assertfail" && arguments.len() == 5 => Callee::FailedAssertion,
            _ => return Err(Fault::unsupported(format!("a call of `{name}`, which the module does not define"))),
        };
        Ok(Call { callee, arguments, results })
    }

    /// A list in parentheses, if one comes next.
    fn slots(&mut self, are_results: bool) -> Result<Vec<Slot>> {
        let Some(Operand::List(items)) = self.peek(0) else { return Ok(Vec::new()) };
        self.operand()?;
        items.iter().map(|item| self.slot(item, are_results)).collect()
    }

    fn slot(&mut self, item: &'a Operand, is_result: bool) -> Result<Slot> {
        if let Operand::Name(name, 0) = item
            && let Some(place) = self.place(name)?.filter(|place| place.is_local())
        {
            return Ok(self.linker.local_slot(place));
        }
        let ty = match item {
            Operand::Literal(Literal::Single(_)) => Type::B32,
            Operand::Name(name, _) => self.register(name).map_or(Type::B64, |(_, ty)| ty),
            _ => Type::B64,
        };
        self.require(ty != Type::B128)?;
        Ok(Slot::Register(if is_result { self.destination_of(item)? } else { self.source_of(item, ty)? }))
    }

    pub(super) fn barrier(&mut self, name: &str) -> Result<Op> {
        if self.flag("warp") {
            return self.exchange("bar");
        }
        self.flag("cta");
        let is_aligned = self.flag("aligned") || name == "bar";
        let action = self.one_of(&["sync", "arrive", "red"]).ok_or_else(|| self.lacks())?;
        let mut tally = None;
        if action == "red" {
            self.ty()?;
            let poll = self.choice(&[("popc", Poll::Count), ("and", Poll::All), ("or", Poll::Any)]);
            tally = Some((poll.ok_or_else(|| self.lacks())?, self.destination()?));
        }
        let number = self.source(Type::U32)?;
        let has_count = self.peek(tally.is_some().into()).is_some();
        if action == "arrive" && !has_count {
            return Err(self.invalid("needs a count of threads"));
        }
        self.linker.program.meets_in_parts |= has_count;
        let threads = has_count.then(|| self.source(Type::U32)).transpose()?;
        let poll = tally.map(|(poll, result)| self.predicate().map(|vote| (poll, result, vote))).transpose()?;
        Ok(Op::Barrier(Box::new(Barrier { number, threads, waits: action != "arrive", is_aligned, poll })))
    }

    pub(super) fn exchange(&mut self, name: &str) -> Result<Op> {
        if name == "activemask" {
            self.ty()?;
            return Ok(Op::ActiveMask(self.destination()?));
        }
        let kind = self.exchange_kind(name)?.filter(|_| self.flag("sync")).ok_or_else(|| self.lacks())?;
        let mut exchange = Exchange {
            kind,
            members: Register::ZERO,
            offered: Register::ZERO,
            offered_bits: Type::B32.mask(),
            flip: 0,
            selectors: [Register::ZERO; 2],
            results: [Register::SINK; 2],
        };
        if name == "match" {
            self.giving(Type::B32);
        }
        match kind {
            ExchangeKind::Sync => {}
            ExchangeKind::Shuffle(_) | ExchangeKind::MatchAll(_) => exchange.results = self.two_destinations()?,
            _ => exchange.results[0] = self.destination()?,
        }
        match kind {
            ExchangeKind::Sync => {}
            ExchangeKind::Vote(_) => {
                let vote = self.predicate()?;
                exchange.offered = vote.register;
                exchange.offered_bits = 1;
                exchange.flip = vote.negated.into();
            }
            ExchangeKind::Shuffle(_) => {
                exchange.offered = self.source(Type::B32)?;
                exchange.selectors = [self.source(Type::B32)?, self.source(Type::B32)?];
            }
            ExchangeKind::MatchAny(ty) | ExchangeKind::MatchAll(ty) | ExchangeKind::Reduce(_, ty) => {
                exchange.offered = self.source(ty)?;
                exchange.offered_bits = ty.mask();
            }
        }
        let members = self.operand()?;
        self.linker.program.meets_in_parts |= !self.names.masks.is_whole_warp(members);
        exchange.members = self.source_of(members, Type::U32)?;
        Ok(Op::Exchange(Box::new(exchange)))
    }

    fn exchange_kind(&mut self, name: &str) -> Result<Option<ExchangeKind>> {
        const SHUFFLES: [(&str, Shuffle); 4] =
            [("up", Shuffle::Up), ("down", Shuffle::Down), ("bfly", Shuffle::Butterfly), ("idx", Shuffle::Index)];
        const VOTES: [(&str, Poll); 4] =
            [("all", Poll::All), ("any", Poll::Any), ("uni", Poll::Uniform), ("ballot", Poll::Ballot)];
        if name == "bar" {
            return Ok(Some(ExchangeKind::Sync));
        }
        let ty = self.ty()?;
        Ok(match name {
            "shfl" => self.choice(&SHUFFLES).map(ExchangeKind::Shuffle),
            "vote" => self.choice(&VOTES).map(ExchangeKind::Vote),
            "match" => self.choice(&[("any", ExchangeKind::MatchAny(ty)), ("all", ExchangeKind::MatchAll(ty))]),
            _ => self.choice(&Reduction::NAMES).map(|reduction| ExchangeKind::Reduce(reduction, ty)),
        })
    }
}
