use tidegate::{RateLimited, rate_limit};

type CallResult = Result<(), RateLimited>;

#[rate_limit("5/1M")]
async fn f0() -> CallResult { Ok(()) }

#[rate_limit("5/1m", "9/60s")]
async fn f1() -> CallResult { Ok(()) }

#[rate_limit("5/1m burst 9", algorithm = fixed_window)]
async fn f2() -> CallResult { Ok(()) }

#[rate_limit("5/1m", algorithm = sliding_log)]
async fn f3() -> CallResult { Ok(()) }

#[rate_limit("5/1m", algorithm = fixed_window, refill = interval)]
async fn f4() -> CallResult { Ok(()) }

#[rate_limit("5/1m", kee = 1)]
async fn f5() -> CallResult { Ok(()) }

#[rate_limit("5/1m", cost = 1, cost = 2)]
async fn f6() -> CallResult { Ok(()) }

#[rate_limit("5/1m", by = usr)]
async fn f7() -> CallResult { Ok(()) }

#[rate_limit("5/1m", by = "headers.x")]
async fn f8() -> CallResult { Ok(()) }

#[rate_limit("5/1m", by = ip, key = 1)]
async fn f9() -> CallResult { Ok(()) }

#[rate_limit("5/1m", missing = ip)]
async fn f10() -> CallResult { Ok(()) }

#[rate_limit("5/1m", rule = "login")]
async fn f11() -> CallResult { Ok(()) }

#[rate_limit(rule = "login", name = "a")]
async fn f12() -> CallResult { Ok(()) }

#[rate_limit(key = 1)]
async fn f13() -> CallResult { Ok(()) }

#[rate_limit(5/1)]
async fn f14() -> CallResult { Ok(()) }

#[rate_limit("5/1m", engine = remote)]
async fn f15() -> CallResult { Ok(()) }

#[rate_limit("5/1m", fallback = a, error = b)]
async fn f16() -> CallResult { Ok(()) }

#[rate_limit("5/1m")]
fn synchronous() -> CallResult { Ok(()) }

#[rate_limit("5/1m", by = ip, engine = local)]
fn synchronous_handler() -> CallResult { Ok(()) }

#[rate_limit("5/1m")]
async fn returns_no_result() -> u8 { 0 }

fn main() {}
