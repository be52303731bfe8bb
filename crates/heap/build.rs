//! Names the one condition that decides whether the heap is built, or `System` stands in for it.

use std::env;

fn main() {
    let is = |key: &str, values: &[&str]| {
        env::var(format!("CARGO_CFG_{key}")).is_ok_and(|value| values.contains(&&*value))
    };
    let ported = is("TARGET_OS", &["linux", "macos"])
        && is("TARGET_ARCH", &["x86_64", "aarch64"])
        && is("TARGET_POINTER_WIDTH", &["64"])
        && env::var_os("CARGO_CFG_MIRI").is_none();
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(has_heap)");
    if ported {
        println!("cargo::rustc-cfg=has_heap");
    }
}
