use tidegate::rate_limit;

struct OwnError;

#[rate_limit("5/1m")]
async fn unconvertible() -> Result<(), OwnError> { Ok(()) }

#[rate_limit("5/1m", by = "heder.x-api-key")]
async fn misspelt() {}

fn main() {}
