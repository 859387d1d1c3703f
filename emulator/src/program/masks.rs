//! Finds the masks that always name a whole warp. Compilers keep even those in registers.

use std::collections::HashSet;

use crate::ptx::{Function, Literal, Operand};
use crate::registers::{ALL_LANES, Lanes};

/// The registers that may hold anything else.
pub(super) struct Masks<'a>(HashSet<&'a str>);

fn is_all_ones(operand: &Operand) -> bool {
    matches!(operand, Operand::Literal(Literal::Integer(mask)) if *mask as Lanes == ALL_LANES)
}

impl<'a> Masks<'a> {
    pub(super) fn of(function: &'a Function) -> Self {
        let mut varying: HashSet<_> =
            function.variables[function.parameters.clone()].iter().map(|it| &*it.name).collect();
        for statement in &function.statements {
            let fills = statement.opcode.starts_with("mov.") && statement.operands.last().is_some_and(is_all_ones);
            if let Some(result) = statement.result().filter(|_| !fills) {
                result.each_name(&mut |name| _ = varying.insert(name));
            }
        }
        Self(varying)
    }

    pub(super) fn is_whole_warp(&self, mask: &Operand) -> bool {
        is_all_ones(mask) || matches!(mask, Operand::Name(name, 0) if !self.0.contains(name.as_str()))
    }
}
