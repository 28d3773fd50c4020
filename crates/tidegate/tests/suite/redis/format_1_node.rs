//! A node of the first release that wrote format 1: its script, and enough of its protocol to run
//! one operation.

use tidegate_testkit::Redis;

const ALGORITHMS: [&str; 6] = ["BUCKET", "INTERVAL", "WINDOW", "COUNTER", "LOG", "SLOTS"];
const OPCODES: [&str; 10] = [
    "CHARGE",
    "LOOK",
    "RUNNING",
    "REMEMBERED",
    "STOPPED",
    "OVERRUN",
    "REFUND",
    "RENEW",
    "START",
    "RESET",
];
const EXPIRY_MARGIN_MS: u64 = 3_600_000;

/// Runs operations on one counter.
pub struct Format1Node {
    connection: redis::Connection,
    script: redis::Script,
    key: String,
    algorithm: &'static str,
    capacity: u64,
    period_ms: u64,
}

impl Format1Node {
    /// Attaches to the only counter in `redis`, whose algorithm has the script's name `algorithm`.
    pub fn attach(redis: &Redis, algorithm: &'static str, capacity: u64, period_ms: u64) -> Self {
        let mut source = include_str!("../../fixtures/transact-1.lua").to_owned();
        for (index, name) in ALGORITHMS.iter().enumerate().chain(OPCODES.iter().enumerate()) {
            source = source.replace(name, &index.to_string());
        }
        let [key] = redis.counters().try_into().unwrap();
        let connection = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
        Self {
            connection,
            script: redis::Script::new(&source),
            key,
            algorithm,
            capacity,
            period_ms,
        }
    }

    /// Returns the counter's usage at `now_ms`.
    pub fn read_usage(&mut self, now_ms: u64) -> u64 {
        self.run_operation(now_ms, "LOOK", 0, 0)
    }

    pub fn charge(&mut self, now_ms: u64, cost: u64) {
        self.run_operation(now_ms, "CHARGE", cost, 0);
    }

    pub fn refund(&mut self, now_ms: u64, cost: u64, charged_at_ms: u64) {
        self.run_operation(now_ms, "REFUND", cost, charged_at_ms);
    }

    /// Returns the usage in the script's reply.
    fn run_operation(&mut self, now_ms: u64, opcode: &str, cost: u64, charged_at_ms: u64) -> u64 {
        let encode = |number: u64| (number as f64).to_le_bytes();
        let find_index = |names: &[&str], name: &str| {
            names.iter().position(|candidate| *candidate == name).unwrap() as u8
        };
        let Self { capacity, period_ms, .. } = *self;
        let parameters = [capacity, period_ms, capacity, cost, charged_at_ms, 0, cost, 0];
        let program = [
            [now_ms, EXPIRY_MARGIN_MS].map(encode).as_flattened(),
            &1u16.to_le_bytes(),
            &[find_index(&ALGORITHMS, self.algorithm), find_index(&OPCODES, opcode)],
            parameters.map(encode).as_flattened(),
            // The key index, the parameter set and the repeat count.
            [1u16.to_le_bytes(); 3].as_flattened(),
        ]
        .concat();
        let reply: Vec<u8> =
            self.script.key(&self.key).arg(program).invoke(&mut self.connection).unwrap();
        f64::from_le_bytes(reply.as_chunks::<8>().0[3]) as u64
    }
}
