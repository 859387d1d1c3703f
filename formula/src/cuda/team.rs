//! Writes how the threads of a team join their shares of a reduction.

use super::plan::{WARP, exchange_bytes};
use super::text::{Kind, Register, Text, compute, emit};
use crate::graph::Op;

/// Gives each of a team's `threads` the same total. Each of a kernel's reductions has a `number` of its own.
pub fn join(text: &mut Text, op: Op, share: Register, lane: Register, threads: usize, number: usize) -> Register {
    let total = across_lanes(text, op, share, threads.min(WARP));
    let warps = threads / WARP;
    if warps <= 1 {
        return total;
    }

    let float = text.float;
    let lane = compute!(text, Kind::B32, "cvt.u32.u64", "{lane}");
    let shares = compute!(text, Kind::B32, "mov.u32", "shares");
    let share_of = |text: &mut Text, warp: Register| {
        let size = text.float_size();
        let address = compute!(text, Kind::B32, "mad.lo.u32", "{warp}, {size}, {shares}");
        format!("[{address}+{}]", exchange_bytes(number))
    };
    let own_warp = compute!(text, Kind::B32, "shr.u32", "{lane}, {}", WARP.ilog2());
    let in_warp = compute!(text, Kind::B32, "and.b32", "{lane}, {}", WARP - 1);
    let leads_warp = compute!(text, Kind::Predicate, "setp.eq.u32", "{in_warp}, 0");
    let own_share = share_of(text, own_warp);
    emit!(text, "@{leads_warp} st.shared.{float} {own_share}, {total}");
    emit!(text, "bar.sync 0");
    let other_warp = compute!(text, Kind::B32, "and.b32", "{lane}, {}", warps - 1);
    let other_share = share_of(text, other_warp);
    let share = text.arithmetic("ld.shared", format_args!("{other_share}"));
    across_lanes(text, op, share, warps)
}

/// Joins the values of each `count` neighbouring threads of a warp.
fn across_lanes(text: &mut Text, op: Op, mut value: Register, count: usize) -> Register {
    for bit in 0..count.ilog2() {
        let other = text.shuffle(value, 1 << bit);
        value = text.apply(op, &[value, other]);
    }
    value
}
