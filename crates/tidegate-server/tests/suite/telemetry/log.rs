//! The log as JSON.

use serde_json::Value;

use crate::harness::TestDirectory;

fn parse_json_lines(log: &str) -> Vec<Value> {
    log.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

#[test]
fn every_log_line_is_a_json_object() {
    let directory = TestDirectory::with_rules("rules: []");
    let mut server = directory.serve_with("--log-format JSON");
    directory.write("tidegate.yaml", r#""a\"\nb": 1"#);
    let refused: Value =
        serde_json::from_str(&server.wait_for_log("keeping the old rules")).unwrap();
    assert_eq!(refused["level"], "ERROR");
    directory.write("tidegate.yaml", "rules: [{ name: a, by: ip, limit: 1/1s }]");
    assert_eq!(parse_json_lines(&server.wait_for_log("reloaded"))[0]["rules"], 1);
    server.terminate();
    server.wait_for_log("stopped");
    for line in parse_json_lines(&server.log) {
        assert!(line["timestamp"].as_str().unwrap().parse::<jiff::Timestamp>().is_ok());
        assert!(line["message"].is_string(), "{line}");
    }
}

#[test]
fn start_up_error_is_a_json_object() {
    let log =
        TestDirectory::new().run_expecting_error("serve --log-format json --config absent.yaml");
    assert!(
        parse_json_lines(&log)[0]["message"]
            .as_str()
            .unwrap()
            .starts_with("absent.yaml: No such file")
    );
}
