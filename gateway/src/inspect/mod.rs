//! Reads what requests and replies hold. Nothing here does I/O, so `explain` and the fuzz targets can call all of it.

pub mod advice;
mod block;
pub mod decode;
pub mod filter;
pub mod framing;
pub mod headers;
pub mod leaks;
pub mod model;
pub mod protocol;
pub mod sql;
pub mod ssh;
pub mod tokens;
pub mod usage;
mod zstd_reader;
