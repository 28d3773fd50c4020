//! Authentication of the dashboard's users.

pub mod cookie;
mod extract;
mod seal;
mod session;
mod sign_in;

pub use seal::{Sealed, Sealer};
pub use session::{Session, Sessions, generate_random_bytes};
pub use sign_in::{SignIn, handle_sign_in, handle_sign_out};
