//! One thread's instructions, at their edges.

use opdock_emulator::FaultKind;

use super::{PRELUDE_LINES, run, try_run};

/// Each row's instructions leave a result in `%r0`.
#[track_caller]
fn check(rows: &[(&str, u32)]) {
    for &(code, expected) in rows {
        let actual = run(&format!("{code}; st.global.u32 [%y], %r0;"), [1, 1], &[], 1)[0];
        assert_eq!(actual, expected, "{code} gave {actual:#x}");
    }
}

const fn negative(magnitude: u32) -> u32 {
    magnitude.wrapping_neg()
}

#[test]
fn integers() {
    check(&[
        ("add.sat.s32 %r0, 0x7fffffff, 5", 0x7fff_ffff),
        ("sub.sat.s32 %r0, -0x7fffffff, 5", 0x8000_0000),
        ("mul.hi.s32 %r0, -2, 3", u32::MAX),
        ("mul.hi.u32 %r0, -2, 3", 2),
        ("mul.hi.u64 %d0, -1, -1; cvt.u32.u64 %r0, %d0", negative(2)),
        ("mul.wide.s16 %r0, -300, 300", negative(90_000)),
        ("mad.wide.s32 %d0, -1, 1, 0; mov.b64 {_, %r0}, %d0", u32::MAX),
        ("mul24.lo.s32 %r0, 0xffffff, 7", negative(7)),
        ("mul24.hi.u32 %r0, 0x800000, 0x800000", 1 << 30),
        ("div.s32 %r0, -7, 2", negative(3)),
        ("rem.s32 %r0, -7, 2", negative(1)),
        ("div.u32 %r0, -7, 2", 0x7fff_fffc),
        ("add.u32 %r1, -1, 3; div.u32 %r0, 9, %r1", 4),
        ("min.s32 %r0, -1, 1", u32::MAX),
        ("min.u32 %r0, -1, 1", 1),
        ("max.relu.s32 %r0, -3, -2", 0),
        ("min.relu.s32 %r0, 3, 2", 2),
        ("mov.b32 %r1, 0xffff0005; mov.b32 %r2, 0xfffe0007; max.s16x2 %r0, %r1, %r2", 0xffff_0007),
        ("mov.b32 %r1, 0xffff0005; mov.b32 %r2, 0x00010007; min.relu.s16x2 %r0, %r1, %r2", 5),
        ("mov.b32 %r1, 0xffff0005; mov.b32 %r2, 0x00010007; min.u16x2 %r0, %r1, %r2", 0x1_0005),
        ("mov.b32 %r1, 0x0001ffff; add.u16x2 %r0, %r1, %r1", 0x2_fffe),
        ("abs.s32 %r0, -5", 5),
        ("sad.s32 %r0, -3, 4, 10", 17),
        ("dp4a.s32.u32 %r0, 0x01ff0203, 0x0102ff04, 100", 100 + 1 - 2 + 510 + 12),
        ("dp2a.hi.u32.s32 %r0, 0x00020003, 0xff050000, 0", 15 - 2),
        ("add.cc.u32 %r1, -1, 1; addc.u32 %r0, 5, 0", 6),
        ("sub.cc.u32 %r1, 0, 1; subc.cc.u32 %r1, 0, 0; subc.u32 %r0, 5, 0", 4),
        ("mad.lo.cc.u32 %r1, -1, -1, -1; madc.hi.u32 %r0, -1, -1, 0", u32::MAX),
    ]);
}

#[test]
fn packed_integers() {
    // As signed bytes, from the top: 127, -128, -1, 3, and 1, 1, -2, 3.
    let on_words = |opcode| {
        format!("mov.b32 %r1, 0x7f80ff03; mov.b32 %r2, 0x0101fe03; mov.b32 %r3, 1000; {opcode} %r0, %r1, %r2, %r3")
    };
    for (opcode, expected) in [
        ("vadd4.u32.u32.u32", 0x8081_fd06),
        ("vadd4.u32.u32.u32.sat", 0x8081_ff06),
        ("vadd4.s32.s32.s32.sat", 0x7f81_fd06),
        ("vsub4.s32.s32.s32.sat", 0x7e80_0100),
        ("vsub4.u32.s32.u32.sat", 0x7e00_0000),
        ("vsub4.s32.s32.s32.add", 1000 + 126 - 129 + 1),
        ("vavrg4.s32.s32.s32", 0x40c0_fe03),
        ("vavrg4.u32.u32.u32", 0x4041_ff03),
        ("vabsdiff4.s32.s32.s32", 0x7e81_0100),
        ("vabsdiff4.u32.u32.u32.add", 1000 + 126 + 127 + 1),
        ("vmin4.s32.s32.s32", 0x0180_fe03),
        ("vmax4.u32.u32.u32", 0x7f80_ff03),
        ("vset4.s32.s32.gt", 0x0100_0100),
        ("vset4.u32.u32.ne.add", 1003),
        ("vadd2.u32.u32.u32", 0x8081_fd06),
        ("vadd2.s32.s32.s32.sat", 0x7fff_fd06),
        ("vset2.u32.u32.ge", 0x0001_0001),
    ] {
        check(&[(on_words(opcode).as_str(), expected)]);
    }
}

#[test]
fn bits() {
    check(&[
        ("fns.b32 %r0, 0xaaaaaaaa, 3, 1", 3),
        ("fns.b32 %r0, 0xaaaaaaaa, 2, 2", 5),
        ("fns.b32 %r0, 0xaaaaaaaa, 4, -2", 1),
        ("fns.b32 %r0, 0xaaaaaaaa, 2, 0", u32::MAX),
        ("fns.b32 %r0, 0xaaaaaaaa, 30, 2", u32::MAX),
        ("shl.b32 %r0, 1, 32", 0),
        ("shr.s32 %r0, -8, 99", u32::MAX),
        ("shr.u32 %r0, -8, 1", 0x7fff_fffc),
        ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33", 3),
        ("shf.r.clamp.b32 %r0, 5, 7, 40", 7),
        ("prmt.b32 %r0, 0x03820100, 0x07060504, 0xa740", 0xff07_0400),
        ("prmt.b32.b4e %r0, 0x03020100, 0x07060504, 1", 0x0607_0001),
        ("lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x1e", 0x1e),
        ("popc.b32 %r0, -1", 32),
        ("clz.b32 %r0, 0", 32),
        ("clz.b64 %r0, 1", 63),
        ("brev.b32 %r0, 6", 0x6000_0000),
        ("bfind.s32 %r0, -5", 2),
        ("bfind.shiftamt.u32 %r0, 4", 29),
        ("bfind.u32 %r0, 0", u32::MAX),
        ("bfe.s32 %r0, 0xb0, 4, 4", negative(5)),
        ("bfe.u32 %r0, 0xf0000000, 30, 8", 3),
        ("bfe.s32 %r0, 0x80000000, 40, 8", u32::MAX),
        ("bfi.b32 %r0, 5, 0xffff, 4, 4", 0xff5f),
        ("bmsk.clamp.b32 %r0, 4, 40", 0xffff_fff0),
        ("szext.wrap.s32 %r0, 0x18, 4", negative(8)),
        ("mov.b16 %h0, -1; mov.b16 %h1, 2; mov.b32 %r0, {%h0, %h1}", 0x0002_ffff),
        ("cnot.b32 %r0, 0", 1),
    ]);
}

#[test]
fn comparisons() {
    let truth = |test: &str| format!("{test}; selp.u32 %r0, 1, 0, %p0");
    check(&[
        (&truth("setp.lt.s32 %p0, -1, 0"), 1),
        (&truth("setp.lo.u32 %p0, -1, 0"), 0),
        (&truth("setp.ne.f32 %p0, 0f7FC00000, 0f00000000"), 0),
        (&truth("setp.neu.f32 %p0, 0f7FC00000, 0f00000000"), 1),
        (&truth("setp.eq.ftz.f32 %p0, 0f00000001, 0f80000000"), 1),
        (&truth("setp.eq.s32 %p1|%p0, 1, 2"), 1),
        (&truth("mov.pred %p1, 1; setp.eq.and.s32 %p0, 1, 1, !%p1"), 0),
        (&truth("mov.b32 %r1, 0x3c004000; mov.b32 %r2, 0x40003c00; setp.lt.f16x2 %p1|%p0, %r1, %r2"), 1),
        (&truth("testp.subnormal.f32 %p0, 0f80000001"), 1),
        ("set.gt.f32.s32 %r0, 2, 1", 1f32.to_bits()),
        ("set.gt.u32.f32 %r0, 2.0, 1.0", u32::MAX),
        ("mov.b32 %r1, 0x3c004000; mov.b32 %r2, 0x3c003c00; set.eq.f16x2.f16x2 %r0, %r1, %r2", 0x3c00_0000),
        ("slct.u32.f32 %r0, 1, 2, 0f80000000", 1),
    ]);
}

#[test]
fn floats() {
    check(&[
        ("add.rm.f32 %r0, 1.0, -1.0", 0x8000_0000),
        ("mul.rm.f32 %r0, 0.0, 1.0", 0),
        ("mul.rz.f32 %r0, 1e30, 1e30", f32::MAX.to_bits()),
        ("mul.ftz.f32 %r0, -1e-20, 1e-20", 0x8000_0000),
        ("add.sat.f32 %r0, 0f7FC00000, 0.5", 0),
        ("sub.f32 %r0, 0f7F800000, 0f7F800000", 0x7fff_ffff),
        ("add.f64 %d0, 0d7FF8000000000123, 1.0; cvt.u32.u64 %r0, %d0", 0x123),
        ("div.rz.f64 %d0, 1.0, 0d7FF8000000000123; cvt.u32.u64 %r0, %d0", 0x123),
        ("rsqrt.approx.ftz.f64 %d0, -1.0; mov.b64 {_, %r0}, %d0", 0x7fff_ffff),
        ("min.f32 %r0, 0f7FC00000, 2.0", 2f32.to_bits()),
        ("min.NaN.f32 %r0, 0f7FC00000, 2.0", 0x7fff_ffff),
        ("min.f32 %r0, 0.0, -0.0", 0x8000_0000),
        ("max.xorsign.abs.f32 %r0, -3.0, 2.0", (-3f32).to_bits()),
        ("copysign.f32 %r0, -1.0, 2.5", (-2.5f32).to_bits()),
        ("div.approx.f32 %r0, 2e38, 2e38", 0),
        ("ex2.approx.ftz.f32 %r0, -130.0", 0),
        ("mov.b32 %r1, 0xbc004000; fma.rn.relu.f16x2 %r0, %r1, %r1, %r1", 0x0000_4600),
        ("mov.b32 %r1, 0x3f80c000; neg.bf16x2 %r0, %r1", 0xbf80_4000),
    ]);
}

#[test]
fn conversions() {
    let narrow = |code: &str| format!("{code}; cvt.u32.u16 %r0, %h0");
    check(&[
        ("cvt.s32.s8 %r0, 0x180", negative(128)),
        ("cvt.sat.u8.s32 %r0, -4", 0),
        ("cvt.rni.s32.f32 %r0, 2.5", 2),
        ("cvt.rmi.s32.f32 %r0, -2.5", negative(3)),
        ("cvt.rzi.u32.f32 %r0, 1e20", u32::MAX),
        ("cvt.rzi.s32.f32 %r0, 0f7FC00000", 0),
        ("cvt.rzi.s32.f64 %r0, 0d7FF8000000000000", 0x8000_0000),
        ("cvt.rp.f32.s32 %r0, 16777217", 16_777_218f32.to_bits()),
        ("cvt.rz.f32.u64 %r0, -1", 0x5f7f_ffff),
        ("cvt.rpi.f32.f32 %r0, -0.5", 0x8000_0000),
        ("cvt.rna.tf32.f32 %r0, 0f3F801000", 0x3f80_2000),
        ("cvt.rn.bf16x2.f32 %r0, 1.0, -2.0", 0x3f80_c000),
        ("cvt.rn.satfinite.f16x2.f32 %r0, 1e9, 0fFF800000", 0x7bff_fbff),
        ("cvt.pack.sat.u8.s32.b32 %r0, 300, -1, 0x1234", 0x1234_ff00),
        (&narrow("cvt.rz.f16.f32 %h0, 1e9"), 0x7bff),
        (&narrow("cvt.rn.satfinite.e4m3x2.f32 %h0, 500.0, 0f7FC00000"), 0x7e7f),
        // 17 lies halfway between 16 and 18, and 2^-9 is the least subnormal.
        (&narrow("cvt.rn.satfinite.e4m3x2.f32 %h0, 17.0, -0.001953125"), 0x5881),
        (&narrow("cvt.rn.satfinite.relu.e5m2x2.f32 %h0, 1e9, -1.0"), 0x7b00),
        ("mov.b16 %h0, 0x7e01; cvt.rn.f16x2.e4m3x2 %r0, %h0", 0x5f00_1800),
        ("mov.b16 %h0, 0x7cbc; cvt.rn.f16x2.e5m2x2 %r0, %h0", 0x7c00_bc00),
    ]);
}

#[test]
fn spaces_and_atomics() {
    let after = |start: i32, atomic: &str| format!("st.shared.u32 [s], {start}; {atomic}; ld.shared.u32 %r0, [s]");
    check(&[
        ("st.shared.u8 [s+1], 0x80; ld.shared.s8 %r0, [%s+1]", negative(128)),
        ("cvta.shared.u64 %d0, s; st.v2.u32 [%d0+8], {1, 2}; ld.shared.u32 %r0, [s+12]", 2),
        (".local .b32 a[4]; mov.u64 %d0, a; cvta.local.u64 %d0, %d0; st.u32 [%d0+4], 9; ld.local.u32 %r0, [a+4]", 9),
        ("cvta.shared.u64 %d0, s; isspacep.global %p0, %d0; selp.u32 %r0, 1, 0, %p0", 0),
        ("mov.u64 %d0, y; ld.param.u64 %d1, [%d0]; sub.u64 %d1, %d1, %y; cvt.u32.u64 %r0, %d1", 0),
        (&after(3, "atom.shared.inc.u32 %r1, [s], 3"), 0),
        (&after(0, "atom.shared.dec.u32 %r1, [s], 7"), 7),
        (&after(-1, "atom.shared.cas.b32 %r1, [s], -1, 5"), 5),
        (&after(2, "atom.shared.cas.b32 %r1, [s], 1, 5"), 2),
        (&after(1, "red.shared.min.s32 [s], -4"), negative(4)),
        (&after(0x3c00_4000, "mov.b32 %r1, 0x3c003c00; red.shared.add.noftz.f16x2 [s], %r1"), 0x4000_4200),
        (&after(1, "cvta.shared.u64 %d0, s; red.add.f32 [%d0], 0f00000001"), 2),
        ("st.global.u32 [%y], 1; atom.global.add.f32 %r1, [%y], 0f00000001; ld.global.u32 %r0, [%y]", 0),
        (
            "L: .branchtargets A, B; brx.idx 1, L; A: mov.u32 %r0, 1; bra C; B: mov.u32 %r0, 2; C: add.u32 %r0, %r0, 0",
            2,
        ),
    ]);
}

#[test]
fn registers_of_128_bits() {
    let words = |code: &str| {
        let body = format!(
            ".reg .b128 %q<3>; ld.global.b128 %q0, [%x]; mov.b128 %q1, {{5, 6}}; {code}; st.global.b128 [%y], %q2;"
        );
        run(&body, [1, 1], &[1, 2, 3, 4], 4)
    };
    assert_eq!(words("mov.b128 %q2, %q1"), [5, 0, 6, 0]);
    assert_eq!(words("mov.b128 {%d0, %d1}, %q0; mov.b128 %q2, {%d1, %d0}"), [3, 4, 1, 2]);
    assert_eq!(words("mov.b128 {%r0, %r1, %r2, %r3}, %q0; mov.b128 %q2, {%r3, %r2, %r1, %r0}"), [4, 3, 2, 1]);
    assert_eq!(words("atom.global.exch.b128 %q2, [%x], %q1"), [1, 2, 3, 4]);
    let swap = "atom.global.cas.b128 %q2, [%x], %q0, %q1; ld.global.b128 %q2, [%x]";
    assert_eq!(words(swap), [5, 0, 6, 0]);
    assert_eq!(words(&format!("st.global.u32 [%x+12], 9; {swap}")), [1, 2, 3, 9]);
}

#[test]
fn what_is_not_ptx_is_named_and_never_run() {
    for code in [
        "mul.wide.u64 %d0, %d1, %d2",
        "add.b32 %r0, %r1, %r2",
        "fma.f32 %r0, %r1, %r2, %r3",
        "cvt.f16.f32 %h0, %r0",
        "setp.lo.s32 %p0, %r0, %r1",
        "add.u64 %d0, %d1, %r0",
        "mul.wide.u32 %r0, %r1, %r2",
        "add.u32 %r0, %tid.x, 1",
        "selp.u32 %r0, 1, 0, %r1",
        "ld.global.u32 %r0, [s]",
        "cp.async.cg.shared.global [s], [%x], 4",
        "mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%r0, %r1}, {%r2, %r3, %r4, %r5}, {%r6}, {%r0, %r1}",
    ] {
        let fault = try_run(&format!("ret; {code};"), [1, 1], &[], 1).unwrap_err();
        let opcode = code.split(' ').next().unwrap();
        assert!(fault.line == Some(PRELUDE_LINES + 1) && fault.detail.contains(&format!("`{opcode}`")), "{fault}");
    }
    for text in ["A: A: ret;", ".reg .b32 %t;", ".local .align 3 .b8 a[4];", "mov.f32 %r0, 0f3F80;"] {
        assert_eq!(try_run(text, [1, 1], &[], 1).unwrap_err().kind, FaultKind::Invalid, "{text}");
    }
}

#[test]
fn what_it_lacks_is_named_and_never_guessed() {
    for (code, name) in [
        ("wgmma.fence.sync.aligned;", "wgmma.fence.sync.aligned"),
        ("tex.1d.v4.f32.s32 {%r0, %r1, %r2, %r3}, [%x, {%t}];", "tex.1d.v4.f32.s32"),
        ("add.nonsense.s32 %r0, 1, 2;", "add.nonsense.s32"),
        ("cvt.rs.f16x2.f32 %r0, 1.0, 2.0, %t;", "cvt.rs.f16x2.f32"),
        ("mbarrier.init.shared.b64 [s], 1;", "mbarrier.init.shared.b64"),
        ("barrier.cluster.arrive;", "barrier.cluster.arrive"),
        ("mov.u32 %r0, %pm0;", "%pm0"),
        ("mov.u32 %r0, %envreg3;", "%envreg3"),
        ("call malloc;", "malloc"),
    ] {
        let fault = try_run(&format!("ret; {code}"), [1, 1], &[], 1).unwrap_err();
        assert_eq!((fault.kind, fault.line), (FaultKind::Unsupported, Some(PRELUDE_LINES + 1)), "{fault}");
        assert!(fault.to_string().contains(name) && fault.kernel.as_deref() == Some("k"), "{fault}");
    }
}
