//! Other people's programs, which the heap is never tuned on. They show whether a gain carries over.

use fastrand::Rng;
use image::imageops::{self, FilterType};
use image::{DynamicImage, Rgb, RgbImage};
use sprs::{CsMat, TriMat};

use crate::harness::{log_uniform, on_threads, sample};

fn expression(rng: &mut Rng, depth: usize) -> String {
    let name = format!("{}{}", rng.lowercase(), rng.u8(10..));
    let Some(below) = depth.checked_sub(1) else {
        return name + "_";
    };
    let (left, right) = (expression(rng, below), expression(rng, below / 2));
    match rng.u8(..4) {
        0 => format!("({left} + {right})"),
        1 => format!("{left}.{name}_(|x| {right})"),
        2 => format!("(match {right} {{ Some({name}_) => {left}, _ => 0 }})"),
        _ => format!("({{ let {name}_: Vec<u32> = {right}; {left} }})"),
    }
}

fn module(rng: &mut Rng) -> String {
    let function = |nth| format!("pub fn f{nth}<T: Clone>(x: &T) {{ {} }}\n", expression(rng, 5));
    (0..40).map(function).collect()
}

/// Parses Rust modules with syn, keeps the latest trees, and formats each with prettyplease.
pub fn formatter(threads: usize) -> u64 {
    const MODULES: usize = 150;
    const KEPT: usize = 32;
    on_threads(threads, |rng| {
        let mut kept = vec![None; KEPT];
        let mut sum = 0;
        for _ in 0..MODULES {
            let tree = syn::parse_file(&module(rng)).unwrap();
            sum += prettyplease::unparse(&tree).len() as u64;
            kept[rng.usize(..KEPT)] = Some(tree);
        }
        sum
    })
}

/// Crops, flips, scales and converts photographs with the image crate, as a training pipeline does.
pub fn augment(threads: usize) -> u64 {
    const IMAGES: usize = 24;
    const BATCH: usize = 8;
    const SIDE: u32 = 384;
    on_threads(threads, |rng| {
        let mut batch = vec![Vec::new(); BATCH];
        let mut sum = 0;
        for nth in 0..IMAGES {
            let (width, height) = (rng.u32(640..2048), rng.u32(480..1536));
            let photo = RgbImage::from_pixel(width, height, Rgb([rng.u8(..); 3]));
            let photo = DynamicImage::from(photo).crop_imm(0, 0, rng.u32(SIDE..width), height);
            let floats = photo.fliph().to_rgb32f();
            batch[nth % BATCH] =
                imageops::resize(&floats, SIDE, SIDE, FilterType::Triangle).into_raw();
            sum += sample(&batch[nth % BATCH]);
        }
        sum
    })
}

/// Builds graphs as sparse matrices with sprs, and finds each node's neighbours two steps away.
pub fn sparse(threads: usize) -> u64 {
    const GRAPHS: usize = 30;
    const DEGREE: usize = 3;
    on_threads(threads, |rng| {
        let mut sum = 0;
        for _ in 0..GRAPHS {
            let nodes = log_uniform(rng, 1 << 10, 1 << 16);
            let mut edges = TriMat::new((nodes, nodes));
            for _ in 0..nodes * DEGREE {
                edges.add_triplet(rng.usize(..nodes), rng.usize(..nodes), rng.f32());
            }
            let directed: CsMat<f32> = edges.to_csr();
            let undirected = &directed + &directed.transpose_view().to_csr();
            sum += sample((&undirected * &directed).data());
        }
        sum
    })
}
