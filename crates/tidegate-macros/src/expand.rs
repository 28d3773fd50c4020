//! Expands the attribute by inserting a rate-limit check at the start of the function.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Block, Error, Expr, Ident, ItemFn, Result, ReturnType, Stmt, Type, parse_quote};

use crate::options::Options;

pub fn expand(options: TokenStream, mut function: ItemFn) -> Result<TokenStream> {
    let mut attributes = vec![syn::parse2::<Options>(options)?];
    let is_rate_limit = |attribute: &mut syn::Attribute| {
        attribute.path().segments.last().is_some_and(|segment| segment.ident == "rate_limit")
    };
    for stacked in function.attrs.extract_if(.., is_rate_limit) {
        attributes.push(stacked.parse_args()?);
    }
    let uses = attributes.iter().map(expand_arguments).collect::<Result<Vec<_>>>()?;
    let by = attributes.iter().find_map(|options| options.entry("by")).map(|(name, _)| name);
    let is_boxed =
        function.sig.asyncness.is_none() && find_boxed_future(&mut function.block).is_some();
    let is_async = is_boxed || function.sig.asyncness.is_some();
    if let Some(by) =
        by.filter(|_| function.sig.asyncness.is_none() || function.sig.receiver().is_some())
    {
        return Err(Error::new(
            by.span(),
            "`by` is for an async handler of axum or actix-web; elsewhere, use `key`",
        ));
    }
    for options in &attributes {
        if let Some(limit) = options.find_concurrent_limit().filter(|_| !is_async) {
            return Err(Error::new(
                limit.span(),
                "a synchronous `fn` cannot renew its concurrency slot; make it async",
            ));
        }
        if !is_async && options.parse_engine()? != "Local" {
            let span = options.get("engine").map_or(function.sig.fn_token.span, Spanned::span);
            return Err(Error::new(
                span,
                "a synchronous `fn` cannot await a store; add `engine = local`, or make it async",
            ));
        }
    }

    let [refusal, caller, hold] =
        ["refusal", "caller", "_hold"].map(|name| Ident::new(name, Span::mixed_site()));
    let refusal_result = match (
        find_unique_option(&attributes, &["fallback", "error"])?,
        &function.sig.output,
    ) {
        (Some((name, path)), _) if name == "fallback" => {
            quote_spanned!(path.span()=> #path(#refusal))
        }
        (Some((_, path)), _) => {
            quote_spanned!(path.span()=> ::core::result::Result::Err(#path(#refusal)))
        }
        (None, ReturnType::Type(_, output)) if is_boxed || is_result(output) => {
            quote_spanned!(output.span()=> ::core::result::Result::Err(::tidegate::macro_support::FromRefusal::from_refusal(#refusal)))
        }
        (None, _) if by.is_some() => {
            wrap_output_in_result(&mut function);
            quote!(::core::result::Result::Err(#refusal))
        }
        (None, _) => {
            let message = "the function cannot return a refusal: return a `Result` whose error is `From<RateLimited>`, or add `fallback = path`";
            return Err(Error::new(function.sig.ident.span(), message));
        }
    };
    let gate = match find_unique_option(&attributes, &["gate"])? {
        Some((_, gate)) => quote_spanned!(gate.span()=> Some::<&::tidegate::Gate>(&#gate)),
        None => quote!(None),
    };
    if by.is_some() {
        // Insert the extractor first, because one that consumes the body must be last.
        function.sig.inputs.insert(0, parse_quote!(#caller: ::tidegate::http::Caller));
    }
    let caller = if by.is_some() { quote!(Some(&#caller)) } else { quote!(None) };
    let enforce = if is_async { quote!(enforce().await) } else { quote!(enforce_blocking()) };
    let uses_variable = Ident::new("uses", Span::mixed_site());
    let keys = attributes.iter().enumerate().filter_map(|(index, options)| {
        options
            .get("key")
            .map(|key| quote_spanned!(key.span()=> #uses_variable[#index].set_key(&(#key));))
    });
    let check_statement = parse_quote!(let #hold = {
        #[allow(unused_mut)]
        let mut #uses_variable = [#(#uses),*];
        // Each key is set in its own statement, so that no borrow is held across the await.
        #(#keys)*
        fn __tidegate_item() {}
        let item = ::core::any::type_name_of_val(&__tidegate_item);
        match (::tidegate::macro_support::Invocation { item, gate: #gate, caller: #caller, uses: &#uses_variable }).#enforce {
            ::core::result::Result::Ok(#hold) => #hold,
            ::core::result::Result::Err(#refusal) => return #refusal_result,
        }
    };);
    match is_boxed.then(|| find_boxed_future(&mut function.block)).flatten() {
        Some(block) => {
            block.stmts.insert(0, check_statement);
            // The block rebinds each argument after the key is computed, so a binding may be
            // unused.
            function.attrs.push(parse_quote!(#[allow(unused_variables)]));
        }
        None => function.block.stmts.insert(0, check_statement),
    }
    Ok(function.into_token_stream())
}

fn expand_arguments(options: &Options) -> Result<TokenStream> {
    let config = options.expand_config()?;
    let cost = options.get("cost").map_or(
        quote!(Some(1)),
        |cost| quote_spanned!(cost.span()=> ::tidegate::macro_support::cost(#cost)),
    );
    Ok(
        quote!(::tidegate::macro_support::AttributeArgs { mark: { static MARK: ::tidegate::macro_support::AttributeConfig = #config; &MARK }, key: None, cost: #cost }),
    )
}

/// Returns the option in `names` that one of `attributes` sets, or an error if more than one is set.
fn find_unique_option<'a>(
    attributes: &'a [Options],
    names: &[&str],
) -> Result<Option<&'a (Ident, Expr)>> {
    let mut entries =
        attributes.iter().flat_map(|options| names.iter().filter_map(|name| options.entry(name)));
    match (entries.next(), entries.next()) {
        (Some((first, _)), Some((second, _))) => {
            Err(Error::new(second.span(), format!("`{first}` is already set for this function")))
        }
        (first, _) => Ok(first),
    }
}

fn is_result(output: &Type) -> bool {
    matches!(output, Type::Path(type_path) if type_path.path.segments.last().is_some_and(|last| last.ident.to_string().ends_with("Result")))
}

/// Wraps a handler's return type in a `Result`, whose error axum and actix-web convert to a
/// response.
fn wrap_output_in_result(function: &mut ItemFn) {
    let output = match &function.sig.output {
        ReturnType::Type(_, output) => output.to_token_stream(),
        ReturnType::Default => quote!(()),
    };
    function.sig.output = parse_quote!(-> ::core::result::Result<#output, ::tidegate::RateLimited>);
    let body = &function.block;
    *function.block = parse_quote!({ ::core::result::Result::Ok(async move #body.await) });
}

/// Returns the `async` block of a method that `#[async_trait]` has rewritten, as in a tonic
/// service.
fn find_boxed_future(body: &mut Block) -> Option<&mut Block> {
    let Some(Stmt::Expr(Expr::Call(call), None)) = body.stmts.last_mut() else { return None };
    let is_pin = matches!(&*call.func, Expr::Path(callee) if callee.path.segments.last().is_some_and(|last| last.ident == "pin"));
    match call.args.first_mut() {
        Some(Expr::Async(future)) if is_pin => Some(&mut future.block),
        _ => None,
    }
}
