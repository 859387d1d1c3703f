//! Holds `opdock.h` and the Rust structs to the same sizes, offsets and numbers, with a C compiler as the judge.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::mem::offset_of;
use std::process::Command;

use opdock_abi::manifest::Hook;
use opdock_abi::{DimOp, raw};

const C_HEADER: &str = include_str!("../include/opdock.h");

fn size_of_field<T, F>(_: fn(*const T) -> *const F) -> usize {
    size_of::<F>()
}

/// C expressions, each with the value that it has in Rust. `$size` is that of ABI 1.0, which may only grow.
macro_rules! layouts {
    ($($type:ident $size:literal { $($field:ident)+ })+) => {{
        let mut facts = Vec::new();
        $(
            let name = concat!("Opdock", stringify!($type));
            assert_eq!(size_of::<raw::$type>(), $size, "{name}");
            facts.push((format!("sizeof({name})"), size_of::<raw::$type>() as i64));
            facts.push((format!("_Alignof({name})"), align_of::<raw::$type>() as i64));
            $(
                let field = stringify!($field);
                // SAFETY: the closure is never called; only its type is used.
                let size = size_of_field(|value: *const raw::$type| unsafe { &raw const (*value).$field });
                facts.push((format!("offsetof({name}, {field})"), offset_of!(raw::$type, $field) as i64));
                facts.push((format!("sizeof((({name} *)0)->{field})"), size as i64));
            )+
        )+
        facts
    }};
}

macro_rules! constants {
    ($($name:ident)+) => {
        vec![$((concat!("OPDOCK_", stringify!($name)).to_owned(), raw::$name as i64)),+]
    };
}

fn layouts() -> Vec<(String, i64)> {
    layouts! {
        Device 8 { kind index }
        DType 4 { code bits lanes }
        Quantization 16 { scheme zero_point scale }
        Tensor 104 {
            data device rank dtype shape strides byte_offset struct_size flags count quantization format index_bits rows
            columns
        }
        Payload 8 { integer unsigned_integer real text items dtype device }
        Value 16 { kind length payload }
        Call 96 {
            struct_size flags host params bound state list_lengths input_count output_count device stream inputs outputs
            host_data
        }
        Infer 64 { struct_size hook host params bound list_lengths input_count output_count inputs host_data }
        Task 16 { data run }
        Launch 88 { struct_size shared_bytes image image_length name grid block argument_count arguments argument_sizes }
        LaunchAttribute 16 { id value }
        Cubin 16 { image image_length }
        ExtendedLaunch 112 { launch cubins attributes cubin_count attribute_count }
        Host 152 {
            struct_size minor_version set_error log thread_count parallel_for scratch allocate_output enter_region
            cuda_launch cuda_copy cuda_fill cuda_attribute answer_device answer_shape answer_dtype answer_format dim_apply
            dim_require_equal dim_value
        }
        Kernel 24 { struct_size data run }
        Op 64 { struct_size kernel_count kernels data bind unbind infer create_state drop_state }
        Plugin 32 { struct_size op_count ops manifest manifest_length }
        Stamp 16 { magic major minor }
    }
}

fn constants() -> Vec<(String, i64)> {
    let mut facts = constants! {
        VERSION_MAJOR VERSION_MINOR ALIGNMENT CALL_RECORD_REGIONS CALL_CAN_CHECK_CANCELLED
        OK ERROR_FAILED ERROR_INVALID_ARGUMENT ERROR_PANIC ERROR_OUT_OF_MEMORY ERROR_TRIMMED ERROR_HOST
        DEVICE_CPU DEVICE_CUDA CODE_INT CODE_UINT CODE_FLOAT CODE_BFLOAT CODE_BOOL
        CODE_COMPLEX CODE_FLOAT8_E4M3FN CODE_FLOAT8_E5M2 CODE_FLOAT8_E8M0FNU CODE_FLOAT4_E2M1FN
        QUANTIZATION_NONE QUANTIZATION_PER_TENSOR FORMAT_DENSE FORMAT_COO FORMAT_CSR
        TENSOR_SORTED TENSOR_UNIQUE TENSOR_UNALLOCATED DIM_MIN_NUMBER DIM_DATA_DEPENDENT
        VALUE_NONE VALUE_BOOL VALUE_INT VALUE_UINT VALUE_FLOAT VALUE_STRING VALUE_LIST VALUE_DTYPE VALUE_DEVICE
        HOOK_DEVICE HOOK_SHAPE HOOK_DTYPE HOOK_FORMAT HOOK_VALIDATE LOG_ERROR LOG_WARN LOG_INFO LOG_DEBUG LOG_TRACE
        COPY_ON_DEVICE COPY_TO_DEVICE COPY_FROM_DEVICE CALL_TAKES_EXTENDED_LAUNCHES
        LAUNCH_COOPERATIVE LAUNCH_CLUSTER LAUNCH_PROGRAMMATIC_DEPENDENT LAUNCH_PRIORITY
    };
    facts.extend(DimOp::ALL.iter().map(|op| (format!("OPDOCK_DIM_{op:?}").to_uppercase(), op.to_raw().into())));
    facts.extend(Hook::ALL.iter().map(|&hook| (format!("OPDOCK_HOOK_{hook}").to_uppercase(), hook as i64)));
    facts
}

fn compile(compiler: &str, language: &[&str], source: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("{C_HEADER}\n{source}")).unwrap();
    let strict = ["-fsyntax-only", "-Wall", "-Wextra", "-Wpedantic", "-Werror"];
    let output = Command::new(compiler).args(strict).args(language).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn c_and_rust_agree() {
    let mut source = String::new();
    for (expression, value) in layouts().into_iter().chain(constants()) {
        writeln!(source, "_Static_assert((uint64_t)({expression}) == {}u, \"{expression}\");", value as u64).unwrap();
    }
    compile("cc", &["-std=c11", "-xc"], &source);
}

#[test]
fn nothing_in_the_header_goes_unchecked() {
    let checked: BTreeSet<_> = layouts().into_iter().chain(constants()).map(|(expression, _)| expression).collect();
    for line in C_HEADER.lines() {
        let expression = match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["#define", "OPDOCK_H" | "OPDOCK_EXPORT" | "OPDOCK_DEFINE_STAMP", ..] => continue,
            ["#define", name, ..] => name.to_owned(),
            ["typedef", "struct" | "union", name, ..] => format!("sizeof({name})"),
            _ => continue,
        };
        assert!(checked.contains(&expression), "{expression}");
    }
}

#[test]
fn the_header_is_also_cpp() {
    compile("c++", &["-std=c++11", "-xc++"], "OPDOCK_DEFINE_STAMP;");
}

#[test]
fn a_tensor_starts_as_a_dltensor() {
    use raw::Tensor;

    // Those of `DLTensor` in DLPack 1.x on a 64-bit machine: data, device, ndim, dtype, shape, strides, byte_offset.
    let ours =
        [offset_of!(Tensor, data), offset_of!(Tensor, device), offset_of!(Tensor, rank), offset_of!(Tensor, dtype)];
    assert_eq!(ours, [0, 8, 16, 20]);
    assert_eq!([offset_of!(Tensor, shape), offset_of!(Tensor, strides), offset_of!(Tensor, byte_offset)], [24, 32, 40]);
}
