//! Gathers a kernel and the functions that it can call, and gives their names places.

use std::collections::{HashMap, HashSet};

use super::decoder::Decoder;
use super::instruction::{Instruction, Op, Slot};
use super::masks::Masks;
use super::{Loaded, Program, Region, Routine, Special, flow, guesses, rows};
use crate::address;
use crate::fault::{Fault, Result};
use crate::ptx::{Function, Item, Space, Variable};
use crate::registers::Register;

const MAX_THREADS: u32 = 1024;
const MAX_ROWS: u32 = 1 << 16;

/// Where a variable is.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub space: Space,
    /// In its own space. A local variable's lacks the depth of the call.
    pub address: u64,
}

impl Place {
    pub(super) fn is_local(self) -> bool {
        address::window(self.address) == address::LOCAL
    }
}

pub(super) struct Linker<'a> {
    pub loaded: &'a Loaded,
    pub program: Program,
    /// Functions that are called, and may not be decoded yet.
    pub wanted: Vec<usize>,
    /// The module's variables in shared memory that have been used, by name.
    shared: HashMap<&'a str, Place>,
}

/// What the names of one function stand for.
pub(super) struct Names<'a> {
    pub function: &'a Function,
    pub entry: usize,
    pub rows: HashMap<rows::Key<'a>, Register>,
    /// For each of its variables, unless that is a register.
    pub places: Vec<Option<Place>>,
    pub guesses: HashSet<&'a str>,
    pub masks: Masks<'a>,
}

impl Loaded {
    /// Decodes the kernel with this number.
    pub(crate) fn link(&self, kernel: usize) -> Result<Program> {
        let function = &self.module.functions[kernel];
        let limit = function.required_threads.or(function.max_threads);
        let program = Program {
            name: function.name.clone(),
            kernel,
            rows: Register::RESERVED,
            constants: [(0, Register::ZERO)].into(),
            register_names: [(Register::CARRY, "the carry flag".into())].into(),
            globals: self.variables().collect(),
            shared: vec![Region { name: "dynamic shared memory".into(), bytes: 0..0 }],
            max_threads: limit.map_or(MAX_THREADS, |it| it.into_iter().fold(1, u32::saturating_mul).min(MAX_THREADS)),
            required_threads: function.required_threads,
            required_cluster: function.required_cluster,
            ..Program::default()
        };
        let mut linker = Linker { loaded: self, program, wanted: vec![kernel], shared: HashMap::new() };
        while let Some(number) = linker.wanted.pop() {
            if !linker.program.routines.contains_key(&number) {
                linker.add(number).map_err(|fault| fault.in_kernel(&function.name))?;
            }
        }
        Ok(linker.program)
    }
}

impl<'a> Linker<'a> {
    fn add(&mut self, number: usize) -> Result<()> {
        let function = &self.loaded.module.functions[number];
        let mut routine = Routine { entry: self.program.instructions.len(), ..Routine::default() };
        let first_row = self.program.rows;
        let rows::Assigned { rows, unset } = rows::assign(function, &mut self.program.rows);
        routine.rows = first_row..self.program.rows;
        routine.unset = unset.iter().map(|(register, _)| *register).chain([Register::CARRY]).collect();
        self.program.register_names.extend(unset.into_iter().map(|(register, name)| (register, format!("`{name}`"))));

        let guesses = guesses::of(function);
        let masks = Masks::of(function);
        let mut names = Names { function, entry: routine.entry, rows, places: Vec::new(), guesses, masks };
        for (at, variable) in function.variables.iter().enumerate() {
            names.places.push(match variable.space {
                Space::Register => None,
                Space::Parameter if function.is_kernel && function.parameters.contains(&at) => {
                    Some(self.place_parameter(variable)?)
                }
                Space::Parameter | Space::Local => Some(self.place_local(variable, number, &mut routine)?),
                Space::Shared => Some(self.place_shared(variable)?),
                _ => return Err(Fault::unsupported(format!("`{}` is global, but inside a function", variable.name))),
            });
        }
        if !function.is_kernel {
            let slot = |at: usize| match names.places[at] {
                Some(place) => self.local_slot(place),
                None => Slot::Register(names.rows[&(0, function.variables[at].name.as_str())]),
            };
            routine.results = function.results.clone().map(slot).collect();
            routine.parameters = function.parameters.clone().map(slot).collect();
        }

        for statement in &function.statements {
            let instruction = Decoder::new(self, &names, statement).decode();
            self.program.instructions.push(instruction.map_err(|fault| fault.at_line(statement.line))?);
        }
        let line = function.statements.last().map_or(1, |last| last.line);
        self.program.instructions.push(Instruction { guard: None, op: Op::Return, rank: 0, line });
        flow::rank(&mut self.program.instructions, routine.entry);
        self.program.routines.insert(number, routine);
        if self.program.rows > MAX_ROWS {
            return Err(Fault::unsupported(format!("more than {MAX_ROWS} live registers and constants")));
        }
        Ok(())
    }

    fn place_parameter(&mut self, variable: &Variable) -> Result<Place> {
        let parameters = &mut self.program.parameters;
        let region = region_after(parameters.last().map_or(0, |last| last.bytes.end), variable, parameters.len())?;
        parameters.push(region);
        Ok(Place { space: Space::Parameter, address: address::PARAMETERS + address::of_variable(parameters.len() - 1) })
    }

    fn place_local(&mut self, variable: &Variable, function: usize, routine: &mut Routine) -> Result<Place> {
        let locals = &mut self.program.locals;
        let mut free = routine.frame_bytes;
        if variable.space == Space::Local {
            free = free.next_multiple_of(address::MAX_SKEW) + variable.skew();
        }
        let region = region_after(free, variable, locals.len())?;
        let address = address::LOCAL + address::of_variable(locals.len()) + region.skew() as u64;
        routine.frame_bytes = region.bytes.end;
        locals.push((function, region));
        Ok(Place { space: variable.space, address })
    }

    fn place_shared(&mut self, variable: &Variable) -> Result<Place> {
        let shared = &mut self.program.shared;
        // All arrays of no stated length are the one dynamic region.
        if variable.bytes == 0 {
            return Ok(Place { space: Space::Shared, address: address::of_variable(0) });
        }
        shared.push(region_after(variable.skew(), variable, shared.len())?);
        Ok(Place { space: Space::Shared, address: address::of_variable(shared.len() - 1) + variable.skew() as u64 })
    }

    pub(super) fn local_slot(&self, place: Place) -> Slot {
        Slot::Local(self.program.locals[address::variable_at(place.address).0].1.bytes.clone())
    }

    /// Finds a variable or function of the module.
    pub(super) fn place_of(&mut self, name: &str) -> Result<Option<Place>> {
        let module = &self.loaded.module;
        let space = match module.names.get(name) {
            None => return Ok(None),
            Some(Item::Function(_)) => Space::Generic,
            Some(&Item::Variable(number)) if module.variables[number].space == Space::Shared => {
                let variable = &module.variables[number];
                if !self.shared.contains_key(name) {
                    let place = self.place_shared(variable)?;
                    self.shared.insert(&variable.name, place);
                }
                return Ok(self.shared.get(name).copied());
            }
            Some(&Item::Variable(number)) => module.variables[number].space,
        };
        Ok(self.loaded.address_of(name).map(|address| Place { space, address }))
    }

    pub(super) fn constant(&mut self, value: u64) -> Register {
        let Program { constants, rows, .. } = &mut self.program;
        *constants.entry(value).or_insert_with(|| new_row(rows))
    }

    pub(super) fn special(&mut self, special: Special) -> Register {
        let Program { specials, rows, .. } = &mut self.program;
        *specials.entry(special).or_insert_with(|| new_row(rows))
    }
}

fn new_row(rows: &mut u32) -> Register {
    *rows += 1;
    Register(*rows - 1)
}

/// Puts the variable with this number in its space at the first fitting byte from `end`.
fn region_after(end: usize, variable: &Variable, number: usize) -> Result<Region> {
    let start = end.next_multiple_of(variable.alignment);
    if start + variable.bytes + address::MAX_SKEW > address::MAX_VARIABLE_BYTES || number >= address::MAX_VARIABLES {
        return Err(Fault::unsupported(format!("`{}` is past 4,096 variables or 512 KiB in one space", variable.name)));
    }
    Ok(Region { name: format!("`{}`", variable.name), bytes: start..start + variable.bytes })
}
