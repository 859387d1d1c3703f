//! Gives each register of a function a row. PTX names thousands, but most live for a few lines, and those share rows.

use std::collections::HashMap;

use crate::ptx::{Declared, Function, Space, Type};
use crate::registers::Register;

/// The scope that declares a register, and its name.
pub(super) type Key<'a> = (usize, &'a str);

struct Life<'a> {
    key: Key<'a>,
    first: usize,
    last: usize,
    /// Whether it is set before it is read, with no label between its first and last use.
    is_brief: bool,
    /// Whether it has 128 bits, and so takes two rows.
    is_double: bool,
}

#[derive(Default)]
pub(super) struct Assigned<'a> {
    pub rows: HashMap<Key<'a>, Register>,
    /// The rows that may be read before they are set, with their registers' names.
    pub unset: Vec<(Register, &'a str)>,
}

/// Takes rows from `next_row` up.
pub(super) fn assign<'a>(function: &'a Function, next_row: &mut u32) -> Assigned<'a> {
    let mut assigned = Assigned::default();
    // With the last statement that needs each.
    let mut shared: Vec<(usize, Register)> = Vec::new();
    for life in lives(function) {
        let shares = life.is_brief && !life.is_double;
        if let Some((busy_until, register)) =
            shared.iter_mut().find(|(busy_until, _)| shares && *busy_until < life.first)
        {
            *busy_until = life.last;
            assigned.rows.insert(life.key, *register);
            continue;
        }
        let own = *next_row..*next_row + 1 + u32::from(life.is_double);
        *next_row = own.end;
        assigned.rows.insert(life.key, Register(own.start));
        if shares {
            shared.push((life.last, Register(own.start)));
        } else {
            assigned.unset.extend(own.map(|row| (Register(row), life.key.1)));
        }
    }
    assigned
}

/// In the order of their first uses.
fn lives(function: &Function) -> Vec<Life<'_>> {
    let mut lives = Vec::new();
    let mut known = HashMap::new();
    let signature = &function.variables[..function.parameters.end];
    for variable in signature.iter().filter(|variable| variable.space == Space::Register) {
        let key = (0, variable.name.as_str());
        known.insert(key, lives.len());
        lives.push(Life { key, first: 0, last: 0, is_brief: false, is_double: variable.ty == Type::B128 });
    }

    let mut last_label = 0;
    for (at, statement) in function.statements.iter().enumerate() {
        if statement.is_target {
            last_label = at;
        }
        // From the last to the first, so that sources are met before the destination.
        let operands = statement.operands.iter().chain(&statement.guard).collect::<Vec<_>>();
        for (position, operand) in operands.into_iter().enumerate().rev() {
            let sets = position == 0 && statement.guard.is_none() && statement.result().is_some();
            operand.each_name(&mut |name| {
                let Some((scope, Declared::Register(ty))) = function.find(statement.scope, name) else { return };
                let key = (scope, name);
                let number = *known.entry(key).or_insert_with(|| {
                    lives.push(Life { key, first: at, last: at, is_brief: sets, is_double: *ty == Type::B128 });
                    lives.len() - 1
                });
                lives[number].last = at;
                lives[number].is_brief &= last_label <= lives[number].first;
            });
        }
    }
    lives
}
