//! Runs the Python and JavaScript client examples from the HTTP API documentation.

use std::fs::read_to_string;

use serde_json::json;

use crate::harness::serve_rules;
use crate::services::{self, ROOT};

#[test]
fn examples_check_hold_and_settle_and_match_the_docs() {
    let documentation = read_to_string(format!("{ROOT}/docs/http-api.md")).unwrap();
    for (program, file) in [("python3", "caller.py"), ("node", "caller.mjs")] {
        let path = format!("{ROOT}/examples/callers/{file}");
        assert!(
            documentation.contains(&read_to_string(&path).unwrap()),
            "the documented {file} differs"
        );

        let run = |rules: &str, run_count: usize| {
            let (server, directory) = serve_rules(&format!("rules: [{rules}]"));
            let mut caller = services::command(program, "", &directory);
            caller.arg(&path).env("TIDEGATE_SERVER", format!("http://{}", server.address));
            let runs = Vec::from_iter((0..run_count).map(|_| caller.output().unwrap()));
            let printed =
                runs.iter().flat_map(|output| [&*output.stdout, &*output.stderr]).flatten();
            let printed = String::from_utf8(printed.copied().collect()).unwrap();
            let peek = server.post("/check", json!({ "key": "alice", "cost": 0 })).1;
            (runs.iter().all(|output| output.status.success()), printed, peek["remaining"].as_u64())
        };
        let limited = |limit| {
            format!("{{ name: a, by: key, limit: {limit}/52w, algorithm: sliding-window-log }}")
        };
        // The check costs 1, and the hold of 20 is settled at 8.
        assert_eq!(run(&limited(50), 1), (true, "allowed\nused 8\n".into(), Some(41)));
        assert_eq!(run(&limited(1), 2), (true, "allowed\nrefused: limit\n".into(), Some(0)));
        assert_eq!(run("", 1), (true, "allowed\nused 8\n".into(), None));
        let (is_success, printed, _) = run("{ name: a, by: tenant, limit: 1/1s }", 1);
        assert!(
            !is_success && printed.contains("Tidegate: 400") && printed.contains("tenant"),
            "{printed}"
        );
    }
}
