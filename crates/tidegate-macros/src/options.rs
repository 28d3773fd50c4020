//! Parses and validates the options of one attribute.

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;
use syn::{Error, Expr, Ident, LitStr, Result, Token};
use tidegate_limit::{Algorithm, Invalid, Limit, Quota, choose};

const OPTION_NAMES: [&str; 12] = [
    "key",
    "by",
    "rule",
    "name",
    "algorithm",
    "refill",
    "engine",
    "missing",
    "cost",
    "fallback",
    "error",
    "gate",
];
const STANDARD_ATTRIBUTES: [&str; 10] =
    ["ip", "user", "tenant", "device", "route", "path", "method", "host", "key", "global"];

pub struct Options {
    pub span: Span,
    limits: Vec<LitStr>,
    named: Vec<(Ident, Expr)>,
}

impl Parse for Options {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let mut options = Self { span: input.span(), limits: Vec::new(), named: Vec::new() };
        while !input.is_empty() {
            if input.peek(LitStr) {
                options.limits.push(input.parse()?);
            } else {
                let name: Ident = input.parse().map_err(|error| {
                    Error::new(
                        error.span(),
                        "write a limit in quotes, such as \"100/1m\", or an option",
                    )
                })?;
                if !OPTION_NAMES.iter().any(|known| name == known) {
                    return Err(Error::new(
                        name.span(),
                        Invalid::unknown("option", &name.to_string(), OPTION_NAMES),
                    ));
                }
                if options.get(&name.to_string()).is_some() {
                    return Err(Error::new(name.span(), format!("`{name}` is given twice")));
                }
                input.parse::<Token![=]>()?;
                options.named.push((name, input.parse()?));
            }
            if !input.is_empty() {
                input.parse::<Token![,]>()?;
            }
        }
        Ok(options)
    }
}

fn with_span<T>(tokens: &impl Spanned, result: std::result::Result<T, Invalid>) -> Result<T> {
    result.map_err(|cause| Error::new(tokens.span(), cause))
}

fn parse_string_literal(value: &Expr) -> Option<String> {
    syn::parse2::<LitStr>(quote!(#value)).ok().map(|text| text.value())
}

/// Returns a bare or quoted word. The tokens of a bare `fixed-window` parse as a subtraction.
fn parse_word(value: &Expr) -> String {
    parse_string_literal(value).unwrap_or_else(|| quote!(#value).to_string().replace(' ', ""))
}

impl Options {
    pub fn entry(&self, name: &str) -> Option<&(Ident, Expr)> {
        self.named.iter().find(|(other, _)| other == name)
    }

    pub fn get(&self, name: &str) -> Option<&Expr> {
        self.entry(name).map(|(_, value)| value)
    }

    fn forbid(&self, name: &str, message: &str) -> Result<()> {
        self.entry(name).map_or(Ok(()), |(name, _)| Err(Error::new(name.span(), message)))
    }

    fn parse_choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        self.get(name).map_or(Ok(choices[0].1), |value| {
            with_span(value, choose(name, &parse_word(value), choices))
        })
    }

    fn expand_name(&self, name: &str) -> Result<TokenStream> {
        let Some(value) = self.get(name) else { return Ok(quote!(None)) };
        let is_name = |text: &String| {
            !text.trim().is_empty() && text.len() <= 256 && !text.contains(char::is_control)
        };
        let text = parse_string_literal(value)
            .filter(is_name)
            .ok_or_else(|| Error::new(value.span(), "write a name in quotes"))?;
        Ok(quote!(Some(#text)))
    }

    pub fn find_concurrent_limit(&self) -> Option<&LitStr> {
        let is_concurrent = |limit: Limit| {
            limit.quotas().iter().any(|quota| quota.algorithm() == Algorithm::Concurrent)
        };
        self.limits.iter().find(|text| text.value().parse().is_ok_and(is_concurrent))
    }

    pub fn parse_engine(&self) -> Result<&'static str> {
        self.parse_choice(
            "engine",
            &[("shared", "Shared"), ("local", "Local"), ("leased", "Leased")],
        )
    }

    fn parse_algorithm(&self) -> Result<Algorithm> {
        let algorithm = self.get("algorithm").map_or(Ok(Algorithm::default()), |value| {
            with_span(value, parse_word(value).parse())
        })?;
        if algorithm != Algorithm::TokenBucket {
            self.forbid("refill", "only a token-bucket has a `refill`; remove it")?;
        }
        self.parse_choice(
            "refill",
            &[("greedy", algorithm), ("interval", Algorithm::IntervalBucket)],
        )
    }

    fn parse_by(&self) -> Result<Vec<String>> {
        let items = match self.get("by") {
            None => Punctuated::new(),
            Some(Expr::Array(list)) if !list.elems.is_empty() => list.elems.clone(),
            Some(single) => Punctuated::from_iter([single.clone()]),
        };
        let attribute = |item: &Expr| {
            let Some(text) = parse_string_literal(item) else {
                let standard = choose(
                    "attribute",
                    &parse_word(item),
                    &STANDARD_ATTRIBUTES.map(|name| (name, name)),
                );
                let unknown = |cause| {
                    Error::new(
                        item.span(),
                        format!("{cause} (write any other attribute in quotes)"),
                    )
                };
                return standard.map(String::from).map_err(unknown);
            };
            let name = text.strip_circumfix("lower(", ')').unwrap_or(&text);
            // A request has no other families, and with `missing = skip` a typo would disable the
            // limit.
            if let Some((family, _)) = name.split_once('.') {
                with_span(
                    item,
                    choose(
                        "attribute family",
                        family,
                        &["header", "cookie", "query", "claim"].map(|family| (family, ())),
                    ),
                )?;
            }
            with_span(item, tidegate_limit::check_attribute_name(name)).map(|()| text.clone())
        };
        let attributes: Vec<_> = items.iter().map(attribute).collect::<Result<_>>()?;
        if attributes.len() > 1
            && attributes.iter().any(|attribute| attribute.eq_ignore_ascii_case("global"))
        {
            self.forbid("by", "`global` cannot be combined with other attributes")?;
        }
        Ok(attributes)
    }

    /// Validates the options, and returns the expression of their `tidegate::mark::Mark`.
    pub fn expand_config(&self) -> Result<TokenStream> {
        match (self.get("rule"), self.limits.first()) {
            (None, None) => {
                return Err(Error::new(
                    self.span,
                    "give a limit, such as \"100/1m\", or `rule = \"name\"`",
                ));
            }
            (Some(_), Some(limit)) => {
                return Err(Error::new(
                    limit.span(),
                    "a rule has its own limit; remove this, or `rule`",
                ));
            }
            (Some(_), None) => {
                let message =
                    "this option cannot be combined with `rule`; set it in the rules file";
                ["name", "algorithm", "refill", "missing"]
                    .iter()
                    .try_for_each(|name| self.forbid(name, message))?;
            }
            (None, Some(_)) => {}
        }
        match self.get("by") {
            Some(_) => self.forbid(
                "key",
                "give `key` or `by`, not both; for two limits, stack two attributes",
            )?,
            None => self.forbid("missing", "`missing` is for an attribute of `by`")?,
        }
        let algorithm = self.parse_algorithm()?;
        let engine = self.parse_engine()?;
        let limits = &self.limits;
        let texts: Vec<_> = limits.iter().map(|limit| limit.value()).collect();
        for (index, limit) in limits.iter().enumerate() {
            let stack = with_span(limit, Limit::stack(&texts[..=index], algorithm))?;
            if engine == "Leased" {
                with_span(limit, stack.quotas().iter().try_for_each(Quota::check_leased))?;
            }
        }

        let variant = |name: &str| Ident::new(name, Span::call_site());
        let algorithm = variant(&format!("{algorithm:?}"));
        let missing = variant(self.parse_choice(
            "missing",
            &[("reject", "Reject"), ("ip", "Ip"), ("skip", "Skip"), ("shared", "Shared")],
        )?);
        let engine = variant(engine);
        let name = self.expand_name("name")?;
        let rule = self.expand_name("rule")?;
        let by = self.parse_by()?;
        Ok(quote!(::tidegate::macro_support::AttributeConfig {
            limits: &[#(#limits),*],
            algorithm: ::tidegate::Algorithm::#algorithm,
            name: #name,
            rule: #rule,
            by: &[#(#by),*],
            missing: ::tidegate::policy::Missing::#missing,
            engine: ::tidegate::policy::Engine::#engine,
            built: ::std::sync::OnceLock::new(),
        }))
    }
}
