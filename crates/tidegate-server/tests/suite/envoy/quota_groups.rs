//! Descriptors with `quota_mode` in Envoy's files, grouped by backend and model.

use serde_json::{Value, json};

use super::{assert_steps, build_request, on_each_store_with, send_request, serve_shop};

const LARGE: &str = "backend_name=a,model_name_override=large";
const SMALL: &str = "backend_name=b,model_name_override=small";

/// Returns the descriptors of a model's quota of 100 and of a tenant's quota of 2 inside it.
fn build_descriptors(model: &str) -> String {
    format!("{model} {model},tenant=acme")
}

#[test]
fn a_group_is_exhausted_when_any_of_its_descriptors_is() {
    on_each_store_with("", |server| {
        let large = &*build_descriptors(LARGE);
        let both = &*format!("{large} {} unknown=a", build_descriptors(SMALL));
        let steps = [
            (large, "200 99/100 1/2"),
            (large, "200 98/100 0/2"),
            (large, "429 98/100 !0/2"),
            (both, "200 98/100 !0/2 99/100 1/2 -"),
            (both, "200 98/100 !0/2 98/100 0/2 -"),
            (both, "429 98/100 !0/2 98/100 !0/2 -"),
        ];
        assert_steps(server, "shop", &steps);
    });
}

#[test]
fn response_lists_the_backends_with_remaining_quota() {
    let (server, _directory) = serve_shop("");
    let large = json!({ "backend_name": "a", "model_name_override": "large" });
    let small = json!({ "backend_name": "b", "model_name_override": "small" });
    assert_steps(&server, "shop", &[(&build_descriptors(LARGE), "200 99/100 1/2")]);
    let both = build_request("shop", &[LARGE, SMALL].map(build_descriptors).join(" "));
    for expected in [json!([large, small]), json!([small]), json!([])] {
        assert_eq!(server.post("/json", &both).1["dynamicMetadata"]["passedBackends"], expected);
    }
    assert_eq!(
        server.post("/json", build_request("shop", "user=ann")).1["dynamicMetadata"],
        Value::Null
    );
}

#[test]
fn an_override_stays_in_its_group() {
    let (server, _directory) = serve_shop("");
    let mut request = build_request("shop", &format!("{LARGE} {SMALL}"));
    request["descriptors"][0]["limit"] = json!({ "requestsPerUnit": 1, "unit": "YEAR" });
    assert_eq!(send_request(&server, &request), "200 0/1 99/100");
    assert_eq!(send_request(&server, &request), "200 !0/1 98/100");
}

#[test]
fn a_late_charge_counts_in_a_group_that_it_exhausts() {
    let (server, _directory) = serve_shop("");
    let mut request = build_request("shop", &format!("{LARGE} {SMALL}"));
    for (cost, expected) in [(101, "200 !100/100 99/100"), (0, "200 !0/100 98/100")] {
        request["descriptors"][0]["hitsAddend"] = cost.into();
        assert_eq!(send_request(&server, &request), expected);
    }
}
