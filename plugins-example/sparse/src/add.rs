//! The sum of two matrices, in their format.

use opdock_sdk::prelude::*;

use crate::REALS;
use crate::entries::{Build, sorted, visit_entries};
use crate::merge::{interleave, merge};

opdock_sdk::register!(add);

/// `kernels!` for a function of two sparse operands and their sum, with one dtype and every pair of index types.
macro_rules! add_kernels {
    ($function:ident, $float:ty) => {
        kernels!($function:
            ($float, i32, i32, i32), ($float, i32, i64, i64), ($float, i64, i32, i64), ($float, i64, i64, i64),
        )
    };
}

fn add() -> CustomOp {
    CustomOp::new("add")
        .description("Adds two matrices of one format. A sparse sum has an entry wherever either has one.")
        .input(Arg::new("a").dtypes(REALS).shape("[m, n]"))
        .input(Arg::new("b").dtype_of("a").shape("[m, n]"))
        .output(Arg::new("c").dtype_of("a").shape("[m, n]"))
        .infer_format(common_format)
        .compute(Cpu, add_kernels!(add_csr, f32))
        .compute(Cpu, add_kernels!(add_coo, f32))
        .compute(Cpu, add_kernels!(add_csr, f64))
        .compute(Cpu, add_kernels!(add_coo, f64))
        .compute(Cpu, kernels!(add_dense: f32, f64))
}

/// The operands' format, with the wider of their index types.
fn common_format(cx: &Infer) -> Result<Layout> {
    let (a, b) = (cx.input("a")?.layout(), cx.input("b")?.layout());
    require!(
        a.format() == b.format(),
        "`a` is {} and `b` is {}, but they must have one format; use to_csr, to_coo or to_dense",
        a.format(),
        b.format()
    );
    Ok(if b.index_type() == Some(IndexType::I64) { b } else { a })
}

fn add_csr<T: Real, A: IndexElement, B: IndexElement, C: IndexElement>(
    cx: &CpuContext,
    a: In<T, Csr<A>>,
    b: In<T, Csr<B>>,
    c: Alloc<T, Csr<C>>,
) -> Result<()> {
    let are_in_order = a.is_sorted() && a.is_unique() && b.is_sorted() && b.is_unique();
    if are_in_order { merge(cx, a, b, c) } else { sort_together(cx, a, b, c) }
}

fn add_coo<T: Real, A: IndexElement, B: IndexElement, C: IndexElement>(
    cx: &CpuContext,
    a: In<T, Coo<A>>,
    b: In<T, Coo<B>>,
    c: Alloc<T, Coo<C>>,
) -> Result<()> {
    if a.is_sorted() && b.is_sorted() {
        return Coo::build_summed(cx, c, a.dims(), interleave(cx, a, b)?);
    }
    sort_together(cx, a, b, c)
}

fn sort_together<T: Real, A: Sparse, B: Sparse, C: Build>(
    cx: &CpuContext,
    a: In<T, A>,
    b: In<T, B>,
    c: Alloc<T, C>,
) -> Result<()> {
    let entries = sorted(cx, a.dims(), a.len() + b.len(), &|visit| {
        visit_entries(a, |value| value, visit)?;
        visit_entries(b, |value| value, visit)
    })?;
    C::build_summed(cx, c, a.dims(), entries)
}

fn add_dense<T: Real>(cx: &CpuContext, a: In<T>, b: In<T>, c: Out<T>) -> Result<()> {
    cx.parallel_chunks(GRAIN, (a, b, c), |_, (a, b, c)| {
        c.iter_mut().zip(a).zip(b).for_each(|((c, &a), &b)| *c = a + b);
    })
}
