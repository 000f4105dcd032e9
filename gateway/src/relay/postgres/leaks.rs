//! `[leaks]` for what does not pass the request path: the rows of a `COPY`, and the names in messages.

use bytes::Bytes;
use keyweir_config::refusal::Refusal;

use super::{
    Connection,
    wire::{self, HEADER_SIZE},
};
use crate::relay::path::{Context, LeakWatch};

/// Searches the rows of one `COPY`.
pub(super) struct RowWatch(LeakWatch);

impl Connection {
    /// `None` while `[leaks]` is off.
    pub async fn watch_rows(&self) -> Option<RowWatch> {
        self.leak_watch().await.map(|watch| RowWatch(watch.follow_files()))
    }

    /// Searches the texts of a message that are neither a statement nor a parameter. After an error it must not leave.
    pub async fn check_names(&self, whole: &[u8]) -> Result<(), Refusal> {
        const PART: &str = "a name in a message";
        let count = match whole.first() {
            Some(b'B') => 2,
            Some(b'P' | b'D' | b'E' | b'C' | b'f') => 1,
            _ => return Ok(()),
        };
        let names = whole[HEADER_SIZE..].split(|byte| *byte == 0).take(count);
        // `Describe` and `Close` have a letter before the name.
        for name in names.filter(|name| name.len() > 1) {
            let Some(mut watch) = self.leak_watch().await else { break };
            if watch.only_warns() {
                self.session.work_on(name.len(), || watch.check(PART, name)).await?;
            } else if let Some(leak) = self.session.work_on(name.len(), || watch.search().find(name)).await {
                // The end of the connection records it.
                return Err(leak.refusal(PART));
            }
        }
        Ok(())
    }

    async fn leak_watch(&self) -> Option<LeakWatch> {
        if !self.session.gateway.has_leaks() {
            return None;
        }
        let active = self.session.gateway.active();
        active.refresh_leaks().await;
        LeakWatch::new(Context::of_session(&self.session, &active), &self.report())
    }
}

impl RowWatch {
    /// Takes the body of a `CopyData`, and returns one with what may now leave. The server finds the rows wherever the
    /// messages are cut.
    pub fn pass(&mut self, rows: Bytes, is_last: bool) -> Result<Bytes, Refusal> {
        let searched = self.0.pass("a row of COPY", rows, is_last)?;
        Ok(if searched.is_empty() { searched } else { wire::message(b'd', &[&searched]) })
    }
}
