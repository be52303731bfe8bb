//! The fuzzer's model, on fixed seeds.

use std::panic::catch_unwind;

use cuda_sim::Failure;

use crate::model::{self, Step};

fn steps(seed: u64) -> Vec<Step> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..200).map(|_| random.u32(..).to_le_bytes()).collect()
}

#[test]
fn random_sequences_agree_with_the_model() {
    for style in 0..32 {
        println!("style and seed {style}");
        model::run(style, &steps(style.into()), None);
    }
}

#[test]
fn the_model_notices_when_the_waits_are_removed() {
    let no_waits = Failure::of("cuStreamWaitEvent").silently();
    let panic = catch_unwind(|| model::run(0, &steps(0), Some(no_waits))).unwrap_err();
    assert!(panic.downcast::<String>().unwrap().contains("Race"));
}
