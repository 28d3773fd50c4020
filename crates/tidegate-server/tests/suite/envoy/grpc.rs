//! Features of the gRPC port only: headers, deadlines, health and reflection.

use std::time::{Duration, Instant};

use prost::Message;
use prost_types::FileDescriptorProto;
use tidegate_rls::client::RateLimitServiceClient;
use tidegate_rls::{
    Code, Entry, QuotaMode, RateLimitDescriptor, RateLimitRequest, RateLimitResponse,
};
use tidegate_testkit::Redis;
use tonic::Request;
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::{get_grpc_address, parse_descriptors, serve_shop};
use crate::harness::{Server, TIMING_MARGIN};

const SERVICE: &str = "envoy.service.ratelimit.v3.RateLimitService";

fn with_channel(server: &Server, scenario: impl AsyncFnOnce(Channel)) {
    let endpoint = Channel::from_shared(format!("http://{}", get_grpc_address(server))).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { scenario(endpoint.connect().await.unwrap()).await });
}

fn build_request(domain: &str, descriptors: &str) -> RateLimitRequest {
    let entry = |(key, value): (&str, &str)| Entry {
        key: key.to_owned().into(),
        value: value.to_owned().into(),
    };
    let descriptors = parse_descriptors(descriptors).map(|entries| RateLimitDescriptor {
        entries: entries.map(entry).collect(),
        ..Default::default()
    });
    RateLimitRequest {
        domain: domain.into(),
        descriptors: descriptors.collect(),
        ..Default::default()
    }
}

async fn call_service(
    channel: &Channel,
    request: impl tonic::IntoRequest<RateLimitRequest>,
) -> Result<RateLimitResponse, tonic::Status> {
    let mut client = RateLimitServiceClient::new(channel.clone());
    client.should_rate_limit(request).await.map(tonic::Response::into_inner)
}

fn get_header<'a>(response: &'a RateLimitResponse, name: &str) -> Option<&'a str> {
    let header = response.response_headers_to_add.iter().find(|header| header.key == name)?;
    str::from_utf8(&header.value).ok()
}

#[test]
fn refusal_has_retry_after_and_a_body_and_only_native_rules_add_headers_by_default() {
    let rule = "{ name: api, by: user, missing: skip, limit: 2/365d, algorithm: fixed-window }";
    let (server, _directory) = serve_shop(&format!("rules: [{rule}]"));
    with_channel(&server, async |channel| {
        for (remaining, code) in [("1", Code::Ok), ("0", Code::Ok), ("0", Code::OverLimit)] {
            for (domain, has_headers) in [("api", true), ("shop", false)] {
                let response =
                    call_service(&channel, build_request(domain, "path=/ user=ann")).await.unwrap();
                assert_eq!([response.overall_code(), response.statuses[1].code()], [code; 2]);
                assert_eq!(get_header(&response, "x-ratelimit-limit"), has_headers.then_some("2"));
                assert_eq!(
                    get_header(&response, "x-ratelimit-remaining"),
                    has_headers.then_some(remaining)
                );
                let reset = response.statuses[1].duration_until_reset.unwrap().seconds.to_string();
                assert_eq!(
                    get_header(&response, "retry-after"),
                    (code != Code::Ok).then_some(&*reset)
                );
                assert_eq!(response.raw_body.is_empty(), code == Code::Ok);
            }
        }
    });
}

#[test]
fn the_rules_file_chooses_the_headers_and_the_body() {
    let (server, _directory) = serve_shop("response: { headers: [ietf], body: '<p>Later</p>' }");
    with_channel(&server, async |channel| {
        for body in ["", "", "<p>Later</p>"] {
            let response = call_service(&channel, build_request("shop", "user=ann")).await.unwrap();
            let policy = r#""envoy:shop.user:general";q=2;w=31536000"#;
            assert_eq!(get_header(&response, "ratelimit-policy"), Some(policy));
            assert_eq!(
                (get_header(&response, "x-ratelimit-limit"), &*response.raw_body),
                (None, body.as_bytes())
            );
        }
    });
}

#[test]
fn proxy_error_is_a_grpc_error_and_client_error_is_a_refusal() {
    let (server, _directory) = serve_shop("rules: [{ name: api, by: user, limit: 9/52w }]");
    with_channel(&server, async |channel| {
        let error = call_service(&channel, build_request("", "user=ann")).await.unwrap_err();
        assert_eq!(
            (error.code(), error.message()),
            (tonic::Code::InvalidArgument, "`domain` is empty")
        );
        let huge = build_request("shop", &format!("user={}", "a".repeat(1 << 20)));
        assert_eq!(call_service(&channel, huge).await.unwrap_err().code(), tonic::Code::OutOfRange);

        let response =
            call_service(&channel, build_request("api", "user=ann path=/")).await.unwrap();
        assert_eq!((response.overall_code(), response.statuses.len()), (Code::OverLimit, 2));
        assert!(str::from_utf8(&response.raw_body).unwrap().contains("the attribute `user`"));
    });
    assert!(server.get("/metrics").1.contains("tidegate_bad_requests_total 2"));
}

#[test]
fn on_failure_decides_before_the_deadline() {
    for (on_failure, code) in
        [("refuse", Code::OverLimit), ("local", Code::Ok), ("allow", Code::Ok)]
    {
        let redis = Redis::start();
        let store =
            format!("store: {{ url: '{}', timeout: 1m, on_failure: {on_failure} }}", redis.url());
        let (server, _directory) = serve_shop(&store);
        redis.hang();
        with_channel(&server, async |channel| {
            let mut request = build_request("shop", "path=/ model=large model=small");
            request.descriptors[0].is_negative_hits = true;
            let mut request = Request::new(request);
            let started = Instant::now();
            request.set_timeout(Duration::from_secs(6));
            let response = call_service(&channel, request).await.unwrap();
            let store_timeout = Duration::from_secs(3);
            let expected =
                store_timeout - Duration::from_millis(100)..store_timeout + TIMING_MARGIN;
            assert!(expected.contains(&started.elapsed()), "{:?}", started.elapsed());
            assert_eq!(response.overall_code(), code, "{on_failure}");
            let codes: Vec<_> = response.statuses.iter().map(|status| status.code()).collect();
            assert_eq!(codes, [Code::Ok, code, code]);
        });
    }
}

#[test]
fn health_serves_each_service_name_and_reports_shutdown_without_delaying_it() {
    let (mut server, _directory) = serve_shop("");
    let _idle = std::net::TcpStream::connect(get_grpc_address(&server)).unwrap();
    with_channel(&server, async |channel| {
        let mut client = HealthClient::new(channel);
        for service in ["", "ratelimit", SERVICE].map(String::from) {
            let response = client.check(HealthCheckRequest { service }).await.unwrap();
            assert_eq!(response.get_ref().status(), ServingStatus::Serving);
        }
        let mut changes = client.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
        let mut next = async || changes.message().await.unwrap().map(|response| response.status());
        assert_eq!(next().await, Some(ServingStatus::Serving));
        server.terminate();
        assert_eq!([next().await, next().await], [Some(ServingStatus::NotServing), None]);
    });
    server.wait_for_log("stopped");
    assert!(!server.log.contains("unfinished"), "{}", server.log);
}

#[test]
fn reflection_describes_the_service() {
    use tonic_reflection::pb::v1::ServerReflectionRequest;
    use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
    use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
    use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

    let (server, _directory) = serve_shop("");
    with_channel(&server, async |channel| {
        let message_request = Some(MessageRequest::FileContainingSymbol(SERVICE.into()));
        let requests = futures_util::stream::iter([ServerReflectionRequest {
            message_request,
            ..Default::default()
        }]);
        let responses = ServerReflectionClient::new(channel).server_reflection_info(requests).await;
        let response = responses.unwrap().into_inner().message().await.unwrap().unwrap();
        let Some(MessageResponse::FileDescriptorResponse(files)) = response.message_response else {
            panic!("{response:?}");
        };
        let file = FileDescriptorProto::decode(&*files.file_descriptor_proto[0]).unwrap();
        assert_eq!(file.service[0].method[0].name(), "ShouldRateLimit");
    });
}

#[test]
fn every_response_echoes_the_quota_mode() {
    let (server, _directory) = serve_shop("rules: [{ name: api, by: user, limit: 1/1h }]");
    with_channel(&server, async |channel| {
        for mode in [QuotaMode::CheckAndConsume, QuotaMode::Check, QuotaMode::Consume] {
            // The last descriptor lacks the attribute that its rule needs.
            for (domain, descriptors, expected_code) in [
                ("shop", "path=/", Code::Ok),
                ("shop", "user=blocked", Code::OverLimit),
                ("api", "path=/", Code::OverLimit),
            ] {
                let mut request = build_request(domain, descriptors);
                request.set_quota_mode(mode);
                let response = call_service(&channel, request).await.unwrap();
                assert_eq!((response.overall_code(), response.quota_mode()), (expected_code, mode));
            }
        }
        let unknown_mode = RateLimitRequest { quota_mode: 9, ..build_request("shop", "path=/") };
        assert_eq!(
            call_service(&channel, unknown_mode).await.unwrap_err().code(),
            tonic::Code::InvalidArgument
        );
    });
}
