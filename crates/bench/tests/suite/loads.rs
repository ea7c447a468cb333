use baton_bench::{PromptBlock, Trace, Workload};

use crate::args;

const TRACE: &str = r#"{"timestamp": 5000, "input_length": 1100.0, "output_length": 0, "hash_ids": [7, 9, 10]}

{"timestamp": 1000, "input_length": 1024, "output_length": 256, "hash_ids": [7, 8], "note": "ignored"}"#;

fn build(flags: &str) -> anyhow::Result<Workload> {
    args(&format!("url {flags}")).load.build(None, None)
}

#[test]
fn poisson_arrivals_are_seeded_and_exponential() {
    let arrivals = build("--load poisson --rate 50 --duration-seconds 100").unwrap().arrivals;
    assert!((4800..5200).contains(&arrivals.len()));
    let long = arrivals.windows(2).filter(|pair| (pair[1].at - pair[0].at).as_secs_f64() > 0.02).count();
    assert!((long as f64 / arrivals.len() as f64 - (-1.0f64).exp()).abs() < 0.03);
    assert_eq!(build("--load poisson --rate 50 --requests 9").unwrap().arrivals, arrivals[..9]);
    assert_ne!(build("--load poisson --rate 50 --requests 9 --seed 1").unwrap().arrivals, arrivals[..9]);
}

#[test]
fn the_mixed_load_has_four_streams_and_a_long_prompt_every_three_seconds() {
    let load = build("--load mixed --duration-seconds 9").unwrap();
    let arrivals: Vec<_> = load.arrivals.iter().map(|a| (a.at.as_secs(), a.request.prompt_tokens())).collect();
    assert_eq!(arrivals, [(2, 1024), (5, 1024), (8, 1024)]);
    let streams = load.clients.unwrap();
    assert_eq!((streams.count, streams.request(0).prompt_tokens(), streams.request(0).output_tokens), (4, 32, 256));
    assert_ne!(streams.request(0).prompt[0].id, load.arrivals[0].request.prompt[0].id);
}

#[test]
fn flags_that_would_do_nothing_are_refused() {
    for (flags, named) in [
        ("--load poisson", "--rate"),
        ("--rate 1", "--load"),
        ("--prefixes 2", "shared-prefix"),
        ("--load mixed --requests 3", "--duration-seconds"),
        ("--load shared-prefix --prefix-tokens 999", "--prompt-tokens"),
        ("--load poisson --rate 1 --concurrency 2", "not both"),
        ("--load poisson --rate 1e9 --duration-seconds 1e9", "more than"),
    ] {
        assert!(build(flags).unwrap_err().to_string().contains(named), "{flags}");
    }
}

#[test]
fn a_trace_is_sorted_and_scaled_to_the_model() {
    let trace = Trace::parse(TRACE).unwrap();
    let load = args("url --trace file --speedup 2").load.build(Some(&trace), Some(161)).unwrap();
    let block = |id, tokens| PromptBlock { id, tokens };
    let seen: Vec<_> =
        load.arrivals.into_iter().map(|a| (a.at.as_secs(), a.request.prompt, a.request.output_tokens)).collect();
    assert_eq!(
        seen,
        [(0, vec![block(7, 64), block(8, 64)], 32), (2, vec![block(7, 64), block(9, 64), block(10, 10)], 1)]
    );
    assert_eq!(trace.fitting_block_tokens(1 << 20).unwrap(), 512);
    assert!(trace.fitting_block_tokens(2).is_err());
}

#[test]
fn hashes_may_be_negative_or_floats_or_absent() {
    let line = |ids: &str| format!(r#"{{"timestamp": 0, "input_length": 1024, "output_length": 1{ids}}}"#);
    let text = [r#", "hash_ids": [0, -1]"#, r#", "hash_ids": [0.0, -1.0]"#, "", r#", "hash_ids": null"#].map(line);
    let trace = Trace::parse(&text.join("\n")).unwrap();
    let ids: Vec<_> = trace.arrivals(512, 1.0).flat_map(|it| it.request.prompt).map(|block| block.id).collect();
    assert_eq!(ids[..2], ids[2..4]);
    assert_eq!(ids[2..].iter().collect::<std::collections::HashSet<_>>().len(), 6);
}

#[test]
fn a_bad_trace_names_the_place() {
    for (text, named) in [
        (String::new(), "no request"),
        (TRACE.replace("\"output_length\": 256,", ""), "`output_length` at line 3"),
        (TRACE.replace("[7, 8]", "[7]"), "request 2: 1024 tokens need 2"),
        (TRACE.replace("1100.0", "1100.5"), "1100.5 is not a number of tokens at line 1"),
        (TRACE.replace("[7, 8]", "[7, 8.5]"), "8.5 is not a hash"),
        (TRACE.replace("5000", "-1"), "request 1: `timestamp`"),
    ] {
        let error = format!("{:#}", Trace::parse(&text).unwrap_err());
        assert!(error.contains(named), "{error}");
    }
}
