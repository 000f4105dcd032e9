//! A record as verification reads it.

use serde::Deserialize;

use super::rekeys::Rekey;

/// The fields that tie a record into its chain, and those of a checkpoint.
#[derive(Deserialize)]
pub(super) struct Link<'a> {
    pub v: u32,
    pub seq: u64,
    pub time: &'a str,
    pub event: &'a str,
    pub prev: &'a str,
    pub outcome: Option<&'a str>,
    pub kind: Option<&'a str>,
    pub chain: Option<u64>,
    pub key: Option<&'a str>,
    pub gateway: Option<&'a str>,
    #[serde(default)]
    pub rekeys: Vec<Rekey>,
}
