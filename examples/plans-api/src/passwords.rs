//! Password hashing and verification with Argon2id.

use std::num::NonZero;
use std::sync::Arc;

use argon2::Argon2;
use argon2::password_hash::phc::PasswordHash;
use argon2::password_hash::{PasswordHasher, PasswordVerifier};
use tokio::sync::Semaphore;

pub struct Passwords {
    /// One permit per core. A hash uses one core and 19 MiB, so more concurrency only adds memory.
    permits: Arc<Semaphore>,
    /// Verified for unknown accounts, so that the response time does not reveal which exist.
    decoy_hash: String,
}

impl Passwords {
    pub async fn new() -> anyhow::Result<Self> {
        let core_count = std::thread::available_parallelism().map_or(1, NonZero::get);
        let mut passwords =
            Self { permits: Arc::new(Semaphore::new(core_count)), decoy_hash: String::new() };
        passwords.decoy_hash = passwords.hash(String::new()).await?;
        Ok(passwords)
    }

    pub async fn hash(&self, password: String) -> anyhow::Result<String> {
        self.run_blocking(move || {
            Ok(Argon2::default().hash_password(password.as_bytes())?.to_string())
        })
        .await
    }

    /// Returns whether `password` matches `hash`. Without a `hash`, it does the same work and
    /// returns false.
    pub async fn matches(&self, password: String, hash: Option<&str>) -> anyhow::Result<bool> {
        let expected = PasswordHash::new(hash.unwrap_or(&self.decoy_hash))?;
        let verify =
            move || Ok(Argon2::default().verify_password(password.as_bytes(), &expected).is_ok());
        Ok(self.run_blocking(verify).await? && hash.is_some())
    }

    async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let permit = self.permits.clone().acquire_owned().await?;
        tokio::task::spawn_blocking(move || {
            // `work` continues if the client disconnects, so the closure owns the permit.
            let _permit = permit;
            work()
        })
        .await?
    }
}
