//! The kernels of `basic` and `sparse`, and tensors that the host has to copy for a kernel.

use opdock_host::{Access, Argument, DType, Device, Element, Output, Tensor, TensorView, Value, bf16};
use opdock_tests::{bind, call, tensor, vector};

use super::{GPU, assert_ran, counting, is_emulated, noise, on_cuda, on_gpu, values};

fn floats(count: usize, seed: u64) -> Vec<f32> {
    noise(count, seed).into_iter().map(|value| value as f32).collect()
}

fn product(a: &[f32], b: &[f32], [m, k, n]: [usize; 3]) -> Vec<f32> {
    (0..m * n).map(|at| (0..k).map(|inner| a[at / n * k + inner] * b[inner * n + at % n]).sum()).collect()
}

#[test]
fn add_one_at_every_length_and_offset() {
    fn check<T: Element + PartialEq + std::fmt::Debug>(make: fn(usize) -> T, plus_one: fn(T) -> T) {
        let (op, all) = (bind("basic::add_one", []), (0..5000).map(make).collect::<Vec<_>>());
        let x = on_gpu(&[all.len()], &all);
        for (offset, count) in [(0, 0), (0, 1), (0, 37), (1, 37), (0, 5000), (3, 4997)] {
            let y = op.call(&[x.strided(&[count], &[1], offset).unwrap().input()]).unwrap().into_single().unwrap();
            assert_eq!(values::<T>(&y), all[offset..][..count].iter().copied().map(plus_one).collect::<Vec<_>>());
        }
    }
    on_cuda(|| {
        check(|at| at as f32, |x| x + 1.0);
        check(|at| i32::MAX - at as i32, |x| x.wrapping_add(1));
        check(|at| i64::MAX - at as i64, |x| x.wrapping_add(1));
        check(|at| at as u8, |x| x.wrapping_add(1));
        let scalar = call(&bind("basic::add_one", []), &[&on_gpu(&[], &[1f32])]);
        assert_eq!((scalar.shape(), values::<f32>(&scalar)), (&[][..], vec![2.0]));
    });
}

#[test]
fn axpb_in_place_and_not() {
    on_cuda(|| {
        let (x, z) = (floats(1031, 1), floats(1031, 2));
        let expected: Vec<_> = x.iter().zip(&z).map(|(x, z)| 0.1 * x + z + 3.0).collect();
        let (mut x, z) = (on_gpu(&[1031], &x), on_gpu(&[1031], &z));
        let op = bind("basic::axpb", [("alpha", 0.1.into()), ("k", 3.into())]);
        assert_eq!(values::<f32>(&call(&op, &[&x, &z])), expected);
        op.call_into(&[Argument::Absent, z.input()], &mut [Output::InPlace(x.to_mut())]).unwrap();
        assert_eq!(values::<f32>(&x), expected);
    });
}

fn full(count: usize, value: impl Into<Value>, dtype: DType) -> Tensor {
    let shape = vec![count as i64].into();
    call(
        &bind(
            "basic::full",
            [("shape", shape), ("value", value.into()), ("dtype", dtype.into()), ("device", GPU.into())],
        ),
        &[],
    )
}

#[test]
fn full_of_each_size_of_element() {
    on_cuda(|| {
        assert_eq!(values::<u8>(&full(35, 2, DType::Bool)), [1; 35]);
        assert_eq!(values::<bf16>(&full(35, 1.5, DType::BF16)), [bf16::from_f32(1.5); 35]);
        assert_eq!(values::<f32>(&full(35, -0.25, DType::F32)), [-0.25; 35]);
        assert_eq!(values::<i64>(&full(35, (1i64 << 53) + 1, DType::I64)), [(1 << 53) + 1; 35]);
    });
}

#[test]
fn matmul_scale_across_tile_edges() {
    on_cuda(|| {
        let op = bind("basic::matmul_scale", [("scale", 0.5.into())]);
        for sizes @ [m, k, n] in [[1, 1, 1], [3, 0, 2], [0, 3, 2], [64, 16, 64], [65, 33, 130]] {
            let (a, b) = (floats(m * k, 1), floats(k * n, 2));
            let expected: Vec<_> = product(&a, &b, sizes).iter().map(|sum| sum * 0.5).collect();
            assert_eq!(values::<f32>(&call(&op, &[&on_gpu(&[m, k], &a), &on_gpu(&[k, n], &b)])), expected, "{sizes:?}");
        }
    });
}

#[test]
fn spmm_of_each_dtype_and_index() {
    fn check<T: Element + From<f32> + PartialEq + std::fmt::Debug, I: Element + From<i32>>() {
        let widen = |values: &[f32]| values.iter().map(|&value| T::from(value)).collect::<Vec<_>>();
        for sizes @ [m, k, n] in
            [[40, 30, 1], [40, 30, 7], [40, 30, 64], [43, 200, 261], [150, 200, 7], [2, 90, 12], [3, 0, 4]]
        {
            let a: Vec<_> = floats(m * k, 1)
                .iter()
                .enumerate()
                .map(|(at, &v)| if v > 2.0 && at / k != 5 { v } else { 0.0 })
                .collect();
            let entries: Vec<_> = (0..m * k).filter(|&at| a[at] != 0.0).collect();
            let offsets: Vec<I> =
                (0..=m).map(|row| (entries.partition_point(|at| at / k < row) as i32).into()).collect();
            let columns: Vec<I> = entries.iter().map(|at| ((at % k) as i32).into()).collect();
            let stored: Vec<T> = entries.iter().map(|&at| a[at].into()).collect();
            let csr = Tensor::csr([m, k], vector(&offsets), vector(&columns), vector(&stored)).unwrap();
            let b = floats(k * n, 2);
            let c = call(&bind("sparse::spmm", []), &[&csr.to_device(GPU).unwrap(), &on_gpu(&[k, n], &widen(&b))]);
            assert_eq!(values::<T>(&c), widen(&product(&a, &b, sizes)), "{sizes:?}");
        }
    }
    on_cuda(|| {
        check::<f32, i32>();
        check::<f32, i64>();
        check::<f64, i32>();
        check::<f64, i64>();
        assert_ran(&["spmm_f32", "spmm_strips_f32", "spmm_strips_f64", "spmm_narrow_f32", "spmm_narrow_f64"]);
    });
}

#[test]
fn spmm_follows_no_bad_index() {
    on_cuda(|| {
        // A good row, two with a column out of range, one that runs past the entries and one that goes backwards.
        let (offsets, columns) = (on_gpu(&[6], &[0, 1, 2, 3, 1 << 30, -7]), on_gpu(&[3], &[1, 2, -1]));
        let a = Tensor::csr([5, 2], offsets, columns, on_gpu(&[3], &[2f32; 3])).unwrap();
        let c = values::<f32>(&call(&bind("sparse::spmm", []), &[&a, &on_gpu(&[2, 1], &[3f32, 4.0])]));
        assert!(c[0] == 8.0 && c[1..].iter().all(|value| value.is_nan()), "{c:?}");
        assert!(a.to_device(Device::Cpu).is_err());

        // The same with `b` in shared memory, and a good row after them that starts again from the first entry.
        let offsets = on_gpu(&[8], &[0, 40, 41, 42, 1 << 30, -7, 0, 3]);
        let columns = on_gpu(&[42], &[&[1; 40][..], &[2, -1]].concat());
        let a = Tensor::csr([7, 2], offsets, columns, on_gpu(&[42], &[2f32; 42])).unwrap();
        for (n, kernel) in [(32, "spmm_strips"), (3, "spmm_narrow")] {
            let b = on_gpu(&[2, n], &[vec![3f32; n], vec![4.0; n]].concat());
            let c = values::<f32>(&call(&bind("sparse::spmm", []), &[&a, &b]));
            assert_eq!([&c[..n], &c[6 * n..]], [vec![320.0; n], vec![24.0; n]]);
            assert!(c[n..6 * n].iter().all(|value| value.is_nan()), "{c:?}");
            assert_ran(&[kernel]);
        }
    });
}

#[test]
fn strided_inputs_and_outputs() {
    on_cuda(|| {
        let (op, on_cpu) = (bind("basic::add_one", []), tensor(&[48], &counting(48)));
        let x = on_cpu.to_device(GPU).unwrap();
        let layouts: [(&[usize], &[isize], usize); 5] = [
            (&[4, 6], &[1, 4], 0),
            (&[48], &[-1], 47),
            (&[3, 4], &[0, 1], 5),
            (&[3, 8], &[16, 1], 4),
            (&[2, 3, 2], &[2, 16, 1], 2),
        ];
        for (shape, strides, offset) in layouts {
            let expected = values::<f32>(&on_cpu.strided(shape, strides, offset).unwrap());
            let view = x.strided(shape, strides, offset).unwrap();
            assert_eq!(values::<f32>(&view), expected);
            let y = op.call(&[view.input()]).unwrap().into_single().unwrap();
            assert!(values::<f32>(&y).into_iter().eq(expected.iter().map(|value| value + 1.0)), "{strides:?}");
        }

        let mut y = on_gpu(&[6], &[-1f32; 6]);
        op.call_into(
            &[x.strided(&[3], &[1], 0).unwrap().input()],
            &mut [y.strided_mut(&[3], &[2], 1).unwrap().output()],
        )
        .unwrap();
        assert_eq!(values::<f32>(&y), [-1.0, 1.0, -1.0, 2.0, -1.0, 3.0]);
    });
}

#[test]
fn floats_at_an_odd_address_and_an_output_that_overlaps_its_input() {
    on_cuda(|| {
        let op = bind("basic::add_one", []);
        // SAFETY: each view lies within a tensor that outlives it.
        let at = |tensor: &Tensor, bytes| unsafe {
            TensorView::from_raw(tensor.as_ptr().byte_add(bytes), DType::F32.into(), GPU, &[3], None, Access::ReadWrite)
                .unwrap()
        };
        let bytes: Vec<u8> = [0].into_iter().chain(counting(3).into_iter().flat_map(f32::to_ne_bytes)).collect();
        let odd = on_gpu(&[13], &bytes);
        assert_eq!(values::<f32>(&op.call(&[at(&odd, 1).input()]).unwrap().into_single().unwrap()), [1.0, 2.0, 3.0]);

        let both = on_gpu(&[4], &[10f32, 20.0, 30.0, 0.0]);
        op.call_into(&[at(&both, 0).input()], &mut [at(&both, 4).output()]).unwrap();
        assert_eq!(values::<f32>(&both), [10.0, 11.0, 21.0, 31.0]);
    });
}

#[test]
#[ignore = "gpu: needs a real one with 16 GiB"]
fn more_than_2_to_the_31_elements() {
    fn tail<T: Element>(tensor: &Tensor) -> Vec<T> {
        values(&tensor.strided(&[5], &[1], tensor.len() - 5).unwrap())
    }
    on_cuda(|| {
        if is_emulated() {
            return opdock_tests::skip("gpu: this would take the emulator hours");
        }
        assert_eq!(tail::<u8>(&call(&bind("basic::add_one", []), &[&full((1 << 31) + 5, 6, DType::U8)])), [7; 5]);

        let (shape, strides) = ([(1 << 19) + 1, 4096], [4096, 1]);
        let twos = full(shape[0] * shape[1], 2, DType::BF16);
        let rows = twos.strided(&shape, &strides, 0).unwrap();
        let silu = 2.0 / (1.0 + (-2f32).exp());
        for (name, inputs, expected) in
            [("nn::rms_norm", 1, 1.0), ("nn::softmax", 1, 1.0 / 4096.0), ("nn::swiglu", 2, 2.0 * silu)]
        {
            let y = bind(name, []).call(&vec![rows.input(); inputs]).unwrap().into_single().unwrap();
            assert_eq!(tail::<bf16>(&y), [bf16::from_f32(expected); 5], "{name}");
        }
    });
}
