//! A byte-order mark or CRLF does not change a rules file's behavior, an error's position is inside
//! the file, and every policy that loads can serve checks.
#![cfg_attr(fuzzing, no_main)]

use arbitrary::{Result, Unstructured};
use tidegate::Check;
use tidegate::config::{Config, ConfigError, Reader};
use tidegate_fuzz::{build_gate, decide, generate_text, target};

const DICTIONARY: &str = "\n|\n  - |\n    |: |, |{ | }|[|]|&a |*a|<<: |!!str |${A}|${B:-|é|\
    rules: [{ name: a, by: ip, limit: 1/1s, | }]|defaults: |exempt: |deny: |identity: |store: |\
    server: |response: |enabled: |name: |by: |limit: |match: |except: |missing: |group: |cost: |\
    plans: |algorithm: |refill: |timezone: |charge_on: |engine: |shadow: |on_failure: |headers: |\
    ban: { after: 1/1m, for: 1m }|forget: |ipv6_prefix: |trusted_proxies: |max_keys: |timeout: |\
    path|ip|route|param.id|lower(user)|global|by-name|skip|shared|leased|interval|leaky-bucket|\
    sliding-window-log|'/a/{id}/**'|10.0.0.0/8|5/month|2 concurrent|unlimited|Asia/Tokyo|true|\
    null|4xx|1e3|0x10|18446744073709551615";

target!(fuzz_rules_file);

fn fuzz_rules_file(input: &mut Unstructured<'_>) -> Result<()> {
    let yaml = generate_text(input, DICTIONARY)?.replace('\r', "");
    let reader = Reader::default().variables(|name| (name == "A").then(|| "1".into()));
    let result = reader.yaml(&yaml);
    let windows_result = reader.yaml(&format!("\u{feff}{}", yaml.replace('\n', "\r\n")));
    assert_eq!(
        result.as_ref().ok().map(describe_behavior),
        windows_result.as_ref().ok().map(describe_behavior),
        "{yaml:?}"
    );
    if let Some((line, _)) = result.as_ref().err().and_then(ConfigError::position) {
        assert!((1..=yaml.lines().count() as u64 + 1).contains(&line), "{yaml:?}: {result:?}");
    }
    Ok(())
}

/// Formats each rule's limits and the decisions of a few checks.
fn describe_behavior(config: &Config) -> Vec<String> {
    let policy = &config.policy;
    let gate = build_gate(policy.clone());
    let mut check = Check::new();
    for name in policy.attributes() {
        check.set(name, "1");
    }
    let check = check.with("ip", "2001:db8::1").with("path", "/a/1/b");
    let by_name = policy.rules().iter().flat_map(|rule| {
        let decide = || decide(&gate, &check.clone().rule(rule.name()));
        [decide(), decide()].map(|result| {
            let outcome = result
                .map(|decision| (decision.reason(), decision.remaining(), decision.retry_after()));
            format!("{} {:?} {outcome:?}", rule.name(), rule.limit())
        })
    });
    by_name
        .chain([format!("{:?}", decide(&gate, &check).map(|decision| decision.reason()))])
        .collect()
}
