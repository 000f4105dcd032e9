//! Bounds the pongs that wait for one side of a socket.
//!
//! The library answers each ping by itself, and keeps the answers without limit while that side reads nothing.

use futures_util::{FutureExt, Sink, SinkExt};
use tokio::sync::Mutex;
use tokio_tungstenite::tungstenite::Message;

/// These take about 8 KiB. A side that is only busy writing is not held up for its few.
const MAX_UNSENT: usize = 64;

/// The pongs that may not have been sent yet.
#[derive(Default)]
pub(super) struct Pongs {
    unsent: usize,
}

impl Pongs {
    /// Call it with each message of that side's. Once many pongs are owed, it waits until they have been sent.
    pub async fn keep_up_with(&mut self, message: &Message, to_sender: &Mutex<impl Sink<Message> + Unpin>) {
        if !message.is_ping() {
            return;
        }
        self.unsent += 1;
        // If the connection has failed, its next read says so.
        let flush = async { drop(to_sender.lock().await.flush().await) };
        if self.unsent == MAX_UNSENT {
            flush.await;
        } else if flush.now_or_never().is_none() {
            return;
        }
        self.unsent = 0;
    }
}
