//! Other people's programs, which the heap is never tuned on. They show whether a gain carries over.

use std::fmt::Write;

use fastrand::Rng;
use petgraph::algo::{condensation, dijkstra};
use petgraph::graph::{DiGraph, NodeIndex};
use rustfft::FftPlanner;
use rustfft::num_complex::Complex32;
use toml_edit::{DocumentMut, value};

use crate::harness::{log_uniform, on_threads, sample};

fn manifest(rng: &mut Rng) -> String {
    let mut text = String::new();
    for nth in 0..log_uniform(rng, 8, 256) {
        let features: Vec<_> = (0..rng.usize(..6)).map(|_| format!("f{}", rng.u16(..))).collect();
        writeln!(text, "# Needed since {}.\n[packages.p{nth}]", rng.u16(..)).unwrap();
        writeln!(text, "version = \"1.{}\"\nfeatures = {features:?}", rng.u8(..)).unwrap();
        writeln!(text, "source = {{ revision = {}, shallow = true }}\n", rng.u32(..)).unwrap();
    }
    text
}

/// Parses manifests with toml_edit, changes every version, prints them, and keeps the latest.
pub fn manifests(threads: usize) -> u64 {
    const FILES: usize = 32;
    const EDITS: usize = 800;
    const KEPT: usize = 128;
    on_threads(threads, |rng| {
        let files: Vec<_> = (0..FILES).map(|_| manifest(rng)).collect();
        let mut kept = vec![DocumentMut::new(); KEPT];
        let mut sum = 0;
        for _ in 0..EDITS {
            let mut document: DocumentMut = files[rng.usize(..FILES)].parse().unwrap();
            for (_, package) in document["packages"].as_table_mut().unwrap().iter_mut() {
                package["version"] = value(format!("2.{}", rng.u8(..)));
            }
            sum += document.to_string().len() as u64;
            kept[rng.usize(..KEPT)] = document;
        }
        sum
    })
}

/// Builds graphs with petgraph, finds the shortest paths from one node, and merges each cycle into a node.
pub fn graphs(threads: usize) -> u64 {
    const GRAPHS: usize = 40;
    const DEGREE: usize = 2;
    on_threads(threads, |rng| {
        let mut sum = 0;
        for _ in 0..GRAPHS {
            let (mut graph, nodes) = (DiGraph::new(), log_uniform(rng, 1 << 10, 1 << 17));
            (0..nodes).for_each(|nth| _ = graph.add_node(format!("station {nth}")));
            for _ in 0..nodes * DEGREE {
                let [from, to] = [(); 2].map(|()| NodeIndex::new(rng.usize(..nodes)));
                graph.add_edge(from, to, rng.u64(1..100));
            }
            let distances = dijkstra(&graph, NodeIndex::new(0), None, |edge| *edge.weight());
            sum += distances.values().sum::<u64>() + condensation(graph, false).node_count() as u64;
        }
        sum
    })
}

/// Pads recordings with zeros, transforms them with rustfft, and keeps the latest power spectra.
pub fn spectra(threads: usize) -> u64 {
    const RECORDINGS: usize = 60;
    const KEPT: usize = 8;
    on_threads(threads, |rng| {
        let (mut planner, mut kept) = (FftPlanner::new(), vec![Vec::new(); KEPT]);
        let mut sum = 0;
        for nth in 0..RECORDINGS {
            let samples = log_uniform(rng, 1 << 14, 1 << 21);
            let recording: Vec<_> = (0..samples).map(|_| rng.f32()).collect();
            let mut signal: Vec<_> = recording.into_iter().map(Complex32::from).collect();
            signal.resize(samples.next_power_of_two(), Complex32::ZERO);
            planner.plan_fft_forward(signal.len()).process(&mut signal);
            kept[nth % KEPT] = signal.iter().map(Complex32::norm_sqr).collect();
            sum += sample(&kept[nth % KEPT]);
        }
        sum
    })
}
