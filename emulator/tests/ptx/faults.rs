//! Wrong kernels, and what is said of them.

use opdock_emulator::FaultKind::{self, *};

use opdock_emulator::{Argument, Shape};

use super::{PRELUDE_LINES, module, try_run};

/// Runs two blocks of 64 threads on 128 words. The fault must be on the line that has `// here`.
#[track_caller]
pub fn check(kind: FaultKind, body: &str, words: &[&str]) {
    let fault = try_run(body, [2, 64], &[0; 128], 128).err().unwrap_or_else(|| panic!("no fault in {body}"));
    let line = PRELUDE_LINES + 1 + body.lines().position(|line| line.contains("// here")).unwrap_or(0) as u32;
    assert_eq!((fault.kind, fault.line, fault.kernel.as_deref()), (kind, Some(line), Some("k")), "{fault}");
    assert!(fault.thread.is_some() && words.iter().all(|word| fault.to_string().contains(word)), "{fault}");
}

#[test]
fn a_report_has_the_kernel_the_thread_the_line_and_the_argument() {
    let fault = try_run("st.global.u32 [%yi+4], 0;", [2, 64], &[], 128).unwrap_err();
    let expected = "an access out of bounds in kernel `k`, thread (63, 0, 0) of block (1, 0, 0), at PTX line 9: \
        it writes 4 bytes at byte 512 of argument 1, which has 512 bytes";
    assert_eq!((fault.to_string().as_str(), fault.argument), (expected, Some(1)));
}

#[test]
fn out_of_bounds() {
    check(OutOfBounds, "ld.global.u32 %r0, [%xi+-4];", &["byte -4 of argument 0"]);
    check(OutOfBounds, "ld.global.u32 %r0, [%x+100000000];", &["argument 0"]);
    check(OutOfBounds, "mov.u64 %d0, 0; ld.global.u32 %r0, [%d0];", &["0x0"]);
    check(OutOfBounds, "st.shared.u32 [%si+4000], 0;", &["byte 4096 of `s` in shared memory", "thread (24,"]);
    check(OutOfBounds, ".local .b32 a[4]; st.local.u32 [a+16], 0;", &["`a` in local memory"]);
    check(OutOfBounds, "ld.shared.u32 %r0, [%x];", &["another state space"]);
    check(OutOfBounds, "ld.param.u64 %d0, [x+8];", &["argument 0"]);
}

#[test]
fn misaligned() {
    check(Misaligned, "ld.global.v2.u32 {%r0, %r1}, [%xi];", &["8 bytes at byte 4 of argument 0", "thread (1,"]);
    check(Misaligned, "atom.shared.exch.b32 %r0, [s+2], 0;", &["`s`"]);
    check(Misaligned, "cp.async.cg.shared.global [s], [%x+8], 16;", &["argument 0"]);
}

#[test]
fn a_variable_is_only_as_aligned_as_it_asks() {
    for space in ["shared", "local"] {
        let store = |align| format!(".{space} .align {align} .b8 a[64]; st.{space}.v4.u32 [a+16], {{1, 2, 3, 4}};");
        check(Misaligned, &store(4), &["byte 16 of `a`", "only aligned to 4"]);
        assert!(try_run(&store(16), [1, 1], &[], 1).is_ok());
        check(OutOfBounds, &format!(".{space} .b32 a[4]; st.{space}.u32 [a+-4], 0;"), &["byte -4 of `a`", "16 bytes"]);
        let aligned_by_hand = format!(
            ".{space} .b8 a[31]; mov.u64 %d0, a; add.u64 %d0, %d0, 15; and.b64 %d0, %d0, -16;
            st.{space}.v4.u32 [%d0], {{1, 2, 3, 4}};"
        );
        assert!(try_run(&aligned_by_hand, [1, 1], &[], 1).is_ok());
    }
    let fault = beside_variables("ld.global.v2.u32 {%r0, %r1}, [table];");
    assert!(fault.contains("misaligned") && fault.contains("byte 0 of `table`, which is only aligned to 4"), "{fault}");
    assert!(beside_variables("ld.global.u32 %r0, [table+-4];").contains("byte -4 of `table`, which has 16 bytes"));
}

/// The fault of one thread whose `x` is an input, in a module that has variables.
fn beside_variables(body: &str) -> String {
    let ptx = module(body) + ".global .u32 table[4]; .const .u32 fixed = 1; .extern .global .u32 elsewhere;";
    let arguments = &mut [Argument::Input(&[0; 8]), Argument::Output(&mut [0; 8])];
    opdock_emulator::run(&ptx, "k", &Shape::new([1; 3], [1; 3]), arguments).unwrap_err().to_string()
}

#[test]
fn a_write_to_what_is_only_to_be_read() {
    for (body, name) in [
        ("st.global.u32 [%x+4], 0;", "byte 4 of argument 0"),
        ("red.global.add.u32 [%x], 0;", "byte 0 of argument 0"),
        ("cvta.const.u64 %d0, fixed; st.u32 [%d0], 0;", "`fixed`"),
    ] {
        let fault = beside_variables(body);
        assert!(fault.contains(name) && fault.contains("only to be read"), "{fault}");
    }
}

#[test]
fn a_variable_of_another_module_has_no_value() {
    assert!(beside_variables("ld.global.u32 %r0, [elsewhere];").contains("`elsewhere`"));
}

#[test]
fn never_written() {
    check(Unwritten, "ld.global.u32 %r0, [%yi];", &["argument 1"]);
    check(Unwritten, "st.global.u16 [%yi], 0;\nld.global.u32 %r0, [%yi]; // here", &["argument 1"]);
    check(Unwritten, "red.global.add.u32 [%y], 1;", &["argument 1"]);
    check(Unwritten, "red.shared.add.u32 [s], 1;", &["`s`"]);
    check(
        Unwritten,
        "ld.shared.f32 %r0, [%si];\nmul.f32 %r1, %r0, 0.0;\nst.global.f32 [%yi], %r1;",
        &["`s`", "line 11 stores"],
    );
    check(Unwritten, ".local .b32 a; ld.local.u32 %r0, [a]; setp.eq.u32 %p0, %r0, 0; @%p0 ret;", &["`a`", "branches"]);
    let no_wait = "cp.async.ca.shared.global [%si], [%xi], 4; cp.async.commit_group; cp.async.wait_group 1;
        ld.shared.u32 %r0, [%si]; st.global.u32 [%yi], %r0; // here";
    check(Unwritten, no_wait, &["`s`"]);
    let from_exited =
        "setp.eq.u32 %p0, %t, 5; @%p0 ret; shfl.sync.idx.b32 %r0, %t, 5, 31, -1; st.global.u32 [%yi], %r0;";
    check(Unwritten, from_exited, &["shuffles"]);
}

#[test]
fn races() {
    let swap = |distance| format!("xor.b32 %r1, %si, {distance}; ld.shared.u32 %r0, [%r1]; st.global.u32 [%yi], %r0;");
    check(Race, &format!("st.shared.u32 [%si], %t;\n{} // here", swap(4)), &["`s`", "writes on line 9"]);
    // The first warp reads what is not written yet, but the cause is the race.
    check(Race, &format!("st.shared.u32 [%si], %t; bar.warp.sync -1;\n{}", swap(128)), &["reads on line 10"]);
    let reuse = "st.shared.u32 [%si], 0; bar.sync 0; ld.shared.u32 %r0, [s];
        setp.eq.u32 %p0, %t, 0; @%p0 st.shared.u32 [s], 1; // here";
    check(Race, reuse, &["thread (0, 0, 0)", "reads on line 9"]);
    check(Race, "st.global.u32 [%y], %t;", &["argument 1"]);
    check(Race, "setp.eq.u32 %p0, %t, 0; @%p0 st.global.u32 [%y], %i;", &["of block (1, 0, 0)", "of block (0, 0, 0)"]);
    check(Race, "st.global.u32 [%xi], 1; bar.sync 0; ld.global.u8 %r0, [%x+3];", &["argument 0"]);
    check(Race, "red.global.add.u32 [%x], 1; ld.global.u32 %r0, [%x];", &["argument 0"]);
}

#[test]
fn a_third_reader_is_not_forgotten() {
    let write_after = |readers: u32, sync: &str| {
        format!(
            "setp.ge.u32 %p0, %t, {readers}; @%p0 ret; ld.shared.u32 %r0, [s]; {sync};
            setp.eq.u32 %p0, %t, 0; @%p0 st.shared.u32 [s], 1; // here"
        )
    };
    // All lanes meet but one, wherever that is among the readers.
    for absent in [1, 2, 17, 31] {
        let sync = format!("setp.ne.u32 %p1, %t, {absent}; mov.u32 %r1, {}; @%p1 bar.warp.sync %r1", !(1u32 << absent));
        // The absent lane must not have exited, which would count as arriving.
        let body = write_after(32, &sync) + "\nbar.warp.sync -1;";
        check(Race, &body, &[&format!("thread ({absent}, 0, 0) of block (0, 0, 0) reads on line 9")]);
    }
    let halves = "and.b32 %r1, %t, 16; shl.b32 %r1, 0xffff, %r1; bar.warp.sync %r1";
    let across = "and.b32 %r1, %t, 15; shl.b32 %r1, 0x10001, %r1; bar.warp.sync %r1";
    assert!(try_run(&write_after(32, &format!("{halves}; {across}")), [1, 32], &[], 1).is_ok());

    let two_of_three = "and.b32 %r1, %t, 32; setp.eq.u32 %p1, %r1, 0; @%p1 bar.sync 1, 64";
    assert_eq!(try_run(&write_after(96, two_of_three), [1, 96], &[], 1).unwrap_err().kind, Race);
}

#[test]
fn an_atomic_hides_no_earlier_write() {
    let zeroed = "setp.eq.u32 %p0, %t, 0; @%p0 st.shared.u32 [s], 0;\nred.shared.add.u32 [s], 1; // here";
    check(Race, zeroed, &["writes on line 9"]);
    let total = "atom.global.add.u32 %r0, [%x], 1; setp.eq.u32 %p0, %i, 127;\n@%p0 ld.global.u32 %r1, [%x]; // here";
    check(Race, total, &["writes on line 9"]);
}

#[test]
fn a_flag_publishes_nothing_without_a_fence_of_its_reach() {
    for fence in ["", "membar.cta;"] {
        let body = format!(
            "setp.ne.u32 %p0, %t, 0; @%p0 ret; st.global.u32 [%yi], 1; {fence} atom.global.add.u32 %r0, [%x], 1;
            setp.eq.u32 %p0, %r0, 1; @%p0 ld.global.u32 %r1, [%y]; // here"
        );
        check(Race, &body, &["argument 1"]);
    }
}

#[test]
fn barriers() {
    let split = |bound| format!("setp.lt.u32 %p0, %t, {bound};");
    for bound in [16, 32] {
        let skipped = format!("{} @!%p0 bra A; bar.sync 0;\nA: st.global.u32 [%yi], 0;", split(bound));
        check(Barrier, &skipped, &[&format!("thread ({bound}, 0, 0)"), "skipped"]);
    }
    check(Barrier, &format!("{} @%p0 bar.sync 0;\n@!%p0 bar.sync 0;", split(32)), &["another barrier, on line 10"]);
    check(Barrier, &format!("{} @%p0 bar.sync 0;\n@!%p0 bar.sync 1;", split(32)), &["another barrier, on line 10"]);
    check(Barrier, &format!("{} @!%p0 bra A; bar.sync 0, 64;\nA: st.global.u32 [%yi], 0;", split(48)), &["skipped"]);
    check(Barrier, "bar.sync 1, 96;", &["fewer threads"]);
    check(
        Barrier,
        &format!("{} @%p0 shfl.sync.idx.b32 %r0, %t, 0, 31, -1;\nbar.sync 0;", split(16)),
        &["waits on line 10"],
    );
    check(Barrier, "bar.warp.sync 0xffff;", &["lane 16", "0x0000ffff"]);
}

#[test]
fn a_kernel_that_does_not_end() {
    check(Endless, "L: ld.volatile.global.u32 %r0, [%x]; membar.gl; setp.eq.u32 %p0, %r0, 0; @%p0 bra L;", &[]);
}

#[test]
fn a_block_that_keeps_finding_new_memory_is_not_endless() {
    let body = "mov.u32 %r0, 0; L: st.global.u32 [%y], 0; add.u64 %y, %y, 4; add.u32 %r0, %r0, 1;
        setp.lt.u32 %p0, %r0, 1000; @%p0 bra L;";
    let arguments = &mut [Argument::Value(&[0; 8]), Argument::Output(&mut [0; 4000])];
    opdock_emulator::run(&module(body), "k", &Shape::new([1; 3], [1; 3]).max_steps(100), arguments).unwrap();
}

#[test]
fn a_trap() {
    check(Trap, "setp.eq.u32 %p0, %i, 70; @%p0 trap;", &["thread (6, 0, 0) of block (1, 0, 0)"]);
}
