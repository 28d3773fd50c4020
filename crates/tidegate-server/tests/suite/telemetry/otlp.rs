//! The server's spans and metrics, as a collector receives them.

use std::net::TcpListener;
use std::time::{Duration, Instant};

use reqwest::Method;
use serde_json::json;
use tidegate_rls::client::RateLimitServiceClient;
use tidegate_rls::{Entry, RateLimitDescriptor, RateLimitRequest};
use tidegate_testkit::{Redis, find_free_port, make_certificates, wait_until};
use tonic::transport::{Channel, Identity};

use super::collector::Collector;
use super::{block_on, traceparent};
use crate::envoy;
use crate::harness::{Server, TIMING_MARGIN, TestDirectory};

/// How long shutdown waits for the collector.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);
const RULES: &str = "
server: { envoy: { listen: '127.0.0.1:0' } }
rules:
  - { name: api, by: key, missing: shared, limit: 2/52w }
  - { name: trial, by: key, missing: shared, limit: 1/52w, shadow: true }";

fn serve(settings: &str, variables: &[(&str, &str)]) -> (Server, TestDirectory) {
    let directory = TestDirectory::with_rules(&format!("{settings}{RULES}"));
    (Server::start(directory.command("serve").envs(variables.iter().copied())), directory)
}

fn post(server: &Server, path: &str, traceparent: &str, body: serde_json::Value) {
    let request = server.request(Method::POST, path).header("traceparent", traceparent);
    assert_eq!(request.json(&body).send().unwrap().status(), 200);
}

fn call_envoy(server: &Server, traceparent: &str) {
    let entries = vec![Entry { key: "key".into(), value: "hunter-envoy".into() }];
    let descriptors = vec![RateLimitDescriptor { entries, ..Default::default() }];
    let mut request = tonic::Request::new(RateLimitRequest {
        domain: "shop".into(),
        descriptors,
        ..Default::default()
    });
    request.metadata_mut().insert("traceparent", traceparent.parse().unwrap());
    let endpoint =
        Channel::from_shared(format!("http://{}", envoy::get_grpc_address(server))).unwrap();
    block_on(async {
        let mut client = RateLimitServiceClient::new(endpoint.connect().await.unwrap());
        client.should_rate_limit(request).await.unwrap();
    });
}

#[test]
fn every_entry_point_continues_its_trace_and_shutdown_flushes_all_spans() {
    let redis = Redis::start();
    for (protocol, store) in [("grpc", "memory"), ("http/protobuf", &redis.url())] {
        let collector = Collector::start();
        let settings = json!({ "otlp_endpoint": collector.url, "otlp_protocol": protocol, "service_name": "edge" });
        let settings = format!("telemetry: {settings}\nstore: {{ url: '{store}', timeout: 10s }}");
        let (server, _directory) = serve(&settings, &[("OTEL_BSP_SCHEDULE_DELAY", "600000")]);
        let check = json!({ "key": "hunter", "attributes": { "path": "/hunter" } });
        post(&server, "/check", &traceparent(1), check.clone());
        post(&server, "/check/batch", &traceparent(2), json!({ "checks": [check, check] }));
        let auth = server.request(Method::GET, "/auth").header("traceparent", traceparent(3));
        let auth = auth.header("x-forwarded-method", "GET").header("x-forwarded-uri", "/hunter");
        assert_eq!(auth.send().unwrap().status(), 200);
        call_envoy(&server, &traceparent(4));
        post(&server, "/check", &traceparent(5).replace("-01", "-00"), check.clone());
        post(&server, "/check", "nonsense", check);
        server.stop();

        let received = collector.received();
        let first = json!({
            "tidegate.allowed": true, "tidegate.outcome": "allowed", "tidegate.rule": "api",
            "tidegate.rules": ["api", "trial"], "tidegate.limit": 2, "tidegate.remaining": 1,
        });
        assert_eq!(received.find_spans(1), [first]);
        let [shadowed, refused] = &*received.find_spans(2) else { panic!("{received:?}") };
        assert_eq!(shadowed["tidegate.shadow"], json!(["trial"]));
        assert_eq!(refused["tidegate.outcome"], "limit");
        assert!(refused["tidegate.retry_after_ms"].as_u64() > Some(0));
        assert_eq!([3, 4, 5].map(|id| received.find_spans(id).len()), [1, 1, 0]);
        let roots = received.spans.iter().filter(|span| span.parent_span_id.is_empty());
        assert_eq!((roots.count(), received.spans.len()), (1, 6));
        assert!(
            received.spans.iter().all(|span| span.start_time_unix_nano < span.end_time_unix_nano)
        );

        for (series, value) in [
            ("tidegate.decisions{outcome=allowed}", 4),
            ("tidegate.decisions{outcome=limit}", 3),
            ("tidegate.rule_checks{outcome=would_refuse,rule=trial}", 4),
            ("tidegate.decision_duration", 7),
            ("tidegate.open_leases", 0),
            ("tidegate.rules", 2),
            ("tidegate.rules_error", 0),
        ] {
            assert_eq!(
                received.metrics.get(series),
                Some(&value),
                "{series}: {:?}",
                received.metrics
            );
        }
        assert!(received.resources.iter().all(|resource| resource["service.name"] == "edge"));
        assert!(!format!("{received:?}").contains("hunter"));
    }
}

#[test]
fn standard_variables_enable_export_and_override_the_file() {
    let (file_collector, variable_collector) = (Collector::start(), Collector::start());
    let in_file =
        format!("telemetry: {{ otlp_endpoint: '{}', service_name: file }}", file_collector.url);
    let variables = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*variable_collector.url),
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-api-key=hunter"),
        ("OTEL_SERVICE_NAME", "shop"),
        ("OTEL_RESOURCE_ATTRIBUTES", "region=north"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "50"),
        ("OTEL_TRACES_SAMPLER", "parentbased_always_off"),
        ("TIDEGATE_LOG", "debug"),
    ];
    for (settings, protocol) in [("", ""), (&in_file, "grpc")] {
        let protocol = [("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)];
        let (mut server, _directory) = serve(settings, &[&variables[..], &protocol].concat());
        server.check("{}");
        post(&server, "/check", &traceparent(1), json!({}));
        wait_until(|| {
            variable_collector.received().metrics.get("tidegate.decision_duration") == Some(&2)
        });
        server.terminate();
        server.wait_for_log("stopped");
        assert!(server.log.contains("sending traces to") && !server.log.contains("hunter"));

        let received = std::mem::take(&mut *variable_collector.received());
        assert_eq!(received.spans.len(), 1);
        let is_grpc = received.headers[0]["content-type"] == "application/grpc";
        assert_eq!(is_grpc, !settings.is_empty());
        assert!(received.headers.iter().all(|headers| headers["x-api-key"] == "hunter"));
        let resource = &received.resources[0];
        assert_eq!([&resource["service.name"], &resource["region"]], ["shop", "north"]);
        assert!(resource["service.instance.id"].is_string());
    }

    let (server, _directory) = serve(&in_file, &[("OTEL_SDK_DISABLED", "true")]);
    server.check("{}");
    server.stop();
    assert!(file_collector.received().headers.is_empty());
}

#[test]
fn tls_requires_a_trusted_certificate() {
    let directory = TestDirectory::new();
    make_certificates(&directory.path(""));
    let read = |name| std::fs::read(directory.path(name)).unwrap();
    let collector = Collector::with_tls(Identity::from_pem(read("leaf.pem"), read("leaf.key")));
    for (authority, spans) in [("stranger.pem", 0), ("ca.pem", 1)] {
        let authority = directory.path(authority);
        let settings = format!("telemetry: {{ otlp_endpoint: '{}' }}", collector.url);
        let (server, _directory) =
            serve(&settings, &[("SSL_CERT_FILE", authority.to_str().unwrap())]);
        server.check("{}");
        server.stop();
        assert_eq!(collector.received().spans.len(), spans);
    }
}

#[test]
fn unresponsive_collector_blocks_neither_decisions_nor_shutdown() {
    // This listener accepts connections and never responds, and the export timeout is ten minutes.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let variables = [("OTEL_EXPORTER_OTLP_TIMEOUT", "600000"), ("OTEL_BSP_SCHEDULE_DELAY", "1")];
    let ports = [silent.local_addr().unwrap().port(), find_free_port()];
    let assert_not_blocked = |port, protocol| {
        let url = format!("http://127.0.0.1:{port}");
        let settings = json!({ "otlp_endpoint": url, "otlp_protocol": protocol });
        let (server, _directory) = serve(&format!("telemetry: {settings}"), &variables);
        // This is twice the capacity of the span queue.
        for _ in 0..5 {
            let batch = json!({ "checks": vec![json!({}); 1_000] });
            let started = Instant::now();
            post(&server, "/check/batch", &traceparent(1), batch);
            assert!(started.elapsed() < FLUSH_TIMEOUT, "a batch took {:?}", started.elapsed());
        }
        let started = Instant::now();
        server.stop();
        let elapsed = started.elapsed();
        assert!(elapsed < FLUSH_TIMEOUT + TIMING_MARGIN, "shutdown took {elapsed:?}");
    };
    std::thread::scope(|scope| {
        for (port, protocol) in
            ports.into_iter().flat_map(|port| [(port, "grpc"), (port, "http/protobuf")])
        {
            scope.spawn(move || assert_not_blocked(port, protocol));
        }
    });
}

#[test]
fn an_outage_is_logged_once_and_sending_resumes_after_it() {
    ["grpc", "http/protobuf"].into_iter().for_each(assert_recovers_from_outage);
}

fn assert_recovers_from_outage(protocol: &str) {
    let port = find_free_port();
    let settings = format!("telemetry: {{ otlp_endpoint: 'http://127.0.0.1:{port}' }}");
    let variables = [
        ("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "10"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "1000"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
    ];
    let (mut server, _directory) = serve(&settings, &variables);
    post(&server, "/check/batch", &traceparent(1), json!({ "checks": vec![json!({}); 3] }));
    while server.log.matches("dropping").count() < 2 {
        server.wait_for_log("dropping");
    }
    // Allow more exports to fail, none of which may be logged.
    std::thread::sleep(Duration::from_secs(1));

    let collector = Collector::on_port(port);
    wait_until(|| {
        post(&server, "/check", &traceparent(2), json!({}));
        !collector.received().find_spans(2).is_empty()
    });
    while server.log.matches("the collector accepts").count() < 2 {
        server.wait_for_log("again");
    }
    let errors = server.log.lines().filter(|line| line.contains("ERROR"));
    let causes = Vec::from_iter(errors.map(|line| line.contains("Connection refused")));
    assert_eq!(causes, [true; 2], "{}", server.log);
}

#[test]
fn a_denied_request_has_no_rules_in_its_span() {
    let collector = Collector::start();
    let settings =
        format!("deny: {{ key: eve }}\ntelemetry: {{ otlp_endpoint: '{}' }}", collector.url);
    let (server, _directory) = serve(&settings, &[]);
    post(&server, "/check", &traceparent(1), json!({ "key": "eve" }));
    server.stop();
    let denied = json!({ "tidegate.allowed": false, "tidegate.outcome": "denied" });
    assert_eq!(collector.received().find_spans(1), [denied]);
}

#[test]
fn invalid_setting_is_named_but_not_quoted() {
    for (section, cause) in [
        ("{ otlp_endpoint: 'hunter:4317' }", "otlp_endpoint: write a URL"),
        ("{ otlp_endpoint: 'https://me:hunter@localhost' }", "OTEL_EXPORTER_OTLP_HEADERS"),
        ("{ otlp_protocol: udp }", "http/protobuf"),
    ] {
        let error = TestDirectory::with_rules(&format!("telemetry: {section}"))
            .run_expecting_error("validate");
        assert!(error.contains(cause) && !error.contains("hunter"), "{error}");
    }
    let directory = TestDirectory::with_rules("telemetry: { otlp_endpoint: 'http://127.0.0.1:1' }");
    let mut command = directory.command("serve --listen 127.0.0.1:0");
    let output = command.env("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Bearer hunter").output();
    let error = String::from_utf8(output.unwrap().stderr).unwrap();
    assert!(error.contains("HEADERS: header 1 cannot") && !error.contains("hunter"), "{error}");

    let (server, _directory) = serve("telemetry: { otlp_endpoint: '${COLLECTOR:-}' }", &[]);
    assert!(!server.log.contains("sending"));
}
