//! Ops on CSR and COO matrices: dispatch by format, format hooks, and outputs whose entries depend on the data.
//!
//! Entries may come in any order, and several at one position stand for their sum. No op makes a sparse operand dense.

/// `kernels!` for a function of `<T: Real, S: Sparse>`, with every dtype, sparse format and index type.
macro_rules! sparse_kernels {
    ($function:ident) => {
        kernels!($function:
            (f32, Csr<i32>), (f32, Csr<i64>), (f32, Coo<i32>), (f32, Coo<i64>),
            (f64, Csr<i32>), (f64, Csr<i64>), (f64, Coo<i32>), (f64, Coo<i64>),
        )
    };
}

mod add;
mod convert;
mod dots;
mod entries;
mod masked_matmul;
mod merge;
mod picking;
mod relu;
mod spmm;
mod spmm_cuda;

use opdock_sdk::DType;

opdock_sdk::plugin!();

const REALS: [DType; 2] = [DType::F32, DType::F64];
