//! Real libraries at their ordinary jobs.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasherDefault, DefaultHasher};

use fastrand::Rng;
use regex_syntax::ParserBuilder;
use serde_json::{Value, json};

use crate::harness::{log_uniform, on_threads};

fn word(rng: &mut Rng) -> String {
    (0..rng.usize(3..12)).map(|_| rng.lowercase()).collect()
}

fn words(rng: &mut Rng, count: usize) -> Vec<String> {
    (0..count).map(|_| word(rng)).collect()
}

/// A page of annotated samples, as a data set would hold them.
fn document(rng: &mut Rng) -> String {
    let samples = (0..log_uniform(rng, 8, 512)).map(|id| {
        let (caption, labels) = (rng.usize(2..30), rng.usize(..8));
        json!({
            "id": id,
            "caption": words(rng, caption).join(" "),
            "labels": words(rng, labels),
            "image": { "file": word(rng), "shape": [rng.u16(..), rng.u16(..), 3] },
        })
    });
    samples.collect::<Value>().to_string()
}

/// Parses documents with serde_json, caches the trees, and prints each as it leaves the cache.
pub fn json(threads: usize) -> u64 {
    const DOCUMENTS: usize = 32;
    const CACHED: usize = 128;
    const REQUESTS: usize = 1000;
    on_threads(threads, |rng| {
        let documents: Vec<_> = (0..DOCUMENTS).map(|_| document(rng)).collect();
        let mut cache = vec![Value::Null; CACHED];
        let mut sum = 0;
        for _ in 0..REQUESTS {
            let tree = serde_json::from_str(&documents[rng.usize(..DOCUMENTS)]).unwrap();
            let evicted = std::mem::replace(&mut cache[rng.usize(..CACHED)], tree);
            sum += serde_json::to_vec(&evicted).unwrap().len() as u64;
        }
        sum
    })
}

/// Inserts into and removes from a `BTreeMap` of strings, and takes snapshots of it.
pub fn btree(threads: usize) -> u64 {
    const KEYS: u32 = 200_000;
    const SNAPSHOTS: usize = 4;
    const UPDATES: usize = 100_000;
    on_threads(threads, |rng| {
        let mut map = BTreeMap::new();
        let mut sum = 0;
        for _ in 0..SNAPSHOTS {
            let snapshot = map.clone();
            for _ in 0..UPDATES {
                let key = format!("user/{}", rng.u32(..KEYS));
                let old = match rng.u8(..3) {
                    0 => map.remove(&key),
                    _ => map.insert(key, vec![rng.u8(..); log_uniform(rng, 8, 512)]),
                };
                sum += old.map_or(0, |value| u64::from(value[0]));
            }
            sum += snapshot.values().map(|v| v.len() as u64).sum::<u64>();
        }
        sum
    })
}

fn pattern(rng: &mut Rng, depth: usize) -> String {
    let piece = |rng: &mut Rng| match rng.u8(..if depth == 0 { 3 } else { 5 }) {
        0 => word(rng),
        1 => format!("[a-{}0-9_]+", rng.lowercase()),
        2 => format!(r"\s*\d{{1,{}}}", rng.u8(1..9)),
        3 => format!("({})?", pattern(rng, depth - 1)),
        _ => format!("(?:{}|{})", pattern(rng, depth - 1), word(rng)),
    };
    (0..rng.usize(2..5)).map(|_| piece(rng)).collect()
}

/// Parses regular expressions with regex-syntax, and caches the trees.
pub fn parser(threads: usize) -> u64 {
    const PATTERNS: usize = 1000;
    const CACHED: usize = 8000;
    const REQUESTS: usize = 20_000;
    on_threads(threads, |rng| {
        let patterns: Vec<_> = (0..PATTERNS).map(|_| pattern(rng, 2)).collect();
        let mut builder = ParserBuilder::new();
        builder.unicode(false);
        let mut cache = vec![None; CACHED];
        let mut sum = 0;
        for _ in 0..REQUESTS {
            let pattern = &patterns[rng.usize(..PATTERNS)];
            let tree = builder.build().parse(pattern).unwrap();
            sum += tree.properties().minimum_len().unwrap() as u64;
            cache[rng.usize(..CACHED)] = Some(tree);
        }
        sum
    })
}

/// Builds inverted indexes: a `HashMap` of words, and many short `Vec`s that grow by `realloc`.
pub fn index(threads: usize) -> u64 {
    /// Fixed keys make the order of frees the same in every run.
    type Hasher = BuildHasherDefault<DefaultHasher>;
    const VOCABULARY: usize = 1 << 17;
    const INDEXES: usize = 2;
    const WORDS: u32 = 1_000_000;
    on_threads(threads, |rng| {
        let vocabulary = words(rng, VOCABULARY);
        let mut sum = 0;
        for _ in 0..INDEXES {
            let mut index = HashMap::<String, Vec<u32>, Hasher>::default();
            for position in 0..WORDS {
                // Log-uniform ranks follow Zipf's law.
                let word = vocabulary[log_uniform(rng, 1, VOCABULARY)].to_ascii_uppercase();
                index.entry(word).or_default().push(position);
            }
            sum += index.values().map(|at| u64::from(at[0])).sum::<u64>();
        }
        sum
    })
}
