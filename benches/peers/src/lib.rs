//! What the peers' binaries share.

/// The number that `mi_version` returns, as people write it.
pub fn mimalloc_version(number: i32) -> String {
    format!("{}.{}.{}", number / 10_000, number / 100 % 100, number % 100)
}
