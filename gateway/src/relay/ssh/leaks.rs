//! `[leaks]` for what a workload sends on a channel, such as a command's input.
//!
//! Nothing is held back, since rsync and git wait for an answer to their last byte. So a secret that falls across two
//! packets is stopped at the second.

use keyweir_config::refusal::Refusal;

use super::connection::{Connection, Started};
use crate::{
    inspect::leaks::{GzipFile, Search},
    relay::path::{Call, Context, LeakWatch, Report},
};

/// How much of the earlier input is searched again with each packet.
const OVERLAP: usize = 2 << 10;

pub(super) struct InputSearch<'a> {
    connection: &'a Connection,
    /// Describes the command, for the record of a secret.
    report: Report,
    /// Under `action = "warn"`, a channel gets one warning.
    has_warned: bool,
    has_begun: bool,
    recent: Vec<u8>,
    /// Set if the input has begun as a gzip file does.
    gzip: Option<Box<GzipFile>>,
}

impl<'a> InputSearch<'a> {
    pub fn new(connection: &'a Connection, started: &Started) -> Self {
        let mut report = Report::unrecorded(&started.call.line());
        report.target = Some(connection.target.clone());
        report.provider = Some(started.permit.provider().clone());
        Self { connection, report, has_warned: false, has_begun: false, recent: Vec::new(), gzip: None }
    }

    /// Searches a packet under the configuration of this moment, since a channel may be open for hours.
    ///
    /// After an error, neither this packet nor a later one may leave.
    pub async fn check(&mut self, packet: &[u8]) -> Result<(), Refusal> {
        let session = &self.connection.session;
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        if !session.gateway.has_leaks() {
            return Ok(());
        }
        let active = session.gateway.active();
        active.refresh_leaks().await;
        let watch = LeakWatch::new(Context::of_session(session, &active), &self.report);
        let Some(mut watch) = watch.filter(|watch| !(self.has_warned && watch.only_warns())) else { return Ok(()) };

        self.recent.drain(..self.recent.len().saturating_sub(OVERLAP));
        self.recent.extend_from_slice(packet);
        if is_first && GzipFile::may_start_with(packet) {
            self.gzip = Some(Box::default());
        }
        let (search, text, gzip) = (watch.search(), &self.recent, &mut self.gzip);
        let size = if gzip.is_some() { usize::MAX } else { Search::size_of_work(text) };
        let find = || search.find(text).or_else(|| gzip.as_mut()?.find(search, packet));
        if let Some(leak) = session.work_on(size, find).await {
            watch.found(leak.refusal("the input of the SSH channel"))?;
            self.has_warned = true;
            self.recent.clear();
        }
        Ok(())
    }
}
