//! Dashboard sessions. A session is sealed in its cookie, so every node with the same admin token
//! accepts it. Only its revocation is stored, as a counter in the shared store.

use std::time::Duration;

use axum::http::{HeaderMap, HeaderValue};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use tidegate::store::{Action, Fit, Meter, Operation, Store, StoreError};
use tidegate::{Algorithm, Gate, Limit};

use super::{Sealed, Sealer, cookie};
use crate::web::AdminToken;

const COOKIE: &str = "tidegate_session";
const SESSION_LIFETIME: Duration = Duration::from_hours(12);

#[derive(Clone, Serialize, Deserialize)]
pub struct Session {
    /// The session id, which only our pages can read, and which is therefore also the CSRF token.
    id: String,
    ends_ms: u64,
}

impl Sealed for Session {
    const KIND: &str = "session 1";
}

impl Session {
    pub fn csrf_token(&self) -> &str {
        &self.id
    }

    pub fn matches_csrf_token(&self, candidate: &str) -> bool {
        candidate.as_bytes().ct_eq(self.id.as_bytes()).into()
    }
}

pub fn generate_random_bytes<const LENGTH: usize>() -> [u8; LENGTH] {
    let mut bytes = [0; LENGTH];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}

pub struct Sessions {
    pub sealer: Sealer,
    pub token: AdminToken,
    gate: Gate,
    /// The meter that signing out exhausts for the session's maximum lifetime.
    revocations: Meter,
    /// The session of a client that sends the admin token itself, such as an authenticating proxy.
    bearer_session: Session,
}

impl Sessions {
    pub fn new(gate: Gate, token: AdminToken) -> Self {
        let limit =
            Limit::new(&format!("1/{}s", SESSION_LIFETIME.as_secs()), Algorithm::SlidingWindowLog);
        // No rule name contains a line break, so this meter cannot collide with a rule's.
        let revocations =
            Meter::new("dashboard\nsigned out", limit.expect("the limit is valid").quotas()[0]);
        let id = BASE64_URL_SAFE_NO_PAD.encode(token.derive_key("dashboard forms"));
        let bearer_session = Session { id, ends_ms: u64::MAX };
        let sealer = Sealer::new(token.derive_key("dashboard seal"));
        Self { sealer, token, gate, revocations, bearer_session }
    }

    /// Creates a session, and returns its `Set-Cookie` value.
    pub fn create_session(&self, request: &HeaderMap) -> HeaderValue {
        let id = BASE64_URL_SAFE_NO_PAD.encode(generate_random_bytes::<16>());
        let session =
            Session { id, ends_ms: self.gate.now().0 + SESSION_LIFETIME.as_millis() as u64 };
        cookie::build_set_cookie(request, COOKIE, &self.sealer.seal(&session), SESSION_LIFETIME)
    }

    pub async fn authenticate(&self, request: &HeaderMap) -> Option<Session> {
        if self.token.is_bearer_in(request) {
            return Some(self.bearer_session.clone());
        }
        let session = cookie::find_values(request, COOKIE)
            .filter_map(|value| self.sealer.open::<Session>(value))
            .find(|session| self.gate.now().0 < session.ends_ms)?;
        // The dashboard must work during a store outage, so the local result is then sufficient.
        let [local, shared] = self.apply_action(&session, Action::Look(1)).await;
        (local.unwrap_or(false) && shared.unwrap_or(true)).then_some(session)
    }

    /// Revokes `session`. Returns the `Set-Cookie` value that removes it, and the shared store's
    /// result.
    pub async fn revoke_session(
        &self,
        request: &HeaderMap,
        session: &Session,
    ) -> (HeaderValue, Result<(), StoreError>) {
        let [_, shared] = self.apply_action(session, Action::Charge(1)).await;
        (cookie::build_removal(request, COOKIE), shared.map(drop))
    }

    /// Applies `action` to the revocation counter in memory and in the shared store. Each result is
    /// true if the session was not yet revoked.
    async fn apply_action(
        &self,
        session: &Session,
        action: Action,
    ) -> [Result<bool, StoreError>; 2] {
        let operations =
            [Operation { meter: &self.revocations, key: session.id.as_bytes(), action }];
        let apply_to = async |store: &dyn Store| {
            let verdict = store.apply(&operations).await?[0];
            // A full table uses a shared overflow counter, which says nothing about this session.
            Ok(verdict.fit == Fit::Now || verdict.degraded)
        };
        let local = apply_to(self.gate.memory()).await;
        match self.gate.store() {
            Some(store) => [local, apply_to(store).await],
            None => [local, Ok(true)],
        }
    }
}

#[cfg(test)]
mod tests {
    use axum::http::header::COOKIE;
    use tidegate::store::MemoryStore;
    use tidegate::{ManualClock, Millis};

    use super::*;

    #[tokio::test]
    async fn session_expires_after_twelve_hours_and_requires_the_same_token() {
        let clock = ManualClock::starting_at(Millis(1_000));
        let gate = Gate::builder().memory(MemoryStore::new().with_clock(clock.clone())).build();
        let [sessions, other_sessions] =
            ["one", "two"].map(|token| Sessions::new(gate.clone(), AdminToken::for_test(token)));
        let request = HeaderMap::from_iter([(COOKIE, sessions.create_session(&HeaderMap::new()))]);
        assert!(other_sessions.authenticate(&request).await.is_none());
        clock.advance(SESSION_LIFETIME - Duration::from_millis(1));
        assert!(sessions.authenticate(&request).await.is_some());
        clock.advance(Duration::from_millis(1));
        assert!(sessions.authenticate(&request).await.is_none());
    }

    #[tokio::test]
    async fn cookie_of_format_1_is_accepted_among_others_of_the_same_name() {
        let clock = ManualClock::starting_at(Millis(1_000));
        let gate = Gate::builder().memory(MemoryStore::new().with_clock(clock)).build();
        let sessions = Sessions::new(gate, AdminToken::for_test("one"));
        let sealed = "-_---_--AQIDBAUGTfwE0qAubgTAPZdqLpYVsbYIsHjYShxwFOvcFr2Ft5kvmnqtv-ZtoSWOMw";
        let cookies = format!("tidegate_session=a; tidegate_session={sealed}; tidegate_session=b");
        let request = HeaderMap::from_iter([(COOKIE, cookies.parse().unwrap())]);
        assert_eq!(sessions.authenticate(&request).await.unwrap().csrf_token(), "abc");
    }
}
