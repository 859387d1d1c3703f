//! The manual's SIMD video instructions: integers of 8 or 16 bits, packed into a word. `__vsubss4` and its kin are these.

use super::compare::{holds, outcomes};
use super::decoder::{Decoder, step};
use super::instruction::Op;
use super::needs::Needs;
use crate::fault::Result;
use crate::ptx::Type;

/// A tie goes away from zero.
fn average(a: i128, b: i128) -> i128 {
    (a + b + i128::from(a + b >= 0)) >> 1
}

impl Decoder<'_, '_> {
    /// `name` ends with the number of elements.
    pub(super) fn packed(&mut self, name: &str) -> Result<Op> {
        let bits = if name.ends_with('4') { 8 } else { 16 };
        let arithmetic: fn(i128, i128) -> i128 = match name.trim_end_matches(['2', '4']) {
            "vadd" => |a, b| a + b,
            "vsub" => |a, b| a - b,
            "vavrg" => average,
            "vabsdiff" => |a, b| (a - b).abs(),
            "vmin" => i128::min,
            "vmax" => i128::max,
            "vset" => {
                let wanted = self.modifier(outcomes).ok_or_else(|| self.lacks())?;
                return self.on_each_element(bits, move |a, b| holds(wanted, a, b));
            }
            _ => return Err(self.lacks()),
        };
        let result = Type::new(self.ty()?.kind, bits);
        if self.flag("sat") {
            return self.on_each_element(bits, move |a, b| result.saturate(arithmetic(a, b)));
        }
        self.on_each_element(bits, move |a, b| arithmetic(a, b) as u64)
    }

    /// Packs the elements' results, or with `.add` adds them to the third source.
    fn on_each_element(&mut self, bits: u32, of: impl Fn(i128, i128) -> u64 + Send + Sync + 'static) -> Result<Op> {
        let of_a = Type::new(self.ty()?.kind, bits);
        let of_b = Type::new(self.ty()?.kind, bits);
        let starts = move || (0..32).step_by(bits as usize);
        let result_at = move |a: u64, b: u64, at: u32| of(of_a.integer_value(a >> at), of_b.integer_value(b >> at));
        if self.flag("add") {
            let sum = move |[a, b, c, _]: [u64; 4]| starts().map(|at| result_at(a, b, at)).fold(c, u64::wrapping_add);
            return self.compute(&[Type::U32; 3], sum);
        }
        // The third source only fills in what a mask leaves out, and no mask is supported.
        let (destination, sources) = self.registers(&[Type::U32; 3])?;
        let pack = move |[a, b, ..]: [u64; 4]| starts().map(|at| (result_at(a, b, at) & of_a.mask()) << at).sum();
        let needs = Needs::Halves { source_bits: 16, result_bits: 16 };
        Ok(Op::Compute(vec![step(destination, &sources[..2], pack).needing(needs)]))
    }
}
