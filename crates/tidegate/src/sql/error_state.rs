//! The last error of a background task.

use std::sync::Arc;

use arc_swap::ArcSwapOption;

use super::Result;

/// Logs the first failure of an operation and its recovery, but no failure in between.
pub struct ErrorState {
    /// A verb phrase that completes "cannot …".
    operation: &'static str,
    message: ArcSwapOption<String>,
}

impl ErrorState {
    pub fn new(operation: &'static str) -> Self {
        Self { operation, message: ArcSwapOption::empty() }
    }

    pub fn record<T>(&self, result: &Result<T>) {
        let operation = self.operation;
        match result {
            Ok(_) if self.is_failing() => {
                self.message.store(None);
                tracing::info!("can {operation} again");
            }
            Ok(_) => {}
            Err(error) => {
                let message = Arc::new(format!("cannot {operation}: {error}"));
                if self.message.swap(Some(message.clone())).is_none() {
                    tracing::error!("{message}");
                }
            }
        }
    }

    pub fn is_failing(&self) -> bool {
        self.message.load().is_some()
    }

    pub fn message(&self) -> Option<String> {
        self.message.load().as_deref().cloned()
    }
}
