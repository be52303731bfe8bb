//! The memory-bound parts of training and inference.

use std::hint::black_box;

use fastrand::Rng;
use ndarray::{Array2, Axis, s};
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use crate::harness::{in_pairs, log_uniform, on_threads, sample};

/// The hidden width of GPT-2 and BERT-base.
const WIDTH: usize = 768;

/// Normalises each row, applies ReLU and adds the input, with a temporary for each step.
fn residual_layer(input: &Array2<f32>) -> Array2<f32> {
    let row_means = |x: &Array2<f32>| x.mean_axis(Axis(1)).unwrap().insert_axis(Axis(1));
    let centred = input - &row_means(input);
    let scale = row_means(&(&centred * &centred)).mapv(|v| (v + 1e-5).sqrt().recip());
    let normal = &centred * &scale;
    input + &normal.mapv(|x| x.max(0.0))
}

/// Runs batches of 32 to 4,096 rows through residual layers, with ndarray on a rayon pool.
pub fn ndarray(threads: usize) -> u64 {
    const MAX_ROWS: usize = 4096;
    const LAYERS: usize = 3;
    const STEPS: usize = 8;
    const BATCHES_PER_THREAD: usize = 4;
    let pool = ThreadPoolBuilder::new().num_threads(threads).build();
    let mut rng = Rng::with_seed(0);
    let embeddings = Array2::from_shape_simple_fn((MAX_ROWS, WIDTH), || rng.f32());
    let forward = |rows: usize| {
        let input = embeddings.slice(s![..rows, ..]).to_owned();
        (0..LAYERS).fold(input, |x, _| residual_layer(&x))
    };
    let step = |_| {
        let batches: Vec<_> = (0..threads * BATCHES_PER_THREAD)
            .map(|_| log_uniform(&mut rng, 32, MAX_ROWS))
            .collect();
        let outputs: Vec<_> = batches.into_par_iter().map(forward).collect();
        let checksums = outputs.iter().map(|x| sample(x.as_slice().unwrap()));
        checksums.sum::<u64>()
    };
    pool.unwrap().install(|| (0..STEPS).map(step).sum())
}

/// A loader decodes images and collates batches of 8 to 32. A consumer scales and frees them.
pub fn loader(threads: usize) -> u64 {
    const BATCHES: usize = 120;
    const PREFETCHED: usize = 4;
    let load = |rng: &mut Rng| {
        let side = rng.usize(160..320);
        let images: Vec<_> =
            (0..rng.usize(8..=32)).map(|_| vec![rng.u8(1..); 3 * side * side]).collect();
        let mut batch = Vec::with_capacity(images.iter().map(Vec::len).sum());
        for image in black_box(&images) {
            batch.extend(image.iter().copied().map(f32::from));
        }
        batch
    };
    let consume = |batch: Vec<f32>| {
        let scaled: Vec<_> = batch.iter().map(|x| x / 255.0 - 0.5).collect();
        sample(black_box(&scaled))
    };
    in_pairs(
        threads,
        PREFETCHED,
        |rng, queue| (0..BATCHES).for_each(|_| queue.send(load(rng)).unwrap()),
        |queue| queue.into_iter().map(consume).sum(),
    )
}

/// Decodes tokens, replacing each layer's keys and values with a copy one row longer.
pub fn kv_cache(threads: usize) -> u64 {
    const LAYERS: usize = 12;
    const REQUESTS: usize = 3;
    const NEW_TOKENS: usize = 30;
    on_threads(threads, |rng| {
        let mut sum = 0;
        for _ in 0..REQUESTS {
            let row = rng.usize(1..=2) * WIDTH;
            let prompt = rng.usize(64..768);
            let mut cache: Vec<_> =
                (0..2 * LAYERS).map(|_| vec![rng.f32(); prompt * row]).collect();
            for _ in 0..NEW_TOKENS {
                for past in &mut cache {
                    let token = vec![rng.f32(); row];
                    *past = black_box([past.as_slice(), &token].concat());
                }
            }
            sum += cache.iter().map(|past| sample(past)).sum::<u64>();
        }
        sum
    })
}

/// Takes zeroed gradients at every step: dense ones for the layers, a sparse one for the embedding.
pub fn gradients(threads: usize) -> u64 {
    /// The rows of each weight and bias in a transformer layer.
    const LAYER: [usize; 8] = [3 * WIDTH, 3, WIDTH, 1, 4 * WIDTH, 4, 4 * WIDTH, 1];
    const LAYERS: usize = 3;
    const VOCABULARY: usize = 30_522;
    const TOKENS: usize = 512;
    const STEPS: usize = 12;
    let zeros = |rows: usize| black_box(vec![0.0f32; rows * WIDTH]);
    let accumulate = |gradient: &mut [f32], by: f32| gradient.iter_mut().for_each(|g| *g += by);
    on_threads(threads, |rng| {
        let mut sum = 0;
        for _ in 0..STEPS {
            let mut dense: Vec<_> = LAYER.repeat(LAYERS).into_iter().map(zeros).collect();
            let mut embedding = zeros(VOCABULARY);
            for gradient in dense.iter_mut().rev() {
                accumulate(gradient, rng.f32());
                sum += sample(gradient);
            }
            for _ in 0..TOKENS {
                let row = &mut embedding[rng.usize(..VOCABULARY) * WIDTH..][..WIDTH];
                accumulate(row, rng.f32());
                sum += sample(row);
            }
        }
        sum
    })
}
