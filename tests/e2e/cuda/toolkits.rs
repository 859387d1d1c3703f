//! Kernels from CUB, for tensor cores and from Triton; cubins; and launch attributes.

use opdock_host::{ErrorKind, f16};
use opdock_tests::{assert_error, bind, call};

use super::placed::assert_close;
use super::{noise, on_cuda, on_gpu, probe, values};

fn check_rows(op: &str, reference: fn(&[f64]) -> f64) {
    for [m, n] in [[3, 1], [70, 3], [5, 77], [33, 96], [3, 97], [9, 128], [9, 129], [2, 1500]] {
        let x = noise(m * n, 1);
        let narrow: Vec<_> = x.iter().map(|&value| value as f32).collect();
        let y: Vec<_> =
            values::<f32>(&call(&bind(op, []), &[&on_gpu(&[m, n], &narrow)])).into_iter().map(f64::from).collect();
        assert_close(&y, &x.chunks(n).map(reference).collect::<Vec<_>>(), 1e-5, format_args!("{op} of [{m}, {n}]"));
    }
}

#[test]
fn a_reduction_by_cub() {
    on_cuda(|| check_rows("toolkits::row_sums", |row| row.iter().sum()));
}

#[test]
fn a_kernel_from_triton() {
    on_cuda(|| check_rows("toolkits::log_sum_exp", |row| row.iter().map(|value| value.exp()).sum::<f64>().ln()));
}

#[test]
fn a_product_on_tensor_cores_from_a_cubin_or_else_from_its_ptx() {
    on_cuda(|| {
        let op = bind("toolkits::matmul", []);
        for [m, n, k] in [[64, 32, 32], [70, 45, 104], [3, 5, 37], [2, 2, 0]] {
            let [a, b] = [noise(m * k, 1), noise(n * k, 2)];
            let upload =
                |rows, data: &[f64]| on_gpu(&[rows, k], &data.iter().copied().map(f16::from_f64).collect::<Vec<_>>());
            let dot = |at: usize| (0..k).map(|i| a[at / n * k + i] * b[at % n * k + i]).sum::<f64>() as f32;
            let c = values::<f32>(&call(&op, &[&upload(m, &a), &upload(n, &b)]));
            assert_eq!(c, (0..m * n).map(dot).collect::<Vec<_>>(), "{m}, {n}, {k}");
        }
    });
}

#[test]
fn a_cluster_reaches_the_kernel_and_must_divide_the_grid() {
    on_cuda(|| {
        if opdock_host::cuda::driver().unwrap().devices[0].compute_capability < (9, 0) {
            return opdock_tests::skip("gpu: clusters need compute capability 9.0");
        }
        let ranks = |blocks: u32| probe("cluster_ranks", [("blocks", blocks.into())]);
        let x = on_gpu(&[6], &[0i32; 6]);
        assert_eq!(values::<i32>(&call(&ranks(3), &[&x])), [0, 1, 2, 0, 1, 2]);
        assert_error(ranks(4).call(&[x.input()]), ErrorKind::Contract, &["clusters of [4, 1, 1]", "[6, 1, 1]"]);
    });
}
