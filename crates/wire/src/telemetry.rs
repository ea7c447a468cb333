//! Writes logs to standard error, and sends traces over OTLP.

use std::collections::HashMap;
use std::env;
use std::io::{IsTerminal, stderr};
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use clap::{Args, ValueEnum};
use opentelemetry::Key;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanBuilder, TracerProvider};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::resource::{EnvResourceDetector, ResourceDetector};
use opentelemetry_sdk::trace::{Sampler, SdkTracer, SdkTracerProvider};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::{LevelFilter, filter_fn};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer, fmt};

use crate::{SetupError, root_cause};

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
    /// Send traces to this OTLP/gRPC receiver, such as http://localhost:4317 [default: OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(long, env = "BATON_OTLP_ENDPOINT", value_name = "URL")]
    pub otlp_endpoint: Option<String>,
    /// The share of requests to trace, among those whose caller has not decided [default: OTEL_TRACES_SAMPLER, or 1]
    #[arg(long, env = "BATON_TRACE_RATIO", value_name = "0..1")]
    pub trace_ratio: Option<f64>,
}

/// Sends the spans that are still queued when dropped. Drop it while the runtime is alive.
#[must_use]
pub struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    /// Call once per process, inside a multi-threaded tokio runtime. `service` is its default name in traces.
    pub fn start(args: &TelemetryArgs, service: &'static str) -> Result<Self, SetupError> {
        let filter = log_filter(&args.log_level)?;
        if args.trace_ratio.is_some_and(|ratio| !(0.0..=1.0).contains(&ratio)) {
            return Err(SetupError("--trace-ratio must be between 0 and 1".into()));
        }
        let logs = fmt::layer().with_writer(stderr);
        let logs = match args.log_format {
            LogFormat::Text => logs.with_ansi(stderr().is_terminal()).with_target(false).boxed(),
            LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).boxed(),
        };
        let export = |url: &str| provider(url, args.trace_ratio, service);
        let (provider, export_error) = match &args.otlp_endpoint {
            Some(url) => (Some(export(url).map_err(|cause| SetupError(format!("--otlp-endpoint: {cause}")))?), None),
            // These variables are often set for a whole host, so a receiver that cannot be used stops nothing.
            None => match standard_endpoint(variable).and_then(|url| url.as_deref().map(export).transpose()) {
                Ok(provider) => (provider, None),
                Err(cause) => (None, Some(cause)),
            },
        };
        let traces = provider.as_ref().map(|provider| {
            let tracer = TRACER.get_or_init(|| provider.tracer("baton")).clone();
            // The exporter's own HTTP/2 spans would feed back into it.
            let ours = filter_fn(|metadata| metadata.target().starts_with("baton"));
            let layer = tracing_opentelemetry::layer().with_tracer(tracer);
            layer.with_location(false).with_threads(false).with_tracked_inactivity(false).with_filter(ours)
        });
        let subscriber = tracing_subscriber::registry().with(logs.with_filter(filter)).with(traces);
        subscriber.try_init().map_err(|error| SetupError::new("logging", &error))?;
        if let Some(cause) = export_error {
            tracing::warn!("no traces are sent to the receiver that the OTEL_EXPORTER_OTLP variables name: {cause}");
        }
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

/// Parses `--log-level`, which also takes Python's level names. `EnvFilter` alone would take any unknown word for a
/// module's name, and silence all else.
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

/// OpenTelemetry takes an empty variable for an unset one.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The receiver that OpenTelemetry's own variables send traces to.
fn standard_endpoint(variable: impl Fn(&str) -> Option<String>) -> Result<Option<String>, String> {
    let otlp = |setting: &str| {
        variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{setting}"))
            .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{setting}")))
    };
    let disabled = variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let exported = variable("OTEL_TRACES_EXPORTER").is_none_or(|names| names.to_lowercase().contains("otlp"));
    if disabled || !exported {
        return Ok(None);
    }
    match (otlp("ENDPOINT"), otlp("PROTOCOL")) {
        (Some(_), Some(protocol)) if !protocol.eq_ignore_ascii_case("grpc") => {
            Err(format!("its protocol is {protocol:?}, and only grpc is supported"))
        }
        (endpoint, _) => Ok(endpoint),
    }
}

fn provider(url: &str, ratio: Option<f64>, service: &'static str) -> Result<SdkTracerProvider, String> {
    if !url.starts_with("http://") {
        return Err("expected http://HOST:PORT".into());
    }
    let exporter = SpanExporter::builder().with_tonic().with_endpoint(url).build();
    // The SDK reads the variables for the sampler and the resource by itself.
    let mut provider = SdkTracerProvider::builder().with_batch_exporter(exporter.map_err(|error| root_cause(&error))?);
    if let Some(ratio) = ratio {
        provider = provider.with_sampler(Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(ratio))));
    }
    let among_attributes = EnvResourceDetector::new().detect().get(&Key::from_static_str("service.name"));
    let name = variable("OTEL_SERVICE_NAME").or(among_attributes.map(|name| name.to_string()));
    let resource = Resource::builder().with_service_name(name.unwrap_or_else(|| service.to_owned()));
    Ok(provider.with_resource(resource.build()).build())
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

/// The `traceparent` under which another process continues `span`. It is empty when tracing is off.
pub fn traceparent(span: &Span) -> String {
    let mut carrier = HashMap::new();
    if tracing_enabled() {
        TraceContextPropagator::new().inject_context(&span.context(), &mut carrier);
    }
    carrier.remove(HEADER).unwrap_or_default()
}

/// Adds a child span for a phase that is already over.
pub fn record_phase(parent: &Span, name: &'static str, start: SystemTime, duration: Duration) {
    if let Some(tracer) = TRACER.get()
        && !parent.is_disabled()
    {
        let builder = SpanBuilder::from_name(name).with_start_time(start);
        builder.start_with_context(tracer, &parent.context()).end_with_timestamp(start + duration);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_standard_variables_name_a_receiver_unless_they_turn_tracing_off() {
        let with = |extra: &[(&str, &str)]| {
            let general = [("OTEL_EXPORTER_OTLP_ENDPOINT", "http://general:4317")];
            let variables: HashMap<_, _> = general.iter().chain(extra).copied().collect();
            standard_endpoint(|name| variables.get(name).map(|&value| value.to_owned()))
        };
        assert_eq!(standard_endpoint(|_| None), Ok(None));
        assert_eq!(with(&[("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")]), Ok(Some("http://general:4317".into())));
        assert_eq!(with(&[("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://own:1")]), Ok(Some("http://own:1".into())));
        assert_eq!(with(&[("OTEL_SDK_DISABLED", "TRUE")]), Ok(None));
        assert_eq!(with(&[("OTEL_TRACES_EXPORTER", "none")]), Ok(None));
        assert!(with(&[("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")]).unwrap_err().contains("http/protobuf"));
    }

    #[test]
    fn a_misspelt_level_is_refused_instead_of_silencing_the_log() {
        let level = |text| log_filter(text).ok().and_then(|filter| filter.max_level_hint());
        assert_eq!(level("WARNING"), Some(LevelFilter::WARN));
        assert_eq!(level("critical"), Some(LevelFilter::ERROR));
        assert_eq!(level("INFO, baton_router=debug"), Some(LevelFilter::DEBUG));
        assert!(["inf", "", "info,verbose", "baton=loud"].into_iter().all(|text| log_filter(text).is_err()));
    }
}
