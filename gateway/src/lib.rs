//! The keyweir program. These modules are public for its tests and fuzz targets, and are not a stable API.
//!
//! A module uses only those below it; `tests/layout.rs` has the order. The request path is in [`relay::path`].

#![doc(hidden)]

pub mod admin;
pub mod audit;
pub mod capture;
pub mod cli;
mod desktop;
pub mod entry;
pub mod inspect;
mod kubernetes;
mod maintenance;
pub mod memory;
pub mod relay;
pub mod session;
pub mod store;
pub mod stream;
pub mod takeover;
mod terminal;
mod text;
pub mod upstream;
mod wake;
