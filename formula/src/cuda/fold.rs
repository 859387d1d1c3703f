//! Joins the shares that teams have left in scratch memory, in a fixed order and with no atomics.

use opdock_sdk::prelude::*;

use super::text::{Kind, Text, compute, emit};
use crate::graph::Op;

/// The most shares that one thread joins. With more, it takes several launches.
const SHARES_PER_THREAD: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub enum Fold {
    Sum,
    Max,
    /// A sum that is rounded into a tensor.
    Output,
}

/// An array of `[groups, count, width]` values of the type that is computed in.
#[derive(Clone, Copy)]
pub struct Shares {
    pub address: *mut u8,
    pub groups: usize,
    pub count: usize,
    pub width: usize,
}

impl Shares {
    pub fn new(cx: &CudaContext, dtype: DType, [groups, count, width]: [usize; 3]) -> Result<Self> {
        let bytes = groups.saturating_mul(count).saturating_mul(width).saturating_mul(dtype.size().max(4));
        Ok(Self { address: cx.scratch::<u8>(bytes.max(1))?.as_mut_ptr(), groups, count, width })
    }
}

impl Fold {
    pub const ALL: [Self; 3] = [Self::Sum, Self::Max, Self::Output];

    fn name(self) -> &'static str {
        ["fold_sum", "fold_max", "fold_output"][self as usize]
    }

    /// Queues the joining of the shares of each group into `[groups, width]` values at `to`.
    ///
    /// # Safety
    /// `module` must have these kernels for `dtype`. The shares must be written by then, and `to` must have room.
    pub unsafe fn run(
        self,
        cx: &CudaContext,
        module: &'static str,
        dtype: DType,
        mut from: Shares,
        to: *mut u8,
    ) -> Result<()> {
        let launch = |fold: Self, from: Shares, to: Shares| {
            let threads = to.groups * to.count * to.width;
            let arguments = (from.address, to.address, threads, from.count * from.width, to.count * to.width);
            // SAFETY: the kernel reads only the shares, and writes one value for each thread, for which `to` has room.
            unsafe { cx.launch(module.as_bytes(), fold.name(), Grid::covering(threads, 128), arguments) }
        };
        while from.count > SHARES_PER_THREAD {
            let fewer = Shares::new(cx, dtype, [from.groups, from.count.div_ceil(SHARES_PER_THREAD), from.width])?;
            launch(if self == Self::Output { Self::Sum } else { self }, from, fewer)?;
            from = fewer;
        }
        launch(self, from, Shares { address: to, count: 1, ..from })
    }

    /// A group has `length` values, and gets `step`. The thread for the one at `i` joins those at `i`, `i + step` and so on.
    pub fn write(self, dtype: DType) -> String {
        const PARAMETERS: [&str; 5] = ["from", "to", "threads", "length", "step"];
        let mut text = Text::new(dtype);
        let [from, to, threads, length, step] =
            PARAMETERS.map(|name| compute!(text, Kind::B64, "ld.param.u64", "[{name}]"));
        let [from, to] = [from, to].map(|generic| compute!(text, Kind::B64, "cvta.to.global.u64", "{generic}"));
        let [block, block_size, thread] = ["%ctaid.x", "%ntid.x", "%tid.x"].map(|special| text.special(special));
        let thread = compute!(text, Kind::B64, "mad.lo.u64", "{block}, {block_size}, {thread}");
        let is_idle = compute!(text, Kind::Predicate, "setp.ge.u64", "{thread}, {threads}");
        emit!(text, "@{is_idle} bra $done");

        let group = compute!(text, Kind::B64, "div.u64", "{thread}, {step}");
        let first = compute!(text, Kind::B64, "rem.u64", "{thread}, {step}");
        let index = compute!(text, Kind::B64, "mad.lo.u64", "{group}, {length}, {first}");
        let end = compute!(text, Kind::B64, "mad.lo.u64", "{group}, {length}, {length}");
        let reduction = if self == Self::Max { Op::RowMax } else { Op::Sum };
        let total = text.number(reduction.neutral());
        let float = text.float;
        let mut size = text.float_size();
        text.label("$next_share");
        let address = compute!(text, Kind::B64, "mad.lo.u64", "{index}, {size}, {from}");
        let share = text.arithmetic("ld.global.nc", format_args!("[{address}]"));
        let joined = text.apply(reduction.joiner(), &[total, share]);
        emit!(text, "mov.{float} {total}, {joined}");
        emit!(text, "add.u64 {index}, {index}, {step}");
        let goes_on = compute!(text, Kind::Predicate, "setp.lt.u64", "{index}, {end}");
        emit!(text, "@{goes_on} bra $next_share");

        let mut result = total;
        if self == Self::Output {
            result = text.narrow(total);
            size = dtype.size();
        }
        let address = compute!(text, Kind::B64, "mad.lo.u64", "{thread}, {size}, {to}");
        emit!(text, "st.global.{} [{address}], {result}", Kind::of_size(size).name());
        text.label("$done");
        text.entry(&format!("{}({})", self.name(), PARAMETERS.map(|name| format!(".param .u64 {name}")).join(", ")))
    }
}
