//! Slow tests, and the long forms of quick ones, which `scripts/stress` asks for.

/// Whether `OPDOCK_STRESS` is set.
pub fn is_stress() -> bool {
    std::env::var_os("OPDOCK_STRESS").is_some()
}

/// `long` if `OPDOCK_STRESS` is set.
pub fn quick_or<T>(quick: T, long: T) -> T {
    if is_stress() { long } else { quick }
}

/// The bytes of this process's own memory that are in use, without files and shared memory.
pub fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    1024 * line.trim_end_matches("kB").trim().parse::<usize>().unwrap()
}
