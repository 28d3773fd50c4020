//! Envoy's files behave as they do in envoyproxy/ratelimit, on every store.

use serde_json::{Value, json};
use tidegate_testkit::wait_until;

use super::{assert_steps, build_request, on_each_store_with, send_request, serve_shop};
use crate::harness::{Server, assert_bad_request};

fn on_each_store(scenario: impl Fn(&Server)) {
    on_each_store_with("", scenario);
}

fn assert_steps_on_each_store(steps: &[(&str, &str)]) {
    on_each_store(|server| assert_steps(server, "shop", steps));
}

/// Builds a request, and adds `fields` to its first descriptor.
fn build_request_with(descriptors: &str, fields: Value) -> Value {
    let mut request = build_request("shop", descriptors);
    let first = request["descriptors"][0].as_object_mut().unwrap();
    first.extend(fields.as_object().unwrap().clone());
    request
}

#[test]
fn entry_matches_by_value_then_first_wildcard_then_key() {
    assert_steps_on_each_store(&[
        ("user=ann", "200 1/2"),
        ("user=ann", "200 0/2"),
        ("user=ann", "429 !0/2"),
        ("user=bob", "200 1/2"),
        ("user=", "200 1/2"),
        ("user=vip", "200 4/5"),
        ("user=VIP", "200 1/2"),
        ("user=007", "200 6/7"),
        ("user=true", "200 7/8"),
        ("user=monitor", "200 -"),
        ("user=blocked", "429 !0/0"),
        ("user=internal", "200 4294967295"),
        ("unknown=ann", "200 -"),
        ("path=/a/exact", "200 12/13"),
        ("path=/a/", "200 10/11"),
        ("path=/a/b/c", "200 10/11"),
        ("path=abba", "200 13/14"),
        ("path=/x/ab/y/ba", "200 13/14"),
        ("path=aba", "200 9/10"),
    ]);
}

#[test]
fn only_the_node_of_the_last_entry_limits_and_nothing_backtracks() {
    assert_steps_on_each_store(&[
        ("tenant=t1,method=GET", "200 20/21"),
        ("tenant=t1", "200 19/20"),
        ("tenant=t1,method=GET,user=ann", "200 -"),
        ("method=GET,tenant=t1", "200 -"),
        ("tenant=acme,method=POST", "200 21/22"),
        ("tenant=acme,method=GET", "200 -"),
        ("tenant=acme", "200 -"),
        // If they were joined only by `_`, these two would share a counter.
        ("tenant=a,method=b_method_c", "200 20/21"),
        ("tenant=a_method_b,method=c", "200 20/21"),
    ]);
}

#[test]
fn share_threshold_joins_a_wildcards_values_at_its_level_and_below() {
    assert_steps_on_each_store(&[
        ("tenant=trial-1", "200 22/23"),
        ("tenant=trial-2", "200 21/23"),
        ("tenant=trial-1,method=GET", "200 23/24"),
        ("tenant=trial-2,method=GET", "200 22/24"),
        ("tenant=trial-2,method=PUT", "200 23/24"),
    ]);
}

#[test]
fn refused_request_is_not_charged() {
    assert_steps_on_each_store(&[
        ("user=ann user=ann path=/", "200 0/2 0/2 9/10"),
        ("path=/ user=monitor user=ann", "429 9/10 - !0/2"),
        ("path=/", "200 8/10"),
    ]);
}

#[test]
fn replaces_skips_the_named_limit_within_one_request() {
    assert_steps_on_each_store(&[
        ("user=ann export=csv", "200 - 29/30"),
        ("backup=all user=ann", "200 4294967295 -"),
        ("user=vip export=csv", "200 4/5 28/30"),
        ("user=ann", "200 1/2"),
    ]);
}

#[test]
fn shadow_mode_counts_and_shows_in_metrics_but_is_not_inherited() {
    on_each_store(|server| {
        let steps = [
            ("beta=s3cret", "200 0/1"),
            ("beta=s3cret user=ann", "200 0/1 1/2"),
            ("beta=s3cret,method=GET", "200 0/1"),
            ("beta=s3cret,method=GET", "429 !0/1"),
        ];
        assert_steps(server, "shop", &steps);
        let metrics = server.get("/metrics").1;
        for line in [
            r#"{rule="envoy:shop.beta:shadow",outcome="would_refuse"} 1"#,
            r#"{rule="envoy:shop.beta.method",outcome="refused"} 1"#,
            r#"{rule="envoy:shop.user:general",outcome="passed"} 1"#,
        ] {
            assert!(metrics.contains(line), "no {line} in\n{metrics}");
        }
        assert!(!metrics.contains("s3cret") && !metrics.contains("vip"));
    });
}

#[test]
fn audit_log_has_a_digest_instead_of_the_refused_value() {
    let (server, _directory) = serve_shop("");
    assert_steps(&server, "shop", &[("user=s3cret user=s3cret user=s3cret", "429 !2/2 !2/2 !2/2")]);
    let log = || server.get_as_admin("/api/rate-limit/audit?format=jsonl").1;
    wait_until(|| log().contains("envoy:shop.user:general"));
    assert!(log().contains("sha256:") && !log().contains("s3cret"), "{}", log());
}

#[test]
fn quotas_refuse_only_when_all_are_exhausted() {
    assert_steps_on_each_store(&[
        ("model=large model=small path=/", "200 0/1 1/2 9/10"),
        ("model=large", "429 !0/1"),
        ("model=large model=small user=blocked", "429 !0/1 1/2 !0/0"),
        ("model=large model=small path=/", "200 !0/1 0/2 8/10"),
        ("model=large model=small path=/", "429 !0/1 !0/2 8/10"),
    ]);
}

#[test]
fn the_metadata_of_descriptors_that_pass_is_merged() {
    let (server, _directory) = serve_shop("");
    for metadata in [
        json!({ "backend": "large", "open": { "large": true, "small": [1.0, null] } }),
        json!({ "backend": "small", "open": { "small": [1.0, null] } }),
        Value::Null,
    ] {
        let (_, response) = server.post("/json", build_request("shop", "model=large model=small"));
        assert_eq!(response["dynamicMetadata"]["metadata"], metadata);
    }
}

#[test]
fn descriptor_cost_overrides_the_request_cost_and_can_be_refunded() {
    on_each_store(|server| {
        let send_with_cost = |cost: u32, mut request: Value| {
            request["hitsAddend"] = cost.into();
            send_request(server, &request)
        };
        let refund = |cost: u64| json!({ "hits_addend": cost, "isNegativeHits": true });
        for (cost, descriptors, first, expected) in [
            (0, "path=/", json!({}), "200 9/10"),
            (3, "path=/ user=vip", json!({}), "200 6/10 2/5"),
            (2, "path=/ user=vip", json!({ "hitsAddend": "5" }), "200 1/10 0/5"),
            (1, "user=vip", json!({ "hitsAddend": 0 }), "200 0/5"),
            (2, "path=/", json!({}), "429 !1/10"),
            (1, "path=/", refund(4), "200 5/10"),
            (1, "path=/ user=vip", refund(1), "429 6/10 !0/5"),
            (1, "path=/ user=ann", refund(u64::MAX), "200 10/10 1/2"),
            (1, "user=blocked", refund(1), "200 0/0"),
            (11, "path=/", json!({}), "429 !10/10"),
            (1, "path=/", json!({ "hitsAddend": u64::MAX }), "429 !0/10"),
        ] {
            assert_eq!(
                send_with_cost(cost, build_request_with(descriptors, first)),
                expected,
                "{descriptors}"
            );
        }
    });
}

#[test]
fn an_override_replaces_the_limit_and_is_never_a_shadow() {
    on_each_store(|server| {
        let send_with_limit = |count: u32, descriptors| {
            let limit = json!({ "limit": { "requestsPerUnit": count, "unit": "YEAR" } });
            send_request(server, &build_request_with(descriptors, limit))
        };
        assert_steps(server, "shop", &[("user=ann", "200 1/2")]);
        assert_eq!(send_with_limit(9, "user=ann"), "200 7/9");
        for descriptors in ["beta=x", "unknown=x", "user=internal", "user=monitor"] {
            assert_eq!(
                [1, 1].map(|count| send_with_limit(count, descriptors)),
                ["200 0/1", "429 !0/1"]
            );
        }
        assert_eq!(send_with_limit(0, "unknown=y"), "429 !0/0");
    });
}

#[test]
fn an_override_has_a_period_of_several_units() {
    let (server, _directory) = serve_shop("");
    for (unit, multiplier, period_seconds) in
        [("SECOND", 36_000_000, 36_000_000), ("WEEK", 99, 59_875_200)]
    {
        let limit = json!({ "requestsPerUnit": 1, "unit": unit, "unitMultiplier": multiplier });
        let request = build_request_with("unknown=a", json!({ "limit": limit }));
        assert_eq!(send_request(&server, &request), "200 0/1");
        let (status, response) = server.post("/json", &request);
        assert_eq!((status, &response["statuses"][0]["currentLimit"]), (429, &limit));
        let reset = response["statuses"][0]["durationUntilReset"].as_str().unwrap();
        let seconds: i64 = reset.trim_end_matches('s').parse().unwrap();
        let expected = period_seconds - jiff::Timestamp::now().as_second() % period_seconds;
        assert!((seconds - expected).abs() < 30, "{response}");
    }
    for multiplier in [0, u32::MAX] {
        let limit = json!({ "requestsPerUnit": 1, "unit": "YEAR", "unitMultiplier": multiplier });
        assert_bad_request(
            server.post("/json", build_request_with("unknown=a", json!({ "limit": limit }))),
            "`unit_multiplier`",
        );
    }
}

#[test]
fn response_is_proto3_json_with_the_time_until_the_window_ends() {
    let (server, _directory) = serve_shop("");
    for (descriptors, expected) in [
        (
            "user=ann",
            json!({ "code": "OK", "limitRemaining": 1,
                    "currentLimit": { "name": "general", "requestsPerUnit": 2, "unit": "YEAR" } }),
        ),
        ("user=blocked", json!({ "code": "OVER_LIMIT", "currentLimit": { "unit": "YEAR" } })),
    ] {
        let (_, mut response) = server.post("/json", build_request("shop", descriptors));
        let reset = response["statuses"][0].as_object_mut().unwrap().remove("durationUntilReset");
        assert_eq!(response, json!({ "overallCode": expected["code"], "statuses": [expected] }));

        const YEAR: i64 = 365 * 86_400;
        let seconds: i64 = reset.unwrap().as_str().unwrap().trim_end_matches('s').parse().unwrap();
        let now = jiff::Timestamp::now().as_second();
        assert!((seconds - (YEAR - now % YEAR)).abs() < 30, "{seconds}");
    }
    assert_eq!(server.get("/healthcheck"), (200, "OK".into()));
}

#[test]
fn invalid_input_names_the_cause_and_charges_nothing() {
    let (server, _directory) = serve_shop("");
    let second = |descriptor: Value| {
        let mut request = build_request("shop", "user=ann");
        request["descriptors"].as_array_mut().unwrap().push(descriptor);
        request.to_string()
    };
    let entries = json!([{ "key": "user" }]);
    for (body, cause) in [
        ("{".into(), "expected a RateLimitRequest"),
        ("{} {}".into(), "trailing"),
        (r#"{"domian":"shop"}"#.into(), "domian"),
        (build_request("", "user=ann").to_string(), "`domain` is empty"),
        (r#"{"domain":"shop"}"#.into(), "`descriptors` must have 1 to 1000"),
        (build_request("shop", &["user=ann"; 1_001].join(" ")).to_string(), "1 to 1000"),
        (build_request("shop", &["user=ann"; 65].join(",")).to_string(), "at most 64"),
        (second(json!({ "entries": entries, "limit": {} })), "descriptors[1]: `limit` needs"),
    ] {
        assert_bad_request(server.post("/json", body), cause);
    }
    assert_steps(&server, "shop", &[("user=ann", "200 1/2")]);
}

#[test]
fn the_largest_request_is_one_decision() {
    on_each_store(|server| {
        let users: Vec<_> = (1_000..2_000).map(|index| format!("user={index}")).collect();
        let result = send_request(server, &build_request("shop", &users.join(" ")));
        assert_eq!(result, format!("200{}", " 1/2".repeat(1_000)));
    });
}
