//! Random sequences of calls, against the model that the fuzzers use.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::model::{self, Step};

fn steps() -> impl Strategy<Value = Vec<Step>> {
    proptest::collection::vec(any::<Step>(), 0..200)
}

/// Seeded, unless `PROPTEST_RNG_SEED` names another seed.
fn config() -> ProptestConfig {
    let mut config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(0);
    }
    config
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn any_sequence_of_calls_agrees_with_the_model(steps in steps()) {
        model::run(&steps, false);
    }

    #[test]
    fn any_sequence_of_calls_survives_failing_system_calls(steps in steps()) {
        model::run(&steps, true);
    }
}

#[test]
fn random_sequences_reach_the_rare_paths() {
    let mut seen = BTreeMap::<_, usize>::new();
    for seed in 0..100 {
        let mut bytes = [0; 4 * 300];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        for event in model::run(bytes.as_chunks().0, seed % 2 == 1) {
            *seen.entry(event).or_default() += 1;
        }
    }
    println!("{seen:#?}");
    for event in [
        "a block grown in place",
        "a block mapped apart",
        "a debt paid",
        "a hollowed span",
        "a huge page on credit",
        "a lost range",
        "a mended mapping",
        "a relocation",
        "a request refused by the kernel",
        "a request refused by the limit",
        "a split mapping",
        "a theft from bins",
        "an orphan adopted",
        "idle frames moved",
        "too few mappings",
        "untouched pages found",
    ] {
        assert!(seen.contains_key(event), "no run reached {event}");
    }
}
