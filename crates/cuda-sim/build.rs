//! Names the library `libcuda.so` on the inside.
//!
//! The loader matches a request against the names of what is loaded before it searches. So once a
//! program has opened the simulator on purpose, cudarc's `dlopen("libcuda.so")` finds it.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcuda.so");
        // For `cudasim_stand_in_for_cublas`. The older tag comes before `LD_LIBRARY_PATH`.
        println!("cargo::rustc-link-arg-cdylib=-Wl,--disable-new-dtags,-rpath,$ORIGIN");
        // The linker is a C compiler.
        let wrappers = concat!(env!("CARGO_MANIFEST_DIR"), "/src/no_memory.c");
        println!("cargo::rerun-if-changed={wrappers}");
        println!("cargo::rustc-link-arg-cdylib=-fPIC");
        println!("cargo::rustc-link-arg-cdylib={wrappers}");
        println!("cargo::rustc-link-arg-cdylib=-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc");
        if std::env::var_os("CARGO_CFG_FUZZING").is_some() {
            let hooks = concat!(env!("CARGO_MANIFEST_DIR"), "/src/no_coverage.c");
            println!("cargo::rustc-link-arg-cdylib={hooks}");
        }
    }
}
