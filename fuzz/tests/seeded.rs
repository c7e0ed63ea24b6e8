//! Each parser, over the same few hundred changes to its seeds every time, and over what has broken it before.

use guestgraph_fuzz::TARGETS;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

#[test]
fn no_parser_panics() {
    for target in TARGETS {
        let seeds = (target.seeds)();
        assert!(seeds.iter().all(|seed| (target.run)(seed)), "{} must take its seeds", target.name);

        let config = Config { cases: 300, failure_persistence: None, ..Config::default() };
        let value = prop_oneof![any::<u8>(), select(&[0, 1, b'9', 0x7f, 0x80, 0xff][..])];
        let changes = prop::collection::vec((any::<Index>(), value, select(&[1, 1, 1, 4, 8][..])), 1..8);
        let outcome = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha)).run(
            &(any::<Index>(), changes),
            |(seed, changes)| {
                let mut bytes = seed.get(&seeds).clone();
                for (place, value, length) in changes {
                    let start = place.index(bytes.len());
                    bytes[start..].iter_mut().take(length).for_each(|byte| *byte = value);
                }
                (target.run)(&bytes);
                Ok(())
            },
        );
        assert_eq!(outcome.err().map(|error| error.to_string()), None, "{}", target.name);
    }
}
