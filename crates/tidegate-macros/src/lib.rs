//! The `#[rate_limit]` attribute. Use it through the `tidegate` crate's `macros` feature.
#![forbid(unsafe_code)]

mod expand;
mod options;

use proc_macro::TokenStream;

/// Limits how often a function runs.
///
/// ```text
/// #[rate_limit("1/3s", "10/1m", key = user.id)]
/// async fn send_code(user: &User) -> Result<Receipt, AppError>     // AppError: From<RateLimited>
///
/// #[rate_limit("10/1s", by = ip, fallback = busy)]                 // fn busy(RateLimited) -> Response
/// async fn search(query: Query<Search>) -> Response
/// ```
///
/// | Option | Meaning |
/// |---|---|
/// | `"100/1m"`, … | The limits, which must all admit the call. `"8 concurrent"` holds its slot until the function returns |
/// | `rule = "login"` | The name of a rule of the gate, instead of limits |
/// | `key = EXPR` | The counter's key: any `Key`, computed from the arguments. With `rule`, it has one part for each attribute that the rule counts by |
/// | `by = ip` | The attribute to count by, in an axum or actix-web handler: `ip`, `user`, `tenant`, `device`, `route`, `"header.x-api-key"` or another attribute in quotes, or a list. With `rule`, it only passes the request to the rule, whose own `by` sets the key |
/// | `missing = ip` | With `by`: `reject` (default), `ip`, `skip` or `shared` |
/// | `algorithm = fixed_window`, `refill = interval` | As in a rules file |
/// | `engine = local` | Counts in this process. A synchronous `fn` requires it, because it cannot await a store |
/// | `engine = leased` | Leases quota from the store in advance, and decides in memory |
/// | `cost = EXPR` | The units to charge, of any integer type |
/// | `name = "sms"` | Limits of equal name, algorithm and period share counters. Clients may see the name. The default is the function's full path |
/// | `fallback = PATH` | A `fn(RateLimited)` that returns the function's result for a refused call |
/// | `error = PATH` | A `fn(RateLimited)` that returns the function's error, instead of `From` |
/// | `gate = EXPR` | The gate. The default is the gate of an enclosing `gate.layer()`, then the installed gate, then an in-memory gate |
///
/// With neither `key` nor `by`, the function has one counter. Stacked attributes make one decision.
/// If a handler with `by` returns no `Result` and has no `fallback`, its return type is wrapped in
/// one.
#[proc_macro_attribute]
pub fn rate_limit(options: TokenStream, item: TokenStream) -> TokenStream {
    let expanded =
        syn::parse(item.clone()).and_then(|function| expand::expand(options.into(), function));
    expanded.map_or_else(
        // Emit the original function too, so that its callers cause no further errors.
        |error| TokenStream::from_iter([error.into_compile_error().into(), item]),
        Into::into,
    )
}
