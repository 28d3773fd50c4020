//! Queries on the `accounts` table.

use uuid::Uuid;

use super::{Database, Plan};
use crate::email::Email;

pub struct Account {
    pub id: String,
    pub password_hash: String,
}

impl Database {
    /// Inserts an account, or returns false if `email` is already registered. The unique index
    /// ensures that only one of several concurrent registrations succeeds.
    pub async fn add_account(
        &self,
        email: &Email,
        password_hash: &str,
        plan: &Plan,
    ) -> sqlx::Result<bool> {
        let query = "INSERT INTO accounts (id, email, password_hash, plan_id) VALUES (?, ?, ?, ?)";
        // Tokens and counters can outlive a database, so an id must never be reused.
        let insert = sqlx::query(query)
            .bind(Uuid::new_v4().to_string())
            .bind(email.as_str())
            .bind(password_hash)
            .bind(&plan.id);
        match insert.execute(&self.pool).await {
            Ok(_) => Ok(true),
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => Ok(false),
            Err(error) => Err(error),
        }
    }

    pub async fn find_account(&self, email: &Email) -> sqlx::Result<Option<Account>> {
        let query = "SELECT id, password_hash FROM accounts WHERE email = ?";
        let row = sqlx::query_as(query).bind(email.as_str()).fetch_optional(&self.pool).await?;
        Ok(row.map(|(id, password_hash)| Account { id, password_hash }))
    }

    /// Changes an account's plan, or returns false if the account does not exist.
    pub async fn set_plan(&self, account_id: &str, plan: &Plan) -> sqlx::Result<bool> {
        let query = "UPDATE accounts SET plan_id = ? WHERE id = ?";
        let result = sqlx::query(query).bind(&plan.id).bind(account_id).execute(&self.pool).await?;
        Ok(result.rows_affected() == 1)
    }
}
