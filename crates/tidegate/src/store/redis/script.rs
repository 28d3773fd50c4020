//! Builds the text of `transact.lua`, and defines its numeric codes for algorithms and actions.

use std::sync::LazyLock;

use crate::clock::MAX_SKEW_MS;

/// The script compares these codes, so their order matters.
#[derive(Clone, Copy, Debug)]
pub enum AlgorithmCode {
    Bucket,
    Interval,
    Window,
    Counter,
    Log,
    Slots,
    Timer,
}

/// The code of an action. The order matters here too.
#[derive(Clone, Copy, Debug)]
pub enum Opcode {
    Charge,
    Look,
    Running,
    Remembered,
    Stopped,
    Overrun,
    Refund,
    Renew,
    Start,
    Reset,
}

/// The number of hits that a refund on a sliding log rewrites at once. It must be even.
const LOG_BLOCK_SIZE: u64 = 64;

/// The script with its constants substituted. Lua has no constants, and each local that a function
/// captures costs an allocation per call.
pub static SCRIPT: LazyLock<String> = LazyLock::new(|| {
    use {AlgorithmCode::*, Opcode::*};
    let sliding_log = format!("(function(...)\n{}\nend)", include_str!("sliding_log.lua"));
    let mut text = include_str!("transact.lua")
        .replace("SLIDING_LOG_MODULE(", &format!("{sliding_log}("))
        .replace("MAX_SKEW_MS", &MAX_SKEW_MS.to_string())
        .replace("BLOCK_SIZE", &LOG_BLOCK_SIZE.to_string());
    for algorithm in [Bucket, Interval, Window, Counter, Log, Slots] {
        text =
            text.replace(&format!("{algorithm:?}").to_uppercase(), &(algorithm as u8).to_string());
    }
    for opcode in [Charge, Look, Running, Remembered, Stopped, Overrun, Refund, Renew, Start, Reset]
    {
        text = text.replace(&format!("{opcode:?}").to_uppercase(), &(opcode as u8).to_string());
    }
    text
});

pub static SCRIPT_HASH: LazyLock<String> =
    LazyLock::new(|| redis::Script::new(&SCRIPT).get_hash().to_owned());
