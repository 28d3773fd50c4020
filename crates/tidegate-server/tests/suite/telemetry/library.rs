//! An application's spans and metrics. They are tested here to share the collector.

use axum::Router;
use axum::body::Body;
use axum::http::Request;
use axum::routing::get;
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::trace::SdkTracerProvider;
use tidegate::telemetry::{Telemetry, TelemetrySettings};
use tidegate::{Check, Gate, RateLimited, rate_limit};
use tidegate_testkit::wait_until;
use tower_service::Service;

use super::collector::{Collector, to_json};
use super::{block_on, traceparent};

#[rate_limit("5/1h", name = "codes", key = user, gate = gate)]
async fn send_code(gate: &Gate, user: &str) -> Result<(), RateLimited> {
    Ok(())
}

#[test]
fn middleware_and_the_attribute_join_the_trace() {
    let collector = Collector::start();
    let rules = format!(
        "telemetry: {{ otlp_endpoint: '{}' }}\nrules: [{{ name: api, by: path, limit: 1/52w }}]",
        collector.url
    );
    block_on(async {
        let gate = Gate::from_yaml(&rules).await.unwrap();
        let mut app = Router::new().route("/hunter", get("Hello")).layer(gate.layer());
        let mut send_request = |number| {
            let request = Request::get("/hunter").header("traceparent", traceparent(number));
            app.call(request.body(Body::empty()).unwrap())
        };
        assert_eq!(send_request(1).await.unwrap().status(), 200);

        // The application's current span takes precedence over the header.
        let header = traceparent(2);
        let application_trace =
            gate.incoming_trace(|name| (name == "traceparent").then_some(header.as_bytes()));
        let handling = async {
            assert_eq!(send_request(3).await.unwrap().status(), 429);
            send_code(&gate, "hunter").await.unwrap();
        };
        application_trace.unwrap().over(handling).await;
        gate.shutdown().await;
        assert!(!gate.check(&Check::new().with("path", "/hunter")).await.unwrap().is_allowed());
    });

    let received = collector.received();
    let rules = |number| {
        Vec::from_iter(received.find_spans(number).iter().map(|span| span["tidegate.rule"].clone()))
    };
    assert_eq!([rules(1), rules(2), rules(3)], [vec!["api"], vec!["api", "codes"], vec![]]);
    assert_eq!(received.metrics["tidegate.rule_checks{outcome=refused,rule=api}"], 1);
    assert_eq!(received.metrics["tidegate.rule_checks{outcome=passed,rule=codes}"], 1);
    assert_eq!(received.resources[0]["service.name"], "tidegate");
    assert!(!format!("{received:?}").contains("hunter"));
}

#[test]
fn each_of_many_rules_has_its_own_series() {
    let collector = Collector::start();
    let rules = (0..1_100).map(|number| format!("\n- {{ name: r{number}, by: ip, limit: 1/1s }}"));
    let rules = String::from_iter(rules);
    let file = format!("telemetry: {{ otlp_endpoint: '{}' }}\nrules:{rules}", collector.url);
    block_on(async { Gate::from_yaml(&file).await.unwrap().shutdown().await });
    let received = collector.received();
    assert_eq!(received.metrics.keys().filter(|series| series.contains("rule=")).count(), 2_200);
}

#[test]
fn a_gate_that_is_dropped_still_sends_its_spans() {
    let collector = Collector::start();
    let settings = TelemetrySettings::default().otlp_endpoint(&collector.url).unwrap();
    block_on(async {
        let gate = Gate::builder().telemetry(Telemetry::otlp(&settings).unwrap()).build();
        assert!(gate.check(&Check::new()).await.unwrap().is_allowed());
    });
    wait_until(|| collector.received().spans.len() == 1);
    assert_eq!(to_json(&collector.received().spans[0].attributes)["tidegate.outcome"], "allowed");
}

#[test]
fn the_applications_own_providers_can_be_used() {
    let collector = Collector::start();
    let url = format!("{}/v1/traces", collector.url);
    let exporter = SpanExporter::builder().with_http().with_endpoint(url).build().unwrap();
    let provider = SdkTracerProvider::builder().with_batch_exporter(exporter).build();
    opentelemetry::global::set_tracer_provider(provider.clone());
    let gate = Gate::builder().telemetry(Telemetry::global()).build();
    assert!(block_on(gate.check(&Check::new())).unwrap().is_allowed());
    provider.shutdown().unwrap();
    assert_eq!(collector.received().spans[0].name, "tidegate.decision");
}
