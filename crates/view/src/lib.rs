//! What `weirctl` and `kubectl weir` print. It works on any Unix, and knows nothing of how an
//! agent is reached.

pub mod bonds;
pub mod describe;
mod keyboard;
pub mod list;
pub mod live;
pub mod output;
pub mod remarks;
pub mod table;
pub mod top;
