//! Logs on standard error, and traces over OTLP.

use std::collections::HashMap;
use std::io::{IsTerminal, stderr};
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use clap::{Args, ValueEnum};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanBuilder, TracerProvider};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{Sampler, SdkTracer, SdkTracerProvider};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::{LevelFilter, filter_fn};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer, fmt};

use crate::SetupError;

const HEADER: &str = "traceparent";
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Logs and traces")]
pub struct TelemetryArgs {
    /// error, warn, info or debug, or a filter such as "info,baton_router=debug"
    #[arg(long, env = "BATON_LOG_LEVEL", default_value = "info", value_name = "FILTER")]
    pub log_level: String,
    /// How log lines are written
    #[arg(long, env = "BATON_LOG_FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// Send traces to this OTLP/gRPC receiver, such as http://localhost:4317
    #[arg(long, env = "BATON_OTLP_ENDPOINT", value_name = "URL")]
    pub otlp_endpoint: Option<String>,
    /// The share of requests to trace, among those whose caller has not decided
    #[arg(long, env = "BATON_TRACE_RATIO", default_value_t = 1.0, value_name = "0..1")]
    pub trace_ratio: f64,
}

/// Sends the spans that are still queued when dropped. Drop it while the runtime is alive.
#[must_use]
pub struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    /// Call once per process, inside a multi-threaded tokio runtime. `service` names it in traces.
    pub fn start(args: &TelemetryArgs, service: &'static str) -> Result<Self, SetupError> {
        let filter = log_filter(&args.log_level)?;
        if !(0.0..=1.0).contains(&args.trace_ratio) {
            return Err(SetupError("--trace-ratio must be between 0 and 1".into()));
        }
        let logs = fmt::layer().with_writer(stderr);
        let logs = match args.log_format {
            LogFormat::Text => logs.with_ansi(stderr().is_terminal()).with_target(false).boxed(),
            LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).boxed(),
        };
        let provider = args.otlp_endpoint.as_deref().map(|url| provider(url, args.trace_ratio, service)).transpose()?;
        let traces = provider.as_ref().map(|provider| {
            let tracer = TRACER.get_or_init(|| provider.tracer("baton")).clone();
            // The exporter's own HTTP/2 spans would feed back into it.
            let ours = filter_fn(|metadata| metadata.target().starts_with("baton"));
            let layer = tracing_opentelemetry::layer().with_tracer(tracer);
            layer.with_location(false).with_threads(false).with_tracked_inactivity(false).with_filter(ours)
        });
        let subscriber = tracing_subscriber::registry().with(logs.with_filter(filter)).with(traces);
        subscriber.try_init().map_err(|error| SetupError::new("logging", &error))?;
        Ok(Self(provider))
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.0.take().map(|provider| provider.shutdown_with_timeout(FLUSH_TIMEOUT)) {
            tracing::warn!("some spans were not exported: {error}");
        }
    }
}

/// `EnvFilter` would take any unknown word for a module's name, and silence all else. Python's level names are known too.
fn log_filter(text: &str) -> Result<EnvFilter, SetupError> {
    let directive = |part| match str::trim(part) {
        part if part.eq_ignore_ascii_case("warning") => Ok("warn"),
        part if part.eq_ignore_ascii_case("critical") => Ok("error"),
        part if part.contains('=') || !part.is_empty() && part.parse::<LevelFilter>().is_ok() => Ok(part),
        part => Err(SetupError(format!("--log-level: `{part}` is not error, warn, info, debug or MODULE=LEVEL"))),
    };
    let directives = text.split(',').map(directive).collect::<Result<Vec<_>, _>>()?;
    EnvFilter::try_new(directives.join(",")).map_err(|error| SetupError::new("--log-level", &error))
}

fn provider(url: &str, ratio: f64, service: &'static str) -> Result<SdkTracerProvider, SetupError> {
    if !url.starts_with("http://") {
        return Err(SetupError(format!("--otlp-endpoint {url}: expected http://HOST:PORT")));
    }
    let exporter = SpanExporter::builder().with_tonic().with_endpoint(url).build();
    Ok(SdkTracerProvider::builder()
        .with_batch_exporter(exporter.map_err(|error| SetupError::new("--otlp-endpoint", &error))?)
        .with_sampler(Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(ratio))))
        .with_resource(Resource::builder().with_service_name(service).build())
        .build())
}

/// Whether spans are exported. Without that, skip making them on busy paths.
pub fn tracing_enabled() -> bool {
    TRACER.get().is_some()
}

/// Makes a span that has not been entered yet a child of a W3C `traceparent`. An empty or malformed one starts a new trace.
pub fn continue_trace(span: &Span, traceparent: &str) {
    if tracing_enabled() && !traceparent.is_empty() {
        let carrier = HashMap::from([(HEADER.to_owned(), traceparent.to_owned())]);
        // This fails only for a disabled span, which nobody will see.
        let _ = span.set_parent(TraceContextPropagator::new().extract(&carrier));
    }
}

/// The `traceparent` under which another process continues `span`; empty when tracing is off.
pub fn traceparent(span: &Span) -> String {
    let mut carrier = HashMap::new();
    if tracing_enabled() {
        TraceContextPropagator::new().inject_context(&span.context(), &mut carrier);
    }
    carrier.remove(HEADER).unwrap_or_default()
}

/// Adds a child span for a phase that is already over.
pub fn record_phase(parent: &Span, name: &'static str, start: SystemTime, duration: Duration) {
    if let Some(tracer) = TRACER.get().filter(|_| !parent.is_disabled()) {
        let builder = SpanBuilder::from_name(name).with_start_time(start);
        builder.start_with_context(tracer, &parent.context()).end_with_timestamp(start + duration);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_level_is_refused_instead_of_silencing_the_log() {
        let level = |text| log_filter(text).ok().and_then(|filter| filter.max_level_hint());
        assert_eq!(level("WARNING"), Some(LevelFilter::WARN));
        assert_eq!(level("critical"), Some(LevelFilter::ERROR));
        assert_eq!(level("INFO, baton_router=debug"), Some(LevelFilter::DEBUG));
        assert!(["inf", "", "info,verbose", "baton=loud"].into_iter().all(|text| log_filter(text).is_err()));
    }
}
