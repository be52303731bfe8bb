//! Any bytes as a CSV. A fault names a line of it, and a plan that is written reads back the same.

#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../crates/cli/src/plan/table/mod.rs"]
mod table;

use std::io::{BufRead, BufReader};

fn plan(input: impl BufRead) -> Result<Vec<u8>, String> {
    let planned = table::read_csv(input).and_then(|mut table| {
        let problem = table.take_problem()?;
        let plan = problem.greedy().map_err(|error| table.explain(error))?;
        let mut written = Vec::new();
        table.write(&problem, &plan, &mut written)?;
        Ok(written)
    });
    planned.map_err(|error| format!("{error:#}"))
}

fn check(text: &[u8]) {
    let outcome = plan(text);
    assert_eq!(plan(BufReader::with_capacity(1, text)), outcome);
    match outcome {
        Ok(written) => assert_eq!(plan(&written[..]).as_ref(), Ok(&written)),
        Err(message) => {
            let (line, _) = message.strip_prefix("line ").unwrap().split_once(':').unwrap();
            let lines = text.split(|byte| b"\r\n".contains(byte)).count();
            assert!((1..=lines).contains(&line.parse().unwrap()), "{message}");
        }
    }
}

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    check(text);
    // The fuzzer need not guess the header to get at the rows.
    check(&[b"id,lower,upper,size,alignment\n", text].concat());
});
