//! Tensor cores.
//!
//! The manual fixes neither the order nor the rounding of a product's sums. Here they are taken in `f64`, and rounded once.

use super::Running;
use super::access::{Access, from_bytes};
use super::buffer::all_bytes;
use super::values::{Origin, Undefined};
use crate::fault::{FaultKind, Result};
use crate::float::TF32;
use crate::program::{Address, Fragment, Matrix};
use crate::ptx::Type;
use crate::registers::{ALL_LANES, Register, WARP};

const TILE_ROW_BYTES: usize = 16;

/// An element's bits, or why it has none.
type Element = Result<u64, Origin>;

fn value(ty: Type, bits: u64) -> f64 {
    match ty.format() {
        Some(TF32) => TF32.value(bits >> 13),
        Some(format) => format.value(bits),
        None => ty.extend(bits) as i64 as f64,
    }
}

/// An 8 by 8 matrix of 16-bit elements in one register.
fn tile(register: Register) -> Fragment {
    Fragment { registers: vec![register], element: Type::new(crate::ptx::Kind::Bits, 16), rows: 8, columns: 8, run: 2 }
}

fn transpose(tile: &[Element]) -> Vec<Element> {
    (0..64).map(|at| tile[at % 8 * 8 + at / 8]).collect()
}

impl Running<'_, '_> {
    /// All lanes of the warp are at this instruction.
    pub(super) fn matrix(&mut self, matrix: &Matrix) -> Result<()> {
        match matrix {
            Matrix::Multiply { a, b, c, d, saturates } => self.multiply([a, b, c, d], *saturates),
            &Matrix::Transpose { destination, source } => {
                self.scatter(&tile(destination), &transpose(&self.gather(&tile(source))));
            }
            Matrix::Tiles { address, registers, transposed, stores } => {
                self.move_tiles(address, registers, *transposed, *stores)?;
            }
            Matrix::Strided { fragment, address, stride, by_rows, stores } => {
                self.move_strided(fragment, address, *stride, *by_rows, *stores)?;
            }
        }
        // Whatever a lane does next comes after what the others did here.
        self.warp.order.meet(ALL_LANES, true, self.grid.order.tick());
        Ok(())
    }

    /// The matrix, row by row.
    fn gather(&self, fragment: &Fragment) -> Vec<Element> {
        let mut matrix = vec![Ok(0); fragment.rows * fragment.columns];
        let per_register = fragment.per_register();
        for lane in 0..WARP {
            for at in 0..fragment.registers.len() * per_register {
                let register = fragment.registers[at / per_register];
                let shift = (at % per_register) as u32 * fragment.element.bits;
                let bits = self.warp.values.get(register, lane) >> shift;
                let undefined = self.warp.values.undefined(register, lane, fragment.element.mask() << shift);
                let (row, column) = fragment.position(lane, at);
                matrix[row * fragment.columns + column] = undefined.map_or(Ok(bits), |it| Err(it.origin));
            }
        }
        matrix
    }

    fn scatter(&mut self, fragment: &Fragment, matrix: &[Element]) {
        let per_register = fragment.per_register();
        for lane in 0..WARP {
            for (number, &register) in fragment.registers.iter().enumerate() {
                let element = |at: usize| {
                    let (row, column) = fragment.position(lane, number * per_register + at);
                    matrix[row * fragment.columns + column]
                };
                let placed = |at, bits: u64| (bits & fragment.element.mask()) << (at as u32 * fragment.element.bits);
                let joined =
                    |bits_of: fn(Element) -> u64| (0..per_register).map(|at| placed(at, bits_of(element(at)))).sum();
                self.warp.values.set(register, lane, joined(|it| it.unwrap_or(u64::MAX)));
                if let Some(origin) = (0..per_register).find_map(|at| element(at).err()) {
                    let bits = joined(|it| it.map_or(u64::MAX, |_| 0));
                    self.warp.values.spoil_bits(register, lane, Undefined { bits, origin });
                }
            }
        }
    }

    fn multiply(&mut self, [a, b, c, d]: [&Fragment; 4], saturates: bool) {
        self.grid.steps += (d.rows * d.columns * 2) as u64;
        let rows_of = |fragment: &Fragment| -> Vec<Result<Vec<f64>, Origin>> {
            let values = |row: &[Element]| row.iter().map(|it| it.map(|bits| value(fragment.element, bits))).collect();
            self.gather(fragment).chunks(fragment.columns).map(values).collect()
        };
        let left = rows_of(a);
        let right = rows_of(b);
        let sum = |(at, addend): (usize, Element)| {
            let row = left[at / d.columns].as_ref().map_err(|origin| *origin)?;
            let column = right[at % d.columns].as_ref().map_err(|origin| *origin)?;
            let start = value(c.element, addend?);
            // Products of narrower types are exact, so only `f64` needs them fused.
            let add = |sum, (x, y): (&f64, &f64)| if a.element.bits == 64 { x.mul_add(*y, sum) } else { x * y + sum };
            let sum = row.iter().zip(column).fold(start, add);
            Ok(match d.element.format() {
                Some(format) => format.nearest(sum),
                None if saturates => d.element.saturate(sum as i128),
                None => sum as i64 as u64,
            })
        };
        let product: Vec<_> = self.gather(c).into_iter().enumerate().map(sum).collect();
        self.scatter(d, &product);
    }

    fn move_tiles(&mut self, address: &Address, registers: &[Register], transposed: bool, stores: bool) -> Result<()> {
        self.require_address(address, !ALL_LANES.unbounded_shl(8 * registers.len() as u32));
        // Before any result is written, which may be to the address's register.
        let rows: Vec<_> = (0..8 * registers.len()).map(|lane| self.access(address, lane, TILE_ROW_BYTES)).collect();
        let oriented = |tile: Vec<Element>| if transposed { transpose(&tile) } else { tile };
        for (&register, rows) in registers.iter().zip(rows.chunks(8)) {
            if stores {
                for (&row, elements) in rows.iter().zip(oriented(self.gather(&tile(register))).chunks(8)) {
                    self.write_elements(row, elements)?;
                }
            } else {
                let mut elements = Vec::with_capacity(64);
                for &row in rows {
                    self.read_elements(row, 2, &mut elements)?;
                }
                self.scatter(&tile(register), &oriented(elements));
            }
        }
        self.finish_request();
        Ok(())
    }

    /// Moves 16 bytes at a time, with a lane for each such piece.
    fn move_strided(
        &mut self,
        fragment: &Fragment,
        address: &Address,
        stride: Register,
        by_rows: bool,
        stores: bool,
    ) -> Result<()> {
        self.require_address(address, ALL_LANES);
        let start = self.access(address, 0, TILE_ROW_BYTES);
        self.require_defined(stride, u32::MAX.into(), ALL_LANES, "takes a stride from");
        let strides = self.warp.values.rows[stride.row()].map(|stride| stride as u32);
        let stride = strides[0];
        if let Some(lane) =
            (1..WARP).find(|&lane| self.access(address, lane, 1).address != start.address || strides[lane] != stride)
        {
            return Err(self.bad_access(
                FaultKind::Misaligned,
                self.access(address, lane, 1),
                "; lane 0 gives wmma another address or stride",
            ));
        }
        let size = fragment.element.bytes();
        let Fragment { rows, columns, .. } = *fragment;
        let line_length = if by_rows { columns } else { rows };
        let piece_length = (TILE_ROW_BYTES / size).min(line_length);
        // From an element's place in memory's order to its place row by row.
        let by_row = |at: usize| if by_rows { at } else { at % rows * columns + at / rows };

        let mut matrix = if stores { self.gather(fragment) } else { vec![Ok(0); rows * columns] };
        for (piece, first) in (0..rows * columns).step_by(piece_length).enumerate() {
            let offset = ((first / line_length) * stride as usize + first % line_length) * size;
            let address = start.address.wrapping_add(offset as u64);
            let access = Access { lane: piece % WARP, address, bytes: piece_length * size, ..start };
            let places = (first..first + piece_length).map(by_row);
            if stores {
                self.write_elements(access, &places.map(|at| matrix[at]).collect::<Vec<_>>())?;
            } else {
                let mut elements = Vec::new();
                self.read_elements(access, size, &mut elements)?;
                places.zip(elements).for_each(|(at, element)| matrix[at] = element);
            }
            if piece % WARP == WARP - 1 {
                self.finish_request();
            }
        }
        self.finish_request();
        if !stores {
            self.scatter(fragment, &matrix);
        }
        Ok(())
    }

    fn read_elements(&mut self, access: Access, size: usize, elements: &mut Vec<Element>) -> Result<()> {
        let mut bytes = [0; TILE_ROW_BYTES];
        let written = self.read(access, &mut bytes)?;
        for (at, element) in bytes[..access.bytes].chunks(size).enumerate() {
            let is_written = written >> (at * size) & all_bytes(size) == all_bytes(size);
            elements.push(if is_written { Ok(from_bytes(element)) } else { Err(self.origin(access)) });
        }
        Ok(())
    }

    fn write_elements(&mut self, access: Access, elements: &[Element]) -> Result<()> {
        let size = access.bytes / elements.len();
        let mut bytes = [0; TILE_ROW_BYTES];
        let mut defined = 0;
        for (at, element) in elements.iter().enumerate() {
            bytes[at * size..][..size].copy_from_slice(&element.unwrap_or(u64::MAX).to_le_bytes()[..size]);
            match *element {
                Ok(_) => defined |= all_bytes(size) << (at * size),
                Err(origin) if access.is_global() => self.suspect_use(origin, access.lane, "stores"),
                Err(_) => {}
            }
        }
        self.write(access, &bytes, defined)
    }
}
