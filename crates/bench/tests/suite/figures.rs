use baton_bench::{BenchReport, LatencyTargets, ReportedUsage, RequestTiming};

const TARGETS: LatencyTargets = LatencyTargets { first_token_target_ms: 1000.0, token_gap_target_ms: 500.0 };

fn done(sent: f64, chunks: &[f64]) -> RequestTiming {
    RequestTiming { sent, chunks: chunks.to_vec(), outcome: Some(Ok(())), ..RequestTiming::default() }
}

#[test]
fn figures_follow_from_the_times() {
    let samples = [
        done(0.0, &[0.5, 0.75, 1.0, 1.25]),
        done(0.0, &[2.0, 2.25]),
        done(1.0, &[1.25, 1.5, 2.75]),
        RequestTiming { outcome: Some(Err("429".into())), ..RequestTiming::default() },
    ];
    let report = BenchReport::new(&samples, 0.0..4.0, TARGETS);
    let (first, gap) = (report.first_token_ms.unwrap(), report.token_gap_ms.unwrap());
    assert_eq!((first.p50, first.p99, gap.count, gap.p50, gap.max), (500.0, 2000.0, 6, 250.0, 1250.0));
    assert_eq!((report.completed, report.failed, report.errors["429"]), (3, 1, 1));
    assert_eq!((report.stalled_share, report.output_tokens_per_s), (0.5, 2.25));
    assert_eq!((report.requests_per_s, report.goodput_per_s), (0.75, 0.25));
}

#[test]
fn merged_chunks_count_as_their_tokens() {
    let merged = RequestTiming {
        usage: Some(ReportedUsage { output_tokens: 6, ..ReportedUsage::default() }),
        ..done(0.0, &[1.0, 2.0])
    };
    let report = BenchReport::new(&[merged], 0.0..2.0, TARGETS);
    assert_eq!((report.output_tokens_per_s, report.goodput_per_s), (3.0, 0.5));
}

#[test]
fn a_mixed_load_takes_gaps_from_its_streams_and_first_tokens_from_its_arrivals() {
    let stream = RequestTiming { background: true, outcome: None, ..done(0.0, &[0.25, 0.5, 2.5, 3.0, 4.5, 9.0]) };
    let report = BenchReport::new(&[stream, done(2.0, &[2.75, 8.0])], 2.0..4.0, TARGETS);
    let (first, gap) = (report.first_token_ms.unwrap(), report.token_gap_ms.unwrap());
    assert_eq!((first.count, first.max, gap.count, gap.max), (1, 750.0, 3, 2000.0));
    assert_eq!((report.failed, report.output_tokens_per_s), (0, 1.5));
}

#[test]
fn an_empty_run_can_be_saved_and_read() {
    let report = BenchReport::new(&[], 0.0..0.0, TARGETS);
    assert_eq!(serde_json::from_str::<BenchReport>(&serde_json::to_string(&report).unwrap()).unwrap(), report);
}
