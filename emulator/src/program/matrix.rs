//! The instructions of tensor cores.

use super::decoder::Decoder;
use super::instruction::{Fragment, Matrix, Op};
use crate::fault::Result;
use crate::float::{F16, TF32};
use crate::ptx::{Kind, Type};
use crate::registers::WARP;

/// The m, n and k of a product.
type Shape = [usize; 3];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    A,
    B,
    Accumulator,
}

fn shape(name: &str) -> Option<Shape> {
    let (m, rest) = name.strip_prefix('m')?.split_once('n')?;
    let (n, k) = rest.split_once('k')?;
    Some([m.parse().ok()?, n.parse().ok()?, k.parse().ok()?])
}

fn element(name: &str) -> Option<Type> {
    match name {
        "s4" => Some(Type::new(Kind::Signed, 4)),
        "u4" => Some(Type::new(Kind::Unsigned, 4)),
        _ => Type::named(name).filter(|ty| !ty.is_pair && !matches!(ty.kind, Kind::Bits | Kind::Predicate)),
    }
}

impl Decoder<'_, '_> {
    pub(super) fn matrix(&mut self, name: &str) -> Result<Op> {
        self.flag("sync");
        self.flag("aligned");
        let matrix = match name {
            "mma" => self.multiply_fragments(false)?,
            "wmma" if self.flag("mma") => self.multiply_fragments(true)?,
            "wmma" => self.strided()?,
            _ => self.tiles(name)?,
        };
        Ok(Op::Matrix(Box::new(matrix)))
    }

    fn multiply_fragments(&mut self, is_wmma: bool) -> Result<Matrix> {
        let shape = self.modifier(shape).ok_or_else(|| self.lacks())?;
        // A `wmma.load` has dealt with the layout already.
        let layouts = [self.one_of(&["row", "col"]), self.one_of(&["row", "col"])];
        self.require(is_wmma || layouts == [Some("row"), Some("col")])?;
        self.flag("rn");
        let types: Vec<_> = std::iter::from_fn(|| self.modifier(element)).collect();
        let half = Type::new(Kind::Float(F16), 16);
        let [d, a, b, c] = match types[..] {
            [d, c] if is_wmma => [d, half, half, c],
            [d, a, b, c] => [d, a, b, c],
            _ => return Err(self.lacks()),
        };
        Ok(Matrix::Multiply {
            d: self.fragment(Role::Accumulator, shape, d, true)?,
            a: self.fragment(Role::A, shape, a, false)?,
            b: self.fragment(Role::B, shape, b, false)?,
            c: self.fragment(Role::Accumulator, shape, c, false)?,
            saturates: d.format().is_none() && self.flag("satfinite"),
        })
    }

    fn fragment(&mut self, role: Role, [m, n, k]: Shape, element: Type, is_result: bool) -> Result<Fragment> {
        let of_register = if element.bits < 32 || element.format() == Some(TF32) { Type::B32 } else { element };
        let registers = if is_result { self.giving(of_register).destinations()? } else { self.sources(of_register)? };
        let (rows, columns) = match role {
            Role::A => (m, k),
            Role::B => (n, k),
            Role::Accumulator => (m, n),
        };
        let mut fragment = Fragment { registers, element, rows, columns, run: 2 };
        if role != Role::Accumulator {
            fragment.run = fragment.per_register();
        }
        // A factor of `wmma` in f16 has eight registers in any shape, and so may hold each element more than once.
        let repeats = self.name == "wmma" && role != Role::Accumulator && element.format() == Some(F16);
        let wanted = if repeats { 8 } else { rows * columns / (WARP * fragment.per_register()) };
        if fragment.registers.len() != wanted {
            return Err(self.invalid(&format!("has {} registers for a matrix of {wanted}", fragment.registers.len())));
        }
        Ok(fragment)
    }

    fn strided(&mut self) -> Result<Matrix> {
        let roles = [("a", Role::A), ("b", Role::B), ("c", Role::Accumulator), ("d", Role::Accumulator)];
        let stores = self.choice(&[("load", false), ("store", true)]);
        let is_row_major = self.choice(&[("row", true), ("col", false)]);
        let (Some(stores), Some(is_row_major), Some(role), Some(shape), Some(element)) =
            (stores, is_row_major, self.choice(&roles), self.modifier(shape), self.modifier(element))
        else {
            return Err(self.lacks());
        };
        let space = self.space();
        let (address, fragment) = if stores {
            (self.address(space)?, self.fragment(role, shape, element, false)?)
        } else {
            let fragment = self.fragment(role, shape, element, true)?;
            (self.address(space)?, fragment)
        };
        // B is held as its transpose.
        let by_rows = is_row_major != (role == Role::B);
        let stride = match self.has_operand() {
            true => self.source(Type::U32)?,
            false => self.linker.constant(if by_rows { fragment.columns } else { fragment.rows } as u64),
        };
        Ok(Matrix::Strided { fragment, address, stride, by_rows, stores })
    }

    fn tiles(&mut self, name: &str) -> Result<Matrix> {
        self.flag("m8n8");
        self.giving(Type::B32).flag("b16");
        let transposed = self.flag("trans");
        if name == "movmatrix" {
            return Ok(Matrix::Transpose { destination: self.destination()?, source: self.source(Type::B32)? });
        }
        let space = self.space();
        let stores = name == "stmatrix";
        let (address, registers) = if stores {
            (self.address(space)?, self.sources(Type::B32)?)
        } else {
            let registers = self.destinations()?;
            (self.address(space)?, registers)
        };
        let count = self.choice(&[("x1", 1), ("x2", 2), ("x4", 4)]);
        self.require(count == Some(registers.len()))?;
        Ok(Matrix::Tiles { address, registers, transposed, stores })
    }
}
