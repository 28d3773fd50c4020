//! A crawler, configured by `crawler.yaml`. Processes that share a Redis share each host's limit.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use reqwest::header::LOCATION;
use reqwest::redirect::Policy;
use reqwest::{Client, Url};
use tidegate::{Check, Gate};

use crate::Error;

const MAX_PAGES: usize = 100;
const TIMEOUT: Duration = Duration::from_secs(60);

/// Fetches `start` and the linked pages whose URLs begin with it, and prints each status and URL.
pub async fn crawl(gate: &Gate, start: &str) -> Result<(), Error> {
    let start = Url::parse(start).map_err(|error| format!("invalid URL {start}: {error}"))?;
    // A redirect is another request, so it is queued and rate limited like a link.
    let client = Client::builder().redirect(Policy::none()).timeout(TIMEOUT).build()?;
    let mut seen = HashSet::from([start.clone()]);
    let mut queue = VecDeque::from([start.clone()]);
    while let Some(url) = queue.pop_front() {
        for mut link in fetch_links(gate, &client, &url).await? {
            link.set_fragment(None);
            let is_in_scope = link.as_str().starts_with(start.as_str()) && seen.len() < MAX_PAGES;
            if is_in_scope && seen.insert(link.clone()) {
                queue.push_back(link);
            }
        }
    }
    Ok(())
}

/// Waits for the host's rate limit, fetches `url`, and returns the page's links.
async fn fetch_links(gate: &Gate, client: &Client, url: &Url) -> Result<Vec<Url>, Error> {
    let host = url.host_str().ok_or_else(|| format!("{url} has no host"))?;
    let (decision, _hold) = gate.wait(&Check::new().with("host", host), TIMEOUT).await?;
    if let Some(reason) = decision.reason() {
        return Err(format!(
            "a request to {host} was not admitted within {TIMEOUT:?}: {}",
            reason.as_str()
        )
        .into());
    }

    let response = client.get(url.clone()).send().await?;
    println!("{} {url}", response.status().as_u16());
    let redirect = response
        .headers()
        .get(LOCATION)
        .and_then(|location| url.join(location.to_str().ok()?).ok());
    let page = response.text().await?;
    let links = page.split("href=\"").skip(1).filter_map(|rest| rest.split('"').next());
    Ok(links.filter_map(|link| url.join(link).ok()).chain(redirect).collect())
}
