//! Queries on the `plans` table.

use serde::Serialize;
use utoipa::ToSchema;

use super::Database;

/// A plan, which sets an account's hourly limit of jokes.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Plan {
    pub id: String,
    #[schema(example = "FREE")]
    pub name: String,
    #[schema(example = 20)]
    pub limit_per_hour: i64,
}

impl Plan {
    fn from_row((id, name, limit_per_hour): (String, String, i64)) -> Self {
        Self { id, name, limit_per_hour }
    }
}

impl Database {
    /// Returns every plan, in ascending order of limit.
    pub async fn list_plans(&self) -> sqlx::Result<Vec<Plan>> {
        let query = "SELECT id, name, limit_per_hour FROM plans ORDER BY limit_per_hour";
        let rows = sqlx::query_as(query).fetch_all(&self.pool).await?;
        Ok(rows.into_iter().map(Plan::from_row).collect())
    }

    pub async fn find_plan(&self, id: &str) -> sqlx::Result<Option<Plan>> {
        // Compare in Rust, because MySQL ignores case and trailing spaces and SQLite does not.
        Ok(self.list_plans().await?.into_iter().find(|plan| plan.id == id))
    }

    pub async fn find_account_plan(&self, account_id: &str) -> sqlx::Result<Option<Plan>> {
        let query = "SELECT plans.id, name, limit_per_hour
                     FROM accounts JOIN plans ON plans.id = plan_id WHERE accounts.id = ?";
        let row = sqlx::query_as(query).bind(account_id).fetch_optional(&self.pool).await?;
        Ok(row.map(Plan::from_row))
    }
}
