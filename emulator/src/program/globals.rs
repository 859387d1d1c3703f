//! A module whose variables in global and constant memory have their addresses.

use super::GlobalVariable;
use crate::address;
use crate::fault::{Fault, Result};
use crate::ptx::{Item, Module, Operand, Space, Variable};

pub(crate) struct Loaded {
    pub module: Module,
    /// For each of the module's variables. Those in shared memory have none.
    pub addresses: Vec<Option<u64>>,
}

impl Loaded {
    pub(crate) fn new<E>(module: Module, mut allocate: impl FnMut(usize) -> Result<u64, E>) -> Result<Self, E> {
        let mut allocate =
            |variable: &Variable| Ok(allocate(variable.skew() + variable.bytes)? + variable.skew() as u64);
        let place = |variable: &Variable| (variable.space != Space::Shared).then(|| allocate(variable));
        let addresses = module.variables.iter().map(place).map(Option::transpose).collect::<Result<_, E>>()?;
        Ok(Self { module, addresses })
    }

    fn placed(&self) -> impl Iterator<Item = (&Variable, u64)> {
        self.module
            .variables
            .iter()
            .zip(&self.addresses)
            .filter_map(|(variable, address)| Some((variable, (*address)?)))
    }

    pub(super) fn variables(&self) -> impl Iterator<Item = GlobalVariable> {
        self.placed().map(|(variable, start)| GlobalVariable {
            name: format!("`{}`", variable.name),
            bytes: start..start + variable.bytes as u64,
            is_constant: variable.space == Space::Constant,
        })
    }

    /// The start of each variable's allocation, and the bytes that it starts with.
    pub(crate) fn initial_values(&self) -> impl Iterator<Item = Result<(u64, Vec<u8>)>> {
        self.placed().map(|(variable, address)| Ok((address::allocation_at(address), self.initial_value(variable)?)))
    }

    fn initial_value(&self, variable: &Variable) -> Result<Vec<u8>> {
        let mut bytes = vec![0; variable.skew() + variable.bytes];
        for (operand, element) in variable.initial.iter().zip(bytes[variable.skew()..].chunks_mut(variable.ty.bytes()))
        {
            let value = match operand {
                Operand::Literal(literal) => literal.bits(variable.ty),
                Operand::Name(name, offset) => self.address_of(name).map(|address| address.wrapping_add(*offset)),
                _ => None,
            };
            let value = value.ok_or_else(|| Fault::unsupported(format!("the initial value of `{}`", variable.name)))?;
            element.copy_from_slice(&u128::from(value).to_le_bytes()[..element.len()]);
        }
        Ok(bytes)
    }

    pub(crate) fn address_of(&self, name: &str) -> Option<u64> {
        match *self.module.names.get(name)? {
            Item::Variable(number) => self.addresses[number],
            Item::Function(number) => Some(address::FUNCTIONS + number as u64),
        }
    }

    /// The number of the kernel with this name.
    pub(crate) fn kernel(&self, name: &str) -> Option<usize> {
        let Item::Function(number) = *self.module.names.get(name)? else { return None };
        let function = &self.module.functions[number];
        (function.is_kernel && function.is_defined).then_some(number)
    }
}
