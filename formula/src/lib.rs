//! Write an op as one formula, and get its CPU kernel, its CUDA kernel and two orders of gradients.
//!
//! ```
//! use opdock_formula::prelude::*;
//!
//! params! {
//!     struct Norm { eps: f64 = 1e-5 }
//! }
//!
//! fn rms_norm() -> CustomOp {
//!     CustomOp::new("rms_norm")
//!         .input(Arg::new("x").shape("[..., d]"))
//!         .input(Arg::new("weight").shape("[d]"))
//!         .output(Arg::new("y").like("x"))
//!         .formula(FLOATS, |x: Expr, weight: Expr, p: &Norm| x * ((x * x).mean() + p.eps).rsqrt() * weight)
//! }
//! # opdock_sdk::testing::validate([rms_norm()]).unwrap();
//! ```
//!
//! [`formula`](WithFormula::formula) says what an op may declare, and [`Expr`] what a formula may compute.

// When the plugin loads, the closure leaves a graph, from which three ops are declared.
mod closure;
mod declare;
mod expr;
mod graph;
mod shapes;
mod trace;

// A call's shapes choose a variant of that graph, which is differentiated and ordered into passes over a row.
mod call;
mod gradient;
mod program;
mod shift;
mod signature;
mod sweep;

// Each device runs such a program in its own way.
mod cache;
mod compiled;
mod cpu;
mod cuda;
mod kernel;

pub use closure::{Formula, Results};
pub use declare::WithFormula;
pub use expr::{Condition, Expr};

/// What a formula needs, with the SDK's prelude: `use opdock_formula::prelude::*;`.
pub mod prelude {
    pub use opdock_sdk::prelude::*;

    pub use crate::{Condition, Expr, WithFormula as _};
}
