//! Values that are undefined in part, and registers that are never set.

use opdock_emulator::FaultKind::Unwritten;
use opdock_emulator::{Argument, Shape};

use super::faults::check;
use super::{module, run, try_run};

/// Leaves `%r1` with 0x3c00 in its lower half, and nothing in its upper. `%h0` and `%h1` are those halves.
const HALF_WRITTEN: &str = "st.shared.u16 [%si], 0x3c00; ld.shared.u32 %r1, [%si]; mov.b32 {%h0, %h1}, %r1;";

#[test]
fn an_unwritten_part_is_found_wherever_it_is_moved() {
    for code in [
        "mov.u32 %r0, %r1",
        "mov.b32 %r0, {%h1, %h0}",
        "add.f16x2 %r0, %r1, %r1",
        "cvt.f32.f16 %r2, %h1; cvt.rn.bf16x2.f32 %r0, 1.0, %r2",
        "prmt.b32 %r0, %r1, 0, 0x4442",
        "and.b32 %r0, %r1, 0x1ffff",
        "shr.u32 %r0, %r1, 1",
        "shl.b32 %r0, 1, %r1",
        "add.u32 %r0, %r1, 1",
        "clz.b32 %r0, %r1",
        "shfl.sync.bfly.b32 %r0, %r1, 1, 31, -1",
        "setp.eq.f16x2 %p0|%p1, %r1, %r1; vote.sync.ballot.b32 %r0, %p1, -1",
        "movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r1",
    ] {
        check(Unwritten, &format!("{HALF_WRITTEN} {code}; st.global.u32 [%yi], %r0;"), &["`s`", "stores"]);
    }
    let put_aside = ".local .b32 a; st.local.u32 [a], %r1; ld.local.u16 %h2, [a+2]; st.global.u16 [%yi], %h2;";
    check(Unwritten, &format!("{HALF_WRITTEN} {put_aside}"), &["`a`"]);
}

#[test]
fn an_unwritten_part_may_be_discarded() {
    for (code, expected) in [
        ("cvt.u32.u16 %r0, %h0", 0x3c00),
        ("cvt.u32.u16 %r0, %r1", 0x3c00),
        ("cvt.rn.f32.u16 %r0, %r1", 15360f32.to_bits()),
        ("prmt.b32 %r0, %r1, 0, 0x1010", 0x3c00_3c00),
        ("prmt.b32 %r0, %r5, 7, 0x7654", 7),
        ("and.b32 %r0, %r1, 0xffff", 0x3c00),
        ("or.b32 %r0, %r1, 0xffff0000", 0xffff_3c00),
        ("lop3.b32 %r0, %r1, 0xffff, 1, 0xea", 0x3c01),
        ("shl.b32 %r0, %r1, 16", 0x3c00_0000),
        ("bfe.u32 %r0, %r1, 8, 8", 0x3c),
        ("bfi.b32 %r0, 2, %r1, 16, 16", 0x2_3c00),
        ("add.u32 %r2, %r1, 1; and.b32 %r0, %r2, 0xffff", 0x3c01),
        ("brev.b32 %r2, %r1; clz.b32 %r0, %r2", 10),
        ("add.f16x2 %r2, %r1, %r1; and.b32 %r0, %r2, 0xffff", 0x4000),
        ("cvt.rn.f16x2.f32 %r2, %r5, 2.0; and.b32 %r0, %r2, 0xffff", 0x4000),
        ("setp.eq.f16x2 %p0|%p1, %r1, %r1; selp.u32 %r0, 1, 0, %p0", 1),
        ("shfl.sync.bfly.b32 %r2, %r1, 1, 31, -1; shl.b32 %r0, %r2, 16", 0x3c00_0000),
        ("setp.eq.u32 %p0, %t, 0; @%p0 mov.pred %p1, 1; vote.sync.ballot.b32 %r2, %p1, -1; and.b32 %r0, %r2, 1", 1),
        (".local .b32 a; st.local.u32 [a], %r1; ld.local.u16 %r0, [a]", 0x3c00),
    ] {
        let body = format!("{HALF_WRITTEN} {code}; st.global.u32 [%yi], %r0;");
        assert_eq!(run(&body, [1, 32], &[], 32), [expected; 32], "{code}");
    }
}

#[test]
fn a_register_that_is_never_set() {
    check(Unwritten, "add.u32 %r0, %r7, 1;\nst.global.u32 [%yi], %r0; // here", &["`%r7` is used before it is set"]);
    check(Unwritten, "@%p2 ret;", &["`%p2`", "branches"]);
    check(Unwritten, "addc.u32 %r0, 1, 1; st.global.u32 [%yi], %r0;", &["carry"]);
    // The second block must not inherit what the first has set.
    let only_first = "setp.lt.u32 %p0, %i, 64; @%p0 mov.u32 %r0, 1; st.global.u32 [%yi], %r0;";
    check(Unwritten, only_first, &["`%r0`", "block (1, 0, 0)"]);
    assert!(try_run(only_first, [1, 64], &[], 64).is_ok());
}

fn fault_beside(more: &str, body: &str) -> Option<String> {
    let arguments = &mut [Argument::Value(&[0; 8]), Argument::Output(&mut [0; 8])];
    let ptx = module(body) + more;
    opdock_emulator::run(&ptx, "k", &Shape::new([1; 3], [1; 3]), arguments).err().map(|fault| fault.to_string())
}

#[test]
fn a_call_neither_sets_a_register_nor_keeps_one() {
    let function =
        ".func (.reg .b32 %out) f(.reg .b32 %in) { .reg .pred %q; setp.eq.u32 %q, %in, 0; @%q mov.u32 %out, 1; }";
    let after = |calls: &str| fault_beside(function, &format!("{calls}; st.global.u32 [%y], %r0;"));
    assert_eq!(after("call (%r0), f, (0)"), None);
    assert!(after("call (%r0), f, (0); call (%r0), f, (1)").unwrap().contains("passes a register"));
    assert!(after("call (%r0), f, (%r9)").unwrap().contains("passes a register"));
}

#[test]
fn a_structs_padding_may_pass_through_memory_that_is_no_tensor() {
    let copy_then = |store: &str| {
        let body = format!("{HALF_WRITTEN} st.global.u32 [kept], %r1; ld.global.u32 %r2, [kept]; {store} [%y], %r2;");
        fault_beside(".global .u32 kept;", &body)
    };
    assert_eq!(copy_then("st.global.u16"), None);
    assert!(copy_then("st.global.u32").unwrap().contains("`kept`"));
}
