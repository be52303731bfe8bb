//! The program that `dependant.sh` builds outside the checkout.

use std::thread;

#[global_allocator]
static ALLOC: tensalloc::Tensalloc = tensalloc::Tensalloc;

const THREADS: usize = 4;
const FLOATS: usize = 8 << 20;

fn main() {
    let fill = || (0..FLOATS).map(|index| index as f32).collect::<Vec<_>>();
    let tensors = [(); THREADS]
        .map(|()| thread::spawn(fill))
        .map(|thread| thread.join().unwrap());
    assert!(
        tensors
            .iter()
            .all(|tensor| tensor[FLOATS - 1] == (FLOATS - 1) as f32)
    );

    let bytes = THREADS * FLOATS * size_of::<f32>();
    let busy = tensalloc::stats();
    assert!(
        busy.live >= bytes,
        "the tensors are not on tensalloc's heap: {busy:?}"
    );

    drop(tensors);
    let returned = tensalloc::trim();
    assert!(returned >= bytes / 2, "trim returned only {returned} bytes");
    println!(
        "{} MiB were live, and trim returned {} MiB",
        busy.live >> 20,
        returned >> 20
    );
}
