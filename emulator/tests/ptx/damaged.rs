//! Text that is not quite PTX.

#[path = "../../../fuzz/src/ptx.rs"]
mod property;

use opdock_emulator::{Argument, FaultKind, Shape};

use super::{module, random};

const SEED: &str = include_str!("../../../fuzz/seeds/ptx/mixed.ptx");

#[test]
fn no_damage_makes_it_panic() {
    assert!(property::ptx(include_bytes!("../../../fuzz/seeds/ptx/control.ptx")));
    assert!(property::ptx(SEED.as_bytes()));
    let words: Vec<_> = SEED.split_inclusive([' ', '.', ',', ';', '\n', '[', '{']).collect();
    let mut next = random(7);
    let mut accepted = 0;
    for _ in 0..3000 {
        let mut damaged = words.clone();
        for _ in 0..=next() % 2 {
            let at = next() as usize % words.len();
            damaged[at] = if next().is_multiple_of(4) { "" } else { words[next() as usize % words.len()] };
        }
        accepted += usize::from(property::ptx(damaged.concat().as_bytes()));
    }
    assert!((50..2500).contains(&accepted), "{accepted} ran, so the damage does not reach far, or is too slight");
}

#[test]
fn a_mark_and_carriage_returns_change_nothing_and_an_error_has_its_line() {
    let run = |text: &str| {
        let arguments = &mut [Argument::Value(&[0; 8]), Argument::Value(&[0; 8])];
        opdock_emulator::run(
            &format!("\u{feff}{}", text.replace('\n', "\r\n")),
            "k",
            &Shape::new([1; 3], [1; 3]),
            arguments,
        )
    };
    assert!(run(&module("/* a\ncomment */ ret;")).is_ok());
    let fault = run(&module("/* a\ncomment */ add.u32 %r0 1;")).unwrap_err();
    assert_eq!((fault.kind, fault.line), (FaultKind::Invalid, Some(10)), "{fault}");
}
