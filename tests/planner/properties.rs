//! Random problems, against the model that the fuzzer uses.

use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::model::{self, Seed};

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
    fn a_few_buffers_get_the_best_plan_there_is(style: u8, seeds in vec(any::<Seed>(), 0..7)) {
        model::run(style, &seeds);
    }

    #[test]
    fn many_buffers_get_a_sound_plan(style: u8, seeds in vec(any::<Seed>(), 7..80)) {
        model::run(style, &seeds);
    }
}

#[test]
fn random_problems_reach_the_rare_paths() {
    let mut seen = BTreeMap::<_, usize>::new();
    for seed in 0..512 {
        let mut bytes = [0; size_of::<Seed>() * 6];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        for event in model::run(seed as u8, bytes.as_chunks().0) {
            *seen.entry(event).or_default() += 1;
        }
    }
    for event in [
        "a refusal",
        "a chain",
        "an improvement",
        "a proof above the bound",
        "a harmless move",
        "an overlap",
        "a misplaced buffer",
    ] {
        assert!(seen.get(event) >= Some(&5), "{event}: {seen:#?}");
    }
}
