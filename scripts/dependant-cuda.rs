//! The program that `dependant-cuda.sh` builds outside the checkout.

use tensalloc::cuda::{Buffer, Pool};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let pool = Pool::new(0)?;
    let (upload, download) = (pool.stream()?, pool.stream()?);
    let numbers = Buffer::from_slice(&upload, &[1.0f32, 2.0, 3.0])?;
    // SAFETY: nothing captures the stream.
    let stream = unsafe { download.cudarc() }?;
    assert_eq!(stream.clone_dtoh(&numbers)?, [1.0, 2.0, 3.0]);

    // A stream that cudarc made is known by its id, which cudarc does not bind for every version.
    let theirs = stream.context().new_stream()?;
    assert_eq!(theirs.clone_dtoh(&numbers)?, [1.0, 2.0, 3.0]);
    println!("the pool holds {} MiB", pool.stats().peak >> 20);
    Ok(())
}
