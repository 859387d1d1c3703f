//! What the emulator must do with any text at all.

use opdock_emulator::{Argument, Shape};

/// Parses, decodes and runs the kernel `k`, unless it may need much memory. Gives whether all went well.
pub fn ptx(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let is_huge =
        |size: &str| size.starts_with(|c: char| c.is_ascii_digit()) && size.find(']').is_none_or(|end| end > 4);
    if text.split('[').any(is_huge) || text.contains("][") {
        return false;
    }
    let shape = Shape::new([2, 1, 1], [32, 1, 1]).shared_bytes(512).max_steps(20_000);
    match opdock_emulator::run(
        &text,
        "k",
        &shape,
        &mut [Argument::Memory(&mut [1; 2048]), Argument::Value(&[3, 0, 0, 0])],
    ) {
        Ok(_) => true,
        Err(fault) => {
            assert!(fault.line.is_none_or(|line| line as usize <= text.lines().count() + 1), "{fault}");
            false
        }
    }
}
