//! The start of a git push, whose refs are checked before the origin gets any of it.

use std::sync::atomic::Ordering::Relaxed;

use keyweir_config::refusal::{Reason, Refusal};
use russh::{ChannelWriteHalf, client};

use super::{
    channel::{Exit, Inbox, WorkloadChannel},
    connection::{Connection, Refused, Started},
    leaks::InputSearch,
};
use crate::{
    inspect::protocol::git::Push,
    relay::path::{Call, Exchange, Report},
};

/// The packet that ends a push's commands. Alone, it says that there is nothing to push.
const FLUSH: &[u8] = b"0000";

/// A push that the origin has seen nothing of.
pub(super) struct Rejected {
    refused: Refused,
    push: Push,
}

/// Reads the push's commands, takes them through the request path, and sends them. The pack then streams.
///
/// It returns no exchange if there was nothing to push.
pub(super) async fn admit(
    connection: &Connection,
    started: &Started,
    workload: &mut Inbox,
    search: &mut InputSearch<'_>,
    origin: &ChannelWriteHalf<client::Msg>,
) -> Result<Option<Exchange>, Rejected> {
    let session = &connection.session;
    let mut memory = session.memory.for_buffers(&session.gateway.active().config.limits);
    let (mut push, mut sent) = (Push::default(), Vec::new());
    let read = async {
        while !push.read(&sent)? {
            let Some(piece) = workload.next_data().await else {
                let cut = Reason::UnreadableBody.refuse("the push ends within its commands");
                return if sent.is_empty() { Ok(()) } else { Err(cut) };
            };
            // The bytes are held as they came, as refs, and as the text that a person may be shown.
            memory.grow(4 * piece.len())?;
            sent.extend_from_slice(&piece);
        }
        Ok(())
    };
    if let Err(refusal) = read.await {
        return Err(Rejected { refused: record_unreadable(connection, started, refusal).await, push: Push::default() });
    }
    if sent.is_empty() || sent.starts_with(FLUSH) {
        let _ = origin.data_bytes(FLUSH).await;
        let _ = origin.eof().await;
        while workload.next().await.is_some() {}
        return Ok(None);
    }
    let (commands, start_of_pack) = sent.split_at(push.commands_length());
    if let Err(refusal) = search.check(start_of_pack).await {
        return Err(Rejected { refused: Refused { refusal, id: started.id.clone() }, push });
    }
    let mut call = started.call.for_push(push.clone(), commands);
    let (cleared, _) = connection.admit(&mut call).await.map_err(|refused| Rejected { refused, push })?;
    cleared.exchange.progress.bytes.store(sent.len() as u64, Relaxed);
    let _ = origin.data_bytes(sent).await;
    Ok(Some(cleared.exchange))
}

async fn record_unreadable(connection: &Connection, started: &Started, refusal: Refusal) -> Refused {
    let line = started.call.for_push(Push::default(), &[]).line();
    let mut report = Report::new(&connection.session, &line);
    report.target = Some(connection.target.clone());
    report.provider = Some(started.permit.provider().clone());
    report.notes.subject.command = Some(started.call.request.text());
    Refused { refusal: report.deny(&connection.session, refusal).await, id: report.id.clone() }
}

impl Rejected {
    /// Answers in git's own form, so that it prints the reason beside each ref.
    pub async fn report(self, workload: &mut WorkloadChannel) -> Result<Option<Exit>, Refused> {
        let Some(report) = self.push.rejection(&self.refused.to_string()) else { return Err(self.refused) };
        // git reads the report only once it has written its whole pack.
        let discard_pack = async { while workload.inbox.next_data().await.is_some() {} };
        let _ = tokio::join!(workload.outbox.data_bytes(report), discard_pack);
        Ok(Some(Exit::Status(0)))
    }
}
