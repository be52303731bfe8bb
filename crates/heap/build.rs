//! Decides whether the heap is built or `System` stands in for it, and which back end it gets.

use std::env;

/// Public for the build script of `fuzz/shrunk-heap`.
pub fn main() {
    let is = |key: &str, values: &[&str]| {
        env::var(format!("CARGO_CFG_{key}")).is_ok_and(|value| values.contains(&&*value))
    };
    let ported = is("TARGET_OS", &["linux", "macos"])
        && is("TARGET_ARCH", &["x86_64", "aarch64"])
        && is("TARGET_POINTER_WIDTH", &["64"])
        && env::var_os("CARGO_CFG_MIRI").is_none();
    println!("cargo::rerun-if-changed=build.rs");
    println!(
        "cargo::rustc-check-cfg=cfg(has_heap, is_sanitized, linux_back_end, tensalloc_shrunk)"
    );
    println!("cargo::rustc-check-cfg=cfg(is_thread_sanitized)");
    if ported {
        println!("cargo::rustc-cfg=has_heap");
    }
    if let Ok(sanitizers) = env::var("CARGO_CFG_SANITIZE") {
        println!("cargo::rustc-cfg=is_sanitized");
        if sanitizers.split(',').any(|sanitizer| sanitizer == "thread") {
            println!("cargo::rustc-cfg=is_thread_sanitized");
        }
    }
    if env::var_os("CARGO_CFG_TENSALLOC_SHUTTLE").is_some() {
        println!("cargo::rustc-cfg=tensalloc_shrunk");
    }
    if ported && is("TARGET_OS", &["linux"]) && env::var_os("CARGO_FEATURE_POSIX_ONLY").is_none() {
        println!("cargo::rustc-cfg=linux_back_end");
    }
}
