//! Trains a small classifier with ndarray and rayon, on batches whose sizes keep changing, and
//! shows what tensalloc holds meanwhile.
//!
//! Run it with `cargo run --release --example tensors`.

use std::time::{Duration, Instant};

use fastrand::Rng;
use ndarray::{Array1, Array2, Axis};
use rayon::prelude::*;

#[global_allocator]
static ALLOC: tensalloc::Tensalloc = tensalloc::Tensalloc;

const FEATURES: usize = 64;
const CLASSES: usize = 10;
const WIDTHS: [usize; 4] = [FEATURES, 512, 64, CLASSES];
/// A shard has between 2^6 and 2^13 rows, so its activations range from 128 KiB to 16 MiB.
const LOG2_ROWS: std::ops::Range<u32> = 6..13;
const SHARDS_PER_THREAD: usize = 2;
const LEARNING_RATE: f32 = 0.1;
const SECONDS: u64 = 4;

/// Values of mean zero and the given variance.
fn random(rng: &mut Rng, shape: (usize, usize), variance: f32) -> Array2<f32> {
    let spread = (12.0 * variance).sqrt();
    Array2::from_shape_simple_fn(shape, || (rng.f32() - 0.5) * spread)
}

/// One thread's part of a batch: noisy points around the centres of their classes.
struct Shard {
    inputs: Array2<f32>,
    labels: Vec<usize>,
}

impl Shard {
    fn draw(rng: &mut Rng, centres: &Array2<f32>) -> Self {
        let octave = 1 << rng.u32(LOG2_ROWS);
        let rows = rng.usize(octave..2 * octave);
        let labels: Vec<_> = (0..rows).map(|_| rng.usize(..CLASSES)).collect();
        let inputs = random(rng, (rows, FEATURES), 1.0) + centres.select(Axis(0), &labels);
        Self { inputs, labels }
    }
}

/// A layer's parameters, or their gradients.
struct Layer {
    weights: Array2<f32>,
    bias: Array1<f32>,
}

/// What a shard contributes to a step, summed over its rows.
struct Update {
    rows: usize,
    loss: f32,
    gradients: Vec<Layer>,
}

/// Dense layers with ReLU between them.
struct Network(Vec<Layer>);

impl Network {
    fn new(rng: &mut Rng) -> Self {
        let layer = |widths: &[usize]| Layer {
            weights: random(rng, (widths[0], widths[1]), 1.0 / widths[0] as f32),
            bias: Array1::zeros(widths[1]),
        };
        Self(WIDTHS.windows(2).map(layer).collect())
    }

    /// The cross-entropy loss and its gradients.
    fn backpropagate(&self, Shard { inputs, labels }: Shard) -> Update {
        let mut logits = self.0[0].forward(&inputs);
        let mut activations = vec![inputs];
        for layer in &self.0[1..] {
            let activation = logits.mapv(|x| x.max(0.0));
            logits = layer.forward(&activation);
            activations.push(activation);
        }

        let mut error = softmax(&logits);
        let mut loss = 0.0;
        for (row, &label) in labels.iter().enumerate() {
            loss -= error[(row, label)].ln();
            error[(row, label)] -= 1.0;
        }

        let mut gradients = Vec::new();
        for (index, input) in activations.into_iter().enumerate().rev() {
            gradients.push(Layer { weights: input.t().dot(&error), bias: error.sum_axis(Axis(0)) });
            if index > 0 {
                let active = input.mapv(|x| f32::from(x > 0.0));
                error = error.dot(&self.0[index].weights.t()) * active;
            }
        }
        gradients.reverse();
        Update { rows: labels.len(), loss, gradients }
    }

    /// Takes one step of data-parallel gradient descent. Returns its rows and their mean loss.
    fn step(&mut self, rng: &mut Rng, centres: &Array2<f32>) -> (usize, f32) {
        let shards = SHARDS_PER_THREAD * rayon::current_num_threads();
        let seeds: Vec<_> = (0..shards).map(|_| rng.fork()).collect();
        let updates: Vec<_> = seeds
            .into_par_iter()
            .map(|mut rng| self.backpropagate(Shard::draw(&mut rng, centres)))
            .collect();
        let rows: usize = updates.iter().map(|update| update.rows).sum();
        let loss: f32 = updates.iter().map(|update| update.loss).sum();
        let rate = -LEARNING_RATE / rows as f32;
        for update in updates {
            for (layer, gradient) in self.0.iter_mut().zip(update.gradients) {
                layer.weights.scaled_add(rate, &gradient.weights);
                layer.bias.scaled_add(rate, &gradient.bias);
            }
        }
        (rows, loss / rows as f32)
    }
}

impl Layer {
    fn forward(&self, inputs: &Array2<f32>) -> Array2<f32> {
        inputs.dot(&self.weights) + &self.bias
    }
}

fn softmax(logits: &Array2<f32>) -> Array2<f32> {
    let largest = logits.fold_axis(Axis(1), f32::MIN, |a, b| a.max(*b));
    let exponentials = (logits - &largest.insert_axis(Axis(1))).exp();
    &exponentials / &exponentials.sum_axis(Axis(1)).insert_axis(Axis(1))
}

/// The process's resident bytes, where the system tells.
fn rss() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find(|line| line.starts_with("VmRSS:"))?;
    Some(line.split_whitespace().nth(1)?.parse::<usize>().ok()? << 10)
}

fn print_memory(moment: &str) {
    let mib = |bytes: usize| format!("{:.1}", bytes as f64 / f64::from(1 << 20));
    let stats = tensalloc::stats();
    let [live, cached, peak] = [stats.live, stats.cached, stats.peak].map(mib);
    let rss = rss().map_or("-".into(), mib);
    println!("{moment:<14} {live:>7} {cached:>7} {peak:>7} {rss:>7}");
}

fn main() {
    let mut rng = Rng::with_seed(0);
    let centres = random(&mut rng, (CLASSES, FEATURES), 0.25);
    let mut network = Network::new(&mut rng);
    let threads = rayon::current_num_threads();
    println!("Training a {WIDTHS:?} network on {threads} threads for {SECONDS} s\n");

    let start = Instant::now();
    let (mut steps, mut total_rows) = (0, 0);
    let mut next_report = Duration::ZERO;
    while next_report.as_secs() <= SECONDS {
        let (rows, loss) = network.step(&mut rng, &centres);
        steps += 1;
        total_rows += rows;
        if start.elapsed() >= next_report {
            println!("step {steps:>4}  batch {rows:>6}  loss {loss:.3}");
            next_report += Duration::from_secs(1);
        }
    }
    let seconds = start.elapsed().as_secs_f64();
    let (samples, steps) = (total_rows as f64 / seconds, f64::from(steps) / seconds);
    println!("\n{samples:.0} samples/s, {steps:.1} steps/s\n");

    println!("MiB               live  cached    peak     RSS");
    print_memory("after training");
    tensalloc::trim();
    print_memory("after trim()");
}
