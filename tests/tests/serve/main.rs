//! `keyweir serve`, from the outside.

mod admin;
mod airlock;
mod detach;
mod proxy;
mod reload;
mod router;
mod sessions;
mod state;
mod streams;
mod takeover;
mod unreachable;
mod ways;
