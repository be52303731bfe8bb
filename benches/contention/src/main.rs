//! `cargo contention [PATTERN [THREADS]]`: shared writes, failed compare-and-swaps and system calls for each
//! thousand calls to the heap, as the threads grow in number.

#[cfg(tensalloc_count)]
mod patterns;
#[cfg(tensalloc_count)]
mod table;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    #[cfg(tensalloc_count)]
    return table::main();
    #[cfg(not(tensalloc_count))]
    Err("this build counts nothing; run `cargo contention`".into())
}
